"""Working on a CPU's cores side by side, in forked processes, which start with the model already loaded.

Operator threads gain little on small networks and wait for each other after every layer.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch

A = TypeVar("A")
T = TypeVar("T")
Tick = Callable[[float], None]

THREAD_SCALING = {False: 0.6, True: 0.85}  # n operator threads are n^this times as fast, by `large_batches`
LOST_CORES = 0.3  # to starting the processes and to waiting for the last
PROCESS_BYTES = 400 * 2**20  # beside its activations
LONGEST_WAIT = 2  # seconds
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def process_count(jobs: int, activation_bytes: int, large_batches: bool = False) -> int:
    """How many processes should share the jobs; 1 where operator threads do as well."""
    cores = torch.get_num_threads()
    # Forking is unsafe on macOS, and autograd refuses it once it has started threads for a GPU.
    if cores == 1 or sys.platform != "linux" or torch.accelerator.is_available():
        return 1
    if multiprocessing.current_process().daemon:  # such as a DataLoader's worker, which may have no children
        return 1
    count = min(cores, jobs, _memory() // 2 // (PROCESS_BYTES + 2 * activation_bytes))
    return count if count - LOST_CORES > cores ** THREAD_SCALING[large_batches] else 1


def _memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def side_by_side(
    work: Callable[[A, Tick], T], jobs: Iterable[A], processes: int, tick: Tick
) -> Generator[tuple[A, T | None], None, None]:
    """Each job with its result, as it is done. `tick` hears the sum of what the jobs under way have ticked.

    The result is None where the work raised or its process was lost, and for all later jobs. The caller
    then does them itself, and so meets any error with its whole traceback.
    """
    context, jobs = multiprocessing.get_context("fork"), iter(jobs)
    ticks = context.RawArray("d", processes)
    idle: list[tuple[Connection, int]] = []
    busy: dict[Any, tuple[int, A]] = {}
    failed: list[A] = []
    with ExitStack() as stack:
        for slot in range(processes):
            ours, theirs = map(stack.enter_context, context.Pipe())
            process = context.Process(target=_serve, args=(work, theirs, ticks, slot), daemon=True)
            with suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                idle.append((ours, slot))
            theirs.close()
        while True:
            for job in jobs if idle and not failed else ():
                pipe, slot = idle.pop()
                busy[pipe] = slot, job
                with suppress(OSError):  # a lost process shows when its answer is read
                    pipe.send(job)
                if not idle:
                    break
            if not busy:
                break
            ready: list[Any] = wait(list(busy), timeout=0.2)
            for pipe in ready:
                slot, job = busy.pop(pipe)
                ticks[slot] = 0
                try:
                    result = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    failed.append(job)
                    continue
                idle.append((pipe, slot))
                yield job, result
            tick(sum(ticks))
    for job in chain(failed, jobs):
        yield job, None


def _serve(work: Callable[[Any, Tick], Any], pipe: Connection, ticks: Any, slot: int) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # the progress bar's lock may have been held
    threading.Thread(target=_watch, daemon=True).start()
    try:
        while True:
            # Plain pickling: a Connection's own would pass tensors as shared memory, which containers lack.
            result = pickle.dumps(work(pipe.recv(), partial(ticks.__setitem__, slot)))
            print(end="", flush=True)  # what the model has printed
            pipe.send_bytes(result)
    finally:
        os._exit(1)


def _watch() -> None:
    """End this process with its parent, whose run folder it keeps locked, or once it only waits.

    Threads do not survive a fork, so a model would wait for its own thread pool for ever.
    """
    parent, used = multiprocessing.parent_process(), 0.0
    assert parent
    while not wait([parent.sentinel], LONGEST_WAIT) and time.process_time() > used + 0.005:
        used = time.process_time()
    os._exit(1)
