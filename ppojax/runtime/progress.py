"""What a long job writes to standard error: a progress bar, and a notice while it compiles."""

import contextlib
import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

_BAR_DELAY_SECONDS = 5
_BAR_INTERVAL_SECONDS = 1
_MIN_ABBREVIATED_TOTAL = 1000  # From this total on, the bar shows counts as "1.2k".

_NOTICE_DELAY_SECONDS = 2
_MAX_SEQUENCE_GAP_SECONDS = 5  # A compilation that starts this soon after another one ends is in the same sequence.

_are_notices_enabled = contextvars.ContextVar("are_notices_enabled", default=True)


class _ProgressBar(tqdm):
    # tqdm's default lock is a multiprocessing semaphore, which the workers of a process pool leak with a warning.
    _lock = threading.RLock()

    def refresh(self, nolock: bool = False, lock_args: tuple | None = None) -> None:
        """Redraw the bar, unless it is still hidden. `write` redraws every bar, and `close` erases no hidden one."""
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            super().refresh(nolock, lock_args)


@contextlib.contextmanager
def allow_notices(is_enabled: bool) -> Iterator[None]:
    """Suppress compilation notices in this context, unless `is_enabled`. An inner context cannot enable them again."""
    with _are_notices_enabled.set(is_enabled and _are_notices_enabled.get()):
        yield


@contextlib.contextmanager
def make_progress_bar(total: int, unit: str, is_enabled: bool) -> Iterator[tqdm]:
    """Yield a progress bar, which appears after a few seconds. `is_enabled` also applies to compilation notices."""
    progress_bar = _ProgressBar(
        total=total,
        unit=unit,
        unit_scale=total >= _MIN_ABBREVIATED_TOTAL,
        delay=_BAR_DELAY_SECONDS,
        mininterval=_BAR_INTERVAL_SECONDS,
        leave=False,
        disable=not is_enabled,
    )
    with progress_bar, allow_notices(is_enabled):
        yield progress_bar


class _CompilationSequence:
    """The compilations that overlap or follow each other closely. They share one notice."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._last_end_time = -math.inf
        self._has_notice = False

    @contextlib.contextmanager
    def track_compilation(self) -> Iterator[None]:
        """Count a compilation as active in this context. After a long gap it starts a new sequence."""
        with self._lock:
            if not self._active_count and time.monotonic() - self._last_end_time > _MAX_SEQUENCE_GAP_SECONDS:
                self._has_notice = False
            self._active_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                self._last_end_time = time.monotonic()

    def write_notice(self, format_notice: Callable[[], str]) -> None:
        """Write a line above any progress bars, unless this sequence already has its notice."""
        with self._lock:
            if self._has_notice:
                return
            self._has_notice = True
        _ProgressBar.write(format_notice(), file=sys.stderr)
        sys.stderr.flush()


_sequence = _CompilationSequence()


@contextlib.contextmanager
def report_slow_compilation(format_notice: Callable[[], str], start_time: float) -> Iterator[None]:
    """Write a notice from a timer thread, if this context is still active two seconds after `start_time`.

    Args:
        format_notice: Returns the line to write.
        start_time: The `time.monotonic` at which tracing began, which may precede this context.
    """
    if not _are_notices_enabled.get() or sys.stderr is None:
        yield
        return
    remaining_seconds = start_time + _NOTICE_DELAY_SECONDS - time.monotonic()
    context = contextvars.copy_context()  # Jupyter finds the cell that output belongs to in a context variable.
    timer = threading.Timer(remaining_seconds, context.run, (_sequence.write_notice, format_notice))
    with _sequence.track_compilation():
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
