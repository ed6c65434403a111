"""Reports on stored runs. Torch is loaded only where records have to be read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.core.summary import REPORT_FILE
from feint.report import documents, page
from feint.report.findings import verdict
from feint.report.folders import joined, read_runs
from feint.report.terminal import text_differences

_PAGES = (".html", ".htm")


def default_report(folders: Sequence[Path]) -> Path:
    return folders[0] / REPORT_FILE if len(folders) == 1 else Path("comparison.html")


def write_report(runs: Path | str | Sequence[Path | str], out: Path | str | None = None) -> str:
    """Report on a run folder, or compare several, as ``feint report`` does. Returns the verdict as text.

    The suffix of `out` chooses a web page, tables (``.md``, ``.tex``) or charts (``.svg``, ``.pdf``).
    """
    folders = [Path(each) for each in ([runs] if isinstance(runs, str | Path) else runs)]
    restore, out = out is None and len(folders) == 1, Path(out or default_report(folders))
    if out.suffix.lower() not in (*_PAGES, *documents.SUFFIXES):
        raise InputError(
            f"cannot write {out}; give --out a name that ends in .html, {', '.join(documents.SUFFIXES)}"
        )

    def rebuild(folder: Path) -> Any:
        from feint.runs.folder import open_run

        return open_run(folder, restore=restore)

    read = read_runs(folders, rebuild)
    summary = joined(read)
    if len(read) > 1:
        from feint.runs.across import across_runs

        found, apart = across_runs(read)
        summary.differences, summary.unpaired = [*found, *summary.differences], apart
    if out.suffix.lower() in _PAGES:
        page.write_page(read, summary, out)
    else:
        documents.write_document(summary, [figure for run in read for figure in run.figures], out)
    return "\n\n".join([*text_differences(summary), "\n".join(verdict(summary))])
