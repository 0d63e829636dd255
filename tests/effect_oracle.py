"""Brute-force integration over random effects, and the delta method by finite differences."""

import operator

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import special

from ppojax.analysis.inference.draws import Draws
from ppojax.analysis.posterior import Posterior
from ppojax.batch.draws import PosteriorSample


def get_parameters(model):
    return jax.tree.map(np.asarray, model.fit.result.limit.origin)


def compute_covariance(params):
    """Return the (m, m) covariance of the effects. It reads each correlation once, from below the diagonal."""
    sds = np.atleast_1d(params.group_sd)
    lower = 0 if params.group_correlation is None else np.tril(params.group_correlation, -1)
    return np.outer(sds, sds) * (np.eye(len(sds)) + lower + np.transpose(lower))


def build_normal_rule(covariance, node_count):
    """Return the (nodes, m) nodes and the weights of a Gauss-Hermite product rule in every effect."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    indices = np.indices([node_count] * len(covariance)).reshape(len(covariance), -1)
    return (np.linalg.cholesky(covariance) @ nodes[indices]).T, (weights / weights.sum())[indices].prod(0)


def compute_level_probabilities(thresholds, predictors, scale=1):
    """Return the (..., K) probabilities of the cumulative logit model."""
    return np.diff(special.expit((thresholds - np.asarray(predictors)[..., None]) / scale), prepend=0, append=1)


def compute_jacobian(function, point, step=1e-5):
    """Return the (outputs, inputs) central differences of a function of a vector."""
    columns = [function(point + shift) - function(point - shift) for shift in step * np.eye(len(point))]
    return np.reshape(columns, (len(point), -1)).T / (2 * step)


def compute_delta_variances(model, function):
    """Return the variances of `function(params)` that are due to the model's coefficients."""
    with jax.enable_x64():
        point, unflatten = ravel_pytree(get_parameters(model))
        jacobian = compute_jacobian(lambda vector: function(jax.device_get(unflatten(vector))), np.asarray(point))
        gradients = jax.device_get(jax.vmap(unflatten)(jacobian))
    return np.diag(model.covariance.compute_matrix(gradients))


def find_joint_modes(thresholds, predictors, y, design, covariance):
    """Return the modes of all groups' effects, which have the dense `design`, and their conditional covariance."""
    precision = np.linalg.inv(covariance)
    bounds = np.r_[-np.inf, thresholds, np.inf]
    modes = np.zeros(len(covariance))
    for step_length in [0.5] * 6 + [1] * 6:
        lower, upper = (special.expit(bounds[y + side] - predictors - design @ modes) for side in (0, 1))
        information = design.T * (lower * (1 - lower) + upper * (1 - upper)) @ design + precision
        step = np.linalg.solve(information, design.T @ (lower + upper - 1) - precision @ modes)
        modes = modes + step_length * step
    assert np.abs(step).max() < 1e-10
    return modes, np.linalg.inv(information)


def build_posterior(model, draw_count=3):
    """Return a `Posterior` whose draws are perturbed estimates, and a list of each draw's parameters and effects."""
    rng = np.random.default_rng(0)

    def perturb(values):
        return values * rng.uniform(0.8, 1.2, (draw_count, *[1] * np.ndim(values)))

    params = get_parameters(model)
    draws = jax.tree.map(perturb, params)
    if params.group_correlation is not None:
        draws = draws._replace(group_correlation=np.array([params.group_correlation] * draw_count))
    effects = tuple(perturb(groups.effect) for groups in model.fit.effects_by_grouping)
    sample = PosteriorSample(draws, effects, method="perturbation", effective_draws=draw_count)
    covariance = Draws(model.covariance.fitted_model, posterior_sample=sample, seed=0, priors=None)
    draw_list = [jax.tree.map(operator.itemgetter(index), (draws, effects)) for index in range(draw_count)]
    return Posterior.from_covariance(covariance), draw_list
