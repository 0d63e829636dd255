"""A padded chunk of data sets, and the executable that fits it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppojax.batch.inputs import HostOrDeviceArray
from ppojax.core import (
    Fit,
    ModelData,
    RowData,
    Spec,
    encode_rows,
    move_batch_axis_first,
    run_fallback_solver,
    run_fast_solver,
    xp,
)
from ppojax.runtime.chunking import ChunkShape
from ppojax.runtime.compiler_options import OptimizationLevel
from ppojax.runtime.compiling import get_executable
from ppojax.runtime.numpy_backend import run_on_numpy


class PaddedChunk(NamedTuple):
    """The input of an executable: padded data sets, and the values that they share.

    The unpadded counts are values and not shapes, so that one executable serves all of them.

    Attributes:
        rows: Arrays with the data sets on the first axis, which has length 1 if all data sets share the array.
        dataset_count: The number of data sets before padding.
        n_levels: The number of levels before padding.
        scores: (scored columns, K-1) scores, for the padded K.
        domain: (points, r) further values of z at which the curves must be ordered.
        is_padding: (p,) mask of the columns of x that are padding, or None.
        prior: The table from `core.build_prior_table`, or None.
    """

    rows: RowData[HostOrDeviceArray]
    dataset_count: np.int32 | Array
    n_levels: np.int32 | Array
    scores: HostOrDeviceArray
    domain: HostOrDeviceArray
    is_padding: HostOrDeviceArray | None = None
    prior: HostOrDeviceArray | None = None

    def build_model_data(self, spec: Spec, batch_size: int = 1) -> ModelData:
        """Return the solvers' input, with every array broadcast to `batch_size` data sets."""

        def broadcast_batch_axis(values: HostOrDeviceArray) -> Array:
            return xp.broadcast_to(values, (batch_size, *values.shape[1:]))

        def add_batch_axis(values: HostOrDeviceArray) -> Array:
            return broadcast_batch_axis(values[None])

        return ModelData(
            scores=add_batch_axis(self.scores.T),
            domain=add_batch_axis(self.domain),
            is_padding=None if self.is_padding is None else add_batch_axis(self.is_padding),
            prior=None if self.prior is None else add_batch_axis(self.prior),
            rows=encode_rows(self.rows.map_fields(broadcast_batch_axis), self.n_levels, spec.groupings),
        )


def _drop_unused_results(fits: Fit, use_fallback: bool) -> Fit:
    """Set the fields that `BatchFit` does not read to None, so that XLA does not compute them."""
    unused_fields: dict[str, Any] = {"solution": None, "score_statistic": None}
    if not use_fallback:
        unused_fields["limit"] = None  # Only the fallback solver detects separation.
    return fits._replace(**unused_fields)


def _fit_block(data: ModelData, spec: Spec, use_fallback: bool) -> Fit:
    fits = run_fallback_solver(data, spec) if use_fallback else run_fast_solver(data, spec, score_test=False)
    return move_batch_axis_first(_drop_unused_results(fits, use_fallback))


@run_on_numpy
def fit_chunk_on_numpy(chunk: PaddedChunk, spec: Spec, use_fallback: bool) -> Fit:
    """Fit the data sets of `chunk` together, without compiling. It has no data sets of padding."""
    return _fit_block(chunk.build_model_data(spec, int(chunk.dataset_count)), spec, use_fallback)


def fit_chunk(chunk: PaddedChunk, spec: Spec, use_fallback: bool, shape: ChunkShape) -> Fit:
    """Fit the data sets of `chunk` one block at a time, and skip the blocks that are all padding. This is traced.

    The arrays of the result have the data sets on the first axis.
    """
    block_size = shape.block_size

    @jax.jit  # This lets `eval_shape` and the loop share one trace.
    def fit_block(start: Array) -> Fit:
        def slice_block(values: HostOrDeviceArray) -> HostOrDeviceArray:
            is_shared = len(values) == 1
            return values if is_shared else lax.dynamic_slice_in_dim(values, start, block_size)

        block = chunk._replace(rows=chunk.rows.map_fields(slice_block))
        return _fit_block(block.build_model_data(spec, block_size).pad_rows(), spec, use_fallback)

    zero = jnp.zeros((), "int32")
    if shape.chunk_size == block_size:
        return fit_block(zero)

    def allocate_result(block_result: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((shape.chunk_size, *block_result.shape[1:]), block_result.dtype)

    def fit_and_store_block(block_index: Array, fits: Fit) -> Fit:
        start = block_index * block_size
        store_result = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(store_result, fits, fit_block(start))

    initial_fits = jax.tree.map(allocate_result, fit_block.eval_shape(zero))
    block_count = (chunk.dataset_count + block_size - 1) // block_size
    return lax.fori_loop(zero, block_count, fit_and_store_block, initial_fits)


def run_chunk(chunk: PaddedChunk, device: jax.Device, spec: Spec, use_fallback: bool, shape: ChunkShape) -> Fit:
    """Run the executable of `fit_chunk` on `device`, which must be this thread's default device."""

    def move_to_device(values: HostOrDeviceArray) -> HostOrDeviceArray:
        return jax.device_put(values, device) if isinstance(values, jax.Array) else values

    chunk = chunk._replace(rows=chunk.rows.map_fields(move_to_device))
    executable = get_executable(
        identity=("fit_chunk", spec, use_fallback, shape),
        function=functools.partial(fit_chunk, spec=spec, use_fallback=use_fallback, shape=shape),
        arguments=(chunk,),
        level=OptimizationLevel.select_for_batch(),
        is_single_threaded=shape.chunk_size > 1,
    )
    return executable(*jax.tree.leaves(chunk))
