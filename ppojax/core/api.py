"""The pure functions that fit one data set."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from ppojax.core.data.arguments import read_model_data, read_random_terms
from ppojax.core.data.model_data import ModelData
from ppojax.core.data.random_terms import RandomArgument, list_random_terms
from ppojax.core.data.rows import RowData
from ppojax.core.data.threshold_basis import ThresholdStructure
from ppojax.core.data.validation import Scores, read_censoring_kind, read_weight_kind
from ppojax.core.fitting.override import fit_override
from ppojax.core.inference.implicit import fit_differentiably
from ppojax.core.inference.importance_sampling import PosteriorSummary, summarise_posterior
from ppojax.core.inference.posterior import approximate_posterior
from ppojax.core.inference.score import compute_restricted_score
from ppojax.core.kernels.blocks import make_sequential_vmap
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.model.priors import Prior
from ppojax.core.model.results import Coefficients, Fit, get_estimates
from ppojax.core.model.scalars import select_float_dtype
from ppojax.core.model.size_limits import check_posterior_size
from ppojax.core.model.spec import Spec
from ppojax.core.parameters.user_scale import UserCoefficients


@jax.jit(static_argnames=("spec", "use_fallback"))
def _fit_one(data: ModelData, spec: Spec, use_fallback: bool) -> Fit:
    fits = fit_differentiably(data.pad_rows(), spec, use_fallback)
    return jax.tree.map(lambda values: values[..., 0], fits)


@suspend_checks
def fit(
    y: ArrayLike,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    n_levels: int,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    scores: Scores | None = None,
    domain: ArrayLike | None = None,
    link: str = "logit",
    family: str = "cumulative",
    threshold_structure: ThresholdStructure = "flexible",
    method: str = "newton",
    prior: Prior | None = None,
    bias_reduction: bool = False,
    censored: ArrayLike | None = None,
    high: ArrayLike | None = None,
    s: ArrayLike | None = None,
    group: ArrayLike | None = None,
    n_groups: int | None = None,
    random: RandomArgument | None = None,
    quadrature_nodes: int | None = None,
    weight_kind: str = "frequency",
    careful: bool = True,
    allow_float32: bool = False,
) -> Fit:
    """Fit ``link(P(Y <= k)) = thresholds[k] - x @ beta - z @ gamma[k] - offset`` to one data set of n rows.

    The function is pure. It works under `jit` and `vmap`, and can be differentiated in every floating-point argument
    except the codes. A positive slope means higher Y.

    Args:
        y: (n,) level codes from 0 to `n_levels` - 1.
        x: (n, p) predictors with one slope. A vector is one column.
        z: (n, r) predictors whose slope varies by cutpoint.
        n_levels: K, the number of levels of Y. It must be a constant.
        weights: (n,) frequency weights. A row of weight 0 is ignored, even if it holds NaN or inf.
        offset: (n,) known terms of the linear predictor, on the scale of the link.
        scores: numbers that constrain the slopes of z to ``b + tau * score``. Give one (K-1,) vector for all columns,
            a (K-1, r) array, or a list with a vector or None (free slopes) for each column. An entry of that
            list may be a (K-1, m) matrix, such as a spline in Y, which gives the column m values of tau.
        domain: (points, r) values of z, besides the rows, at which the cumulative curves must not cross; see `box`.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: "cumulative" for the model above. "continuation_ratio" makes its left side ``link(P(Y = k | Y >= k))``,
            and "adjacent_category" makes it ``log(P(Y = k) / P(Y = k + 1))``. Those two need no order constraints.
        threshold_structure: "flexible", "equidistant", "symmetric", or a constant (K-1, m) basis that spans a column
            of ones. The thresholds, and the free slopes of each column of z, are then combinations of its columns.
        method: "newton", "bfgs" or "lbfgs". All three give the same estimates, and Newton's method is the fastest.
        prior: normal priors on the slopes. The estimate is then the posterior mode, and its errors come from the
            penalised information.
        bias_reduction: whether to solve Firth's adjusted score equations, whose root is finite on separated data too.
        censored: (n,) -1 where Y is at most y, 0 where it equals y, and 1 where it is at least y.
        high: (n,) codes for interval censoring: Y is from y to `high`, both included. This is slower than `censored`,
            and takes fewer levels. In the continuation-ratio family, a row that is censored but not right-censored
            gives INVALID_DATA.
        s: (n, t) predictors of the log of the scale. The whole linear predictor is divided by ``exp(s @ zeta)``.
        group: (n,) codes from 0 to `n_groups` - 1. Each group has a normal random intercept.
        n_groups: the number of groups, required with `group`. It must be a constant.
        random: in place of `group`, a `RandomEffects` for each grouping. That allows random slopes, and nested or
            crossed groupings.
        quadrature_nodes: the number of nodes for each random effect, or 1 for the Laplace approximation. By default, up
            to three effects of one grouping or of nested ones get as many nodes as accuracy needs, and others get 1.
        weight_kind: with random effects, "frequency" counts copies of a row within its groups, and "group" counts
            copies of its whole group of the first grouping. Positive weights that then differ within such a group
            give INVALID_DATA.
        careful: whether to include the fallback solver, which handles separated, ill-conditioned and difficult
            boundary data. Without it the function compiles faster, and such data get NOT_CONVERGED. It is never
            included in float32. `ppojax.studies.run` adds it for the replicates that need it, whatever this says.
        allow_float32: whether to compute in float32 if no argument is float64.

    Returns:
        A `Fit`. Read its `status` first: a problem in the data's values gives a status and NaN, and not an exception.

    Raises:
        TypeError: if no argument is float64 and `allow_float32` is False, or `prior` is not a `Prior`.
        ValueError: for a wrong shape, an invalid option, incompatible options, or a model over a size limit.

    Examples:
        A 2 x 2 table with an odds ratio of 9:

        >>> with jax.enable_x64():
        ...     table = fit([0, 1, 0, 1], jnp.array([0, 0, 1, 1]), n_levels=2, weights=jnp.array([3, 1, 1, 3]))
        ...     print(f"{jnp.exp(table.beta[0]):.3f}")
        9.000
    """
    terms = list_random_terms(random, group, n_groups)
    dtype = select_float_dtype([x, z, s, weights, offset, *(term.slopes for term in terms)], allow_float32)
    groupings, codes, w = read_random_terms(terms, y, dtype)
    spec = Spec(
        n_levels=n_levels,
        link=link,
        family=family,
        method=method,
        bias_reduction=bias_reduction,
        censoring=read_censoring_kind(censored, high),
        groupings=groupings,
        quadrature_nodes=quadrature_nodes,
        weights_count_groups=read_weight_kind(weight_kind, weights, codes),
    )
    arguments = RowData(
        y=y, x=x, z=z, weights=weights, offset=offset, high=high, censored=censored, s=s, group=codes, w=w
    )
    data, spec = read_model_data(
        arguments, spec, dtype, scores=scores, domain=domain, prior=prior, threshold_structure=threshold_structure
    )

    override = fit_override.value
    use_fallback = careful if override is None else override.use_fallback
    result = _fit_one(data, spec, use_fallback and dtype == jnp.float64)
    if override is not None:
        override.observe_status(result.status)
    return result


@jax.jit(static_argnames="spec")
def _summarise_one(data: ModelData, concentration: Array, below: Array, spec: Spec) -> PosteriorSummary:
    return make_sequential_vmap(summarise_posterior)(approximate_posterior(data, spec, concentration), below)


@suspend_checks
def posterior(
    y: ArrayLike,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    n_levels: int,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    scores: Scores | None = None,
    domain: ArrayLike | None = None,
    link: str = "logit",
    prior: Prior | None = None,
    concentration: ArrayLike = 1.0,
    below: ArrayLike = 0.0,
) -> PosteriorSummary:
    """Compute each slope's posterior mean, SD and probability of lying below a number, by importance sampling.

    The function is pure, takes no random key, and gives the same result at every call.

    Args:
        y: (n,) level codes from 0 to `n_levels` - 1.
        x: (n, p) predictors with one slope.
        z: (n, r) predictors whose slope varies by cutpoint.
        n_levels: K, the number of levels of Y. It must be a constant.
        weights: (n,) frequency weights.
        offset: (n,) known terms of the linear predictor.
        scores: numbers that constrain the slopes of z, as in `fit`.
        domain: (points, r) values of z, besides the rows, at which the curves must not cross.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        prior: normal priors on the slopes. A slope without one has a flat prior.
        concentration: the Dirichlet prior on the level probabilities at the predictors' means, in observations for
            each level. Give one number, or a (K,) vector.
        below: the number with which each slope is compared, on the scale of the link.

    Returns:
        A record with `status`, `mean`, `sd`, `below` and `error`. `mean`, `sd` and `below` each have `beta` (p,) and
        `gamma` (K-1, r). `error` bounds the probabilities' Monte Carlo standard error. The status is SEPARATED if
        the posterior is improper, and NOT_CONVERGED if `error` stays above 0.02. The summaries are then NaN.

    Raises:
        TypeError: if no argument is float64, or `prior` is not a `Prior`.
        ValueError: for a wrong shape, an invalid option, or more than 300 parameters.
    """
    dtype = select_float_dtype([x, z, weights, offset], allow_float32=False)
    arguments = RowData(y=y, x=x, z=z, weights=weights, offset=offset)
    data, spec = read_model_data(arguments, Spec(n_levels, link), dtype, scores=scores, domain=domain, prior=prior)
    check_posterior_size(spec, data.x_count, data.z_count)
    concentration = jnp.asarray(concentration, dtype)
    below = jnp.asarray(below, dtype)
    if concentration.shape not in ((), (spec.n_levels,)):
        raise ValueError(
            f"concentration must be a number, or one for each of {spec.n_levels} levels; got {concentration.shape}"
        )
    if below.ndim > 0:
        raise ValueError(f"below must be a number; got shape {below.shape}")
    return _summarise_one(data, jnp.broadcast_to(concentration, spec.n_levels), below, spec)


@suspend_checks
def influence(
    y: ArrayLike,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    **options: Any,
) -> UserCoefficients:
    """Differentiate each estimate in each row's weight. That approximates the effect of one more copy of the row.

    Args:
        y: (n,) level codes.
        x: (n, p) predictors with one slope.
        z: (n, r) predictors whose slope varies by cutpoint.
        weights: (n,) frequency weights; by default all 1.
        **options: the other arguments of `fit`, including `n_levels`.

    Returns:
        A record like `Fit.se` with a first axis of rows: `thresholds` (n, K-1), `beta` (n, p), `gamma` (n, K-1, r), and
        `zeta`, `group_sd` and `group_correlation` if the model has them. It is NaN for an estimate that is not finite.

    Raises:
        TypeError: as `fit` does.
        ValueError: as `fit` does.
    """
    dtype = select_float_dtype([x, z, weights], options.get("allow_float32", False))

    def compute_estimates(row_weights: Array) -> UserCoefficients:
        return get_estimates(fit(y, x, z, weights=row_weights, **options))

    def move_rows_first(derivatives: Array, estimate: Array) -> Array:
        return jnp.where(jnp.isfinite(estimate), jnp.moveaxis(derivatives, -1, 0), jnp.nan)

    row_weights = jnp.ones(len(jnp.asarray(y)), dtype) if weights is None else jnp.asarray(weights, dtype)
    return jax.tree.map(move_rows_first, jax.jacrev(compute_estimates)(row_weights), compute_estimates(row_weights))


@suspend_checks
def score_statistic(
    params: Coefficients[Array],
    y: ArrayLike,
    x: ArrayLike | None = None,
    z: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    scores: Scores | None = None,
    link: str = "logit",
    family: str = "cumulative",
    threshold_structure: ThresholdStructure = "flexible",
) -> Array:
    """Compute Rao's score statistic for a restricted fit within a larger model.

    It uses the observed information. A cumulative model with z, and the cauchit link, use the expected information
    instead, for up to 128 levels.

    Args:
        params: the restricted fit, written with the larger model's shapes: `thresholds` (K-1,), `beta` (p,) and `gamma`
            (K-1, r). For example, a slope that the restricted model omits is 0.
        y: (n,) level codes.
        x: (n, p) the larger model's predictors with one slope.
        z: (n, r) its predictors whose slope varies by cutpoint.
        weights: (n,) frequency weights.
        offset: (n,) known terms of the linear predictor.
        scores: numbers that constrain the larger model's slopes of z, as in `fit`.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: the family of both models, as in `fit`.
        threshold_structure: the larger model's, as in `fit`.

    Returns:
        A scalar, which is chi-square with one degree of freedom for each restriction if the restricted model holds.
        It is NaN if the information is singular.

    Raises:
        TypeError: if no argument is float64.
        ValueError: for a wrong shape or an invalid option.
    """
    dtype = select_float_dtype([params.thresholds, x, z, weights, offset], allow_float32=False)
    arguments = RowData(y=y, x=x, z=z, weights=weights, offset=offset)
    spec = Spec(len(params.thresholds) + 1, link, family=family)
    data, spec = read_model_data(arguments, spec, dtype, scores=scores, threshold_structure=threshold_structure)
    return compute_restricted_score(data, spec, params)
