"""The array shapes that recur in the solver.

The batch axis indexes the data sets that are solved together. Each has K levels and n rows. There is one constraint for
each level at each of the points, which are values of z, where the cumulative curves must be ordered.
"""

from typing import Annotated

from jax import Array

BatchArray = Annotated[Array, "batch"]
RowArray = Annotated[Array, "batch, n"]
LevelArray = Annotated[Array, "K, batch"]
GroupArray = Annotated[Array, "groups, batch"]
ColumnArray = Annotated[Array, "columns, batch, n"]
ConstraintArray = Annotated[Array, "points, K, batch"]

CONSTRAINT_AXES = (0, 1)  # reducing a `ConstraintArray` over these gives a `BatchArray`
