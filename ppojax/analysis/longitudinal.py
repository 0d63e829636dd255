"""`Markov`: what a first-order Markov model of a longitudinal ordinal outcome implies over time."""

import dataclasses

import jax
import numpy as np
import pandas as pd

from ppojax.analysis.argument_types import LevelValues, TableLike
from ppojax.analysis.data.columns import convert_to_numbers, read_column
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.groups import NO_GROUP
from ppojax.analysis.data.normalization import find_name
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.estimands import expectations
from ppojax.analysis.estimands.distributions import build_row_arrays, make_crossing_error
from ppojax.analysis.estimands.estimation import Estimand, build_estimand_table
from ppojax.analysis.estimands.named_effects import NamedEffects, label_random_effects
from ppojax.analysis.estimands.settings import Settings, read_labels, read_settings
from ppojax.analysis.fitted_model import FittedModel
from ppojax.analysis.occupancy import OccupancyDistributions, TransitionGrid, differentiate_occupancy
from ppojax.analysis.results_base import ResultsBase

_MAX_STEP_COUNT = 10_000
_STEP_TOLERANCE = 1e-9  # in steps; keeps rounding error from dropping the last time
_MIN_GAP_STEPS = 1.5  # observed times that are further apart than this have an unobserved time between them


def _read_fitted_column(sample: Sample, name: str) -> pd.Series:
    return read_column(sample.source_frame, name)[sample.fitted_row_mask]


@dataclasses.dataclass(frozen=True)
class Markov:
    """State occupancy over time, from a model that was fitted to the rows of `ppojax.transitions`.

    The model gives the distribution of the state at each visit, given the previous state. Multiplying those transition
    matrices gives the probability of each state at each time. Results are averaged over the initial states and the
    covariates of the subjects who have a row at the first time. The times must be multiples of one step.

    A subject keeps the same random effects at every time. The occupancy is averaged over their distribution, which is
    assumed not to depend on the initial state, except for the groups that `at` names.

    Attributes:
        fit: A `Model` with any covariance, a `Posterior` or a `Pooled`.
        subject: The name of the column that identifies the subjects.
        time: The name of the numeric column of the times.
        absorbing: The state or states that are never left, as values of Y.
        previous: The name of the predictor that holds the previous state.

    Raises:
        ValueError: If `previous` is not a predictor of the model, or if the observed previous states are not exactly
            the states that are not `absorbing`.

    Examples:
        >>> import ppojax
        >>> states = [0, 0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0, 0]  # six subjects, on three days each
        >>> diary = {"id": np.repeat(range(6), 3), "day": [0, 1, 2] * 6, "y": states}
        >>> model = ppojax.fit("y ~ previous", ppojax.transitions(diary, "id", "day", "y"))
        >>> chain = ppojax.Markov(model, "id", "day")
        >>> chain.occupancy(states=1)[["day", "level", "estimate", "se"]].round(3)
           day  level  estimate     se
        0    1      1       0.5  0.152
        1    2      1       0.5  0.183
    """

    fit: ResultsBase
    subject: str
    time: str
    absorbing: LevelValues = ()
    previous: str = "previous"

    def __post_init__(self) -> None:
        sample = self.fit.specification.sample
        predictors = sample.design.predictor_frame
        object.__setattr__(self, "time", find_name(self.time, predictors))
        object.__setattr__(self, "previous", find_name(self.previous, predictors))
        if self.previous not in predictors:
            raise ValueError(f"the model has no predictor {self.previous!r}, for the previous state; see transitions()")

        previous_states = set(predictors[self.previous])
        transient_states = sample.levels[self._find_transient_codes(sample)]
        invalid_states = previous_states - set(transient_states)
        if invalid_states:
            raise ValueError(
                f"the states {format_values(invalid_states)} occur in {self.previous!r}, "
                "but are absorbing or are not levels of Y"
            )
        unobserved_states = [state for state in transient_states if state not in previous_states]
        if unobserved_states:
            raise ValueError(
                f"no transition starts from {format_values(unobserved_states)}; "
                "if a state is never left, give it as absorbing="
            )

    def _find_transient_codes(self, sample: Sample) -> np.ndarray:
        """Return the indices of the levels that are not absorbing."""
        codes = np.arange(len(sample.levels))
        if not np.size(self.absorbing):
            return codes
        return np.setdiff1d(codes, expectations.find_level_indices(sample.levels, self.absorbing, False))

    def _encode_previous_states(self, sample: Sample) -> np.ndarray:
        """Return the index among the levels of each row's previous state."""
        return pd.Index(sample.levels).get_indexer(np.asarray(sample.design.predictor_frame[self.previous]))

    def _check_schedule(self, sample: Sample, row_times: np.ndarray, step: float) -> None:
        """Check that no transition skips a time without rows, since the recursion would take a step there.

        Raises:
            ValueError: If every row after a gap has the subject's last state before the gap as its previous state.
        """
        rows = pd.DataFrame(
            {
                "subject": _read_fitted_column(sample, self.subject).to_numpy(),
                "time": row_times,
                "state": sample.rows.y,
                "previous": self._encode_previous_states(sample),
            }
        ).sort_values("time")
        last_observed_states = rows.groupby("subject").state.shift()
        observed_times = np.unique(row_times)
        times_after_gaps = observed_times[1:][np.diff(observed_times) > _MIN_GAP_STEPS * step]
        for time in times_after_gaps:
            is_after_gap = (rows.time == time) & last_observed_states.notna()
            is_continuation = rows.previous == last_observed_states
            if is_after_gap.sum() > 1 and is_continuation[is_after_gap].all():
                raise ValueError(
                    f"the transitions to {self.time} {time:g} span more than one step of {step:g}; "
                    "for an unequal schedule, use the visit number as the time"
                )

    def _build_time_grid(self, sample: Sample, until: float | None) -> tuple[np.ndarray, float]:
        """Return the equally spaced times from the first observed one to `until` or the last, and their step."""
        row_times = convert_to_numbers(_read_fitted_column(sample, self.time))
        if row_times is None or len(np.unique(row_times)) < 2:
            raise ValueError(f"the time, {self.time!r}, must hold numbers, with transitions at two or more of them")
        observed_times = np.unique(row_times)
        first_time = observed_times[0]
        step = np.diff(observed_times).min()
        step_numbers = (observed_times - first_time) / step
        if not np.allclose(step_numbers, np.round(step_numbers)):
            raise ValueError(f"the times in {self.time!r} are not multiples of one step; number the visits")
        self._check_schedule(sample, row_times, step)

        if until is not None and not first_time <= until <= first_time + _MAX_STEP_COUNT * step:
            raise ValueError(
                f"until must be from the first time, {first_time}, to {_MAX_STEP_COUNT:,} steps after it; got {until!r}"
            )
        last_time = observed_times[-1] if until is None else until
        step_count = int((last_time - first_time) / step + _STEP_TOLERANCE)
        return first_time + step * np.arange(1 + step_count), step

    def _check_labels(self, sample: Sample, labels: pd.DataFrame) -> None:
        """Raise ValueError unless every predictor and group is known at every time, given the settings `labels`."""
        if self.time in labels:
            raise ValueError(f"at cannot set {self.time!r}, which runs from the first time to until=")
        covariates = sample.design.predictor_frame.drop(columns=[self.time, self.previous, *labels], errors="ignore")
        subjects = _read_fitted_column(sample, self.subject).to_numpy()
        max_value_counts = covariates.groupby(subjects).nunique().max()
        time_dependent_names = [name for name, value_count in max_value_counts.items() if value_count > 1]
        if time_dependent_names:
            raise ValueError(
                f"{format_values(time_dependent_names)} changes within subjects; "
                f"set it in at, or write it as a function of {self.time!r}"
            )
        for groups, code in zip(sample.groupings, sample.find_group_codes(labels)[0]):
            if code == NO_GROUP and pd.Series(groups.codes).groupby(subjects).nunique().max() > 1:
                raise ValueError(
                    f"the grouping {groups.name!r} changes within subjects, so the sequence of a subject's random "
                    "effects is unknown; name one of its groups in at"
                )

    def _build_settings(self, sample: Sample, labels: pd.DataFrame, times: np.ndarray) -> Settings:
        """Return a setting for each row of `labels`, time and transient previous state, in that order.

        Each averages over the subject profiles: the distinct covariates and initial states at the first time.
        """
        transient_states = sample.levels[self._find_transient_codes(sample)]
        # The placeholder column keeps the rows of a table that has no other columns through the cross join.
        table = labels.drop(columns=self.previous, errors="ignore").assign(_=0)
        table = table.merge(pd.DataFrame({self.time: times}), how="cross")
        table = table.merge(pd.DataFrame({self.previous: transient_states}), how="cross")
        table = table.filter(list(sample.design.predictor_frame))

        is_first_time = _read_fitted_column(sample, self.time).to_numpy() == times[0]
        initial_sample = sample.replace_rows(weights=np.where(is_first_time, sample.rows.weights, 0))
        return read_settings(initial_sample, table, strata=self._encode_previous_states(sample))

    def _find_initial_codes(self, sample: Sample, labels: pd.DataFrame, settings: Settings) -> np.ndarray:
        """Return the (rows of at, profiles) initial states: those that `labels` sets, or else the observed ones."""
        profile_count = settings.offset.shape[1]
        if self.previous in labels:
            codes = expectations.find_level_indices(sample.levels, labels[self.previous].to_numpy(), False)
            return np.tile(codes[:, None], (1, profile_count))
        assert settings.sample_row_indices is not None
        profile_indices, first_rows = np.unique(settings.sample_row_indices, return_index=True)
        profile_rows = first_rows[profile_indices >= 0]  # the rows at later times have the index -1
        return np.tile(self._encode_previous_states(sample)[profile_rows], (len(labels), 1))

    def _build_grid(
        self, fitted_model: FittedModel, labels: pd.DataFrame, settings: Settings, time_count: int
    ) -> TransitionGrid:
        sample = fitted_model.sample
        transient_codes = self._find_transient_codes(sample)
        profile_count = settings.offset.shape[1]
        shape = (len(labels), time_count, len(transient_codes), profile_count)
        rows = build_row_arrays(fitted_model, settings)
        one_hot_codes = np.eye(len(sample.levels))
        return TransitionGrid(
            rows=jax.tree.map(lambda values: values.reshape(*shape, *values.shape[2:]), rows),
            initial_probabilities=one_hot_codes[self._find_initial_codes(sample, labels, settings)],
            transient_indicators=one_hot_codes[transient_codes],
        )

    def _compute_distributions(
        self, fitted_model: FittedModel, at: TableLike, until: float | None, average_over_time: bool
    ) -> OccupancyDistributions:
        """Return the distribution over the states for each row of `at`: at each time, or averaged over the times."""
        sample = fitted_model.sample
        result = fitted_model.fit.result
        times, _ = self._build_time_grid(sample, until)
        labels = read_labels(sample, at)
        self._check_labels(sample, labels)
        settings = self._build_settings(sample, labels, times)
        grid = self._build_grid(fitted_model, labels, settings, len(times))

        proportions = settings.row_proportions[: len(labels)]  # of the profiles, and equal in every setting
        named_effects = NamedEffects.from_table(fitted_model, labels)
        profile_occupancy, jacobian, rule = differentiate_occupancy(fitted_model, grid, proportions[0], named_effects)
        has_crossing = np.isnan(profile_occupancy).any(axis=(0, 2, 3))
        if has_crossing.any() and not np.isnan(float(result.loglik)):
            raise make_crossing_error(f"{self.time} = {times[has_crossing][0]}")

        time_weights = np.full((1, len(times)), 1 / len(times)) if average_over_time else np.eye(len(times))

        def apply_time_weights(values: np.ndarray) -> np.ndarray:
            return np.einsum("at...,wt->aw...", values, time_weights)

        profile_probabilities = apply_time_weights(profile_occupancy)
        probabilities = np.einsum("awnk,n->awk", profile_probabilities, proportions[0]).reshape(-1, len(sample.levels))
        label_indices, weighting_indices = np.divmod(np.arange(len(probabilities)), len(time_weights))
        output_labels = (
            label_random_effects(sample.groupings, labels, named_effects).iloc[label_indices].reset_index(drop=True)
        )
        if not average_over_time:
            output_labels[self.time] = times[weighting_indices]
        return OccupancyDistributions(
            fitted_model=fitted_model,
            settings=settings,
            labels=output_labels,
            reference_indices=weighting_indices,  # the first row of at, at the same time
            probabilities=probabilities,
            zero_fractions=0 * probabilities,
            row_arrays=grid,
            row_proportions=proportions,
            named_effects=None if named_effects is None else named_effects.select_settings(label_indices),
            time_weights=time_weights,
            profile_probabilities=profile_probabilities,
            jacobian=jax.tree.map(apply_time_weights, jacobian),
            rule=rule,
        )

    def occupancy(
        self,
        at: TableLike = None,
        states: LevelValues = None,
        *,
        until: float | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the probability of being in each state at each time. `plots.occupancy` draws the result.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. A value of `previous` sets the
                initial state. The predictors that it omits are averaged over the subjects at the first time.
            states: One value of Y or several. By default, all.
            until: The last time, in the units of `time`. By default, the last observed one.
            difference: Whether to report each later setting minus the first, at the same time.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each setting, time and state. The columns are those of `at`, the time, `level` (the state),
            `estimate`, `se`, `lower`, `upper`, `p` (only for a difference; `p_below` and `p_above` for a
            `Posterior`), and `note` (only if a value is NaN).

        Raises:
            ValueError: If the times are not equally spaced, `until` is out of range, `at` sets the time or omits a
                covariate or a grouping that changes within subjects, the cumulative curves cross at some time, or the
                average over the random effects exceeds its size limit.
        """
        indicators = expectations.build_event_indicators(self.fit.levels, states, "at")
        measure = "risk_difference" if difference else "risk"

        def build_estimand(fitted_model: FittedModel) -> Estimand:
            distributions = self._compute_distributions(fitted_model, at, until, average_over_time=False)
            return expectations.build_measure_estimand(distributions, measure, *indicators)

        return build_estimand_table(self.fit.covariance, build_estimand, confidence)

    def time_in(
        self,
        states: LevelValues,
        at: TableLike = None,
        *,
        until: float | None = None,
        difference: bool = False,
        confidence: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the mean time spent in any of some states. Each visit counts for one step of time.

        Args:
            states: One value of Y or several.
            at: A table or a dict of predictor values, with a setting in each row. A value of `previous` sets the
                initial state. The predictors that it omits are averaged over the subjects at the first time.
            until: The last time, in the units of `time`. By default, the last observed one.
            difference: Whether to report each later setting minus the first.
            confidence: The coverage of the intervals, between 0 and 1.

        Returns:
            A row for each setting, in the units of `time`. The columns are those of `at`, `estimate`, `se`, `lower`,
            `upper`, `p` (only for a difference; `p_below` and `p_above` for a `Posterior`), and `note` (only if a
            value is NaN).

        Raises:
            ValueError: As for `occupancy`, or if a state is not a level of Y.
        """
        levels = self.fit.levels
        times, step = self._build_time_grid(self.fit.specification.sample, until)
        # The mean time is the total time multiplied by the states' probability, averaged over the times.
        level_values = np.zeros(len(levels))
        level_values[expectations.find_level_indices(levels, states, False)] = len(times) * step
        level_weights = expectations.build_constant_values(level_values)
        measure = "mean_difference" if difference else "mean"

        def build_estimand(fitted_model: FittedModel) -> Estimand:
            distributions = self._compute_distributions(fitted_model, at, until, average_over_time=True)
            return expectations.build_measure_estimand(distributions, measure, *level_weights)

        return build_estimand_table(self.fit.covariance, build_estimand, confidence)
