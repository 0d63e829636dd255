"""The benchmark data, which are the same for ppojax and its peers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ppojax import RandomEffects
from ppojax.studies import Trial
from ppojax.studies.designs.experiment import SAMPLE_SIZES

CONTROL = [0.1, 0.15, 0.15, 0.2, 0.2, 0.08, 0.12]
ODDS_RATIO = 0.65
_SLOPE = 0.3
_GROUP_COUNT = 50


@dataclass(frozen=True)
class Workload:
    """Arguments of `fit_batch`. The first axis of each is the data sets; a list holds data sets of unequal sizes."""

    y: np.ndarray | list[np.ndarray]
    x: np.ndarray | list[np.ndarray]
    z: np.ndarray | None = None
    weights: np.ndarray | None = None
    extension: dict[str, np.ndarray] = field(default_factory=dict)  # at most one of `censored`, `s` and `group`
    random: list[RandomEffects] | None = None
    options: dict[str, object] = field(default_factory=dict)  # those that select the model, such as `link`


def simulate_regressions(size: int, n: int, p: int, n_levels: int, varying: int = 0, seed: int = 0) -> Workload:
    """Return `size` data sets of `n` rows, with one binary and `p` - 1 normal predictors that each have slope 0.3.

    Y is a logistic latent variable cut at evenly spaced thresholds from -2 to 2, or its rank if `n_levels` >= `n`. The
    first `varying` predictors are returned in z, and the others in x.
    """
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(size, n, p))
    design[..., 0] = design[..., 0] > 0
    latent = design @ np.full(p, _SLOPE) + rng.logistic(size=(size, n))
    y = _discretise_latent(latent, n_levels) if n_levels < n else _rank_rows(latent)
    if varying:
        return Workload(y, x=design[..., varying:].copy(), z=design[..., :varying].copy())
    return Workload(y, design)


def simulate_tables(size: int, n: int = 700, control: Sequence[float] = CONTROL) -> Workload:
    """Return `size` two-arm trials of `n` patients, as one weighted row for each arm and level."""
    n_levels = len(control)
    probabilities = Trial(control, ODDS_RATIO, n).plan.probabilities
    counts = np.random.default_rng(0).multinomial(n // 2, probabilities, (size, 2)).reshape(size, -1)
    y = np.tile(np.arange(n_levels), (size, 2))
    arm = np.repeat([0.0, 1.0], n_levels)
    return Workload(y, np.broadcast_to(arm[:, None], (*counts.shape, 1)), weights=counts)


def simulate_experiment() -> Workload:
    """Return 20 two-arm samples of each size in Harrell's beta-versus-c experiment."""
    rng = np.random.default_rng(0)
    y = [np.unique_inverse(rng.integers(0, n, n)).inverse_indices for n in SAMPLE_SIZES * 20]
    x = [rng.integers(0, 2, (len(codes), 1)).astype(float) for codes in y]
    return Workload(y, x)


def simulate_extended_regressions(argument_name: str, size: int, n: int = 500, p: int = 5) -> Workload:
    """Return regressions that need one more argument of `fit_batch`.

    With "censored", Y is continuous and about a third of it is right-censored. With "s", the binary predictor raises
    the scale by 30%. With "group", there are 50 groups whose random intercepts have an SD of 1.
    """
    rng = np.random.default_rng(1)
    x = simulate_regressions(size, n, p, 7).x
    location = x @ np.full(p, _SLOPE)
    errors = rng.logistic(size=(size, n))
    match argument_name:
        case "censored":
            latent = location + errors
            censoring_limit = 1.5 + rng.logistic(size=(size, n))
            y = _rank_rows(np.minimum(latent, censoring_limit))
            values = (censoring_limit < latent).astype(int)
        case "s":
            y = _discretise_latent(location + errors * 1.3 ** x[..., 0], 7)
            values = x[..., :1]
        case "group":
            group = np.arange(n) % _GROUP_COUNT
            group_effects = rng.normal(size=(size, _GROUP_COUNT))
            y = _discretise_latent(location + errors + group_effects[:, group], 7)
            values = np.tile(group, (size, 1))
        case _:
            raise ValueError(f"argument_name must be 'censored', 's' or 'group'; got {argument_name!r}")
    return Workload(y, x, extension={argument_name: values})


def simulate_random_slopes(size: int, patient_count: int = 100, visit_count: int = 5, p: int = 5) -> Workload:
    """Return regressions whose last predictor is the visit. Each patient has a random intercept and slope."""
    rng = np.random.default_rng(2)
    patient, visit = np.divmod(np.arange(patient_count * visit_count), visit_count)
    x = simulate_regressions(size, len(patient), p, 7).x
    x[..., -1] = visit - visit.mean()
    intercepts, slopes = rng.normal(size=(2, size, patient_count))[..., patient]
    latent = x @ np.full(p, _SLOPE) + intercepts + 0.5 * slopes * x[..., -1] + rng.logistic(size=x.shape[:2])
    random = [RandomEffects(np.tile(patient, (size, 1)), slopes=x[..., -1:])]
    return Workload(_discretise_latent(latent, 7), x, random=random)


def simulate_ratings(size: int, n: int, rater_count: int, item_count: int, p: int = 5, n_levels: int = 7) -> Workload:
    """Return regressions with crossed random intercepts, of SD 0.6 for the raters and 0.8 for the items.

    Each row's rater and item are drawn at random, with unequal probabilities.
    """
    rng = np.random.default_rng(3)
    x = simulate_regressions(size, n, p, n_levels).x
    latent = x @ np.full(p, _SLOPE) + rng.logistic(size=(size, n))
    random = []
    for group_count, sd in ((rater_count, 0.6), (item_count, 0.8)):
        codes = rng.choice(group_count, (size, n), p=rng.dirichlet(np.full(group_count, 3.0)))
        latent += np.take_along_axis(sd * rng.normal(size=(size, group_count)), codes, axis=1)
        random.append(RandomEffects(codes, group_count))
    return Workload(_discretise_latent(latent, n_levels), x, random=random)


def _discretise_latent(latent: np.ndarray, n_levels: int) -> np.ndarray:
    return np.digitize(latent, np.linspace(-2, 2, n_levels - 1))


def _rank_rows(values: np.ndarray) -> np.ndarray:
    """Return the rank of each value within its data set, from 0."""
    return values.argsort(1).argsort(1)
