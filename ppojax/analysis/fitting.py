"""`fit`, which takes a formula and a table and returns a `Model`."""

import dataclasses
import warnings

import numpy as np

from ppojax.analysis.argument_types import LevelValues, PriorArgument, RowValues, TableLike, VaryingArgument
from ppojax.analysis.data.formatting import format_values
from ppojax.analysis.data.priors import read_priors
from ppojax.analysis.data.sample import Sample
from ppojax.analysis.data.sample_reader import read_sample
from ppojax.analysis.data.scores import read_varying
from ppojax.analysis.domain import build_domain_matrix
from ppojax.analysis.fitted_model import FittedModel, fit_model
from ppojax.analysis.inference.clusters import read_clusters
from ppojax.analysis.inference.covariance import ModelBased, Sandwich
from ppojax.analysis.model import Model
from ppojax.analysis.reports.statuses import explain_status, find_uncentred_scale_terms
from ppojax.analysis.specification import ModelSpecification
from ppojax.core import Operation, Status, ThresholdStructure, read_quadrature_nodes, require_support

_ALIAS_TOLERANCE = 1e-9  # a relatively smaller coefficient of an aliased column is rounding error
_MAX_LISTED_COLUMNS = 20


class FitWarning(UserWarning):
    """A fit needs attention, and the message says why.

    Its status is not CONVERGED, it omits columns that the data do not identify, or it has a prior or an offset beside
    scale terms that are not centred.
    """


def _regress_aliased_columns(predictors: np.ndarray, aliased_columns: np.ndarray) -> np.ndarray:
    """Return the (1 + predictors, aliased columns) intercepts and slopes that reproduce each aliased column."""
    means = predictors.mean(0)
    sds = predictors.std(0)
    aliased_means = aliased_columns.mean(0)
    standardised_slopes = np.linalg.lstsq((predictors - means) / sds, aliased_columns - aliased_means)[0]
    is_nonzero = np.abs(standardised_slopes) > _ALIAS_TOLERANCE * aliased_columns.std(0)
    slopes = np.where(is_nonzero, standardised_slopes, 0) / sds[:, None]
    intercepts = aliased_means - means @ slopes
    intercept_tolerance = _ALIAS_TOLERANCE * (np.abs(means) @ np.abs(slopes))
    intercepts[np.abs(intercepts) < intercept_tolerance] = 0
    return np.vstack([intercepts, slopes])


def _drop_aliased_columns(sample: Sample) -> Sample:
    """Return the sample without the interaction columns that are linear combinations of earlier columns.

    Those arise from empty cells.

    Raises:
        ValueError: For any other linear dependence, which is a mistake in the formula.
    """
    design = sample.design
    # With no varying terms, the solver's column indices are those of the design.
    common_slope_model = fit_model(ModelSpecification(sample, tuple(design.term_columns), {}))
    dependent_columns = common_slope_model.fit.dependent_columns.tolist()
    interaction_terms = [term for term in design.term_columns if len(design.term_factors[term]) > 1]
    interaction_columns = common_slope_model.specification.get_columns(interaction_terms)
    invalid_names = [design.column_names[column] for column in dependent_columns if column not in interaction_columns]
    if invalid_names:
        raise ValueError(
            "these columns are constant, or combinations of the others: "
            f"{format_values(invalid_names, _MAX_LISTED_COLUMNS)}. Remove them from the formula"
        )
    matrix = np.delete(sample.rows.x, dependent_columns, axis=1)
    has_weight = sample.rows.weights > 0
    coefficients = _regress_aliased_columns(matrix[has_weight], sample.rows.x[has_weight][:, dependent_columns])
    reduced_design = design.drop_aliased_columns(dependent_columns, coefficients)
    return dataclasses.replace(sample.replace_rows(x=matrix), design=reduced_design, domain=matrix[:0])


def _build_specification(
    sample: Sample, varying: VaryingArgument | None, domain: TableLike, prior: PriorArgument | None
) -> ModelSpecification:
    """Validate the arguments that refer to the sample's terms, and return the model with all of those terms."""
    varying_terms = read_varying(sample, varying)
    specification = ModelSpecification(sample, tuple(sample.design.term_columns), varying_terms)
    if prior is not None:
        specification = specification.replace_sample_fields(prior=read_priors(sample.design, varying_terms, prior))
    if domain is not None:
        specification = specification.replace_sample_fields(domain=build_domain_matrix(specification, domain))
    return specification


def _check_status(fitted_model: FittedModel) -> None:
    """Raise ValueError for the statuses that mean that the input is at fault."""
    sample = fitted_model.sample
    status = fitted_model.fit.status
    column_names = format_values(sample.design.column_names)
    if status == Status.SINGULAR and (sample.rows.s is not None or sample.groupings):
        raise ValueError(
            "the data do not identify the scale or the random effects beside the slopes, as with a constant or "
            "repeated scale column, or with two levels of Y"
        )
    if status == Status.SINGULAR:
        raise ValueError(f"the columns {column_names} are nearly collinear; remove some from the formula")
    if status == Status.INVALID_DATA:
        raise ValueError(f"sums of the weights or of the columns {column_names} overflow; rescale them")


def fit_sample(
    sample: Sample,
    varying: VaryingArgument | None,
    prior: PriorArgument | None = None,
    bias_reduction: bool = False,
    domain: TableLike = None,
    quadrature_nodes: int | None = None,
) -> Model:
    """Fit a sample that has been read, for `fit` and `pool`. A warning is attributed to their caller."""
    quadrature_nodes = read_quadrature_nodes(quadrature_nodes, sample.group_structure)
    sample = dataclasses.replace(sample, bias_reduction=bias_reduction, quadrature_nodes=quadrature_nodes)
    specification = _build_specification(sample, varying, domain, prior)
    if not sample.has_only_right_censoring:
        require_support(Operation.LEFT_CENSORING, sample.features)
    if sample.has_sampling_weights:
        require_support(Operation.SAMPLING_WEIGHTS, specification.sample.features)
    fitted_model = fit_model(specification)
    if fitted_model.fit.status == Status.SINGULAR and len(fitted_model.fit.dependent_columns):
        reduced_sample = _drop_aliased_columns(fitted_model.sample)
        fitted_model = fit_model(_build_specification(reduced_sample, varying, domain, prior))
    _check_status(fitted_model)

    has_aliased_columns = bool(fitted_model.sample.design.aliases.column_names)
    has_uncentred_scale = bool(find_uncentred_scale_terms(fitted_model.sample))
    if fitted_model.fit.status != Status.CONVERGED or has_aliased_columns or has_uncentred_scale:
        warnings.warn(explain_status(fitted_model), FitWarning, stacklevel=3)
    if sample.has_sampling_weights:
        return Model.from_covariance(Sandwich(fitted_model, read_clusters(sample, None)))
    return Model.from_covariance(ModelBased(fitted_model))


def fit(
    formula: str,
    frame: TableLike,
    varying: VaryingArgument | None = None,
    weights: RowValues | None = None,
    levels: LevelValues = None,
    link: str = "logit",
    *,
    family: str = "cumulative",
    threshold_structure: ThresholdStructure = "flexible",
    weight_kind: str | None = None,
    scale: str | None = None,
    prior: PriorArgument | None = None,
    bias_reduction: bool = False,
    domain: TableLike = None,
    method: str = "newton",
    quadrature_nodes: int | None = None,
) -> Model:
    """Fit an ordinal regression model to a table: by default, the proportional-odds model.

    Y has K ordered levels, and a cutpoint is the boundary between two adjacent ones. For each cutpoint k,

        link(P(Y <= levels[k])) = (thresholds[k] - x @ beta - z @ gamma[k] - offset - w @ u) / exp(s @ zeta)

    The columns z are those of the `varying` terms, and x are the others. The offset, the scale columns s, and the
    normal random effects u with their predictors w, are optional. A positive slope means higher Y. Rows with a missing
    value are dropped, and counted in `Model.dropped_rows`.

    Args:
        formula: A formula such as ``"nausea ~ tx * sex + bs(age, df=4) + offset(base)"``. A censored response is
            ``interval(low, high)``. Random effects are written as in R's lme4: ``+ (1 | patient)``,
            ``+ (1 + week | patient)``, with ``||`` for independent effects, or ``+ (1 | school/class)``. It is
            evaluated as Python, so it must not come from untrusted input.
        frame: A pandas, polars or Arrow table, or a dict of arrays.
        varying: The terms whose slopes vary by cutpoint. A list gives each a free slope at every cutpoint. A mapping
            from terms to scores gives the slope ``b + tau * score``. Scores are K-1 numbers, a (K-1, m) matrix with
            a tau for each column, a function that computes either from the array of the levels under the cutpoints,
            a formula in the response such as ``"rcs(y, 4)"``, or None for free slopes.
        weights: A column name, or a non-negative number for each row. Whole numbers are counts, unless `weight_kind`
            says otherwise.
        levels: The K levels of Y, from lowest to highest. They are required for text. By default, the sorted values of
            a numeric Y or the categories of an ordered one.
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        family: "cumulative" for the model above. "continuation_ratio" makes its left side ``link(P(Y = k | Y >= k))``,
            and "adjacent_category" makes it ``log(P(Y = k) / P(Y = k + 1))`` and needs the logit link. Those two
            cannot give negative probabilities, however the slopes vary.
        threshold_structure: "flexible", "equidistant", "symmetric", or a (K-1, m) basis that spans a column of ones.
            The thresholds and any free slopes are then combinations of its columns, and any scores must be.
        weight_kind: "frequency", or "sampling" for survey or inverse-probability weights, which get design-based
            standard errors. It is required if the weights are not whole numbers. With random effects, "frequency"
            counts copies of a row within its group, and "group" counts copies of the whole outermost group; it is then
            required if the weights are constant within every group. A "sampling" weight is that of such a whole group.
        scale: A formula for the log of the scale, such as ``"~ tx"``.
        prior: Normal priors by term, on the scale of the link: ``{"tx": (0, 0.5)}`` is a mean and an SD for its slopes.
            A scored term also takes ``{"slope": (0, 1), "tau": (0, 0.3)}``, and a free one ``{"departures": 0.3}``,
            the SD of its slopes about a common one. A prior on tau applies to each tau of a matrix of scores. The
            estimate is then the posterior mode.
        bias_reduction: Whether to solve Firth's adjusted score equations, whose root is finite on separated data too.
        domain: Values of the varying predictors, besides those in the data, at which the cumulative curves must not
            cross: ranges such as ``{"age": (18, 100)}``, or a table of points.
        method: The optimiser: "newton", "bfgs" or "lbfgs".
        quadrature_nodes: How random effects are integrated out: 1 for the Laplace approximation, or 3 or more nodes of
            adaptive quadrature for each effect. By default, up to three effects of one grouping or of nested ones get
            quadrature that checks its own error, and other models get the Laplace approximation.

    Returns:
        A `Model`, with the model-based covariance, or with sampling weights the design-based sandwich.

    Raises:
        ValueError: If an argument or a column is invalid, the columns are collinear, or the options cannot be
            combined. The message names the cause.
        TypeError: If an argument has the wrong type.

    Warns:
        FitWarning: Once, if the status is not CONVERGED, a column of an interaction is not identified, or a prior or
            an offset comes with scale terms that are not centred.

    Examples:
        >>> import ppojax
        >>> trial = {"tx": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2] * 2, "count": [20, 15, 5, 10, 15, 15]}
        >>> model = ppojax.fit("y ~ tx", trial, weights="count")
        >>> print(model.status.name, model.thresholds.round(3), model.beta.round(3))
        CONVERGED [0.041 1.793] [1.225]

        With two levels, this is logistic regression:

        >>> table = {"y": [0, 1, 0, 1], "tx": [0, 0, 1, 1], "count": [3, 1, 1, 3]}
        >>> print(f"{np.exp(ppojax.fit('y ~ tx', table, weights='count').beta[0]):.3f}")
        9.000
    """
    sample = read_sample(formula, frame, weights, weight_kind, levels, link, method, scale, family, threshold_structure)
    return fit_sample(sample, varying, prior, bias_reduction, domain, quadrature_nodes)
