"""Mixed models written from their definitions, with dense matrices and brute-force integration."""

import dataclasses

import numpy as np
from scipy import linalg, special
from variant_oracle import compute_probabilities

from ppojax import RandomEffects, fit_batch

N_LEVELS = 4


@dataclasses.dataclass
class MixedModel:
    """The parameters are the thresholds, beta, gamma, zeta, the SDs, and the correlations within blocks."""

    y: np.ndarray
    x: np.ndarray
    random: list[RandomEffects]
    z: np.ndarray | None = None
    s: np.ndarray | None = None
    offset: np.ndarray | None = None
    high: np.ndarray | None = None
    link: str = "logit"
    family: str = "cumulative"

    @property
    def arguments(self):
        return vars(self) | {"n_levels": N_LEVELS}

    def fit(self, **options):
        arguments = self.arguments | options
        return fit_batch(arguments.pop("y")[None], **arguments)

    def list_designs(self):
        """Return the (rows, effects) predictors of each grouping's effects."""
        ones = np.ones((len(self.y), 1))
        return [
            np.hstack([ones] * term.intercept + ([] if term.slopes is None else [term.slopes])) for term in self.random
        ]

    def index_correlations(self):
        blocks = [
            np.ones((design.shape[1],) * 2) * term.correlated for term, design in zip(self.random, self.list_designs())
        ]
        return np.nonzero(np.tril(linalg.block_diag(*blocks), -1))

    def flatten(self, record):
        """Return the parameters of one data set's estimates or errors."""
        parts = [record.thresholds, record.beta, record.gamma, record.zeta, record.group_sd]
        if record.group_correlation is not None:
            parts.append(np.asarray(record.group_correlation)[..., *self.index_correlations()])
        return np.concatenate([np.ravel(part) for part in parts if part is not None])

    def unpack(self, parameters):
        """Return the rows' log-probabilities as a function of their shifts, and each grouping's covariance factor."""
        sizes = [design.shape[1] for design in self.list_designs()]
        counts = [N_LEVELS - 1, self.x.shape[1], (N_LEVELS - 1) * (self.z is not None), self.s is not None, sum(sizes)]
        thresholds, beta, gamma, zeta, sd, correlations = np.split(parameters, np.cumsum(counts))
        predictors = thresholds - (self.x @ beta + (0 if self.offset is None else self.offset))[:, None]
        if self.z is not None:
            predictors = predictors - self.z * gamma
        scale = 1 if self.s is None else np.exp(self.s * zeta)
        levels = np.arange(N_LEVELS)
        is_possible = (levels >= self.y[:, None]) & (levels <= (self.y if self.high is None else self.high)[:, None])

        def compute_log_probabilities(shifts):
            probabilities = compute_probabilities((predictors - shifts[..., None]) / scale, self.family, self.link)
            return np.log(np.maximum((probabilities * is_possible).sum(-1), 1e-300))

        lower = np.zeros((len(sd), len(sd)))
        lower[self.index_correlations()] = correlations
        factor = sd[:, None] * np.linalg.cholesky(np.eye(len(sd)) + lower + lower.T)
        ends = np.cumsum(sizes)
        return compute_log_probabilities, [factor[end - size : end, end - size : end] for size, end in zip(sizes, ends)]

    def find_modes(self, parameters):
        """Return the Laplace log-likelihood, and the mode and covariance of all effects, group by group."""
        compute_log_probabilities, factors = self.unpack(parameters)
        factor = linalg.block_diag(*(np.kron(np.eye(term.n_groups), f) for term, f in zip(self.random, factors)))
        designs = [
            (np.eye(term.n_groups)[term.group][:, :, None] * design[:, None]).reshape(len(self.y), -1)
            for term, design in zip(self.random, self.list_designs())
        ]
        loadings = np.hstack(designs) @ factor
        effects = np.zeros(len(factor))
        step_size = 0.01
        for _ in range(50):
            values = compute_log_probabilities(loadings @ effects + step_size * np.arange(-2, 3)[:, None])
            slope = np.array([1, -8, 0, 8, -1]) @ values / (12 * step_size)
            curvature = np.array([1, -16, 30, -16, 1]) @ values / (12 * step_size**2)
            hessian = np.eye(len(effects)) + loadings.T * curvature @ loadings
            step = np.linalg.solve(hessian, loadings.T @ slope - effects)
            if np.abs(step).max() < 1e-11:
                log_likelihood = values[2].sum() - effects @ effects / 2 - np.linalg.slogdet(hessian)[1] / 2
                return log_likelihood, factor @ effects, factor @ np.linalg.solve(hessian, factor.T)
            effects += step / max(1, np.abs(step).max())
        raise AssertionError("the reference found no mode")

    def compute_laplace(self, parameters):
        return self.find_modes(parameters)[0]

    def integrate(self, parameters, spacing=0.4):
        """Return the log-likelihood of nested groupings, by the trapezoid rule on a fixed grid of every effect."""
        compute_log_probabilities, factors = self.unpack(parameters)
        axis = np.arange(-5.2, 5.21, spacing)
        shifts = np.zeros(len(self.y))
        log_weights = []
        for design, factor in zip(self.list_designs(), factors):
            grid = np.stack(np.meshgrid(*[axis] * len(factor)), -1).reshape(-1, len(factor))
            shifts = shifts[..., None, :] + grid @ (design @ factor).T
            log_weights.append(special.log_softmax(-(grid**2).sum(1) / 2))
        values = compute_log_probabilities(shifts)
        rows = np.arange(len(self.y))
        for term, weights in zip(self.random[::-1], log_weights[::-1]):
            codes, first_indices = np.unique(term.group[rows], return_index=True)
            values = special.logsumexp(values @ (term.group[rows, None] == codes) + weights[:, None], axis=-2)
            rows = rows[first_indices]
        return values.sum()


def make_structure(name, rng, row_count):
    """Return the random terms of a named structure. A patient has 8 rows, and a site 4 patients."""
    rows = np.arange(row_count)
    patient = RandomEffects(rows // 8, row_count // 8)
    site = RandomEffects(rows // 32, row_count // 32)
    item = RandomEffects(rng.integers(7, size=row_count), 7)
    slopes = np.c_[rows % 4 / 2, rng.normal(size=row_count)]
    return {
        "intercept": [patient],
        "slope only": [patient._replace(slopes=slopes[:, 1:], intercept=False)],
        "slope": [patient._replace(slopes=slopes[:, :1] - 0.5)],
        "independent": [patient._replace(slopes=slopes[:, 1:], correlated=False)],
        "two slopes": [patient._replace(slopes=slopes - [0.5, 0])],
        "nested": [site, patient._replace(nested=True)],
        "nested slope": [site, patient._replace(slopes=slopes[:, 1:], nested=True)],
        "three tiers": [site, patient._replace(nested=True), RandomEffects(rows // 4, row_count // 4, nested=True)],
        "crossed": [patient, item],
        "crossed slopes": [item._replace(slopes=slopes[:, 1:]), patient._replace(slopes=slopes[:, 1:]), site],
    }[name]


def simulate_model(structure, features=(), seed=0, row_count=256, sd=1.0, **options):
    """Draw a data set with independent effects. `features` names the arguments of `MixedModel` to add."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 1)) + 3
    model = MixedModel(np.zeros(row_count, int), x, make_structure(structure, rng, row_count), **options)
    latent = 0.5 * (x[:, 0] - 3) + rng.logistic(size=row_count)
    for term, design in zip(model.random, model.list_designs()):
        latent += sd * (design * rng.normal(size=(term.n_groups, design.shape[1]))[term.group]).sum(1)
    model.y = np.digitize(latent, [-1.5, 0, 1.5])
    extensions = {
        "z": rng.integers(2, size=(row_count, 1)).astype(float),
        "s": rng.uniform(size=(row_count, 1)),
        "offset": rng.normal(size=row_count) / 4,
        "high": np.minimum(model.y + (rng.uniform(size=row_count) < 0.2), N_LEVELS - 1),
    }
    return dataclasses.replace(model, **{name: extensions[name] for name in features})
