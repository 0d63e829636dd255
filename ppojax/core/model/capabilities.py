"""The capability table: which operations refuse which features of a model, and why.

Every such refusal in the package comes from `require_support`, and a test compares the manual's table with this one.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple


class Feature(enum.Enum):
    """A part of a model or of its estimation beyond the plain likelihood. The value names it in messages."""

    CENSORING = "censoring"
    SCALE = "scale effects"
    RANDOM_EFFECTS = "random effects"
    CROSSED_GROUPS = "crossed groupings"
    FAMILY = "a continuation-ratio or adjacent-category family"
    ADJACENT_CATEGORY = "the adjacent-category family"
    THRESHOLD_STRUCTURE = "structured thresholds"
    CAUCHIT = "the cauchit link"
    PRIOR = "a prior"
    BIAS_REDUCTION = "bias reduction"


class Operation(enum.Enum):
    """Something that a user asks of a model. The value names it in messages."""

    BIAS_REDUCTION = "bias reduction"
    CENSORING = "censoring"
    LEFT_CENSORING = "left or interval censoring"
    QUASI_NEWTON = "`method='bfgs'` or `'lbfgs'`"
    SAMPLING_WEIGHTS = "`weight_kind='sampling'`"
    SANDWICH = "`robust`"
    BOOTSTRAP = "`bootstrap`"
    VALIDATION = "`validate`"
    INFLUENCE = "`influence`"
    POSTERIOR = "the posterior"
    LR_TEST = "the likelihood-ratio test"
    PROFILE_INTERVAL = "a profile interval"
    SCORE_TEST = "the score test"
    BRANT_TEST = "the Brant test"
    PO_TEST = "`po_test`"
    ODDS_RATIOS = "`odds_ratios` or `contrast`"


class Refusal(NamedTuple):
    """One row of the table: each of the `operations` refuses a model with any of the `features`."""

    operations: tuple[Operation, ...]
    features: tuple[Feature, ...]
    explanation: str  # the reason, or what to use instead


EXTENSIONS = (Feature.CENSORING, Feature.SCALE, Feature.RANDOM_EFFECTS)  # the features that change the likelihood
VARIANTS = (Feature.FAMILY, Feature.THRESHOLD_STRUCTURE, Feature.CAUCHIT)  # those that change the model's form
ADJUSTMENTS = (Feature.PRIOR, Feature.BIAS_REDUCTION)  # those that move the estimate away from its maximum

_RANGE_EXPLANATION = (
    "the likelihood of such a range is not concave, so a maximum cannot be verified; use `family='cumulative'`"
)

REFUSALS = (
    Refusal((Operation.CENSORING,), (Feature.ADJACENT_CATEGORY,), _RANGE_EXPLANATION),
    Refusal((Operation.LEFT_CENSORING,), (Feature.FAMILY,), _RANGE_EXPLANATION),
    Refusal(
        (Operation.BIAS_REDUCTION,),
        (Feature.CENSORING,),
        "the bias depends on how the rows were censored, which the model does not describe, so use a prior",
    ),
    Refusal(
        (Operation.BIAS_REDUCTION,),
        (Feature.SCALE, Feature.RANDOM_EFFECTS, *VARIANTS),
        "the adjusted score is implemented only for the plain cumulative model, so use a prior",
    ),
    Refusal((Operation.BIAS_REDUCTION,), (Feature.PRIOR,), "give one of them, not both: a prior adds bias"),
    Refusal(
        (Operation.QUASI_NEWTON,),
        (Feature.SCALE, Feature.RANDOM_EFFECTS, *VARIANTS),
        "these optimisers need a concave likelihood with ordered, unstructured thresholds, so use `method='newton'`",
    ),
    Refusal(
        (Operation.QUASI_NEWTON,),
        (Feature.BIAS_REDUCTION,),
        "bias reduction solves equations and has no objective, so it needs `method='newton'`",
    ),
    Refusal(
        (Operation.SAMPLING_WEIGHTS, Operation.SANDWICH, Operation.BOOTSTRAP),
        ADJUSTMENTS,
        "the variance of a shrunken estimate understates its error",
    ),
    Refusal(
        (
            Operation.SAMPLING_WEIGHTS,
            Operation.SANDWICH,
            Operation.BOOTSTRAP,
            Operation.VALIDATION,
            Operation.INFLUENCE,
            Operation.BRANT_TEST,
        ),
        (Feature.CROSSED_GROUPS,),
        "it needs independent groups, and crossed effects make every group depend on the others",
    ),
    Refusal((Operation.POSTERIOR,), (Feature.BIAS_REDUCTION,), "it needs the likelihood and a prior"),
    Refusal(
        (Operation.LR_TEST, Operation.PROFILE_INTERVAL, Operation.SCORE_TEST, Operation.BRANT_TEST),
        ADJUSTMENTS,
        "it needs the maximum of the likelihood, so use Wald's method",
    ),
    Refusal(
        (Operation.BRANT_TEST,),
        (Feature.CENSORING, Feature.SCALE),
        "it compares binary fits, in which a censored row has no outcome and a scale is not identified; "
        "use `method='wald'`",
    ),
    Refusal(
        (Operation.BRANT_TEST,),
        (Feature.FAMILY,),
        "it compares cumulative fits, so use the likelihood-ratio or the score test",
    ),
    Refusal(
        (Operation.PO_TEST,),
        (Feature.PRIOR,),
        "a prior shrinks the departures that are tested, so fit without it, or use `posterior().gamma`",
    ),
    Refusal(
        (Operation.ODDS_RATIOS,),
        (Feature.SCALE,),
        "the odds ratio differs by level and with the scale, so use `effect(at, 'odds_ratio', level)`",
    ),
)


def _find_refusal(operation: Operation, features: Collection[Feature]) -> Refusal | None:
    for refusal in REFUSALS:
        if operation in refusal.operations and any(feature in features for feature in refusal.features):
            return refusal
    return None


def is_supported(operation: Operation, features: Collection[Feature]) -> bool:
    """Return whether `operation` accepts a model with these `features`."""
    return _find_refusal(operation, features) is None


def require_support(operation: Operation, features: Collection[Feature]) -> None:
    """Raise ValueError, with the table's explanation, if `operation` refuses a model with these `features`."""
    refusal = _find_refusal(operation, features)
    if refusal is not None:
        refused_names = " and ".join(feature.value for feature in refusal.features if feature in features)
        message = f"{operation.value} is not available with {refused_names}; {refusal.explanation}"
        raise ValueError(message.replace("`", ""))
