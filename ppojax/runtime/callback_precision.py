"""float64 for a user's Python callbacks.

XLA may call one in a thread of its own, where only JAX's global setting applies. Without float64 there, JAX rounds the
callback's results to float32 and then rejects them.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import jax


@dataclasses.dataclass
class _GlobalSetting:
    user_count: int = 0  # the number of threads that are in the context
    original_value: bool = False


_setting = _GlobalSetting()
_lock = threading.Lock()


@contextlib.contextmanager
def enable_x64_globally() -> Iterator[None]:
    """Enable float64 in every thread, until the last thread leaves this context."""
    with _lock:
        if _setting.user_count == 0:
            _setting.original_value = jax.enable_x64.get_global()
            jax.config.update("jax_enable_x64", True)
        _setting.user_count += 1
    try:
        yield
    finally:
        with _lock:
            _setting.user_count -= 1
            if _setting.user_count == 0:
                jax.config.update("jax_enable_x64", _setting.original_value)
