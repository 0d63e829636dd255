"""One data set of the formula interface, and its padding, which lets similar data sets share their executables."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array
lazy from scipy.spatial import ConvexHull

from ppojax.batch.chunks import PaddedChunk
from ppojax.batch.inputs import ChunkLayout, DenseInput, HostOrDeviceArray
from ppojax.core import (
    ModelOptions,
    RowData,
    Solution,
    Spec,
    check_model_size,
    check_rows_per_level,
    compute_restricted_score,
)
from ppojax.runtime.numpy_backend import run_on_numpy
from ppojax.runtime.padding import (
    MAX_UNPADDED_LEVELS,
    get_bucket_level_count,
    get_bucket_size,
    get_padded_column_count,
    get_padded_level_count,
    get_padded_row_count,
    get_padded_size,
    pad_scores,
    round_up_to_power_of_two,
)
from ppojax.runtime.tiering import Job, should_compile_fit

_MAX_UNREDUCED_CONSTRAINTS = 50_000  # With more order constraints, only those at the convex hull of z are imposed.
_MAX_HULL_DIMENSION = 5  # The cost of a convex hull grows exponentially with the dimension.
_MIN_ROW_COUNT = 16
_FLAT_PRIOR = (0, np.inf)  # The mean and SD of the prior on a padding column.


def find_hull_vertices(points: np.ndarray) -> np.ndarray:
    """Return a subset of the (points, r) `points` that has the same convex hull.

    The gaps between cumulative curves are linear in z, so curves that are ordered at this subset are ordered at all
    `points`. With too many dimensions or too few points, all distinct points are returned.
    """
    points = np.unique(points, axis=0)
    dimension = points.shape[1]
    if dimension == 1:
        return points[[0, -1]]
    if dimension > _MAX_HULL_DIMENSION or len(points) <= 2**dimension:
        return points
    column_ranges = np.maximum(np.ptp(points, axis=0), np.finfo(float).tiny)
    standardised = (points - points.mean(0)) / column_ranges
    hull = ConvexHull(standardised, qhull_options="QJ")  # QJ perturbs the points, so that Qhull accepts coplanar ones.
    return points[hull.vertices]


class PaddedDataset(NamedTuple):
    """A data set as the arguments of an executable."""

    chunk: PaddedChunk  # A chunk of one data set.
    spec: Spec  # The model, with the padded numbers of levels and groups.


class _PaddedSizes(NamedTuple):
    row_count: int
    x_count: int
    n_levels: int


@dataclasses.dataclass(frozen=True)
class Dataset:
    """One data set and its model options.

    Attributes:
        rows: The unpadded arrays. With any kind of censoring, `high` is set and `censored` is None.
        options: The validated model options.
        padded_column_count: x is padded to at least this many columns, so that a model shares its executable with the
            models that are nested in it.
    """

    rows: RowData[np.ndarray]
    options: ModelOptions
    padded_column_count: int

    @property
    def spec(self) -> Spec:
        return self.options.spec

    @functools.cached_property
    def design(self) -> np.ndarray:
        """The (n, 1 + p + r) matrix of a column of ones, x and z."""
        return np.c_[np.ones(len(self.rows.y)), self.rows.x, self.rows.z]

    @property
    def argument_rows(self) -> RowData[np.ndarray]:
        """The rows as `fit_batch` takes them: left and right censoring is given by `censored`, and not by `high`."""
        low = self.rows.y
        high = self.rows.high
        if high is None or self.spec.censoring == "intervals":
            return self.rows
        is_exact = low == high
        starts_at_lowest_level = low == 0
        censored = np.select([is_exact, starts_at_lowest_level], [0, -1], default=1)
        y = np.where(starts_at_lowest_level, high, low)
        return dataclasses.replace(self.rows, y=y, high=None, censored=censored)

    @property
    def job(self) -> Job:
        """The size of one fit."""
        row_count, x_count = self.rows.x.shape
        return Job(self.spec, row_count, x_count, z_count=self.rows.z.shape[1])

    @functools.cached_property
    def unpadded(self) -> PaddedDataset:
        """The data set in its own shapes, for NumPy."""
        row_count, x_count = self.rows.x.shape
        return self._pad_to_sizes(_PaddedSizes(row_count, x_count, self.spec.n_levels), pads_options=False)

    def pad_if_compiled(self) -> PaddedDataset | None:
        """Return the data set with coarse padding, if its fit should be compiled. Otherwise return None."""
        sizes = self._choose_bucket_sizes()
        spec = self.spec
        key = (sizes, self.rows.z.shape[1], spec.link, spec.family, spec.scored, spec.features, spec.effect_count)
        return self._pad_to_sizes(sizes) if should_compile_fit(self.job, key) else None

    def pad_minimally(self) -> PaddedDataset:
        """Return the data set with only a few padding rows, for a computation that costs more than its compilation."""
        row_count, x_count = self.rows.x.shape
        padded_row_count = get_padded_size(max(row_count, _MIN_ROW_COUNT))
        sizes = _PaddedSizes(row_count=padded_row_count, x_count=x_count, n_levels=self.spec.n_levels)
        return self._pad_to_sizes(sizes)

    def compute_score_statistic(
        self, restricted: Any, solution: Solution | None, expected_indicators: np.ndarray | None
    ) -> float:
        """Return this model's score statistic at a nested model's estimates. See `core.compute_restricted_score`."""
        chunk, spec = self.unpadded
        return float(_compute_score_statistic(chunk, restricted, solution, expected_indicators, spec))

    def _choose_bucket_sizes(self) -> _PaddedSizes:
        """Return sizes that are coarse where padding is cheap, and fine where it would slow the fit."""
        spec = self.spec
        row_count = len(self.rows.y)
        has_free_slopes = bool(spec.get_free_columns(self.rows.z.shape[1]))
        has_costly_levels = has_free_slopes or spec.method == "bfgs" or spec.bias_reduction or spec.is_dense
        if has_costly_levels or spec.n_levels <= MAX_UNPADDED_LEVELS:
            n_levels = get_padded_level_count(spec.n_levels)
        else:
            n_levels = get_bucket_size(spec.n_levels)
        if not spec.is_dense and not spec.bias_reduction:
            n_levels = get_bucket_level_count(n_levels, row_count)

        padded_row_count = get_padded_row_count(row_count)
        if not spec.allows_padding:
            n_levels = spec.n_levels
        if spec.is_dense:  # A dense Hessian makes each row costly.
            padded_row_count = min(padded_row_count, round_up_to_power_of_two(row_count))
        x_count = get_padded_column_count(self.padded_column_count, row_count)
        return _PaddedSizes(row_count=padded_row_count, x_count=x_count, n_levels=n_levels)

    def _reduce_constraints(self) -> ModelOptions:
        """Return the options, with the convex hull of z as the domain if there are very many order constraints."""
        row_count, z_count = self.rows.z.shape
        domain = self.options.domain
        constraint_count = (row_count + len(domain)) * self.spec.n_levels
        if z_count <= 1 or constraint_count <= _MAX_UNREDUCED_CONSTRAINTS:
            return self.options
        is_used = self.rows.weights > 0
        used_z = self.rows.z[is_used]
        points = np.concatenate([used_z, domain])
        spec = dataclasses.replace(self.spec, rows_in_domain=False)
        return self.options._replace(spec=spec, domain=find_hull_vertices(points))

    def _get_checked_options(self) -> ModelOptions:
        """Return the result of `_reduce_constraints`. Raise ValueError if the model exceeds a size limit."""
        row_count, x_count = self.rows.x.shape
        z_count = self.rows.z.shape[1]
        check_model_size(self.spec, row_count, x_count, z_count)
        observed_level_count = int(np.count_nonzero(np.bincount(self.rows.y, self.rows.weights)))
        check_rows_per_level(self.spec, z_count, self.rows.weights.sum(), observed_level_count)

        options = self._reduce_constraints()
        point_count = len(options.domain)
        if options.spec.rows_in_domain:
            point_count += row_count
        check_model_size(options.spec, row_count, x_count, z_count, point_count)
        return options

    def _pad_to_sizes(self, sizes: _PaddedSizes, pads_options: bool = True) -> PaddedDataset:
        options = self._get_checked_options()
        x_count = self.rows.x.shape[1]
        padding_column_count = sizes.x_count - x_count
        rows = self.argument_rows
        if padding_column_count > 0:
            rows = dataclasses.replace(rows, x=np.pad(rows.x, ((0, 0), (0, padding_column_count))))
        prior = options.prior
        if prior is not None:
            prior = np.concatenate([prior, np.tile(_FLAT_PRIOR, (padding_column_count, 1))])
        layout = ChunkLayout(dataset_count=1, row_count=sizes.row_count)

        def pad_field(values: np.ndarray) -> HostOrDeviceArray:
            return DenseInput(values[None]).read_chunk(slice(0, 1), layout)

        chunk = PaddedChunk(
            rows=rows.map_fields(pad_field),
            dataset_count=np.int32(1),
            n_levels=np.int32(options.spec.n_levels),
            scores=pad_scores(options.scores, sizes.n_levels),
            domain=_pad_domain(options.domain) if pads_options else options.domain,
            is_padding=np.arange(sizes.x_count) >= x_count,
            prior=prior,
        )
        spec = dataclasses.replace(options.spec, n_levels=sizes.n_levels)
        if pads_options:
            spec = spec.pad_group_counts(get_padded_size)
        return PaddedDataset(chunk=chunk, spec=spec)


def _pad_domain(domain: np.ndarray) -> np.ndarray:
    """Pad the (points, r) `domain` with copies of its last point, which add no new constraint."""
    if len(domain) == 0:
        return domain
    padding_count = get_padded_size(len(domain)) - len(domain)
    return np.pad(domain, ((0, padding_count), (0, 0)), mode="edge")


@run_on_numpy
def _compute_score_statistic(
    chunk: PaddedChunk, restricted: Any, solution: Solution | None, expected_indicators: Any, spec: Spec
) -> Array:
    return compute_restricted_score(chunk.build_model_data(spec), spec, restricted, solution, expected_indicators)
