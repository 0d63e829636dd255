"""The records that the core's public functions take and return."""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple, Protocol

from jax import Array


class Status(IntEnum):
    """How a fit ended. With the first three there are estimates, and with the others they are NaN.

    Attributes:
        CONVERGED: an interior optimum exists and was reached.
        BOUNDARY: the optimum is on the boundary of the parameter space. Either the cumulative curves would cross
            without the order constraints, or the covariance of the random effects is singular: an SD is 0, or a
            correlation is 1 or -1.
        SEPARATED: no finite optimum exists, or the likelihood is flat in some coefficient. A coefficient that must
            diverge is -inf or inf, and one that the data do not determine is NaN. The others are their limits.
            The signs of at most 200 unrelated coefficients are examined, and any more are NaN too.
        SINGULAR: predictor columns are constant or collinear.
        INVALID_DATA: the data hold NaN or inf, a code out of range, a negative weight, or only one level.
        NOT_CONVERGED: the solver failed, or the data need the fallback solver and `careful` was False.
    """

    CONVERGED = 0
    BOUNDARY = 1
    SEPARATED = 2
    SINGULAR = 3
    INVALID_DATA = 4
    NOT_CONVERGED = 5


class HasCoefficients(Protocol):
    """Any record with the coefficients of the linear predictor: a `Params`, `Coefficients`, `Extended` or `Fit`."""

    @property
    def thresholds(self) -> Array:
        """The (K-1,) thresholds."""

    @property
    def beta(self) -> Array | None:
        """The (p,) slopes of x, or None."""

    @property
    def gamma(self) -> Array | None:
        """The (K-1, r) slopes of z, or None."""


class Coefficients[Values](NamedTuple):
    """One value for each parameter of ``link(P(Y <= k)) = thresholds[k] - x @ beta - z @ gamma[k]``.

    The values may be estimates or standard errors, on the scale of the link. As an argument, `beta` and `gamma` may be
    None in a model without x or z.

    Attributes:
        thresholds: (K-1,) the intercept of each cutpoint.
        beta: (p,) the slopes of x. A positive slope means higher Y.
        gamma: (K-1, r) the slopes of z at each cutpoint.
    """

    thresholds: Values
    beta: Values
    gamma: Values


class Extended[Values](NamedTuple):
    """The `Coefficients` of a model with scale effects or random effects.

    The model is ``link(P(Y <= k)) = (thresholds[k] - x @ beta - z @ gamma[k] - w @ u) / exp(s @ zeta)``. Here u
    holds the m random effects of a row's groups, and w their predictors, which are 1 for an intercept.

    Attributes:
        thresholds: (K-1,) the intercept of each cutpoint.
        beta: (p,) the slopes of x.
        gamma: (K-1, r) the slopes of z at each cutpoint.
        zeta: (t,) the slopes of s on the log of the scale, or None without scale effects.
        group_sd: (m,) the SDs of the normal random effects, or None without any. If the only one is an intercept, its
            shape is ().
        group_correlation: (m, m) their correlations, or None if `group_sd` is None or a scalar. Independent effects
            have a correlation of 0.
    """

    thresholds: Values
    beta: Values
    gamma: Values
    zeta: Values | None = None
    group_sd: Values | None = None
    group_correlation: Values | None = None


class GroupEffects[Values](NamedTuple):
    """The predicted random effects of one grouping, in the units of the linear predictor.

    If the model's only random effect is an intercept, the arrays have no axis of effects.

    Attributes:
        effect: (groups, effects) the conditional mode of each effect, given the data.
        se: (groups, effects) its conditional SD, from the curvature at the mode.
    """

    effect: Values
    se: Values


type PredictedEffects[Values] = GroupEffects[Values] | tuple[GroupEffects[Values], ...]


class Limit[Parameters](NamedTuple):
    """A fit as the limit of ``origin + t * direction`` as t tends to infinity.

    This form gives the predictions of a SEPARATED fit, which its infinite coefficients alone do not determine. The
    direction is one of many, and a prediction that depends on a NaN coefficient may differ along another. A diverging
    scale or SD is not part of the direction: `origin` then holds the large value at which the solver stopped.

    Attributes:
        origin: `Coefficients` or `Extended`. Its values are finite, except for the thresholds of unobserved end levels.
        direction: a record of the same type. It is 0 unless the status is SEPARATED.
    """

    origin: Parameters
    direction: Parameters


class Trend[Values](NamedTuple):
    """The slope ``b + tau * score`` of each column of z that has scores. A value that diverges is NaN.

    Attributes:
        b: (scored columns,) the slope at a score of 0.
        tau: (sets of scores,) the change in the slope for each unit of score. A column of z with a matrix of scores has
            one entry for each column of that matrix.
        se_b: (scored columns,) the standard error of `b`.
        se_tau: (sets of scores,) the standard error of `tau`.
    """

    b: Values
    tau: Values
    se_b: Values
    se_tau: Values


class Fit(NamedTuple):
    """The result of `ppojax.core.fit`, in the units of the user's predictors. Under `vmap`, each array gains an axis.

    Attributes:
        status: () the integer value of a `Status`. Read it before the estimates.
        loglik: () the maximised log-likelihood, without any prior. If SEPARATED it is the supremum, or NaN if
            an SD is infinite.
        thresholds: (K-1,) the intercept of each cutpoint.
        beta: (p,) the slopes of x. A positive slope means higher Y.
        gamma: (K-1, r) the slopes of z at each cutpoint.
        se: the standard errors, as `Coefficients`, or as `Extended` with scale effects or groups. They are NaN where
            Wald inference is not regular: for a diverging coefficient, next to an active constraint, and where `thin`.
        null_loglik: () the maximum log-likelihood with every slope 0. It is NaN with an offset, censoring or groups.
        score_statistic: () the score statistic for that null model, from the observed information. It is NaN where
            `null_loglik` is, and with scale effects, a prior or bias reduction.
        iterations: () the number of solver iterations.
        active: (K,) True for each level whose probability is constrained to 0 somewhere in the domain of z.
        thin: (r,) True for each scored column of z whose levels have too few observations for a standard error or a
            test.
        trend: `b` and `tau` for the columns of z that have scores.
        limit: the estimates as a `Limit`, from which predictions are computed.
        solution: private. It is the solver's state, from which covariances and profiles are computed.
        zeta: (t,) the slopes of s on the log of the scale, or None without scale effects.
        group_sd: the SDs of the random effects, as in `Extended`.
        groups: the predicted random effects, or None without any. For a lone intercept it is one `GroupEffects`, and
            otherwise a tuple with one for each grouping.
        group_correlation: the correlations of the random effects, as in `Extended`. One is NaN if an SD is 0.
    """

    status: Array
    loglik: Array
    thresholds: Array
    beta: Array
    gamma: Array
    se: Coefficients[Array] | Extended[Array]
    null_loglik: Array
    score_statistic: Array
    iterations: Array
    active: Annotated[Array, "K,"]
    thin: Annotated[Array, "r,"]
    trend: Trend[Array]
    limit: Limit
    solution: Any  # a `fitting.solution.Solution`, which this package may not import
    zeta: Array | None = None
    group_sd: Array | None = None
    groups: PredictedEffects[Array] | None = None
    group_correlation: Array | None = None


def split_limit(params: HasCoefficients | Limit) -> tuple[HasCoefficients, HasCoefficients | None]:
    """Return the origin and the direction of a fit or a `Limit`. For other parameters, return them and None."""
    if isinstance(params, Limit):
        return params.origin, params.direction
    limit = getattr(params, "limit", None)
    if limit is None:
        return params, None
    return limit.origin, limit.direction


def get_estimates(fit: Any) -> Any:
    """Return the estimates of a `Fit` or a `BatchFit` as one record, of the same type as its `se`."""
    return type(fit.se)(*(getattr(fit, name) for name in fit.se._fields))
