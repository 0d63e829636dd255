"""`Posterior`, the result of `Model.posterior`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ppojax.analysis.argument_types import TableLike
from ppojax.analysis.arviz_export import export_to_arviz
from ppojax.analysis.data.grids import read_table_or_grid
from ppojax.analysis.estimands.draw_predictions import predict_posterior_probabilities
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.parameters import list_scale_parameters
from ppojax.analysis.reports.posterior_summary import build_diagnostic_table, build_posterior_summary
from ppojax.analysis.reports.summary import Summary
from ppojax.analysis.results_base import ResultsBase, compute_distributions


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior(ResultsBase):
    """Equally weighted draws from the posterior distribution of a model. `Model.posterior` creates it.

    It has the same coefficient tables and estimands as a `Model`. In them, `estimate` is the posterior mean (the
    geometric mean of a ratio, and the median of a quantile), `se` is the posterior SD, and `lower` and `upper` are an
    equal-tailed credible interval. `p_below` and `p_above` are the probabilities of lying below and above the value of
    no effect. An average over the sample weights the rows by a Bayesian bootstrap.

    Attributes:
        thresholds: (draws, K-1) intercepts of the cutpoints.
        beta: (draws, p) slopes of the columns in `x_names`.
        gamma: (draws, K-1, r) slopes of the columns in `z_names`.
        zeta: (draws, t) slopes of the log scale.
        group_sd: The SDs of the random effects in each draw, or None.
        random_covariance: The (draws, effects, effects) covariance matrices of each grouping.
        random_effects: The (draws, groups, effects) random effects of each grouping.
        effective_draws: The smallest effective sample size of any coefficient.
        covariance: The holder of the draws, from which the intervals are computed.

    Examples:
        >>> import ppojax
        >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
        >>> posterior = ppojax.fit("y ~ tx", trial, weights="count").posterior()
        >>> posterior.beta.shape
        (4000, 1)
        >>> print(posterior.probability(lambda draws: draws.beta[:, 0] > 0) > 0.99)
        True
    """

    covariance: Draws

    def __repr__(self) -> str:
        return f"<Posterior of {self._sample.formula}: {self.covariance.name}>"

    @property
    def thresholds(self) -> np.ndarray:
        """The (draws, K-1) intercepts of the cutpoints, on the scale of the link."""
        return np.array(self.covariance.posterior_sample.draws.thresholds)

    @property
    def beta(self) -> np.ndarray:
        """The (draws, p) slopes of the columns in `x_names`, on the scale of the link."""
        return np.array(self.covariance.posterior_sample.draws.beta)

    @property
    def gamma(self) -> np.ndarray:
        """The (draws, K-1, r) slopes at each cutpoint of the columns in `z_names`, on the scale of the link."""
        return np.array(self.covariance.posterior_sample.draws.gamma)

    @property
    def zeta(self) -> np.ndarray:
        """The (draws, t) slopes of the log scale, one for each column of the formula `scale`."""
        return self.covariance.evaluate_parameters(list_scale_parameters(self.specification))

    @property
    def group_sd(self) -> np.ndarray | None:
        """The (draws,) SDs of a lone random intercept, or the (draws, m) SDs of other random effects, or None."""
        group_sd = getattr(self.covariance.posterior_sample.draws, "group_sd", None)
        return None if group_sd is None else np.array(group_sd)

    @property
    def random_covariance(self) -> dict[str, np.ndarray]:
        """The (draws, effects, effects) covariance matrices of the random effects, by the name of each grouping."""
        if self.group_sd is None:
            return {}
        sds = self.group_sd.reshape(self.covariance.draw_count, -1)
        correlations = getattr(self.covariance.posterior_sample.draws, "group_correlation", None)
        matrices = sds[:, :, None] * sds[:, None] * (1 if correlations is None else correlations)
        sample = self._sample
        return {groups.name: matrices[:, span, span] for groups, span in zip(sample.groupings, sample.effect_slices)}

    @property
    def random_effects(self) -> dict[str, np.ndarray]:
        """The (draws, groups, effects) random effects by the name of each grouping, in the order of `group_effects`."""
        effects = self.covariance.posterior_sample.effects
        return {groups.name: np.array(values) for groups, values in zip(self._sample.groupings, effects)}

    @property
    def effective_draws(self) -> float:
        """The smallest effective sample size of any coefficient, up to the number of draws."""
        return self.covariance.posterior_sample.effective_draws

    def summary(self, confidence: float = 0.95) -> Summary:
        """Summarise the posterior: its priors, its coefficients with their diagnostics, and its odds ratios.

        Args:
            confidence: The probability of the credible intervals, between 0 and 1.

        Returns:
            A `Summary`. Its `status` is that of the sampler, its `statistics` describe only the sample, and its
            `coefficients` also have the columns `r_hat`, `ess_bulk` and `ess_tail` of `diagnostics`.

        Raises:
            ValueError: If `confidence` is out of range.
        """
        return build_posterior_summary(self.covariance, confidence)

    def diagnostics(self) -> pd.DataFrame:
        """Tabulate the convergence diagnostics of Vehtari et al. (2021), as ArviZ computes them.

        Returns:
            A row for each row of ``coefficients(thresholds=True)``. The columns are `term`, `name`, `cutpoint`, `r_hat`
            (which should be at most 1.01), `ess_bulk` and `ess_tail` (the effective sample sizes for the centre and
            for the 5% and 95% quantiles), and `note` (only if a value is NaN). Importance sampling has no chains, so
            it gives only `ess_bulk`, which is then `effective_draws`.
        """
        parameters = self._list_parameters(include_thresholds=True, include_structure=True)
        return build_diagnostic_table(self.covariance, parameters)

    def predict(self, frame: TableLike) -> np.ndarray:
        """Compute the posterior predictive probability of each level of Y for new rows: its mean over the draws.

        A row that names a group uses the draws of that group's effects. The effects of any other grouping are averaged
        over, as for a new group.

        Args:
            frame: A pandas, polars or Arrow table, or a dict of arrays, with every predictor of the model.

        Returns:
            A (rows, K) array, with its columns in the order of `levels`. A row with a missing value is NaN.

        Raises:
            ValueError: As for `Model.predict`, or if the cumulative curves cross at a row in some draw.
        """
        return predict_posterior_probabilities(self.covariance, read_table_or_grid(frame))

    def to_arviz(self, *, log_likelihood: bool = True) -> Any:
        """Export the draws to ArviZ, for its plots and for `arviz.loo` and `arviz.compare`.

        A row of weight w is w observations, so cross-validation leaves out one observation and not one row. With
        random effects, the log-likelihood is conditional on them: it scores a further observation of a fitted group.

        Args:
            log_likelihood: Whether to include the pointwise log-likelihoods.

        Returns:
            An `xarray.DataTree`. Its group `posterior` has those of `thresholds`, `beta`, `gamma`, `zeta`, `group_sd`,
            `group_correlation` and ``effects_<grouping>`` that the model has. `sample_stats` has `diverging`, if the
            draws come from Markov chains. `log_likelihood` has `y`, with an entry for each observation, and
            `constant_data` has `row`, the index in the fitted table of each observation's row, from 0.

        Raises:
            ModuleNotFoundError: If ArviZ, from the extra `arviz`, is not installed.
            ValueError: If `log_likelihood` is true and a weight is not a whole number, or if draws times observations
                exceeds 200,000,000.
        """
        return export_to_arviz(self.covariance, log_likelihood)

    def distributions(self, at: TableLike = None) -> np.ndarray:
        """Compute the probability of each level of Y under each draw.

        Args:
            at: A table or a dict of predictor values, with a setting in each row. The predictors that it omits (by
                default, all) are averaged over the sample.

        Returns:
            A (draws, settings, K) array, with its last axis in the order of `levels`.

        Raises:
            ValueError: If `at` names an unknown predictor, or the cumulative curves cross at a setting in some draw.
        """
        return compute_distributions(self._fitted_model, at).compute_posterior_draws(self.covariance)

    def probability(self, statement: Callable[[Posterior], ArrayLike]) -> float | np.ndarray:
        """Compute the posterior probability of a statement: the proportion of the draws in which it is true.

        Args:
            statement: A function that takes this posterior and returns booleans of shape (draws, ...), such as
                ``lambda draws: draws.beta[:, 0] < 0``.

        Returns:
            A probability, or an array of them with the remaining axes of the booleans.

        Raises:
            ValueError: If `statement` does not return booleans whose first axis is the draws.
        """
        is_true = np.asarray(statement(self))
        if is_true.dtype != bool or is_true.shape[:1] != self.beta.shape[:1]:
            raise ValueError(
                f"statement must return True or False for each draw; got {is_true.dtype} of shape {is_true.shape}"
            )
        return is_true.mean(0)
