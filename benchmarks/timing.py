"""Side-by-side timing, shared by the benchmarks."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from tabulate import tabulate

from benchmarks.files import require_files
from feint.core.errors import InputError

T = TypeVar("T")
LOG_VARIABLE = "FEINT_BENCHMARK_LOG"


def timed(run: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The least seconds over `repeats` runs, and the last run's result. Warm up before calling."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return min(seconds), result


def show(rows: Sequence[dict[str, object]]) -> None:
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".3g"), flush=True)
    if LOG_VARIABLE in os.environ:
        with Path(os.environ[LOG_VARIABLE]).open("a") as log:
            log.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def run_sections(*sections: Callable[[], Iterable[dict[str, object]]]) -> None:
    """Run the sections named on the command line, or all of them, and show a table for each."""
    for section in sections:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{section.__name__}", flush=True)
            try:
                show(list(section()))
            except (FileNotFoundError, InputError):
                require_files()
                raise
