"""`fit_batch`, and the validation of its arguments."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from ppojax.batch.arguments import reject_tracers
from ppojax.batch.execution import BatchRunner
from ppojax.batch.inputs import Batch, BatchArgument, find_highest_codes, read_batch
from ppojax.batch.partitions import partition_batch
from ppojax.batch.random_inputs import MAX_CODES_PER_ROW, add_random_terms
from ppojax.batch.results import BatchFit, allocate_results
from ppojax.core import (
    MAX_LEVELS,
    LevelsError,
    ModelOptions,
    Prior,
    RandomArgument,
    RowData,
    Scores,
    Spec,
    ThresholdStructure,
    check_model_size,
    check_rows_per_level,
    list_random_terms,
    read_censoring_kind,
    read_model_options,
    read_weight_kind,
)
from ppojax.runtime.progress import make_progress_bar

MAX_RESULT_VALUES = 1_000_000_000

_MAX_UNCHECKED_THRESHOLDS = 5_000_000  # An implausible level code is accepted if the result has no more values.


def fit_batch(
    y: BatchArgument,
    x: BatchArgument | None = None,
    z: BatchArgument | None = None,
    *,
    weights: BatchArgument | None = None,
    n_levels: int | None = None,
    scores: Scores | None = None,
    link: str = "logit",
    family: str = "cumulative",
    threshold_structure: ThresholdStructure = "flexible",
    method: str = "newton",
    offset: BatchArgument | None = None,
    domain: ArrayLike | None = None,
    prior: Prior | None = None,
    bias_reduction: bool = False,
    censored: BatchArgument | None = None,
    high: BatchArgument | None = None,
    s: BatchArgument | None = None,
    group: BatchArgument | None = None,
    n_groups: int | None = None,
    random: RandomArgument | None = None,
    quadrature_nodes: int | None = None,
    weight_kind: str = "frequency",
    dtype: str = "float64",
    progress: bool = True,
) -> BatchFit:
    """Fit ``link(P(Y <= k)) = thresholds[k] - x @ beta - z @ gamma[k] - offset`` to each of B data sets.

    A positive slope means higher Y. The work is divided among all CPU cores, or all local GPUs. A data set that cannot
    be fitted gets a status that says why and NaN estimates, and does not affect the others.

    Each argument with a leading axis of B may be a list of B arrays, whose lengths n may differ. If all data sets have
    the same length, any of these arguments except `y` may omit that axis, and is then shared by all data sets.

    Args:
        y: (B, n) level codes, which are whole numbers from 0 to K - 1.
        x: (B, n, p) predictors that have one slope for all cutpoints.
        z: (B, n, r) predictors whose slope varies by cutpoint.
        weights: (B, n) non-negative frequency weights. The default is 1.
        n_levels: K, the number of levels. The default is one more than the highest code in the batch.
        scores: Constrains the slopes of z to ``b + tau * score``. It is one (K-1,) vector for every column, a (K-1, r)
            array, or a list with a vector or None (a free slope per cutpoint) for each column. An entry of that list
            may be a (K-1, m) matrix, such as a spline in Y, which gives the column m values of tau.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: "cumulative" for the model above. "continuation_ratio" makes its left side ``link(P(Y = k | Y >= k))``,
            and "adjacent_category" makes it ``log(P(Y = k) / P(Y = k + 1))``. Those two need no order constraints.
        threshold_structure: "flexible", "equidistant", "symmetric", or a constant (K-1, m) basis that spans a column
            of ones. The thresholds, and the free slopes of each column of z, are then combinations of its columns.
        method: The optimiser: "newton", "bfgs" or "lbfgs".
        offset: (B, n) known terms of the linear predictor, on the scale of the link.
        domain: (points, r) values of z, besides those in the data, at which no probability may be negative.
        prior: Normal priors on the slopes, the same for every data set. The estimates are then posterior modes.
        bias_reduction: Whether to solve Firth's adjusted score equations, whose root is finite on separated data too.
        censored: (B, n) censoring directions: -1 where Y is at most y, 1 where it is at least y, and 0 where it is y.
        high: (B, n) level codes for interval censoring: Y is from y to `high`, inclusive. This is slower than
            `censored`, and allows fewer levels. In the continuation-ratio family, a row that is censored but not
            right-censored gives INVALID_DATA.
        s: (B, n, t) predictors of the log of the scale. The right-hand side above is divided by ``exp(s @ zeta)``.
        group: (B, n) group codes from 0. Each group has a normal random intercept.
        n_groups: The number of groups. The default is one more than the highest group code in the batch.
        random: In place of `group`, a `RandomEffects` for each grouping. That allows random slopes, and nested or
            crossed groupings.
        quadrature_nodes: The number of nodes for each random effect, or 1 for the Laplace approximation. By default, up
            to three effects of one grouping or of nested ones get as many nodes as accuracy needs, and others get 1.
        weight_kind: With random effects, "frequency" makes a weight count copies of a row within its groups, and
            "group" makes it count copies of its whole group of the first grouping. Positive weights that then differ
            within such a group give INVALID_DATA.
        dtype: "float64", or "float32" to fit well-conditioned data sets in single precision. The results are float64
            arrays in either case.
        progress: Whether to show a progress bar if the work takes more than a few seconds.

    Returns:
        A `BatchFit`, whose arrays have one entry per data set on the first axis.

    Raises:
        TypeError: If an argument is a JAX tracer. Use `ppojax.core.fit` under `jit`, `vmap` or `grad`.
        ValueError: If an argument has an invalid shape, dtype or option, or the model exceeds a size limit. Invalid
            values within a data set, such as NaN, give that data set the status INVALID_DATA instead.

    Examples:
        Two 2 x 2 tables, which share one design and have the odds ratios 9 and 1:

        >>> x = np.array([[0], [0], [1], [1]])
        >>> fits = fit_batch([[0, 1, 0, 1]] * 2, x, weights=[[3, 1, 1, 3], [2, 2, 2, 2]])
        >>> fits
        <BatchFit: 2 CONVERGED>
        >>> np.exp(fits.beta[:, 0]).round(6)
        array([9., 1.])
    """
    arguments: RowData[BatchArgument | None] = RowData(
        y=y, x=x, z=z, weights=weights, offset=offset, high=high, censored=censored, s=s
    )
    terms = list_random_terms(random, group, n_groups)
    reject_tracers(
        "fit_batch",
        "fit",
        **arguments.get_present_fields(),
        group=group,
        random=random,
        scores=scores,
        domain=domain,
        prior=prior,
    )
    if dtype not in ("float64", "float32"):
        raise ValueError(f"dtype must be 'float64' or 'float32'; got {dtype!r}")
    censoring = read_censoring_kind(censored, high)
    weights_count_groups = read_weight_kind(weight_kind, weights, terms or None)

    is_level_count_inferred = n_levels is None
    with jax.enable_x64():  # The arguments may be float64 arrays on an accelerator.
        batch, groupings = add_random_terms(read_batch(arguments), terms)
        highest_codes = None
        if n_levels is None:
            highest_codes = _find_highest_level_codes(batch)
            n_levels = _infer_level_count(highest_codes)
        elif batch.is_ragged:  # Its short data sets may need fewer levels; see `partition_batch`.
            highest_codes = _find_highest_level_codes(batch)

    spec = Spec(
        n_levels=n_levels,
        link=link,
        family=family,
        method=method,
        bias_reduction=bias_reduction,
        censoring=censoring,
        n_scale=0 if batch.rows.s is None else batch.rows.s.column_shape[0],
        groupings=groupings,
        quadrature_nodes=quadrature_nodes,
        weights_count_groups=weights_count_groups,
    )
    with _explain_levels_error(spec.n_levels, is_level_count_inferred):
        options = read_model_options(spec, batch.x_count, batch.z_count, scores, domain, prior, threshold_structure)
        _check_model_limits(batch, options, has_weights=weights is not None)
    _check_result_size(batch, spec.n_levels, is_level_count_inferred)

    results = allocate_results(batch.dataset_count, options.spec, batch.x_count, batch.z_count)
    with make_progress_bar(batch.dataset_count, "fit", progress) as progress_bar:
        runner = BatchRunner(
            batch=batch, options=options, dtype=dtype, results=results, report_progress=progress_bar.update
        )
        runner.fit_partitions(partition_batch(batch, options.spec, highest_codes))
    return results


def _find_highest_level_codes(batch: Batch) -> np.ndarray:
    """Return `find_highest_codes` of y, or of the upper ends of its intervals."""
    return find_highest_codes(batch.rows.y if batch.rows.high is None else batch.rows.high)


def _infer_level_count(highest_codes: np.ndarray) -> int:
    highest_code = highest_codes.max()
    if highest_code >= MAX_LEVELS:
        raise ValueError(f"y holds the code {highest_code:g}; codes run from 0 to K - 1. Recode y, or give n_levels")
    return max(2, int(highest_code) + 1)


@contextlib.contextmanager
def _explain_levels_error(n_levels: int, is_level_count_inferred: bool) -> Iterator[None]:
    """Add a note to a `LevelsError` if the number of levels came from the data, where one wrong code can inflate it."""
    try:
        yield
    except LevelsError as error:
        if is_level_count_inferred:
            error.add_note(f"The highest code in y implies {n_levels:,} levels; if it is a data error, give n_levels.")
        raise


def _check_model_limits(batch: Batch, options: ModelOptions, has_weights: bool) -> None:
    """Apply the core's size limits to the longest data set."""
    spec = options.spec
    row_count = batch.max_row_count
    check_model_size(spec, row_count, batch.x_count, batch.z_count, row_count + len(options.domain))
    if not has_weights:  # With weights, the row count says nothing about the sample size.
        check_rows_per_level(spec, batch.z_count, row_count, spec.n_levels)


def _check_result_size(batch: Batch, n_levels: int, is_level_count_inferred: bool) -> None:
    """Raise ValueError if the results would be too large, or would be large only because of an implausible code."""
    is_implausible = is_level_count_inferred and n_levels > MAX_CODES_PER_ROW * batch.max_row_count
    if is_implausible and batch.dataset_count * n_levels > _MAX_UNCHECKED_THRESHOLDS:
        raise ValueError(
            f"y holds the code {n_levels - 1}, which implies far more levels than its {batch.max_row_count:,} rows. "
            "Give n_levels: a data set with a higher code then gets the status INVALID_DATA"
        )
    estimates_per_dataset = n_levels * (1 + batch.z_count) + batch.x_count
    if batch.dataset_count * estimates_per_dataset > MAX_RESULT_VALUES:
        raise ValueError(
            f"{batch.dataset_count:,} data sets of {n_levels:,} levels would give more than {MAX_RESULT_VALUES:,} "
            "estimates; check the codes in y, or split the batch"
        )
