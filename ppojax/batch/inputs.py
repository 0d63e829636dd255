"""The arrays that users pass for a batch. Their shapes are checked once, and they are copied one chunk at a time."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ppojax.batch.arguments import read_real_array
from ppojax.core import DESIGN_FIELDS, RowData

type BatchArgument = ArrayLike | Sequence[ArrayLike]  # One array for the batch, or a list with one per data set.
type DatasetIndex = slice | np.ndarray  # It selects data sets of a batch.
type HostOrDeviceArray = np.ndarray | jax.Array

_ALIGNMENT_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialised array that starts on a 64-byte boundary. JAX copies any other host array."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)


def convert_to_indices(index: DatasetIndex) -> np.ndarray:
    """Return the indices that `index` selects. A slice must have a start and a stop."""
    return np.arange(index.start, index.stop) if isinstance(index, slice) else index


class ChunkLayout(NamedTuple):
    """The shape and dtype of the arrays of a chunk. Data sets and rows are padded with zeros."""

    dataset_count: int
    row_count: int
    dtype: DTypeLike = np.float64
    uninitialised_count: int = 0  # The number of further data sets, which complete the shape and are never read.

    def get_shape(self, column_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of an array whose rows have the shape `column_shape`."""
        return (self.dataset_count + self.uninitialised_count, self.row_count, *column_shape)


class InputField(abc.ABC):
    """A reader of one field of `RowData`, for all data sets of a batch."""

    @property
    @abc.abstractmethod
    def column_shape(self) -> tuple[int, ...]:
        """The shape of one row: (columns,) for a design, and () otherwise."""

    @abc.abstractmethod
    def get_dataset(self, index: int) -> HostOrDeviceArray:
        """Return the rows of one data set, without padding."""

    @abc.abstractmethod
    def read_chunk(self, index: DatasetIndex, layout: ChunkLayout) -> HostOrDeviceArray:
        """Return a padded copy of the selected data sets. If all data sets share the rows, its first axis is 1."""


@dataclasses.dataclass(frozen=True)
class DenseInput(InputField):
    """One array of shape (B, n, ...), or of shape (1, n, ...) if all data sets share it."""

    values: HostOrDeviceArray
    is_shared: bool = False

    @property
    def column_shape(self) -> tuple[int, ...]:
        return self.values.shape[2:]

    def get_dataset(self, index: int) -> HostOrDeviceArray:
        return self.values[0 if self.is_shared else index]

    def read_chunk(self, index: DatasetIndex, layout: ChunkLayout) -> HostOrDeviceArray:
        if self.is_shared:
            selected = self.values
            layout = layout._replace(dataset_count=1, uninitialised_count=0)
        else:
            selected = self.values[index]
        shape = layout.get_shape(self.column_shape)
        if isinstance(selected, jax.Array):
            pad_widths = [(0, padded_size - size) for padded_size, size in zip(shape, selected.shape)]
            return jnp.pad(selected.astype(np.dtype(layout.dtype)), pad_widths)
        dataset_count, row_count = selected.shape[:2]
        padded = allocate_aligned(shape, layout.dtype)
        padded[:dataset_count, :row_count] = selected
        padded[:dataset_count, row_count:] = 0
        padded[dataset_count : layout.dataset_count] = 0
        return padded


@dataclasses.dataclass(frozen=True)
class RaggedInput(InputField):
    """A list with one array per data set. Their lengths may differ."""

    arrays: list[np.ndarray]
    row_counts: np.ndarray

    @property
    def column_shape(self) -> tuple[int, ...]:
        return self.arrays[0].shape[1:]

    def get_dataset(self, index: int) -> np.ndarray:
        return self.arrays[index]

    def read_chunk(self, index: DatasetIndex, layout: ChunkLayout) -> np.ndarray:
        indices = convert_to_indices(index)
        padded = allocate_aligned(layout.get_shape(self.column_shape), layout.dtype)
        padded[: layout.dataset_count] = 0
        is_data_row = np.arange(layout.row_count) < self.row_counts[indices, None]
        padded[: len(indices)][is_data_row] = np.concatenate([self.arrays[i] for i in indices.tolist()])
        return padded


@dataclasses.dataclass(frozen=True)
class RaggedUnitWeights(InputField):
    """The default weights of data sets whose lengths may differ: 1 for each row, and 0 for the padding."""

    row_counts: np.ndarray

    @property
    def column_shape(self) -> tuple[int, ...]:
        return ()

    def get_dataset(self, index: int) -> np.ndarray:
        return np.ones(self.row_counts[index])

    def read_chunk(self, index: DatasetIndex, layout: ChunkLayout) -> HostOrDeviceArray:
        is_data_row = np.arange(layout.row_count) < self.row_counts[index, None]
        return DenseInput(is_data_row).read_chunk(slice(None), layout)


@dataclasses.dataclass(frozen=True)
class JoinedInput(InputField):
    """The columns of several arguments, as one design. A vector is one column."""

    fields: list[InputField]

    @property
    def column_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(field.column_shape) for field in self.fields),)

    def get_dataset(self, index: int) -> HostOrDeviceArray:
        return np.column_stack([field.get_dataset(index) for field in self.fields])

    def read_chunk(self, index: DatasetIndex, layout: ChunkLayout) -> HostOrDeviceArray:
        chunks = [field.read_chunk(index, layout) for field in self.fields]
        array_module: Any = jnp if any(isinstance(chunk, jax.Array) for chunk in chunks) else np
        designs = [chunk[..., None] if chunk.ndim == 2 else chunk for chunk in chunks]
        dataset_count = max(len(design) for design in designs)
        designs = [array_module.broadcast_to(design, (dataset_count, *design.shape[1:])) for design in designs]
        return array_module.concatenate(designs, axis=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """The validated arguments of B data sets."""

    row_counts: np.ndarray  # (B,)
    rows: RowData[InputField]

    @property
    def dataset_count(self) -> int:
        return len(self.row_counts)

    @property
    def max_row_count(self) -> int:
        return int(self.row_counts.max())

    @property
    def x_count(self) -> int:
        """The number of columns of x, p."""
        return self.rows.x.column_shape[0]

    @property
    def z_count(self) -> int:
        """The number of columns of z, r."""
        return self.rows.z.column_shape[0]

    @property
    def is_ragged(self) -> bool:
        """Whether y is a list of arrays, whose lengths may differ."""
        return isinstance(self.rows.y, RaggedInput)

    @property
    def is_on_accelerator(self) -> bool:
        """Whether any argument is an array on an accelerator. The others have been converted to NumPy."""
        fields = list(self.rows.get_present_fields().values())
        fields += [part for field in fields if isinstance(field, JoinedInput) for part in field.fields]
        return any(isinstance(field, DenseInput) and isinstance(field.values, jax.Array) for field in fields)

    def read_chunk(self, index: DatasetIndex, layout: ChunkLayout) -> RowData[HostOrDeviceArray]:
        """Return padded copies of the selected data sets. An array that they all share has a first axis of 1."""
        return self.rows.map_fields(lambda field: field.read_chunk(index, layout))


def find_highest_codes(field: InputField) -> np.ndarray:
    """Return the highest finite code: of each data set for a ragged `field`, and otherwise one for the whole batch."""
    if isinstance(field, DenseInput):
        codes: Any = field.values  # in NumPy, or in JAX on an accelerator
        highest_code = codes.max(initial=0)
        if not np.isfinite(highest_code):
            highest_code = codes.max(where=abs(codes) < np.inf, initial=0)
        return np.array([highest_code], float)
    assert isinstance(field, RaggedInput)
    codes = np.append(np.concatenate(field.arrays), 0)  # The 0 is the start of a last data set that has no rows.
    if codes.dtype.kind == "f":
        codes = np.where(np.isfinite(codes), codes, 0)
    starts = np.cumsum(field.row_counts) - field.row_counts
    return np.maximum.reduceat(codes, starts).astype(float)


def _is_list_of_arrays(values: object) -> TypeGuard[list | tuple | np.ndarray]:
    """Return whether `values` is a list, a tuple or an object vector, and its first element is not a scalar."""
    if not isinstance(values, list | tuple | np.ndarray):
        return False
    if isinstance(values, np.ndarray) and (values.dtype != object or values.ndim != 1):
        return False
    return len(values) > 0 and np.ndim(values[0]) > 0


def _is_shared_design(vectors: Sequence | np.ndarray, row_counts: np.ndarray) -> bool:
    """Return whether a list is the n rows of one shared design, and not one predictor for each of B data sets.

    A list that can be read either way is read as one predictor for each data set.
    """
    row_count = row_counts[0]
    if np.ndim(vectors[0]) != 1 or len(vectors) != row_count:
        return False
    has_vector_per_dataset = len(vectors) == len(row_counts) and len(vectors[0]) == row_count
    return not has_vector_per_dataset


def _read_ragged_input(
    name: str, values: Sequence | np.ndarray, row_counts: np.ndarray, is_design: bool
) -> RaggedInput:
    if len(values) != len(row_counts):
        raise ValueError(f"{name} has {len(values)} data sets, and y has {len(row_counts)}")
    # Real NumPy arrays skip the conversion, whose overhead would be noticeable for many short data sets.
    arrays = [
        array if type(array) is np.ndarray and array.dtype.kind in "biuf" else np.asarray(read_real_array(name, array))
        for array in values
    ]
    if is_design:
        arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    column_shape = arrays[0].shape[1:2] if is_design else ()
    for index, (array, row_count) in enumerate(zip(arrays, row_counts.tolist())):
        expected_shape = (row_count, *column_shape)
        if array.shape != expected_shape:
            raise ValueError(
                f"{name}[{index}] has shape {array.shape}; to match y and {name}[0] it needs {expected_shape}"
            )
    return RaggedInput(arrays=arrays, row_counts=row_counts)


def _read_dense_input(name: str, values: object, dataset_count: int, row_count: int, is_design: bool) -> DenseInput:
    array = read_real_array(name, values)
    dataset_ndim = 2 if is_design else 1
    if array.ndim == dataset_ndim + 1 and array.shape[:2] == (dataset_count, row_count):
        is_broadcast = isinstance(array, np.ndarray) and dataset_count > 1 and array.strides[0] == 0
        return DenseInput(array[:1], is_shared=True) if is_broadcast else DenseInput(array)
    if array.ndim == dataset_ndim and len(array) == row_count:
        return DenseInput(array[None], is_shared=True)

    if is_design:
        expected_shapes = f"({dataset_count}, {row_count}, columns), or ({row_count}, columns)"
    else:
        expected_shapes = f"({dataset_count}, {row_count}), or ({row_count},)"
    message = f"{name} must have shape {expected_shapes} for all data sets; got {array.shape}"
    if is_design and array.shape in ((dataset_count, row_count), (row_count,)):
        message += f"; for one predictor, pass {name}[..., None]"
    raise ValueError(message)


def read_field(name: str, values: object, row_counts: np.ndarray, is_design: bool = False) -> InputField:
    """Check the argument `name` against the `row_counts` of y, and return its reader. A design has a column axis."""
    has_equal_lengths = bool((row_counts == row_counts[0]).all())
    if _is_list_of_arrays(values) and not (is_design and has_equal_lengths and _is_shared_design(values, row_counts)):
        return _read_ragged_input(name, values, row_counts, is_design)
    if not has_equal_lengths:
        raise ValueError(f"the data sets in y differ in length, so {name} must be a list with an array for each")
    return _read_dense_input(name, values, len(row_counts), int(row_counts[0]), is_design)


def _make_default_fields(y: InputField, row_counts: np.ndarray) -> dict[str, InputField]:
    """Return the readers that replace omitted arguments: designs without columns, and weights of 1."""
    empty_design = DenseInput(np.zeros((1, 0, 0)), is_shared=True)
    weights: InputField
    if isinstance(y, RaggedInput):
        weights = RaggedUnitWeights(row_counts)
    else:
        weights = DenseInput(np.ones((1, row_counts[0]), bool), is_shared=True)
    return {"x": empty_design, "z": empty_design, "weights": weights}


def read_batch(arguments: RowData[BatchArgument | None]) -> Batch:
    """Check the shapes and dtypes of the `arguments`, and supply defaults for x, z and weights. Raises ValueError."""
    y: object = arguments.y
    if _is_list_of_arrays(y):
        row_counts = np.array([len(codes) for codes in y])
    else:
        y = read_real_array("y", y)
        if y.ndim != 2:
            raise ValueError(f"y must have shape (data sets, rows), or be a list of vectors; got {y.shape}")
        row_counts = np.broadcast_to(y.shape[1], y.shape[:1])
    if len(row_counts) == 0:
        raise ValueError("y holds no data sets")

    fields = {"y": read_field("y", y, row_counts)}
    fields |= _make_default_fields(fields["y"], row_counts)
    for name, values in arguments.get_present_fields().items():
        if name != "y":
            fields[name] = read_field(name, values, row_counts, is_design=name in DESIGN_FIELDS)
    if "s" in fields and fields["s"].column_shape == (0,):
        del fields["s"]
    return Batch(row_counts=row_counts, rows=RowData(**fields))
