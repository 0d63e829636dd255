"""NumPy versions of the functions of `jax.lax` that the core uses. They have the same names and arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

abs = np.abs
add = np.add
select = np.where


def stop_gradient[Tree](values: Tree) -> Tree:
    return values


def rsqrt(values: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(values)


def reduce_precision(values: np.ndarray, exponent_bits: int, mantissa_bits: int) -> np.ndarray:
    """Round to the format with these numbers of bits, which must be one of NumPy's."""
    return values.astype(f"float{1 + exponent_bits + mantissa_bits}").astype(values.dtype)


def batch_matmul(left: np.ndarray, right: np.ndarray, precision: str) -> np.ndarray:
    """Return the matrix product. NumPy always uses the highest `precision`."""
    return left @ right


def select_n(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.choose(index, cases)


def collapse(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    shape = values.shape
    return values.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def split(values: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(values, np.cumsum(sizes)[:-1])


def index_in_dim(values: np.ndarray, index: int, axis: int = 0, keepdims: bool = True) -> np.ndarray:
    return values.take([index] if keepdims else index, axis)


dynamic_index_in_dim = index_in_dim


def dynamic_update_index_in_dim(values: np.ndarray, entries: np.ndarray, index: int, axis: int) -> np.ndarray:
    updated = values.copy()
    updated.swapaxes(0, axis)[index] = entries
    return updated


def _accumulate(operation: np.ufunc, values: np.ndarray, reverse: bool) -> np.ndarray:
    order = slice(None, None, -1 if reverse else 1)
    return operation.accumulate(values[order], dtype=values.dtype)[order]


def cumsum(values: np.ndarray, reverse: bool = False) -> np.ndarray:
    return _accumulate(np.add, values, reverse)


def cumprod(values: np.ndarray, reverse: bool = False) -> np.ndarray:
    return _accumulate(np.multiply, values, reverse)


def cummin(values: np.ndarray, reverse: bool = False) -> np.ndarray:
    return _accumulate(np.minimum, values, reverse)


def cond[Result](condition: np.bool_, on_true: Callable[[], Result], on_false: Callable[[], Result]) -> Result:
    return on_true() if condition else on_false()


def while_loop[State](is_running: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    while is_running(state):
        state = step(state)
    return state


def fori_loop[State](start: int, stop: int, step: Callable[[int, State], State], state: State) -> State:
    for index in range(start, stop):
        state = step(index, state)
    return state


def scan[State](
    step: Callable[[State, Any], tuple[State, Any]], state: State, inputs: Any, reverse: bool = False
) -> tuple[State, Any]:
    """Return the final state and the stacked outputs. With no inputs, the outputs are None."""
    leaves, structure = jax.tree.flatten(inputs)
    order = slice(None, None, -1 if reverse else 1)
    outputs = []
    for entries in list(zip(*leaves))[order]:
        state, output = step(state, jax.tree.unflatten(structure, entries))
        outputs.append(output)
    if not outputs:
        return state, None
    return state, jax.tree.map(lambda *values: np.array(values), *outputs[order])


def map(function: Callable[[Any], Any], inputs: Any) -> Any:
    _, outputs = scan(lambda _, entries: (None, function(entries)), None, inputs)
    return outputs
