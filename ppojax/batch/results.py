"""`BatchFit`, and how the fits of each chunk are copied into it."""

import dataclasses
import functools

import jax
import numpy as np
from numpy.typing import ArrayLike

from ppojax.batch.arguments import reject_tracers
from ppojax.batch.inputs import DatasetIndex, convert_to_indices
from ppojax.batch.prediction import predict_probabilities, read_predictors
from ppojax.core import (
    Coefficients,
    Extended,
    Fit,
    GroupEffects,
    Limit,
    PredictedEffects,
    Spec,
    Status,
    Trend,
    get_estimates,
)

MAX_PROBABILITIES = 1_000_000_000

type CoefficientArrays = Coefficients[np.ndarray] | Extended[np.ndarray]


def check_probability_count(count: int) -> None:
    """Raise ValueError if `count` probabilities are too many to hold in memory."""
    if count > MAX_PROBABILITIES:
        raise ValueError(
            f"this needs {count:,} probabilities, and the limit is {MAX_PROBABILITIES:,}; use fewer rows or levels"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class BatchFit:
    """The result of `fit_batch`: NumPy arrays with one entry for each of the B data sets on the first axis.

    K is the number of levels, and p, r and t are the numbers of columns of x, z and s. Estimates are NaN unless the
    status is CONVERGED, BOUNDARY or SEPARATED. In a SEPARATED fit, a coefficient that diverges is +inf or -inf, and one
    that the data do not determine is NaN. ``len(fits)`` is B.

    Attributes:
        status: (B,) integer values of `ppojax.Status`.
        loglik: (B,) log-likelihoods at the estimates. They never include a prior.
        thresholds: (B, K-1) intercepts, on the scale of the link.
        beta: (B, p) slopes of x. A positive slope means higher Y.
        gamma: (B, K-1, r) slopes of z at each cutpoint.
        se: The standard errors, in the fields `thresholds`, `beta` and `gamma`, and with a scale or random effects also
            `zeta`, `group_sd` and `group_correlation`. Each has the shape of its estimate.
        null_loglik: (B,) log-likelihoods with every slope 0; NaN with an offset, censoring or groups.
        iterations: (B,) iteration counts of the solver.
        active: (B, K) mask of the levels whose probability is constrained to 0 at some value of z.
        thin: (B, r) mask of the scored columns of z whose levels have too few observations for a standard error.
        trend: The slopes ``b + tau * score`` of the scored columns of z, in the fields `b`, `tau`, `se_b` and `se_tau`.
            Each has shape (B, scored columns), and is NaN where it diverges. A column with a matrix of scores has one
            entry of `tau` and `se_tau` for each column of that matrix.
        zeta: (B, t) slopes of the log of the scale, or None without `s`.
        group_sd: (B, m) standard deviations of the m random effects, or None without any. If the only one is an
            intercept, the shape is (B,).
        groups: Each random effect's conditional mode and standard deviation, or None without any. For a lone intercept,
            these are the (B, groups) fields `effect` and `se`. Otherwise there is a tuple with such a record for each
            grouping, whose shapes are (B, groups, effects).
        group_correlation: (B, m, m) correlations of the random effects; None without any, and for a lone intercept.
        link: The name of the link function.
        family: The name of the family.
    """

    status: np.ndarray
    loglik: np.ndarray
    thresholds: np.ndarray
    beta: np.ndarray
    gamma: np.ndarray
    se: CoefficientArrays
    null_loglik: np.ndarray
    iterations: np.ndarray
    active: np.ndarray
    thin: np.ndarray
    trend: Trend[np.ndarray]
    zeta: np.ndarray | None
    group_sd: np.ndarray | None
    groups: PredictedEffects[np.ndarray] | None
    group_correlation: np.ndarray | None
    link: str
    family: str
    # The indices and the limits of the SEPARATED fits, as one pair for each chunk that has any.
    _separated: list[tuple[np.ndarray, Limit]] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.counts().items() if count)
        return f"<BatchFit: {counts}>"

    def counts(self) -> dict[str, int]:
        """Count the data sets that have each status.

        Returns:
            A dictionary from the name of every `Status`, such as "CONVERGED", to its count, which may be 0.
        """
        return {status.name: int(np.count_nonzero(self.status == status)) for status in Status}

    @functools.cached_property
    def limit(self) -> Limit:
        """Each fit as the limit of ``origin + t * direction`` as t grows, which defines a SEPARATED fit's predictions.

        `origin` and `direction` have the fields and shapes of `se`. Unless a fit is SEPARATED, its origin is its
        estimates and its direction is 0.
        """
        origin = jax.tree.map(np.copy, get_estimates(self))
        direction = jax.tree.map(np.zeros_like, origin)
        for indices, limits in self._separated:
            _copy_coefficients(limits.origin, origin, indices, fill_value=np.inf)
            _copy_coefficients(limits.direction, direction, indices, fill_value=0)
        return Limit(origin=origin, direction=direction)

    def predict(
        self,
        x: ArrayLike | None = None,
        z: ArrayLike | None = None,
        *,
        s: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        effect_design: ArrayLike | None = None,
    ) -> np.ndarray:
        """Compute the probability of each level at new rows, from every fit.

        Args:
            x: (rows, p) predictors with one slope, or (B, rows, p) to give each fit its own rows.
            z: (rows, r) or (B, rows, r) predictors whose slope varies by cutpoint.
            s: (rows, t) or (B, rows, t) predictors of the log of the scale.
            offset: (rows,) or (B, rows) known terms of the linear predictor.
            effect_design: (rows, m) or (B, rows, m) predictors of the random effects, in the order of `group_sd`, with
                a column of ones for each intercept. It is required if `group_sd` has the shape (B, m).

        Returns:
            (B, rows, K) values of P(Y = k), averaged over any random effects. They are NaN for a fit without
            estimates, and at a value of z where the cumulative curves cross. Without any argument there is one row.

        Raises:
            TypeError: If an argument is a JAX tracer.
            ValueError: If a shape does not match the fits, or the result would have over 1,000,000,000 values.

        Examples:
            >>> from ppojax import fit_batch
            >>> x = np.array([[0], [0], [1], [1]])
            >>> fits = fit_batch([[0, 1, 0, 1]] * 2, x, weights=[[3, 1, 1, 3], [2, 2, 2, 2]])
            >>> fits.predict([[0], [1]])[0].round(3)
            array([[0.75, 0.25],
                   [0.25, 0.75]])
        """
        arguments = {"x": x, "z": z, "s": s, "offset": offset, "effect_design": effect_design}
        reject_tracers("BatchFit.predict", "category_probabilities", **arguments)
        predictors = read_predictors(arguments, len(self))
        n_levels = self.thresholds.shape[1] + 1
        check_probability_count(len(self) * predictors.row_count * n_levels)
        return predict_probabilities(self.limit, predictors, self.link, self.family)


def allocate_results(dataset_count: int, spec: Spec, x_count: int, z_count: int) -> BatchFit:
    """Return a `BatchFit` of uninitialised arrays, for `store_fits` to fill."""
    cutpoint_count = spec.n_levels - 1
    scored_count = len(spec.scored)
    tau_count = sum(spec.score_counts)
    sd_shape = () if spec.has_lone_intercept else (spec.effect_count,)

    def allocate_array(*shape: int, dtype: type = float) -> np.ndarray:
        return np.empty((dataset_count, *shape), dtype)

    def allocate_coefficients() -> Extended[np.ndarray]:
        return Extended(
            thresholds=allocate_array(cutpoint_count),
            beta=allocate_array(x_count),
            gamma=allocate_array(cutpoint_count, z_count),
            zeta=allocate_array(spec.n_scale) if spec.n_scale else None,
            group_sd=allocate_array(*sd_shape) if spec.groupings else None,
            group_correlation=allocate_array(*sd_shape, *sd_shape) if spec.groupings and sd_shape else None,
        )

    se: CoefficientArrays = allocate_coefficients()
    if not spec.n_scale and not spec.groupings:
        se = Coefficients(thresholds=se.thresholds, beta=se.beta, gamma=se.gamma)

    def allocate_effects(*shape: int) -> GroupEffects[np.ndarray]:
        return GroupEffects(effect=allocate_array(*shape), se=allocate_array(*shape))

    groups: PredictedEffects[np.ndarray] | None = None
    if spec.has_lone_intercept:
        groups = allocate_effects(spec.groupings[0].group_count)
    elif spec.groupings:
        groups = tuple(allocate_effects(grouping.group_count, grouping.effect_count) for grouping in spec.groupings)
    return BatchFit(
        status=allocate_array(dtype=np.int32),
        loglik=allocate_array(),
        **allocate_coefficients()._asdict(),
        se=se,
        null_loglik=allocate_array(),
        iterations=allocate_array(dtype=np.int32),
        active=np.zeros((dataset_count, spec.n_levels), bool),
        thin=allocate_array(z_count, dtype=bool),
        trend=Trend(
            b=allocate_array(scored_count),
            tau=allocate_array(tau_count),
            se_b=allocate_array(scored_count),
            se_tau=allocate_array(tau_count),
        ),
        groups=groups,
        link=spec.link,
        family=spec.family,
    )


def concatenate_results(batches: list[BatchFit]) -> BatchFit:
    """Join the results of several batches of one model, in order."""
    if len(batches) == 1:
        return batches[0]
    array_names = [
        field.name for field in dataclasses.fields(BatchFit) if field.name not in ("link", "family", "_separated")
    ]
    arrays_by_batch = [{name: getattr(batch, name) for name in array_names} for batch in batches]
    arrays = jax.tree.map(lambda *values: np.concatenate(values), *arrays_by_batch)
    separated = []
    start = 0
    for batch in batches:
        separated += [(start + indices, limits) for indices, limits in batch._separated]
        start += len(batch)
    return BatchFit(**arrays, link=batches[0].link, family=batches[0].family, _separated=separated)


def _copy_coefficients(
    source: Coefficients | Extended, destination: CoefficientArrays, index: DatasetIndex, fill_value: float
) -> None:
    """Copy the coefficients of a chunk to the entries `index` of `destination`.

    A chunk may have more cutpoints than the batch, because of padding, or fewer, if its partition omits the highest
    levels. An omitted cutpoint gets `fill_value` as its threshold, and the slopes of the chunk's last cutpoint. If
    `fill_value` is NaN, as for standard errors, it is also the value of those slopes.
    """
    for name, values in destination._asdict().items():
        if name not in ("thresholds", "gamma") and values is not None:
            values[index] = getattr(source, name)
    cutpoint_count = destination.thresholds.shape[1]
    copied_count = min(cutpoint_count, source.thresholds.shape[1])
    destination.thresholds[index, :copied_count] = source.thresholds[:, :copied_count]
    destination.gamma[index, :copied_count] = source.gamma[:, :copied_count]
    if copied_count < cutpoint_count:
        destination.thresholds[index, copied_count:] = fill_value
        destination.gamma[index, copied_count:] = np.nan if np.isnan(fill_value) else source.gamma[:, -1:]


def store_fits(results: BatchFit, index: DatasetIndex, fits: Fit, is_fallback: bool) -> None:
    """Copy the `fits` of one chunk to the entries `index` of `results`. The fallback solver's replace earlier ones."""
    for name in ("status", "loglik", "null_loglik", "iterations", "thin"):
        getattr(results, name)[index] = getattr(fits, name)
    for name in ("trend", "groups"):
        for destination, source in zip(jax.tree.leaves(getattr(results, name)), jax.tree.leaves(getattr(fits, name))):
            destination[index] = source
    _copy_coefficients(get_estimates(fits), get_estimates(results), index, fill_value=np.inf)
    _copy_coefficients(fits.se, results.se, index, fill_value=np.nan)

    status = np.asarray(fits.status)
    has_failed = status > Status.SEPARATED
    if has_failed.any():
        results.thresholds[convert_to_indices(index)[has_failed]] = np.nan  # This includes the omitted cutpoints.
    if is_fallback or fits.active.any():  # Otherwise the initial zeros are correct.
        level_count = min(results.active.shape[1], fits.active.shape[1])
        results.active[index, :level_count] = fits.active[:, :level_count]
    if is_fallback:
        is_separated = status == Status.SEPARATED
        if is_separated.any():
            limits = jax.tree.map(lambda values: values[is_separated], fits.limit)
            results._separated.append((convert_to_indices(index)[is_separated], limits))
