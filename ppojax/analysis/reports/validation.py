"""Indexes of predictive accuracy and a calibration curve, corrected for optimism by the bootstrap (Efron 1983).

The optimism of an index is how much better a refit scores on its own resample than on the original sample.
"""

import dataclasses
import operator

import jax
import numpy as np
import pandas as pd
from scipy import special

from ppojax.analysis.argument_types import LevelValues
from ppojax.analysis.data.labels import describe_event_above
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands.expectations import find_level_indices
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.inference.bootstrap import Resampling, refit_with_weights
from ppojax.analysis.reports.marginal import estimate_marginal
from ppojax.analysis.reports.ranks import compute_somers_dxy
from ppojax.batch.dataset import Dataset
from ppojax.batch.fitting import fit_batch
from ppojax.batch.links import evaluate_link_tails
from ppojax.batch.results import BatchFit
from ppojax.core import Limit, RowData, Status, compute_linear_predictor, cumulative_probabilities
from ppojax.runtime.numpy_backend import run_on_numpy

_INDEX_NAMES = ["dxy", "r2", "slope", "brier"]
_MAX_PREDICTION_COUNT = 50_000_000  # refits times distinct rows
_MIN_PROBABILITY = 1e-15  # keeps log odds finite
_MIN_USABLE_FRACTION = 0.9  # of the refits

# The calibration curve.
_GRID_SIZE = 50
_GRID_QUANTILES = (0.01, 0.99)  # of the predictions, at the ends of the grid
_BIN_COUNT = 400
_BANDWIDTH_IN_SDS = 0.5  # of the predictions
_MIN_BANDWIDTH = 1e-12
_SLOPE_RIDGE = 1e-3  # makes the local line horizontal where the predictions have only one value


@dataclasses.dataclass(frozen=True, repr=False)
class Validation:
    """The result of `Model.validate`. `plots.calibration` draws its curves.

    Attributes:
        indexes: A table with the rows `dxy` (Somers' rank correlation between Y and the linear predictor), `r2`
            (Nagelkerke's), `slope` (of Y on the linear predictor; under 1 means overfitting) and `brier` (the mean
            squared error of the probability of `event`). Its columns are `apparent` (on the fitted data), `optimism`,
            `corrected` (apparent minus optimism) and `mc_se` (the Monte Carlo error of the optimism). With varying
            slopes or a scale, the linear predictor is that of `event`, and `slope` is that of `event` alone. `r2` then
            measures that one predictor, so it is below the model's own. With random effects, the predictions are
            those for a new group, and the linear predictor is the log odds of `event`, averaged over the effects.
            With censoring, `dxy` compares the rows whose ranges do not overlap. A row whose range leaves `event`
            undecided counts by the probability of `event` given that range, from the fit of Y on the predictor.
        calibration: A table of 50 points, with the columns `predicted` (a probability of `event`), and `apparent` and
            `corrected`: the observed proportion at that prediction, by a local linear smoother.
        event: The event of the Brier score and the calibration curve, as text.
        replicates: The number of refits that had finite estimates and were used.
    """

    indexes: pd.DataFrame
    calibration: pd.DataFrame
    event: str
    replicates: int

    def __repr__(self) -> str:
        return f"{self.replicates:,} bootstrap refits; the Brier score is of {self.event}\n{self.indexes.round(4)}"


@dataclasses.dataclass(frozen=True)
class _CalibrationSmoother:
    """Local linear regression of an event on its predicted probability, with a Gaussian kernel."""

    grid: np.ndarray  # the predicted probabilities at which the curve is evaluated
    bandwidth: float

    @staticmethod
    def from_predictions(probabilities: np.ndarray, weights: np.ndarray) -> _CalibrationSmoother:
        low, high = np.quantile(probabilities, _GRID_QUANTILES, weights=weights, method="inverted_cdf")
        sd = float(np.sqrt(np.cov(probabilities, aweights=weights, ddof=0)))
        return _CalibrationSmoother(
            grid=np.linspace(low, high, _GRID_SIZE), bandwidth=_BANDWIDTH_IN_SDS * sd + _MIN_BANDWIDTH
        )

    def _assign_bins(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the index of each prediction's bin. The grid covers the middle half of the bins."""
        grid_width = self.grid[-1] - self.grid[0]
        relative_positions = (probabilities - self.grid[0]) / (grid_width or 1)
        return (relative_positions * _BIN_COUNT / 2 + _BIN_COUNT / 4).astype(int).clip(0, _BIN_COUNT)

    def compute_curve(self, probabilities: np.ndarray, events: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the smoothed proportion of events at each point of the grid. The rows are binned first, for speed."""
        bins = self._assign_bins(probabilities)
        bin_weights = np.bincount(bins, weights)
        is_occupied = bin_weights > 0
        bin_weights = bin_weights[is_occupied]
        bin_means = np.bincount(bins, weights * probabilities)[is_occupied] / bin_weights
        bin_event_weights = np.bincount(bins, events * weights)[is_occupied]

        distances = (bin_means - self.grid[:, None]) / self.bandwidth
        squared_distances = distances**2
        # Subtracting the minimum rescales each point's kernel, so that it cannot underflow to 0 at every bin.
        kernel = np.exp(-(squared_distances - squared_distances.min(1, keepdims=True)) / 2)

        # The intercept from the 2 x 2 normal equations of weighted least squares, in the usual notation.
        s0 = kernel @ bin_weights
        s1 = (kernel * distances) @ bin_weights
        s2 = (kernel * squared_distances) @ bin_weights + _SLOPE_RIDGE * s0
        t0 = kernel @ bin_event_weights
        t1 = (kernel * distances) @ bin_event_weights
        return (s2 * t0 - s1 * t1) / (s0 * s2 - s1 * s1)


@dataclasses.dataclass(frozen=True)
class _Predictions:
    """The predictions of several fits for the same rows, and the outcomes of those rows."""

    predictors: np.ndarray  # (fits, rows): the linear predictor at the cutpoint of the event
    probabilities: np.ndarray  # (fits, rows), of the event
    dataset: Dataset  # of these rows
    cutpoint: int  # the event is that Y is above it
    sample: Sample  # for the form of the model
    event_link: str | None  # maps the predictor to the event; None if that predictor determines the whole distribution

    def _fit_outcomes(self, x: np.ndarray | None, weights: np.ndarray, family: str) -> BatchFit:
        """Return a fit of Y on the (fits, rows, columns) `x` for each row of `weights`, in the form of the model."""
        sample = self.sample
        rows = self.dataset.argument_rows
        return fit_batch(
            np.broadcast_to(rows.y, weights.shape),
            x,
            weights=weights,
            high=rows.high,
            censored=rows.censored,
            n_levels=len(sample.levels),
            link=sample.link,
            family=family,
            threshold_structure=sample.threshold_structure if family == sample.family else "flexible",
        )

    def _compute_events(self, recalibration: BatchFit, weights: np.ndarray) -> np.ndarray:
        """Return the (fits, rows) indicators of the event, or its probability where censoring leaves it undecided."""
        rows = self.dataset.rows
        events = np.tile((rows.y > self.cutpoint).astype(float), (len(weights), 1))
        if rows.high is None:
            return events
        if not self.sample.is_cumulative:
            recalibration = self._fit_outcomes(-self.predictors[..., None], weights, "cumulative")
        is_undecided = (rows.y <= self.cutpoint) & (rows.high > self.cutpoint)
        thresholds = np.pad(recalibration.thresholds, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        shifts = recalibration.beta * self.predictors[:, is_undecided]

        def compute_survival(codes: np.ndarray | list[int]) -> np.ndarray:
            """Return P(Y >= code) for the undecided rows."""
            return evaluate_link_tails(thresholds[:, codes] + shifts, self.sample.link)[1]

        above_range = compute_survival(rows.high[is_undecided] + 1)
        range_probabilities = compute_survival(rows.y[is_undecided]) - above_range
        event_probabilities = compute_survival([self.cutpoint + 1]) - above_range
        events[:, is_undecided] = np.nan_to_num(event_probabilities / range_probabilities.clip(_MIN_PROBABILITY))
        return events.clip(0, 1)

    def _fit_event_slopes(self, events: np.ndarray, weights: np.ndarray, link: str) -> np.ndarray:
        """Return the (fits, 1) slopes of the event alone on the predictors. Each row is split between both outcomes."""
        split_weights = np.hstack([weights * (1 - events), weights * events])
        outcomes = np.repeat([0, 1], weights.shape[1])
        is_used = split_weights.any(0)
        used_weights = split_weights[:, is_used]
        x = -np.tile(self.predictors, 2)[:, is_used, None]
        y = np.broadcast_to(outcomes[is_used], used_weights.shape)
        return fit_batch(y, x, weights=used_weights, n_levels=2, link=link).beta

    def compute_scores(self, weights: np.ndarray, smoother: _CalibrationSmoother) -> np.ndarray:
        """Score each fit with its own row of `weights`. The columns are `_INDEX_NAMES`, then the calibration curve."""
        rows = self.dataset.rows
        sizes = weights.sum(1)
        recalibration = self._fit_outcomes(-self.predictors[..., None], weights, self.sample.family)
        null_loglik = recalibration.null_loglik
        if np.isnan(null_loglik).any():  # the solver reports it only where it has a closed form
            null_loglik = self._fit_outcomes(None, weights, self.sample.family).loglik
        cox_snell_r2 = -np.expm1(2 * (null_loglik - recalibration.loglik) / sizes)
        max_r2 = -np.expm1(2 * null_loglik / sizes)

        events = self._compute_events(recalibration, weights)
        squared_errors = events * (1 - self.probabilities) ** 2 + (1 - events) * self.probabilities**2
        brier_scores = (weights * squared_errors).sum(1) / sizes
        slopes = recalibration.beta
        if self.event_link is not None:
            slopes = self._fit_event_slopes(events, weights, self.event_link)
        dxy = []
        curves = []
        for index, row_weights in enumerate(weights):
            dxy.append(compute_somers_dxy(-self.predictors[index], rows.y, row_weights, rows.high))
            curves.append(smoother.compute_curve(self.probabilities[index], events[index], row_weights))
        return np.column_stack([dxy, cox_snell_r2 / max_r2, slopes, brier_scores, curves])


def _find_event_cutpoint(sample: Sample, level: LevelValues) -> int:
    """Return the cutpoint under `level`, or by default under the median."""
    if level is None:
        return estimate_marginal(sample).median_cutpoint
    cutpoint = int(find_level_indices(sample.levels, level, True)[0]) - 1
    if not sample.observed_cutpoints[0] <= cutpoint <= sample.observed_cutpoints[-1]:
        raise ValueError(f"level must have observations both below it and at or above it; got {level!r}")
    return cutpoint


def _find_usable_fits(fits: BatchFit, cutpoint: int) -> np.ndarray:
    """Return the indices of the fits with finite slopes and a finite threshold at `cutpoint`."""
    has_finite_slopes = fits.status <= Status.BOUNDARY
    if fits.family != "cumulative":  # a resample that lacks a level is then SEPARATED, in the thresholds alone
        slopes = np.column_stack([fits.beta, fits.gamma[:, cutpoint], *([] if fits.zeta is None else [fits.zeta])])
        has_finite_slopes = np.isfinite(slopes).all(1)
    usable_indices = np.flatnonzero(has_finite_slopes & np.isfinite(fits.thresholds[:, cutpoint]))
    if len(usable_indices) < _MIN_USABLE_FRACTION * len(fits):
        raise ValueError(
            f"too many refits have no finite estimate ({fits!r}); merge rare groups or levels, or use a prior"
        )
    return usable_indices


def _compute_exceedances(
    fits: BatchFit, index: int, rows: RowData[np.ndarray], effect_design: np.ndarray | None, cutpoint: int
) -> np.ndarray:
    """Return each row's probability of Y above `cutpoint` from the fit at `index`, averaged over any random effects."""
    limit = jax.tree.map(operator.itemgetter(index), fits.limit)
    if fits.family == "cumulative":  # no other cutpoint matters
        limit = Limit(
            *(part._replace(thresholds=part.thresholds[[cutpoint]], gamma=part.gamma[[cutpoint]]) for part in limit)
        )
        cutpoint = 0
    upper_tails = run_on_numpy(cumulative_probabilities)(
        limit,
        rows.x,
        rows.z,
        s=rows.s,
        offset=rows.offset,
        effect_design=effect_design,
        link=fits.link,
        family=fits.family,
        upper_tail=True,
    )
    return np.asarray(upper_tails)[:, cutpoint]


def _predict_rows(
    fitted_model: FittedModel, fits: BatchFit, fit_indices: np.ndarray, row_indices: np.ndarray, cutpoint: int
) -> _Predictions:
    sample = fitted_model.sample
    dataset = fitted_model.specification.dataset
    rows = dataset.rows.map_fields(lambda values: values[row_indices])
    predictors = np.empty((len(fit_indices), len(rows.y)))
    for position, index in enumerate(fit_indices):
        predictors[position] = compute_linear_predictor(
            fits.thresholds[index, cutpoint], fits.beta[index], fits.gamma[index, cutpoint], rows.x, rows.z, rows.offset
        )
    if rows.s is not None and fits.zeta is not None:
        predictors /= np.exp(fits.zeta[fit_indices] @ rows.s.T)

    is_parallel = rows.z.shape[1] == 0 and rows.s is None and not sample.groupings
    event_link = None if is_parallel else sample.link
    if sample.is_cumulative and not sample.groupings:  # only one cutpoint matters, even if a refit's other curves cross
        _, probabilities = evaluate_link_tails(predictors, sample.link)
    else:
        effect_design = None if sample.effect_design is None else sample.effect_design[row_indices]
        probabilities = np.array(
            [_compute_exceedances(fits, index, rows, effect_design, cutpoint) for index in fit_indices]
        )
        if not is_parallel:  # the predictor at the cutpoint does not determine the event, so use the event's log odds
            predictors = -special.logit(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
            event_link = "logit"
    return _Predictions(
        predictors=predictors,
        probabilities=probabilities,
        dataset=dataclasses.replace(dataset, rows=rows),
        cutpoint=cutpoint,
        sample=sample,
        event_link=event_link,
    )


def _correct_optimism(training_scores: np.ndarray, test_scores: np.ndarray) -> pd.DataFrame:
    """Return a row for each score. The first row of the arguments is the original fit, and the others are refits."""
    apparent_scores = test_scores[0]
    differences = (training_scores - test_scores)[1:]
    optimism = np.nanmean(differences, axis=0)
    return pd.DataFrame(
        {
            "apparent": apparent_scores,
            "optimism": optimism,
            "corrected": apparent_scores - optimism,
            "mc_se": np.nanstd(differences, axis=0) / np.sqrt(len(differences)),
        }
    )


def validate_model(
    fitted_model: FittedModel, replicates: int, seed: int, level: LevelValues, clusters: np.ndarray | None
) -> Validation:
    """Return the result of `Model.validate`."""
    sample = fitted_model.sample
    if not fitted_model.specification.terms:
        raise ValueError("validation needs finite slopes, and the model has no terms")
    if fitted_model.fit.status > Status.BOUNDARY:
        raise ValueError(f"validation needs finite slopes, and the status is {fitted_model.fit.status.name}")
    cutpoint = _find_event_cutpoint(sample, level)
    resampling = Resampling.from_fit(fitted_model, replicates, seed, clusters)
    row_indices = resampling.row_indices
    if replicates * len(row_indices) > _MAX_PREDICTION_COUNT:
        raise ValueError(
            f"replicates times distinct rows may be at most {_MAX_PREDICTION_COUNT:,}; "
            f"got {replicates:,} replicates and {len(row_indices):,} rows"
        )

    # The first fit of the batch is that of the original sample.
    sample_weights = resampling.cell_weights
    weights = np.vstack([sample_weights, *resampling.generate_weights()])
    fits = refit_with_weights(fitted_model, row_indices, weights)
    usable_indices = _find_usable_fits(fits, cutpoint)
    predictions = _predict_rows(fitted_model, fits, usable_indices, row_indices, cutpoint)

    smoother = _CalibrationSmoother.from_predictions(predictions.probabilities[0], sample_weights)
    training_scores = predictions.compute_scores(weights[usable_indices], smoother)
    test_scores = predictions.compute_scores(np.tile(sample_weights, (len(usable_indices), 1)), smoother)
    scores = _correct_optimism(training_scores, test_scores)

    calibration = scores[len(_INDEX_NAMES) :][["apparent", "corrected"]].clip(0, 1).reset_index(drop=True)
    calibration.insert(0, "predicted", smoother.grid)
    return Validation(
        indexes=scores[: len(_INDEX_NAMES)].set_axis(_INDEX_NAMES),
        calibration=calibration,
        event=describe_event_above(sample, cutpoint),
        replicates=len(usable_indices) - 1,
    )
