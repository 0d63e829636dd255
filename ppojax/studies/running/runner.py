"""`run`, which computes a study, or the part of it that is not yet saved."""

from __future__ import annotations  # Dask is optional, so its types must never be evaluated.

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ppojax.core import read_count
from ppojax.runtime.progress import allow_notices, make_progress_bar
from ppojax.studies.running.chunk_results import ScenarioAccumulator
from ppojax.studies.running.chunks import ChunkJob, Task
from ppojax.studies.running.engine import Engine, compile_in_parallel
from ppojax.studies.running.fingerprint import get_package_versions
from ppojax.studies.running.numpy_replicate import NumPy
from ppojax.studies.running.resume import register_run, restore_stored_sizes
from ppojax.studies.running.scenarios import list_scenarios
from ppojax.studies.running.storage import ReplicateRange, StudyDirectory, count_replicates
from ppojax.studies.running.study import Study, build_study

if TYPE_CHECKING:
    from distributed import Client

MAX_REPLICATES = 2**32  # A replicate's index is a 32-bit integer.
_MAX_SEED = 2**64 - 1


class _ScenarioPlan(NamedTuple):
    """How one scenario's replicates are obtained."""

    task: Task
    chunk_size: int
    stored_index: int  # in the study's directory, if there is one
    stored_ranges: list[ReplicateRange]  # the chunks that are read instead of computed


class _PlannedChunk(NamedTuple):
    scenario_index: int
    replicate_range: ReplicateRange
    is_stored: bool


def _plan_scenarios(
    engine: Engine, tasks: list[Task], stored_indices: list[int], directory: StudyDirectory | None
) -> list[_ScenarioPlan]:
    finished_ranges = {} if directory is None else directory.find_finished_ranges(engine.replicates)
    plans = []
    for task, stored_index in zip(tasks, stored_indices):
        chunk_size = engine.choose_chunk_size(task, total_replicates=engine.replicates * len(tasks))
        if engine.client is not None:
            # A worker that joins later may have a larger device, and must not pad a chunk to its own batch size.
            task = task._replace(max_chunk_size=min(task.max_chunk_size, chunk_size))
        stored_ranges = finished_ranges.get(stored_index, [])
        plans.append(
            _ScenarioPlan(task=task, chunk_size=chunk_size, stored_index=stored_index, stored_ranges=stored_ranges)
        )
    return plans


def _iterate_new_chunks(scenario_index: int, start: int, stop: int, chunk_size: int) -> Iterator[_PlannedChunk]:
    """Yield chunks that cover the replicates `start` to `stop` - 1."""
    for chunk_start in range(start, stop, chunk_size):
        replicate_range = ReplicateRange(chunk_start, min(chunk_start + chunk_size, stop))
        yield _PlannedChunk(scenario_index, replicate_range, is_stored=False)


def _iterate_chunks(plans: list[_ScenarioPlan], replicates: int) -> Iterator[_PlannedChunk]:
    """Yield each scenario's chunks in order: the stored ones, and new ones that fill the gaps between them."""
    for scenario_index, plan in enumerate(plans):
        next_start = 0
        for stored_range in plan.stored_ranges:
            yield from _iterate_new_chunks(scenario_index, next_start, stored_range.start, plan.chunk_size)
            yield _PlannedChunk(scenario_index, stored_range, is_stored=True)
            next_start = stored_range.stop
        yield from _iterate_new_chunks(scenario_index, next_start, replicates, plan.chunk_size)


def _collect_chunks(
    engine: Engine, plans: list[_ScenarioPlan], directory: StudyDirectory | None, progress: bool
) -> list[ScenarioAccumulator]:
    """Read or compute every chunk, save the new ones in `directory`, and return each scenario's accumulated result."""
    replicates = engine.replicates
    if engine.client is None:
        compile_in_parallel(plan.task for plan in plans if count_replicates(plan.stored_ranges) < replicates)
    # The chunks are iterated twice, and never listed, so that memory does not grow with their number.
    new_results = engine.run_chunks(
        ChunkJob(plans[chunk.scenario_index].task, *chunk.replicate_range)
        for chunk in _iterate_chunks(plans, replicates)
        if not chunk.is_stored
    )
    accumulators = [ScenarioAccumulator(replicates) for _ in plans]
    with make_progress_bar(replicates * len(plans), "replicate", progress) as progress_bar:
        for chunk in _iterate_chunks(plans, replicates):
            stored_index = plans[chunk.scenario_index].stored_index
            if directory is not None and chunk.is_stored:
                result = directory.read_chunk(stored_index, chunk.replicate_range)
            else:
                result = next(new_results)
            # This comes first, so that a chunk that is incompatible with the earlier ones is never saved.
            accumulators[chunk.scenario_index].add_chunk(result)
            if directory is not None and not chunk.is_stored:
                directory.write_chunk(stored_index, chunk.replicate_range, result)
            progress_bar.update(chunk.replicate_range.size)
    return accumulators


def run(
    function: Callable[..., Any] | NumPy,
    scenarios: Any,
    replicates: int,
    *,
    seed: int = 0,
    keep: bool = False,
    common_random_numbers: bool = False,
    folder: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Study:
    """Run a simulation study: call a replicate function many times for each scenario, and summarise its results.

    A replicate's random numbers depend only on the seed, the scenario's content and the replicate's index. They do
    not depend on the other scenarios, the chunk size or the number of workers.

    Each `core.fit` in a compiled function first runs with the fast solver only, whatever its `careful` is. A replicate
    in which a fit does not converge runs again with the fallback solver.

    Args:
        function: ``function(key, scenario)``, a pure JAX function that draws all its random numbers from `key`. It is
            compiled and vectorised, in float64. Or a `NumPy`, which is not compiled. It returns a dict of results:
            numbers, booleans, arrays or `Estimate`s. Results named ``status`` or ``*_status`` must be `Status` codes,
            and are counted instead of averaged. If the function has a parameter `careful`, that is true when the
            fallback solver is in use, and a replicate also runs again if it returns the status NOT_CONVERGED.
        scenarios: One scenario, a list of them (see `grid`), or a data frame with one in each row. A scenario is made
            of numbers, strings, arrays, lists, dicts and dataclasses. A compiled function receives its Python values,
            except that a trial becomes the plan that `draw` takes, and another dataclass becomes a named tuple.
        replicates: The number of replicates of each scenario, from 1 to 2**32.
        seed: A whole number from 0 to 2**64 - 1.
        keep: Whether to retain every replicate's results, in `Study.results`, as well as their summaries.
        common_random_numbers: Whether to give every scenario the same keys, which reduces the Monte Carlo error of
            differences between scenarios.
        folder: A directory in which each finished chunk is saved. If it already holds this study, only the missing
            scenarios and replicates are computed. `load` opens it.
        client: A Dask client on whose workers to run. By default, every local core or accelerator is used.
        chunk_size: The number of replicates in a chunk, which is the unit of saving and scheduling. By default it is
            chosen for speed.
        progress: Whether to show a progress bar and a notice of a slow compilation, on standard error.

    Returns:
        A `Study`, with the summary statistics of each scenario. Its `frame` and `performance` give tables.

    Raises:
        TypeError: If the function cannot be compiled or returns something other than a dict of numbers, or if a
            scenario holds a value of another type than those above.
        ValueError: If a count is out of range, the function's randomness does not come from its key, its results
            cannot be tallied together, or `folder` is damaged or holds something other than this study.

    Examples:
        >>> import jax
        >>> def simulate_event(key, scenario):
        ...     return {"event": jax.random.uniform(key) < scenario["risk"]}
        >>> study = run(simulate_event, [{"risk": 0.2}, {"risk": 0.5}], 10_000)
        >>> study
        <Study: 2 scenarios, 20,000 replicates>
        >>> study.frame()[["risk", "result", "mean"]].round(1)
           risk result  mean
        0   0.2  event   0.2
        1   0.5  event   0.5
    """
    scenarios = list_scenarios(scenarios)
    engine = Engine(
        function=function,
        replicates=read_count("replicates", replicates, 1, MAX_REPLICATES),
        seed=read_count("seed", seed, 0, _MAX_SEED),
        keep=keep,
        common_random_numbers=bool(common_random_numbers),
        chunk_size=None if chunk_size is None else read_count("chunk_size", chunk_size, 1, MAX_REPLICATES),
        client=client,
    )
    directory = None if folder is None else StudyDirectory(folder)
    with allow_notices(progress), contextlib.ExitStack() as stack:
        if directory is not None:
            scenarios = restore_stored_sizes(directory, scenarios)
        tasks = engine.create_tasks(scenarios)
        stored_indices = list(range(len(tasks)))
        if directory is not None:
            stored_indices = stack.enter_context(register_run(directory, scenarios, tasks, engine))
        plans = _plan_scenarios(engine, tasks, stored_indices, directory)
        accumulators = _collect_chunks(engine, plans, directory, progress)

    return build_study(
        accumulators,
        scenarios=scenarios,
        originals=scenarios,
        seed=engine.seed,
        common_random_numbers=engine.common_random_numbers,
        packages=[get_package_versions()],
        function=function,
    )
