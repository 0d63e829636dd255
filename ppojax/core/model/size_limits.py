"""Size limits, checked before any computation so that an oversized problem is refused at once."""

from ppojax.core.model.spec import Spec

MAX_PREDICTORS = 1_000
MAX_VARYING = 50
MAX_FREE_LEVELS = 128
MAX_BFGS_PARAMETERS = 2_000
MAX_POSTERIOR_PARAMETERS = 300
MAX_DENSE_PARAMETERS = 600
MAX_DENSE_VALUES = 20_000_000
MAX_RANDOM_EFFECTS = 12
MAX_CORNER_EFFECTS = 5_000
MAX_EFFECT_PAIRS = 30_000_000
MAX_STRUCTURED_LEVELS = 1_000
MAX_CONSTRAINTS = 20_000_000
MAX_BIAS_REDUCTION_CELLS = 10_000_000

# Y is treated as continuous if it has more levels than the first number, and fewer rows per level than the second.
_MAX_DISCRETE_LEVELS = 20
_MIN_ROWS_PER_LEVEL = 4

_SCORES_ADVICE = "give scores instead, so that the slope is b + tau * score"


class LevelsError(ValueError):
    """An error that a wrong number of levels could cause."""


def check_posterior_size(spec: Spec, x_count: int, z_count: int) -> None:
    """Raise LevelsError if the model has too many parameters for the posterior."""
    parameter_count = spec.count_parameters(x_count, z_count)
    if parameter_count > MAX_POSTERIOR_PARAMETERS:
        raise LevelsError(
            f"a posterior takes at most {MAX_POSTERIOR_PARAMETERS} parameters, "
            f"and the model has {parameter_count:,}; group the levels"
        )


def check_rows_per_level(spec: Spec, z_count: int, total_weight: float, observed_level_count: int) -> None:
    """Raise LevelsError if the model has a free slope at each cutpoint of a continuous Y."""
    has_many_levels = observed_level_count > _MAX_DISCRETE_LEVELS
    is_continuous = has_many_levels and total_weight < _MIN_ROWS_PER_LEVEL * observed_level_count
    if is_continuous and spec.get_free_columns(z_count):
        raise LevelsError(
            f"Y looks continuous ({observed_level_count:,} levels in {total_weight:,.0f} rows), so a free slope per "
            f"cutpoint cannot be estimated; {_SCORES_ADVICE}"
        )


def _check_dense_size(spec: Spec, row_count: int, parameter_count: int) -> None:
    """Raise LevelsError if the general objective's design matrices would be too large."""
    value_count = row_count * parameter_count
    description = "a model with intervals, a scale, groups, structured thresholds or the cauchit link"
    product = "rows x parameters"
    if not spec.is_cumulative:
        value_count = value_count * max(1, spec.n_levels // 2)
        description = f"family={spec.family!r}"
        product = "rows x parameters x half the levels"
    if parameter_count > MAX_DENSE_PARAMETERS or value_count > MAX_DENSE_VALUES:
        raise LevelsError(
            f"{description} takes at most {MAX_DENSE_PARAMETERS} parameters, and {MAX_DENSE_VALUES:,} {product}; "
            f"this has {parameter_count:,} and {value_count:,}. Group Y"
        )


def _check_random_size(spec: Spec) -> None:
    """Raise ValueError if the dense part of the random effects' Hessian would be too large."""
    if spec.effect_count > MAX_RANDOM_EFFECTS:
        raise ValueError(f"each row has {spec.effect_count} random effects; the limit is {MAX_RANDOM_EFFECTS}")
    *other_sizes, largest_size = sorted(grouping.size for grouping in spec.groupings)
    other_size = sum(other_sizes)
    if other_size > MAX_CORNER_EFFECTS or largest_size * other_size > MAX_EFFECT_PAIRS:
        raise ValueError(
            f"the largest grouping has {largest_size:,} effects in all its groups, and the others {other_size:,}; the "
            f"limits are {MAX_CORNER_EFFECTS:,} for the others, and {MAX_EFFECT_PAIRS:,} for the product"
        )


def check_model_size(spec: Spec, row_count: int, x_count: int, z_count: int, point_count: int = 0) -> None:
    """Raise ValueError if the model exceeds a limit. The curves must be ordered at `point_count` values of z."""
    if x_count + z_count > MAX_PREDICTORS or z_count > MAX_VARYING:
        raise ValueError(
            f"the model has {x_count + z_count:,} predictor columns, {z_count} of them varying; "
            f"the limits are {MAX_PREDICTORS:,} and {MAX_VARYING}"
        )
    if spec.get_free_columns(z_count) and spec.n_levels > MAX_FREE_LEVELS:
        raise LevelsError(
            f"a free slope per cutpoint takes at most {MAX_FREE_LEVELS} levels, "
            f"and Y has {spec.n_levels:,}; {_SCORES_ADVICE}"
        )
    parameter_count = spec.count_parameters(x_count, z_count)
    if spec.method == "bfgs" and parameter_count > MAX_BFGS_PARAMETERS:
        raise LevelsError(
            f"dense BFGS takes at most {MAX_BFGS_PARAMETERS:,} parameters, "
            f"and the model has {parameter_count:,}; use method='newton'"
        )
    cell_count = row_count * spec.n_levels * (1 + z_count)
    if spec.bias_reduction and cell_count > MAX_BIAS_REDUCTION_CELLS:
        raise LevelsError(
            f"bias reduction evaluates every level in every row: rows x levels x (1 + varying columns) may be at most "
            f"{MAX_BIAS_REDUCTION_CELLS:,}, and is {cell_count:,}; use a prior, or group Y"
        )
    if spec.groupings:
        _check_random_size(spec)
    if spec.is_dense:
        _check_dense_size(spec, row_count, spec.count_design_columns(x_count, z_count))
    if z_count > 1 and spec.is_cumulative and point_count * spec.n_levels > MAX_CONSTRAINTS:
        raise LevelsError(
            f"ordering {spec.n_levels:,} levels at {point_count:,} values of z exceeds the limit of "
            f"{MAX_CONSTRAINTS:,} constraints; let fewer predictors vary, or group the levels"
        )
