"""How time and memory grow with the data, and throughput with workers."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.timing import run_sections

Rows = Iterator[dict[str, object]]


def network() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))


def _evaluate(folder: Path, count: int, *options: str) -> subprocess.Popen[bytes]:
    generator = np.random.default_rng(0)
    with (folder / "test_batch.bin").open("wb") as file:
        for _ in range(count // 1000):
            records = generator.integers(256, size=(1000, 3073), dtype=np.uint8)
            records[:, 0] %= 10
            records.tofile(file)
    words = "eval", "benchmarks.scale:network", str(folder), "--out", str(folder / "run"), *options
    return subprocess.Popen(
        [sys.executable, "-m", "feint", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def growth() -> Rows:
    for count in (1000, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as name:
            process, began = (
                _evaluate(Path(name), count, "--attack", "pgd:stop_early=false,steps=3"),
                time.perf_counter(),
            )
            usage = os.wait4(process.pid, 0)[2]
            seconds, run = time.perf_counter() - began, Path(name, "run")
            yield {
                "images": count,
                "s": seconds,
                "attack s": json.loads((run / "summary.json").read_text())["results"][0]["cost"]["seconds"],
                "peak MB": usage.ru_maxrss // 1024,
                "report kB": (run / "report.html").stat().st_size // 1024,
            }


def workers() -> Rows:
    """From the first stored shard to the last, so start-up is left out. Needs two idle cores."""
    for options in (["--precision", "fp32"], ["--precision", "fp32", "--workers", "2"]):
        with tempfile.TemporaryDirectory() as name:
            process = _evaluate(Path(name), 16_000, "--attack", "pgd:stop_early=false,steps=20", *options)
            seen: dict[int, float] = {}
            while process.poll() is None:
                time.sleep(0.1)
                if Path(name, "run/study.json").exists():
                    with closing(sqlite3.connect(Path(name, "run/records.sqlite"))) as store:
                        seen.setdefault(
                            store.execute("SELECT count(*) FROM parts").fetchone()[0], time.perf_counter()
                        )
            first, last = min(parts for parts in seen if parts >= 2), max(seen)
            yield {
                "workers": 2 if "--workers" in options else 1,
                "images/s": 16_000 / last * (last - first) / (seen[last] - seen[first]),
            }


def store() -> Rows:
    from feint.core.summary import Cost
    from feint.runs.store import ShardResult, Store

    record = {
        "classes": 1000,
        "label": 1,
        "clean_answer": 1,
        "clean": 1.0,
        "answer": 2,
        "robust": 0.0,
        "l2": 4 / 3,
        "linf": 4 / 255,
    }
    with tempfile.TemporaryDirectory() as name, closing(Store(Path(name))) as records:
        began = time.perf_counter()
        for first in range(0, 100_000, 500):
            positions = list(range(first, first + 500))
            ids = [f"n01440764/ILSVRC2012_val_{position:08}.JPEG" for position in positions]
            records.add(
                ShardResult(
                    "job",
                    ids,
                    positions,
                    "",
                    [record | {"example": i} for i in ids],
                    [],
                    [],
                    None,
                    Cost(),
                    "bf16",
                )
            )
        yield {"records/s": 100_000 / (time.perf_counter() - began)}


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    run_sections(growth, workers, store)


if __name__ == "__main__":
    main()
