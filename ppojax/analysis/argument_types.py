"""Type aliases for the arguments that several public functions share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# A pandas, polars or Arrow table, or a dict of arrays. These have no common base class.
type TableLike = Any

# One value of Y or a sequence of them. A level can be a number, a string or any other label.
type LevelValues = Any

type ColumnNames = str | Sequence[str]

# The name of a column of the fitted table, or one value for each of its rows.
type RowValues = str | ArrayLike

# (K-1,) or (K-1, m) scores, a function that computes them from the level under each cutpoint, a formula in the
# response, or None for free slopes.
type Scores = str | ArrayLike | Callable[[np.ndarray], ArrayLike] | None
type VaryingArgument = str | Iterable[str] | Mapping[str, Scores]

# For each term, a (mean, SD) pair, or a mapping with some of the keys "slope", "tau" and "departures".
type PriorArgument = Mapping[str, tuple[float, float] | Mapping[str, tuple[float, float] | float]]
