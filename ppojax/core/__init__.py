"""The mathematics, in pure JAX: everything here works under the caller's `jit`, `vmap` and `grad`.

The names in `__all__` are public. The others are what the package's outer layers may use.
"""

from ppojax.core.api import fit, influence, posterior, score_statistic
from ppojax.core.data.model_data import ModelData, encode_rows
from ppojax.core.data.random_terms import RandomArgument, RandomEffects, build_grouping, list_random_terms
from ppojax.core.data.real_arrays import convert_to_real_array
from ppojax.core.data.rows import DESIGN_FIELDS, RowData
from ppojax.core.data.threshold_basis import ThresholdStructure
from ppojax.core.data.validation import (
    ModelOptions,
    Scores,
    read_censoring_kind,
    read_model_options,
    read_weight_kind,
)
from ppojax.core.fitting.fallback_solver import run_fallback_solver
from ppojax.core.fitting.fast_solver import run_fast_solver
from ppojax.core.fitting.override import FitOverride, fit_override
from ppojax.core.fitting.retry import (
    estimate_block_shape,
    merge_fallback_result,
    needs_fallback,
    retry_unconverged,
)
from ppojax.core.fitting.solution import Solution
from ppojax.core.inference.covariance import MAX_COVARIANCE_SIZE, covariance, multiply_covariance, standard_error
from ppojax.core.inference.group_inference import (
    compute_group_influence,
    compute_group_scores,
    differentiate_effect_functions,
)
from ppojax.core.inference.importance_sampling import draw_t_points
from ppojax.core.inference.joint_posterior import EffectTerm, JointDraw, JointPosterior, build_working_model
from ppojax.core.inference.posterior import DEFAULT_LOG_SCALE_SD, LaplaceApproximation, approximate_posterior
from ppojax.core.inference.profile import ProfilePoint, compute_profile_at_sd, compute_profile_point
from ppojax.core.inference.score import RowGradients, compute_restricted_score, compute_row_gradients
from ppojax.core.kernels.backend import is_numpy, use_numpy, xp
from ppojax.core.kernels.blocks import get_fallback_batch_size, move_batch_axis_first
from ppojax.core.kernels.flags import suspend_checks
from ppojax.core.kernels.row_ops import sum_by_level
from ppojax.core.kernels.simulated_rows import assemble_simulated_rows, build_predictor_columns
from ppojax.core.kernels.special import exp, log
from ppojax.core.kernels.xla_hints import KernelMode, is_on_cpu, kernel_mode
from ppojax.core.model.admissibility import admissible_interval, box, check_box, check_rows, compute_gaps
from ppojax.core.model.capabilities import Feature, Operation, is_supported, require_support
from ppojax.core.model.concordance import RankSummary, compute_table_rank_summary, rank_summary
from ppojax.core.model.conversions import RULES, SCALES, convert
from ppojax.core.model.effect_averages import compute_effect_covariance, convert_covariance_gradient
from ppojax.core.model.groupings import (
    Grouping,
    Groupings,
    build_block_mask,
    count_dense_entries,
    list_effect_slices,
    read_quadrature_nodes,
)
from ppojax.core.model.likelihood import log_likelihood
from ppojax.core.model.markov import occupancy
from ppojax.core.model.predictor import compute_linear_predictor
from ppojax.core.model.priors import Prior, build_prior_table
from ppojax.core.model.probabilities import category_probabilities, compute_link_tails, cumulative_probabilities
from ppojax.core.model.probability_derivatives import (
    RowArrays,
    compute_predictor_jacobian,
    differentiate_expectations,
    evaluate_rows,
)
from ppojax.core.model.results import (
    Coefficients,
    Extended,
    Fit,
    GroupEffects,
    Limit,
    PredictedEffects,
    Status,
    Trend,
    get_estimates,
)
from ppojax.core.model.row_derivatives import compute_density_and_slope
from ppojax.core.model.scalars import read_count, select_float_dtype
from ppojax.core.model.size_limits import (
    MAX_FREE_LEVELS,
    MAX_PREDICTORS,
    MAX_RANDOM_EFFECTS,
    LevelsError,
    check_model_size,
    check_posterior_size,
    check_rows_per_level,
)
from ppojax.core.model.sparse_levels import has_sparse_levels
from ppojax.core.model.spec import FAMILIES, MAX_LEVELS, Spec, check_family
from ppojax.core.model.thresholds import Params, ordered_thresholds, raw_thresholds
from ppojax.core.objectives.node_counts import count_row_evaluations

__all__ = [
    "Coefficients",
    "Extended",
    "Fit",
    "Params",
    "Prior",
    "RandomEffects",
    "Status",
    "admissible_interval",
    "box",
    "category_probabilities",
    "check_box",
    "check_rows",
    "convert",
    "covariance",
    "cumulative_probabilities",
    "fit",
    "influence",
    "log_likelihood",
    "occupancy",
    "ordered_thresholds",
    "posterior",
    "rank_summary",
    "raw_thresholds",
    "score_statistic",
    "standard_error",
]
