"""Result files as pysot-toolkit and got10k read them."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from feint.core.io.files import replacing, safe_name, write_text
from feint.core.task import Record

SUBMISSION = "submission.zip"


def write_results(records: Sequence[Record], folder: Path) -> None:
    for record in records:
        for name, text in _files(record):
            write_text(folder / name, text)
    if hidden := [record for record in records if record.get("hidden_truth")]:
        with (
            replacing(folder / SUBMISSION) as path,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for record in hidden:
                for name, text in _files(record):
                    archive.writestr(name, text)


def _files(record: Record) -> Iterator[tuple[str, str]]:
    name, benchmark = safe_name(record["example"]), record["benchmark"]
    digits = 4 if benchmark == "vot" else 3
    lines = (
        ",".join(f"{value:.{digits if len(row) > 1 else 0}f}" for value in row) for row in record["track"]
    )
    track = "\n".join(lines) + "\n"
    if benchmark == "vot":
        yield f"baseline/{name}/{name}_001.txt", track
    elif benchmark == "got10k":
        yield f"{name}/{name}_001.txt", track
        yield f"{name}/{name}_time.txt", "".join(f"{seconds:.6f}\n" for seconds in record["times"])
    else:
        for spelling in {name, _got10k_name(name) if benchmark == "otb" else name}:
            yield f"{spelling}.txt", track


def _got10k_name(name: str) -> str:
    """The two toolkits spell OTB's numbered targets differently."""
    sequence, _, target = name.rpartition("-")
    if not (sequence and target.isdigit()):
        return name
    return sequence if sequence == "Human4" else f"{sequence}.{target}"
