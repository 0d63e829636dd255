"""The model variants written directly from their definitions, in NumPy and SciPy. Nothing here uses ppojax."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

CDFS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda t: -np.expm1(-np.exp(np.minimum(t, 30))),
    "cauchit": lambda t: 0.5 + np.arctan(t) / np.pi,
}
NODES = np.linspace(-6, 6, 121)  # the trapezoid rule integrates over a standard normal variable at these points


def build_threshold_basis(structure, cutpoint_count):
    if not isinstance(structure, str):
        return structure
    identity = np.eye(cutpoint_count)
    return {
        "flexible": identity,
        "equidistant": np.c_[np.ones(cutpoint_count), np.arange(cutpoint_count)],
        "symmetric": np.c_[np.ones(cutpoint_count), (identity - identity[::-1])[:, : cutpoint_count // 2]],
    }[structure]


def compute_probabilities(predictors, family, link):
    """Return the (..., K) level probabilities, from the (..., K-1) predictors."""
    ones = np.ones_like(predictors[..., :1])
    if family == "adjacent_category":
        return special.softmax(np.concatenate([0 * ones, -predictors.cumsum(-1)], -1), axis=-1)
    values = CDFS[link](predictors)
    if family == "cumulative":
        return np.diff(values, prepend=0, append=1)
    return np.concatenate([values, ones], -1) * np.concatenate([ones, (1 - values).cumprod(-1)], -1)


class Model(NamedTuple):
    """One data set, with the options of `fit_batch`. Its parameters are those of the location, zeta and the SD."""

    y: np.ndarray
    x: np.ndarray
    z: np.ndarray
    weights: np.ndarray
    n_levels: int
    link: str = "logit"
    family: str = "cumulative"
    threshold_structure: object = "flexible"
    scores: list | None = None
    offset: np.ndarray | None = None
    s: np.ndarray | None = None
    group: np.ndarray | None = None
    prior: object = None  # only its `beta` is used

    def build_coefficient_map(self):
        """Return the matrix from the location's parameters to the thresholds, beta and each column's gamma."""
        basis = build_threshold_basis(self.threshold_structure, self.n_levels - 1)
        scores = self.scores or [None] * self.z.shape[1]
        slope_bases = [basis if values is None else np.c_[np.ones(self.n_levels - 1), values] for values in scores]
        return linalg.block_diag(basis, np.eye(self.x.shape[1]), *slope_bases)

    def build_predictor_map(self):
        """Return the (rows, K-1, parameters) derivatives of the predictors."""
        identity = np.broadcast_to(np.eye(self.n_levels - 1), (len(self.y), self.n_levels - 1, self.n_levels - 1))
        shared = np.repeat(-self.x[:, None], self.n_levels - 1, axis=1)
        varying = [-column[:, None, None] * identity for column in self.z.T]
        return np.concatenate([identity, shared, *varying], axis=-1) @ self.build_coefficient_map()

    def make_log_posterior(self, include_prior=True):
        predictor_map = self.build_predictor_map()
        beta_map = self.build_coefficient_map()[self.n_levels - 1 :][: self.x.shape[1]]
        location_count = predictor_map.shape[-1]

        def compute_log_posterior(parameters):
            location = parameters[:location_count]
            predictors = predictor_map @ location - (0 if self.offset is None else self.offset[:, None])
            if self.group is not None:
                predictors = predictors - parameters[-1] * NODES[:, None, None]
            if self.s is not None:
                predictors = predictors / np.exp(self.s @ parameters[location_count:][: self.s.shape[1]])[:, None]
            probabilities = compute_probabilities(predictors, self.family, self.link)
            terms = self.weights * np.log(np.maximum(probabilities[..., np.arange(len(self.y)), self.y], 1e-300))
            if self.group is None:
                value = terms.sum()
            else:
                by_group = terms @ np.eye(self.group.max() + 1)[self.group]
                value = special.logsumexp(by_group + special.log_softmax(-(NODES**2) / 2)[:, None], axis=0).sum()
            if self.prior is not None and include_prior:
                mean, sd = self.prior.beta
                value -= (((beta_map @ location - mean) / sd) ** 2).sum() / 2
            return value

        return compute_log_posterior

    def list_margins(self):
        """Return the linear functions of the location in which some row's probability increases."""
        margins = []
        for predictors, level in zip(self.build_predictor_map()[self.weights > 0], self.y[self.weights > 0]):
            if self.family == "adjacent_category":
                log_odds = np.r_[0 * predictors[:1], -predictors.cumsum(0)]
                margins.extend(log_odds[level] - np.delete(log_odds, level, axis=0))
            else:
                first = 0 if self.family == "continuation_ratio" else max(level - 1, 0)
                margins.extend([*-predictors[first:level], *predictors[level : level + 1]])
        return np.array(margins)


def compute_hessian(function, point, step=2e-4):
    """Return central second differences."""
    steps = step * np.eye(len(point))
    centre = function(point)

    def compute_second_difference(change):
        return (function(point + change) + function(point - change) - 2 * centre) / step**2

    hessian = np.diag([compute_second_difference(change) for change in steps])
    for row, column in zip(*np.tril_indices(len(point), -1)):
        both = compute_second_difference(steps[row] + steps[column])
        hessian[row, column] = hessian[column, row] = (both - hessian[row, row] - hessian[column, column]) / 2
    return hessian


def compute_gradient(function, point, step=1e-5):
    return np.array([function(point + change) - function(point - change) for change in step * np.eye(len(point))]) / (
        2 * step
    )


def is_unbounded(functional, inequalities):
    """Return whether some direction increases `functional` and decreases none of the `inequalities`."""
    program = optimize.linprog(-functional, -inequalities, np.zeros(len(inequalities)), bounds=(-1, 1))
    return -program.fun > 1e-7
