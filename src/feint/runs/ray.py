"""Handing shards to Ray workers. Only the driver writes to the store."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from feint.core.errors import InputError, import_extra
from feint.core.plugins import loaded_modules
from feint.runs.store import ShardResult
from feint.runs.study import Study
from feint.runs.worker import Worker, WorkItem, open_workers

ATTEMPTS = 3
CORES_PER_WORKER = 4


class _Actor:
    def __init__(
        self, studies: list[Study], out: Path | None, cwd: Path, paths: list[str], threads: int
    ) -> None:
        os.chdir(cwd)
        sys.path.extend(path for path in paths if path not in sys.path)
        torch.set_num_threads(threads)
        self.workers = open_workers(studies, out, ExitStack())

    def run(self, item: WorkItem) -> list[ShardResult]:
        return list(self.workers[item.jobs[0].spec.study].run(item))


@contextmanager
def private_ray() -> Iterator[Any]:
    """Ray, such that nodes started inside listen on loopback only and contact nothing else."""
    # Despite its name, the second setting is Ray's switch between loopback and all interfaces everywhere.
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        ray = import_extra("ray", "ray")
        # Even with the dashboard and usage reports off, Ray's API server asks cloud metadata services
        # where it is running. Nothing here needs that server.
        with (
            patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(ray._private.node.Node, "start_api_server"),
        ):
            yield ray


@contextmanager
def _connected(study: Study) -> Iterator[Any]:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        ray = import_extra("ray", "ray") if study.ray else stack.enter_context(private_ray())
        if not ray.is_initialized():
            local = {} if study.ray else {"include_dashboard": False}
            try:
                # Ray puts the folder that it starts in on every worker's import path.
                with chdir(stack.enter_context(TemporaryDirectory())):
                    ray.init(study.ray or "local", **local, **quiet)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"cannot reach a Ray cluster at {study.ray}: {error}") from error
            stack.callback(ray.shutdown)
        yield ray


def _shares(study: Study, resources: dict[str, float]) -> tuple[int, float, float]:
    """The number of workers, and each one's cores and GPUs."""
    cores, gpus = resources.get("CPU", 1), 0 if study.device == "cpu" else int(resources.get("GPU", 0))
    count = study.workers or gpus or max(int(cores) // CORES_PER_WORKER, 1)

    def share(total: float) -> float:  # Ray takes whole numbers, or fractions of a single device
        return total // count if total >= count else int(100 / -(-count // total)) / 100

    return count, share(cores), min(share(gpus), 1) if gpus else 0


def run_on_ray(workers: Sequence[Worker], items: Iterator[WorkItem]) -> Iterator[ShardResult]:
    """Give each item to the next free worker. A lost worker is replaced, and its item is run again."""
    if (first := next(items, None)) is None:
        return
    with _connected(workers[0].study) as ray, ExitStack() as stack:
        for module in loaded_modules():
            ray.cloudpickle.register_pickle_by_value(module)
        count, cores, gpus = _shares(workers[0].study, ray.cluster_resources())
        cores = min(cores, *(node["Resources"].get("CPU", cores) for node in ray.nodes() if node["Alive"]))
        studies = ray.put([each.study for each in workers])
        worker_type = ray.remote(_Actor).options(num_cpus=cores, num_gpus=gpus)

        def start() -> Any:
            worker = worker_type.remote(studies, workers[0].out, Path.cwd(), sys.path, max(int(cores), 1))
            stack.callback(ray.kill, worker)
            return worker

        # A worker gets its first item only once it is up, so none waits on one that has no place to run.
        busy: dict[Any, tuple[Any, WorkItem | None, int]] = {}
        idle: list[Any] = []
        waiting = deque([(first, 0)])

        def await_ready(failures: int) -> None:
            worker = start()
            busy[worker.__ray_ready__.remote()] = worker, None, failures

        for _ in range(count):
            await_ready(0)
        while True:
            waiting.extend((item, 0) for item in islice(items, max(len(idle) + 1 - len(waiting), 0)))
            while waiting and idle:
                (given, failures), worker = waiting.popleft(), idle.pop()
                busy[worker.run.remote(given)] = (
                    worker,
                    given,
                    failures,
                )
            if not waiting and not any(item for _, item, _ in busy.values()):
                return
            (finished,), _ = ray.wait(list(busy))
            worker, item, failures = busy.pop(finished)
            try:
                parts = ray.get(finished)
            except ray.exceptions.RayTaskError as error:
                error.cause.add_note(error.traceback_str)
                raise error.cause from None
            except ray.exceptions.RayError as error:
                if failures + 1 >= ATTEMPTS:
                    raise InputError(
                        f"a worker was lost {ATTEMPTS} times over; the last time: {error}"
                    ) from error
                if item:
                    waiting.append((item, failures + 1))
                await_ready(0 if item else failures + 1)
                continue
            idle.append(worker)
            yield from parts if item else ()
