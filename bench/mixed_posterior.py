"""Compare the posterior of a random-slope model with NumPyro's No-U-Turn sampler: python bench/mixed_posterior.py

The NumPyro model states the default priors independently, and has non-centred effects. The script prints the means,
SDs and effective sample sizes from both samplers, and the difference of the means in Monte Carlo errors.
"""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

import ppojax

SUBJECT_COUNT = 60
VISIT_COUNT = 5
LEVEL_COUNT = 4
CHAIN_COUNT = 4
DRAWS_PER_CHAIN = 1000
SD_SCALE = 2.5
WISHART_DF = 3  # for two effects and a `correlation_shape` of 1


def simulate_trial() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = ppojax.expand_grid({"id": range(SUBJECT_COUNT), "week": range(VISIT_COUNT)})
    frame["tx"] = frame.id % 2
    effects = rng.multivariate_normal([0, 0], [[2, -0.3], [-0.3, 0.4]], SUBJECT_COUNT)[frame.id]
    latent = effects[:, 0] + (0.5 * frame.tx + effects[:, 1]) * frame.week + rng.logistic(size=len(frame))
    return frame.assign(y=np.digitize(latent, [-1.5, 0, 2]))


def define_model(y: np.ndarray, centred_x: np.ndarray, subjects: np.ndarray, effect_design: np.ndarray) -> None:
    probabilities = numpyro.sample("probabilities", distributions.Dirichlet(jnp.ones(LEVEL_COUNT)))
    thresholds = jax.scipy.special.logit(jnp.cumsum(probabilities)[:-1])
    beta = numpyro.sample("beta", distributions.ImproperUniform(distributions.constraints.real_vector, (), (3,)))

    total_sd = numpyro.sample("total_sd", distributions.HalfNormal(SD_SCALE))
    shares = numpyro.sample("shares", distributions.Dirichlet(jnp.full(2, WISHART_DF / 2)))
    correlation_factor = numpyro.sample("correlation_factor", distributions.LKJCholesky(2, 1.0))
    whitening = np.linalg.inv(np.linalg.cholesky(effect_design.T @ effect_design / len(y))).T
    factor = whitening @ (total_sd * jnp.sqrt(shares)[:, None] * correlation_factor)
    sds = numpyro.deterministic("sds", jnp.linalg.norm(factor, axis=1))
    numpyro.deterministic("correlation", factor[0] @ factor[1] / sds.prod())

    standardised = numpyro.sample("standardised", distributions.Normal().expand((SUBJECT_COUNT, 2)))
    predictor = centred_x @ beta + ((standardised @ factor.T)[subjects] * effect_design).sum(1)
    numpyro.sample("y", distributions.OrderedLogistic(predictor, thresholds), obs=y)


def sample_with_numpyro(frame: pd.DataFrame) -> np.ndarray:
    """Return the (chains, draws, 6) slopes, SDs and correlation."""
    x = np.c_[frame.tx, frame.week, frame.tx * frame.week]
    arguments = (frame.y.to_numpy(), x - x.mean(0), frame.id.to_numpy(), np.c_[np.ones(len(frame)), frame.week])
    sampler = MCMC(
        NUTS(define_model),
        num_warmup=400,
        num_samples=DRAWS_PER_CHAIN,
        num_chains=CHAIN_COUNT,
        chain_method="sequential",
        progress_bar=False,
    )
    sampler.run(jax.random.key(0), *arguments)
    draws = jax.device_get(sampler.get_samples(group_by_chain=True))
    return np.dstack([draws["beta"], draws["sds"], draws["correlation"]])


def main() -> None:
    numpyro.enable_x64()
    frame = simulate_trial()
    posterior = ppojax.fit("y ~ tx * week + (1 + week | id)", frame).posterior(CHAIN_COUNT * DRAWS_PER_CHAIN)
    table = posterior.coefficients()[["name", "estimate", "se"]]
    table["ess"] = posterior.diagnostics().ess_bulk.to_numpy()[LEVEL_COUNT - 1 :]

    reference = sample_with_numpyro(frame)
    table["numpyro_estimate"] = reference.mean((0, 1))
    table["numpyro_se"] = reference.std((0, 1))
    table["numpyro_ess"] = [float(arviz.ess(values)) for values in np.moveaxis(reference, 2, 0)]
    mc_errors = np.sqrt(table.se**2 / table.ess + table.numpyro_se**2 / table.numpyro_ess)
    table["z"] = (table.estimate - table.numpyro_estimate) / mc_errors
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
