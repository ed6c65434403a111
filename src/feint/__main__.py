import sys
from pathlib import Path

# `python -m` searches the current folder first, and that may be a run folder from anyone.
if not sys.flags.safe_path and sys.path[0] == str(Path.cwd()):
    del sys.path[0]

from feint.cli import main

main(prog_name="feint")
