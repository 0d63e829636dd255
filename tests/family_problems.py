"""Seeded sparse problems with censoring, a scale or groups, and a comparison of ppojax's fits with SciPy's.

For a long run, give the number of problems and optionally the configurations: python tests/family_problems.py 300
"""

import collections
import sys
from typing import NamedTuple

import numpy as np
from oracle import DISTRIBUTIONS
from scipy import optimize, special

import ppojax
from ppojax import Status

ROW_COUNT = 40
LEVEL_COUNT = 4
GROUP_COUNT = 20
SCALE_COLUMN_SHIFT = 5  # The column s is the arm plus this, so that s = 0 is far from the data.
QUADRATURE_NODES = np.linspace(-8, 8, 641)  # for the trapezoid rule over a standard normal random intercept
MIN_DIVERGING_SD = 15  # SciPy's estimate must be at least this if ppojax reports an infinite group SD.


class Configuration(NamedTuple):
    """The model that a batch of problems shares."""

    link: str
    features: set[str]  # names of optional arguments of `fit_batch`


class Parameters(NamedTuple):
    """The model's parameters. Those of a feature that the model lacks are 0."""

    thresholds: np.ndarray
    beta: np.ndarray
    gamma: np.ndarray | float
    zeta: float
    group_sd: float


CONFIGURATIONS = {
    "ends": Configuration("cloglog", {"censored"}),
    "intervals": Configuration("probit", {"high", "z"}),
    "scale": Configuration("logit", {"s", "offset", "prior"}),
    "groups": Configuration("logit", {"group"}),
}
LONG_RUN_CONFIGURATIONS = CONFIGURATIONS | {
    "plain scale": Configuration("loglog", {"s"}),
    "all": Configuration("probit", {"high", "s", "group", "z", "offset"}),
}


def draw_problem(rng, features):
    """Return a dict of row arrays: the arguments of `fit_batch`, and `low`, the lowest possible level of each row."""

    def select_feature(name, values):
        """Return zeros if the model lacks the feature. It is drawn regardless, so that the other draws are the same."""
        return values if name in features else np.zeros_like(values)

    x = rng.normal(size=ROW_COUNT)
    arm = (rng.random(ROW_COUNT) < 0.4).astype(float)
    group = np.arange(ROW_COUNT) % GROUP_COUNT
    offset = select_feature("offset", rng.normal(size=ROW_COUNT) / 2)
    group_sd = rng.choice([0, 1, 3])
    group_effects = select_feature("group", group_sd * rng.normal(size=GROUP_COUNT))
    slope = rng.choice([0.3, 2])
    errors = rng.logistic(size=ROW_COUNT)
    log_scale = select_feature("s", arm * rng.normal())
    latent = x * slope + arm + offset + group_effects[group] + errors * np.exp(log_scale)
    level_proportions = rng.dirichlet(np.full(LEVEL_COUNT, 4))
    y = np.digitize(latent, np.quantile(latent, np.cumsum(level_proportions)[:-1].clip(0, 1)))

    censored = select_feature("censored", rng.choice([-1, 0, 0, 1], ROW_COUNT))
    if "high" in features:
        low = (y - rng.choice([0, 0, 1], ROW_COUNT)).clip(0)
        high = (y + rng.choice([0, 0, 1], ROW_COUNT)).clip(0, LEVEL_COUNT - 1)
    else:
        low = np.where(censored < 0, 0, y)
        high = np.where(censored > 0, LEVEL_COUNT - 1, y)
    return {
        "y": low if "high" in features else y,
        "x": np.column_stack([x] if "z" in features else [x, arm]),
        "low": low,
        "high": high,
        "z": arm[:, None],
        "s": arm[:, None] + SCALE_COLUMN_SHIFT,
        "censored": censored,
        "offset": offset,
        "group": group,
        "weights": rng.integers(1, 3, ROW_COUNT),
    }


def compute_log_prior(features, beta):
    """Return the log-density of a standard normal prior on the first slope, up to a constant, or 0 if there is none."""
    return -(beta[0] ** 2) / 2 if "prior" in features else 0


def compute_log_posterior(problem, configuration, parameters):
    """Return the log-likelihood plus the log-prior. A random intercept is integrated by the trapezoid rule."""
    cdf, survival, _ = DISTRIBUTIONS[configuration.link]
    has_groups = "group" in configuration.features
    row_thresholds = parameters.thresholds - problem["z"] * parameters.gamma
    level_bounds = np.pad(row_thresholds, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    location = problem["x"] @ parameters.beta + problem["offset"]
    if has_groups:
        location = location + parameters.group_sd * QUADRATURE_NODES[:, None]
    scale = np.exp(problem["s"][:, 0] * parameters.zeta)
    rows = np.arange(ROW_COUNT)
    upper = (level_bounds[rows, problem["high"] + 1] - location) / scale
    lower = (level_bounds[rows, problem["low"]] - location) / scale
    probabilities = np.where(lower > 0, survival(lower) - survival(upper), cdf(upper) - cdf(lower))
    terms = problem["weights"] * np.log(probabilities.clip(1e-300))
    if has_groups:
        group_terms = terms.reshape(len(QUADRATURE_NODES), -1, GROUP_COUNT).sum(1)
        log_node_weights = special.log_softmax(-(QUADRATURE_NODES**2) / 2)
        terms = special.logsumexp(group_terms + log_node_weights[:, None], axis=0)
    return terms.sum() + compute_log_prior(configuration.features, parameters.beta)


def decode_parameters(theta, features, x_column_count):
    """Return the `Parameters` of an unconstrained vector.

    `theta` holds three values for the thresholds of each arm, zeta, the group SD and two slopes. An arm's values are
    its first threshold and the square roots of its gaps. Thresholds and slopes are in units of the control arm's scale.
    """
    control_values, treated_values, (zeta, group_sd), slopes = np.split(theta, [3, 6, 8])
    control_thresholds, treated_thresholds = (
        np.cumsum(np.r_[values[0], values[1:] ** 2]) for values in (control_values, treated_values)
    )
    if "s" not in features:
        zeta = 0.0
    control_scale = np.exp(SCALE_COLUMN_SHIFT * zeta)
    return Parameters(
        thresholds=control_scale * control_thresholds,
        beta=control_scale * slopes[:x_column_count],
        gamma=control_scale * (control_thresholds - treated_thresholds) if "z" in features else 0,
        zeta=zeta,
        group_sd=abs(group_sd),
    )


def maximise_with_scipy(problem, configuration, rng):
    """Return the highest log-posterior that BFGS finds from three random starts, and the group SD there."""

    def decode_theta(theta):
        return decode_parameters(theta, configuration.features, problem["x"].shape[1])

    def compute_loss(theta):
        return -compute_log_posterior(problem, configuration, decode_theta(theta))

    def stop_if_diverging(theta):
        if decode_theta(theta).group_sd > 2 * MIN_DIVERGING_SD and "group" in configuration.features:
            raise StopIteration

    starts = np.array([-1, 1, 1, -1, 1, 1, 0, 1, 0, 0]) + rng.normal(size=(3, 10)) / 4
    results = [optimize.minimize(compute_loss, start, callback=stop_if_diverging) for start in starts]
    best_result = min(results, key=lambda result: result.fun)
    return -best_result.fun, decode_theta(best_result.x).group_sd


@np.errstate(all="ignore")
def describe_disagreement(fits, index, problem, configuration, rng):
    """Return how the fit at `index` differs from SciPy's fit of `problem`, or None if they agree."""
    features = configuration.features
    status = Status(fits.status[index])
    expected, expected_sd = maximise_with_scipy(problem, configuration, rng)
    actual = fits.loglik[index] + compute_log_prior(features, fits.limit.origin.beta[index])

    if status == Status.SEPARATED:
        if "group" in features and np.isinf(fits.group_sd[index]):
            if expected_sd < MIN_DIVERGING_SD:
                return f"the group SD diverges, but SciPy's estimate is {expected_sd:.2g}"
        elif not actual > expected - 0.05:
            return f"the status is SEPARATED, and SciPy's log-posterior is higher by {expected - actual:.2g}"
        return None

    parameters = Parameters(
        thresholds=fits.thresholds[index],
        beta=fits.beta[index],
        gamma=fits.gamma[index, :, 0] if "z" in features else 0,
        zeta=fits.zeta[index, 0] if "s" in features else 0,
        group_sd=fits.group_sd[index] if "group" in features else 0,
    )
    recomputed = compute_log_posterior(problem, configuration, parameters)
    tolerance = 5e-4 if "group" in features else 1e-5
    if abs(recomputed - actual) > tolerance or actual < expected - tolerance:
        return f"the {status.name} log-posterior is {actual:.6f}; recomputed {recomputed:.6f}; SciPy's {expected:.6f}"
    return None


def find_disagreements(name, problem_count, seed):
    """Return the count of each status, and a message for each problem on which ppojax and SciPy differ."""
    configuration = LONG_RUN_CONFIGURATIONS[name]
    features = configuration.features
    rng = np.random.default_rng(seed)
    problems = [draw_problem(rng, features) for _ in range(problem_count)]
    array_names = {"y", "x", "weights"} | (features - {"prior"})
    arrays = {array_name: np.array([problem[array_name] for problem in problems]) for array_name in array_names}
    prior = ppojax.Prior(beta=(0, [1, np.inf])) if "prior" in features else None
    fits = ppojax.fit_batch(**arrays, n_levels=LEVEL_COUNT, link=configuration.link, prior=prior, progress=False)
    messages = []
    for index in np.flatnonzero(fits.status <= Status.SEPARATED):
        message = describe_disagreement(fits, index, problems[index], configuration, rng)
        if message is not None:
            messages.append(f"{index}: {message}")
    return collections.Counter(Status(status).name for status in fits.status), messages


def main():
    for name in sys.argv[2:] or LONG_RUN_CONFIGURATIONS:
        status_counts, messages = find_disagreements(name, int(sys.argv[1]), seed=100)
        print(name, dict(status_counts), f"{len(messages)} disagreements", *messages, sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
