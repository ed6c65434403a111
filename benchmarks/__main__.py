"""Every benchmark in turn, then every ratio, worst first. Usage: python -m benchmarks [MODULE...]

Speed is measured with and without bfloat16, on one core and on all. Strength is measured once.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.files import require_files
from benchmarks.timing import LOG_VARIABLE, show

CPUS = {"own CPU": {}, "AVX2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}}
CORES = {"one core": "1", "all cores": str(os.cpu_count())}
SETTINGS = list(product(CPUS, CORES))
MODULES = {
    **dict.fromkeys(("classification", "survey", "every_job", "tracking_speed", "training"), SETTINGS),
    "cores": [each for each in SETTINGS if each[1] == "all cores"],
    **dict.fromkeys(("auto", "auto_zoo", "sparse", "threats", "certify", "training_defences"), SETTINGS[:1]),
    **dict.fromkeys(("tracking", "tracking_unmodified", "flow", "dense", "scale"), SETTINGS[:1]),
}


def measure(module: str, cpu: str, cores: str) -> tuple[list[dict[str, object]], bool]:
    """The module's ratios, and whether it ran to its end."""
    print(f"\n== {module}: {cpu}, {cores}", flush=True)
    with tempfile.NamedTemporaryFile() as log:
        paths = os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")]))
        settings = CPUS[cpu] | {"OMP_NUM_THREADS": CORES[cores], LOG_VARIABLE: log.name, "PYTHONPATH": paths}
        done = subprocess.run([sys.executable, "-m", f"benchmarks.{module}"], env=os.environ | settings)
        rows = [json.loads(line) for line in log]
    ratios = [
        {
            "job": f"{module}: {next(iter(row.values()))}",
            "on": f"{cpu}, {cores}",
            "of": column,
            "ratio": value,
        }
        for row in rows
        for column, value in row.items()
        if ("ratio" in column or "speed" in column) and isinstance(value, float)
    ]
    return ratios, done.returncode == 0


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(MODULES):
        sys.exit(f"there is no benchmark {min(unknown)}; choose from {', '.join(MODULES)}")
    require_files()
    runs = {(name, *each): measure(name, *each) for name in sys.argv[1:] or MODULES for each in MODULES[name]}
    print("\n== every ratio, worst first")
    show(sorted((row for rows, _ in runs.values() for row in rows), key=lambda row: row["ratio"]))
    if failed := [", ".join(key) for key, (_, whole) in runs.items() if not whole]:
        sys.exit(f"these stopped with an error: {'; '.join(failed)}")


main()
