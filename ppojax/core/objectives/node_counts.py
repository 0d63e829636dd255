"""How many quadrature nodes each solver uses, and how large an error it tolerates."""

from typing import NamedTuple

from ppojax.core.model.spec import Spec


class NodePlan(NamedTuple):
    """The numbers of nodes for each effect, in the rule that is maximised and in the finer one that checks it."""

    node_count: int
    check_count: int
    tolerance: float  # the difference in log-likelihood that they may have, for up to `REFERENCE_GROUP_COUNT` groups


REFERENCE_GROUP_COUNT = 50  # with more groups, a tolerance grows as the root of their number

_LAPLACE_EVALUATIONS_PER_EFFECT = 5

# By the number of effects. The fast solver tries each plan but the last in turn, and the fallback solver uses the last.
# An error of 0.01 in the log-likelihood moves an estimate by about a hundredth of its standard error.
_PLANS = {
    1: (NodePlan(9, 17, 3e-4), NodePlan(64, 127, 2e-3)),
    2: (NodePlan(6, 9, 1e-2), NodePlan(11, 16, 1e-2), NodePlan(24, 36, 3e-2)),
    3: (NodePlan(5, 7, 2e-2), NodePlan(8, 11, 2e-2), NodePlan(12, 16, 5e-2)),
}


def list_node_plans(spec: Spec) -> tuple[NodePlan, ...]:
    """Return the plans of a model that uses quadrature. A number of nodes that the user chose is not checked."""
    if spec.quadrature_nodes is not None:
        return (NodePlan(spec.quadrature_nodes, spec.quadrature_nodes, float("inf")),) * 2
    return _PLANS[spec.effect_count]


def count_row_evaluations(spec: Spec) -> int:
    """Return roughly at how many values of the random effects one step of the fast solver evaluates each row."""
    if spec.uses_quadrature:
        return list_node_plans(spec)[0].node_count ** spec.effect_count
    return _LAPLACE_EVALUATIONS_PER_EFFECT * spec.effect_count
