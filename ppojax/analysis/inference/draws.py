"""Posterior draws, which a `Posterior` holds in place of a covariance."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ppojax.analysis.inference.covariance import Covariance, ModelBased, check_confidence
from ppojax.analysis.inference.parameters import Parameter, build_gradients, flatten_coefficients
from ppojax.analysis.inference.posterior_priors import PosteriorPriors
from ppojax.analysis.specification import ModelSpecification
from ppojax.batch.draws import PosteriorSample, draw_posterior
from ppojax.batch.posterior_data import EffectsWithPrior, PosteriorData
from ppojax.core import Operation, read_count, require_support

_MAX_DRAWS = 1_000_000


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Draws(Covariance):
    """Equally weighted posterior draws of the coefficients: the `covariance` of a `Posterior`.

    Attributes:
        posterior_sample: The draws, the name of the sampler, and the effective number of draws.
        seed: The seed of the draws. It also seeds the Bayesian bootstrap of averages over the sample.
        priors: The priors besides those of the slopes.
    """

    posterior_sample: PosteriorSample
    seed: int
    priors: PosteriorPriors

    @property
    def name(self) -> str:
        """The number of draws, the sampler, and the effective number of draws."""
        sample = self.posterior_sample
        return (
            f"{self.draw_count:,} posterior draws by {sample.method}, "
            f"as good as {sample.effective_draws:,.0f} independent ones"
        )

    @property
    def draw_count(self) -> int:
        """The number of draws."""
        return len(self.posterior_sample.draws.beta)

    def evaluate_parameters(self, parameters: Sequence[Parameter]) -> np.ndarray:
        """Return the (draws, parameters) values of the `parameters`."""
        gradients = build_gradients(self.fitted_model.fit, parameters)
        return flatten_coefficients(self.posterior_sample.draws) @ flatten_coefficients(gradients).T


def summarise_draws(
    values: np.ndarray, confidence: float, null: float | None = None, is_ratio: bool = False
) -> dict[str, np.ndarray]:
    """Summarise posterior draws as the columns of a table.

    Args:
        values: (draws, quantities) values.
        confidence: The probability of the equal-tailed credible interval.
        null: The value that means no effect, or None.
        is_ratio: If true, the estimate is the geometric mean.

    Returns:
        `estimate` (the mean), `se` (the SD), `lower` and `upper`; and with a `null`, the probabilities `p_below` and
        `p_above` of each side of it.
    """
    check_confidence(confidence)
    lower, upper = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0, method="inverted_cdf")
    mean = np.exp(np.log(values).mean(0)) if is_ratio else values.mean(0)
    columns = {"estimate": mean, "se": values.std(0, ddof=1), "lower": lower, "upper": upper}
    if null is not None:
        columns["p_below"] = (values < null).mean(0)
        columns["p_above"] = (values > null).mean(0)
    return columns


def _build_posterior_data(specification: ModelSpecification, priors: PosteriorPriors) -> PosteriorData:
    sample = specification.sample
    groupings = [
        EffectsWithPrior(
            codes=groups.codes,
            design=groups.effect_design,
            group_count=len(groups.labels),
            block_sizes=groups.block_sizes,
            sd_scale=priors.sd_scales[groups.name],
            correlation_shape=priors.correlation_shapes.get(groups.name, 1.0),  # no effect without a correlation
        )
        for groups in sample.groupings
    ]
    data = PosteriorData.from_dataset(specification.replace_sample_fields(groupings=()).dataset, groupings)
    has_group_weights = any(groups.weights is not None for groups in sample.groupings)
    return data.copy_groups() if has_group_weights else data


def sample_posterior(covariance: Covariance, count: int, seed: int, priors: PosteriorPriors) -> Draws:
    """Draw from the posterior of a model's coefficients.

    Args:
        covariance: The model's covariance, which must be model-based.
        count: The number of draws.
        seed: The seed of the draws.
        priors: The priors besides those of the slopes.

    Returns:
        The draws.

    Raises:
        ValueError: If the model or its covariance does not support the posterior, or an argument is invalid.
    """
    fitted_model = covariance.fitted_model
    if not isinstance(covariance, ModelBased):
        raise ValueError(
            "the posterior uses the likelihood and a prior, so it requires the model-based covariance; "
            f"got the covariance {covariance.name!r}"
        )
    require_support(Operation.POSTERIOR, fitted_model.sample.features)
    draw_count = read_count("draws", count, 2, _MAX_DRAWS)
    data = _build_posterior_data(fitted_model.specification, priors)
    posterior_sample = draw_posterior(data, priors.concentration, priors.log_scale_sd, draw_count, seed)
    return Draws(fitted_model, posterior_sample=posterior_sample, seed=seed, priors=priors)
