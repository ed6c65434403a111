"""Every benchmark in turn, then every ratio, worst first. Takes about two hours on one core."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import LOG_VARIABLE, show

MODULES = (
    "classification",
    "auto",
    "auto_zoo",
    "certify",
    "survey",
    "tracking",
    "tracking_unmodified",
    "flow",
    "dense",
    "sparse",
    "threats",
    "training",
    "training_defences",
    "scale",
)

with tempfile.TemporaryDirectory() as folder:
    log = Path(folder, "rows.jsonl")
    log.touch()
    for module in sys.argv[1:] or MODULES:
        print(f"\n== {module}", flush=True)
        subprocess.run(
            [sys.executable, "-m", f"benchmarks.{module}"],
            check=True,
            env=os.environ | {LOG_VARIABLE: str(log)},
        )
    rows = [json.loads(line) for line in log.read_text().splitlines()]

ratios = [
    {"job": ", ".join(map(str, list(row.values())[:2])), "column": column, "ratio": value}
    for row in rows
    for column, value in row.items()
    if ("ratio" in column or "speed" in column) and isinstance(value, float)
]
print("\n== every ratio, worst first")
show(sorted(ratios, key=lambda row: row["ratio"]))
