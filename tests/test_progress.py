"""The progress bars of batches and studies, and the notice of a slow compilation."""

import contextvars
import io
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import ppojax
from ppojax import studies
from ppojax.runtime import compiling, memory_cache, progress
from ppojax.runtime.compiler_options import OptimizationLevel
from ppojax.runtime.workers import map_in_threads

CACHED_NOTICE = "ppojax: compiling a product; it will be cached on disk\n"
UNCACHED_NOTICE = "ppojax: compiling a product; it will not be cached on disk\n"


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Use empty caches and a mock clock, on which each compilation takes `clock.compile_seconds`."""
    clock = SimpleNamespace(now=0.0, compile_seconds=3.0)
    timers = threading.local()
    compile_module = compiling._compile_module

    class MockTimer:
        def __init__(self, interval, function, arguments):
            self.interval = interval
            self.thread = threading.Thread(target=function, args=arguments)

        def start(self):
            timers.pending = self

        def cancel(self):
            timers.pending = None

        join = cancel

    def compile_slowly(*arguments):
        timer = getattr(timers, "pending", None)
        if timer is not None and timer.interval < clock.compile_seconds:
            timer.thread.start()
            timer.thread.join()
        clock.now += clock.compile_seconds
        return compile_module(*arguments)

    for module in (progress, compiling):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(threading, "Timer", MockTimer)
    monkeypatch.setattr(progress, "_sequence", progress._CompilationSequence())
    monkeypatch.setattr(compiling, "_compile_module", compile_slowly)
    monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache())
    monkeypatch.setenv("PPOJAX_CACHE", str(tmp_path))
    return clock


def compile_product(factor, disk_key=compiling.DiskKey.IDENTITY, on_trace=lambda: None):
    def multiply_values(values):
        on_trace()
        return factor * values

    arguments = (np.ones(3, "float32"),)
    level = OptimizationLevel.O0
    compiling.get_executable(factor, multiply_values, arguments, level, disk_key=disk_key, description="a product")


@pytest.mark.parametrize("is_enabled", [True, False])
def test_progress_is_written_to_standard_error_unless_disabled(is_enabled, clock, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", 0)
    ppojax.fit_batch([[0, 1, 0, 1]], progress=is_enabled)
    clock.now += 60
    studies.run(lambda key, scenario: {"constant": 1.0}, {}, 2, progress=is_enabled)
    output = capsys.readouterr()
    assert output.out == ""
    assert bool(output.err) == is_enabled
    assert ("fit/s" in output.err) == is_enabled
    assert ("replicate/s" in output.err) == is_enabled
    assert ("compiling the study's replicate function" in output.err) == is_enabled


@pytest.mark.parametrize(("seconds", "expected"), [(1.9, ""), (2.1, CACHED_NOTICE)])
def test_only_a_compilation_of_over_two_seconds_has_a_notice(seconds, expected, clock, capsys):
    clock.compile_seconds = seconds
    compile_product(2)
    assert capsys.readouterr() == ("", expected)


def test_the_notice_is_written_during_tracing_with_the_callers_context(monkeypatch):
    """Jupyter's standard error reads the current cell from a context variable."""
    cell = contextvars.ContextVar("cell", default=None)
    is_flushed = threading.Event()
    text_by_cell = {}

    class NotebookStream(io.TextIOBase):
        def write(self, text):
            text_by_cell[cell.get()] = text_by_cell.get(cell.get(), "") + text

        def flush(self):
            is_flushed.set()

    def wait_for_notice():
        assert is_flushed.wait(timeout=60)

    monkeypatch.setattr(sys, "stderr", NotebookStream())
    monkeypatch.setattr(progress, "_NOTICE_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_sequence", progress._CompilationSequence())
    monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache())
    with cell.set("first cell"):
        list(map_in_threads(lambda factor, _: compile_product(factor, compiling.DiskKey.NONE, wait_for_notice), [2]))
    assert text_by_cell == {"first cell": UNCACHED_NOTICE}


@pytest.mark.parametrize("disk_key", [compiling.DiskKey.IDENTITY, compiling.DiskKey.MODULE])
def test_slow_tracing_has_a_notice_only_on_a_cache_miss(disk_key, clock, monkeypatch, capsys):
    def trace_slowly():
        clock.now += 3

    if disk_key == compiling.DiskKey.MODULE:  # This key needs a trace before the cache is read.
        clock.compile_seconds = 0.1
    for expected in (CACHED_NOTICE, ""):
        monkeypatch.setattr(compiling, "_executables", memory_cache.ExecutableCache())
        compile_product(2, disk_key, trace_slowly)
        assert capsys.readouterr().err == expected
        clock.now += 60


def test_parallel_and_consecutive_compilations_share_one_notice(clock, capsys):
    list(map_in_threads(lambda factor, _: compile_product(factor), range(4), worker_count=4))
    clock.now += 1
    compile_product(4)
    assert capsys.readouterr().err == CACHED_NOTICE
    clock.now += 60
    compile_product(5)
    assert capsys.readouterr().err == CACHED_NOTICE


def test_the_notice_says_if_the_disk_cache_is_off_or_unusable(clock, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    for factor, setting in enumerate(["off", str(tmp_path / "file")]):
        monkeypatch.setenv("PPOJAX_CACHE", setting)
        compile_product(factor)
        assert capsys.readouterr().err == UNCACHED_NOTICE
        clock.now += 60


def render_terminal(text):
    """Return the lines that a terminal shows for `text`, in which a carriage return moves to the start of the line."""
    lines = []
    for line in text.split("\n"):
        visible = ""
        for segment in line.split("\r"):
            visible = segment + visible[len(segment) :]
        lines.append(visible.rstrip())
    return lines


@pytest.mark.parametrize("bar_delay_seconds", [0, 3600])
def test_the_notice_gets_its_own_line_above_a_visible_or_hidden_bar(bar_delay_seconds, clock, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BAR_DELAY_SECONDS", bar_delay_seconds)
    with progress.make_progress_bar(10, "fit", is_enabled=True):
        compile_product(2)
        text = capsys.readouterr().err
    notice, bar = render_terminal(text)
    assert notice == CACHED_NOTICE.rstrip()
    assert ("0/10" in bar) == (bar_delay_seconds == 0)
    assert render_terminal(text + capsys.readouterr().err) == [notice, ""]
