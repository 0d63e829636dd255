"""Simultaneous intervals and adjusted p-values, from the largest absolute z (Hothorn, Bretz and Westfall 2008)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special
lazy from scipy import optimize

from ppojax.analysis.inference.covariance import Covariance
from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.inference.parameters import Parameter, build_gradients

_DIRECTION_COUNT = 40_000
_BIN_COUNT = 200  # the directions are summarised by this many quantile means
_RANK_TOLERANCE = 1e-9
_MAX_DF = 1e9  # stands for infinity, which SciPy's F distribution does not accept
_MAX_CRITICAL_VALUE = 1e6


class _MaxStatisticDistribution:
    """The distribution of the largest absolute component of a multivariate t vector, by spherical-radial integration.

    The vector is a radius times a direction that is uniform on the sphere. The tail probability along each direction
    is exact, from the F distribution, and is averaged over a fixed pseudo-random sample of directions.
    """

    def __init__(self, correlation_matrix: np.ndarray, df: float) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(correlation_matrix)
        loadings = (eigenvectors * np.sqrt(eigenvalues.clip(0)))[:, eigenvalues > _RANK_TOLERANCE]
        self.rank = loadings.shape[1]
        self.df = min(_MAX_DF, df)
        directions = np.random.default_rng(0).normal(size=(self.rank, _DIRECTION_COUNT))
        maxima = np.abs(loadings @ directions).max(0) / np.linalg.norm(directions, axis=0)
        self.maxima_at_unit_radius = np.sort(maxima).reshape(_BIN_COUNT, -1).mean(1)

    def compute_tail_probability(self, statistics: np.ndarray | float) -> np.ndarray:
        """Return the probability that the largest absolute component exceeds each of the `statistics`."""
        radii = np.asarray(statistics)[..., None] / self.maxima_at_unit_radius
        return special.fdtrc(self.rank, self.df, radii**2 / self.rank).mean(-1)

    def compute_quantile(self, probability: float) -> float:
        return optimize.brentq(
            lambda value: self.compute_tail_probability(value) - (1 - probability), 0, _MAX_CRITICAL_VALUE
        )


def adjust_for_multiplicity(
    covariance: Covariance, parameters: Sequence[Parameter], table: pd.DataFrame, confidence: float
) -> pd.DataFrame:
    """Return the coefficient `table` of the `parameters`, with simultaneous limits and any p-values adjusted."""
    se = table.se.to_numpy()
    has_se = se > 0
    if not has_se.any():
        return table
    selected_parameters = [parameters[index] for index in np.flatnonzero(has_se).tolist()]
    if isinstance(covariance, Draws):
        values = covariance.evaluate_parameters(selected_parameters)
        max_statistics = np.abs((values - values.mean(0)) / se[has_se]).max(1)
        critical_value = float(np.quantile(max_statistics, confidence))
    else:
        gradients = build_gradients(covariance.fitted_model.fit, selected_parameters)
        correlation_matrix = covariance.compute_matrix(gradients) / np.outer(se[has_se], se[has_se])
        distribution = _MaxStatisticDistribution(correlation_matrix, table["df"].min() if "df" in table else np.inf)
        critical_value = distribution.compute_quantile(confidence)
        table = table.assign(p=np.where(has_se, distribution.compute_tail_probability(np.abs(table.z)), table.p))
    return table.assign(lower=table.estimate - critical_value * se, upper=table.estimate + critical_value * se)
