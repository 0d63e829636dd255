"""The one declaration of the data that has an entry for each row."""

import dataclasses
from collections.abc import Callable

import jax

DESIGN_FIELDS = ("x", "z", "s", "group", "w")  # the fields that have a last axis of columns


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RowData[Values]:
    """The arrays of a data set that have an entry for each of its n rows. It is a JAX pytree.

    Every layer uses this record with its own type of `Values`: NumPy arrays for one data set, JAX arrays with a
    leading batch axis in the core, and readers of the user's arrays in `fit_batch`.

    Attributes:
        y: (n,) level codes from 0 to K - 1. With `high`, the lowest level that the row may have.
        x: (n, p) predictors with one slope.
        z: (n, r) predictors whose slope varies by cutpoint.
        weights: (n,) frequency weights.
        offset: (n,) known terms of the linear predictor, or None.
        high: (n,) the highest level that the row may have, or None without censoring.
        censored: (n,) -1 for Y <= y, 0 for Y = y and 1 for Y >= y, or None. This is an input form only:
            `encode_rows` replaces it by `high`.
        s: (n, t) predictors of the log of the scale, or None.
        group: (n, groupings) the codes of the row's groups, or None without random effects.
        w: (n, slopes) the predictors of the random slopes, in the order of the groupings, or None.
    """

    y: Values
    x: Values
    z: Values
    weights: Values
    offset: Values | None = None
    high: Values | None = None
    censored: Values | None = None
    s: Values | None = None
    group: Values | None = None
    w: Values | None = None

    def get_present_fields(self) -> dict[str, Values]:
        """Return the fields that are not None, by name."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: values for name, values in fields.items() if values is not None}

    def map_fields[Result](self, function: Callable[[Values], Result]) -> RowData[Result]:
        """Return a record with `function` applied to each field that is not None."""
        return jax.tree.map(function, self, is_leaf=lambda node: node is not self and node is not None)
