"""The two array libraries that the core runs on.

The core's formulas and solvers are written once, with the `xp` and `lax` of this module. Those normally stand for
`jax.numpy` and `jax.lax`, so that the code is traced and compiled for one model and shape. Inside `use_numpy` they
stand for NumPy and `numpy_lax`. The same code then runs at once, and a model's structure is only data.

NumPy has no automatic differentiation. So the few functions that need it are elementwise, and have the decorator
`compile_elementwise`. Under NumPy each of them is an executable that depends only on the link.

NumPy arrays are mutable, so code that uses `xp` never writes ``array += other``.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppojax.core.kernels import numpy_lax

# ``runner(function, link, arrays)`` returns the results of ``function(link, *arrays)``, stacked in a NumPy array.
type ElementwiseRunner = Callable[[Callable[..., Any], str, tuple[Any, ...]], Any]

_elementwise_runner: ContextVar[ElementwiseRunner | None] = ContextVar("elementwise_runner", default=None)


def is_numpy() -> bool:
    """Return whether the core is running on NumPy, and not being traced by JAX."""
    return _elementwise_runner.get() is not None


@contextlib.contextmanager
def use_numpy(runner: ElementwiseRunner) -> Iterator[None]:
    """Run the core on NumPy arrays in this thread. NaN and inf are results here, so they give no warning."""
    with _elementwise_runner.set(runner), np.errstate(all="ignore"):
        yield


def _make_module_proxy(jax_module: ModuleType, numpy_module: ModuleType) -> object:
    """Return an object whose attributes are those of the module that is in use."""

    class ModuleProxy:
        def __getattribute__(self, name: str) -> object:
            return getattr(jax_module if _elementwise_runner.get() is None else numpy_module, name)

    return ModuleProxy()


if TYPE_CHECKING:
    xp = jnp
    lax = jax.lax
else:
    xp = _make_module_proxy(jnp, np)
    lax = _make_module_proxy(jax.lax, numpy_lax)


def compile_elementwise[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a JAX function of a link's name and of arrays that broadcast, so that it also works under NumPy.

    The function returns a plain tuple of arrays.
    """

    @functools.wraps(function)
    def dispatch_call(link: str, *arrays: Array) -> Result:
        runner = _elementwise_runner.get()
        if runner is None:
            return function(link, *arrays)  # type: ignore[call-arg, arg-type]
        with _elementwise_runner.set(None):  # the runner may trace `function`
            return tuple(runner(function, link, arrays))  # type: ignore[return-value]

    return dispatch_call  # type: ignore[return-value]


def set_entries(values: Array, index: Any, entries: ArrayLike) -> Array:
    """Return a copy of `values` with `entries` at `index`."""
    if not is_numpy():
        return values.at[index].set(entries)
    updated: Any = values.copy()
    updated[index] = entries
    return updated


def add_to_entries(values: Array, index: Any, increments: ArrayLike) -> Array:
    """Return a copy of `values` with `increments` added at `index`, which must not repeat an entry."""
    if not is_numpy():
        return values.at[index].add(increments)
    return set_entries(values, index, values[index] + increments)
