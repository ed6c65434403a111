"""Where each work item runs: on Ray, in forked processes, or in this one."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from feint.core.randomness import seeded
from feint.runs.processes import Tick, process_count, side_by_side
from feint.runs.store import ShardResult
from feint.runs.worker import Worker, WorkItem


def results_of(
    workers: Sequence[Worker], items: Sequence[WorkItem], dropped: set[str], tick: Tick
) -> Generator[ShardResult, None, None]:
    """`dropped` holds the jobs that need no more work, and may grow. `tick` hears of examples under way."""

    def run(item: WorkItem, tick: Tick) -> Iterator[ShardResult]:
        return workers[item.jobs[0].spec.study].run(item, lambda share: tick(share * len(item.positions)))

    def run_whole(order: tuple[int, frozenset[str]], tick: Tick) -> list[ShardResult]:
        results: list[ShardResult] = []
        for item in _without([items[order[0]]], order[1]):
            results.extend(run(item, lambda more: tick(sum(len(each.examples) for each in results) + more)))
        return results

    if workers[0].study.workers or workers[0].study.ray:
        from feint.runs.ray import run_on_ray

        yield from run_on_ray(workers, _without(items, dropped))
        return
    own = list(items)
    if (processes := _processes(workers, items)) > 1:
        # A last few would leave most cores idle, where this process can give them all its threads.
        last = len(items) % processes
        forked = len(items) - (last if last <= processes // 2 and len(items[0].positions) > 1 else 0)
        orders, own = ((index, frozenset(dropped)) for index in range(forked)), own[forked:]
        with closing(side_by_side(run_whole, orders, processes, tick)) as finished:
            for (index, _), results in finished:
                if results is None:
                    own.append(items[index])
                yield from results or ()
    for index, each in enumerate(own):
        for item in _without(own[index + (index > 0) : index + 2], dropped):
            if (worker := workers[item.jobs[0].spec.study]).device.type != "cpu":
                worker.prefetch(item)
        for item in _without([each], dropped):
            yield from run(item, tick)


def _without(items: Iterable[WorkItem], dropped: set[str] | frozenset[str]) -> Iterator[WorkItem]:
    for item in items:
        if jobs := [job for job in item.jobs if job.spec.id not in dropped]:
            yield replace(item, jobs=jobs)


def _processes(workers: Sequence[Worker], items: Sequence[WorkItem]) -> int:
    """The models are admitted here, once for all processes."""
    count = process_count(len(items), 0)
    jobs = {(job.spec.study, job.victim.key, job.data): job for item in items for job in item.jobs}
    parts = (part for item in items for job in item.jobs for part in (job.attack, job.victim.defence))
    if not all(part.built_in for part in parts if part):
        return 1  # what a user's attack or defence keeps would be lost with its process
    for job in jobs.values():
        worker = workers[job.spec.study]
        data = worker.data(job.victim.model, job.data)
        if (
            count == 1
            or worker.device.type != "cpu"
            or data.holds_file
            or not _inert(worker.data_specs[job.data].path)
        ):
            return 1
        engine = worker.engine(job.victim, job.data)
        with seeded("admission"):
            worker.task.admit(engine, data, worker.device)
        # What has no gradient is not all torch, and may not survive a fork.
        count = (
            1
            if engine.fault
            else min(count, process_count(len(items), engine.batch_bytes, engine.large_batches))
        )
    return count


def _inert(source: object) -> bool:
    """A Dataset or a loader may hold a file or a connection open."""
    return all(
        isinstance(leaf, str | Path | torch.Tensor | np.ndarray | int | None) for leaf in tree_leaves(source)
    )
