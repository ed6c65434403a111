"""Opening a run folder, finished or not, without its models or data."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.core.figures import Figure
from feint.core.summary import MANIFEST_FILE, STORE_FILE, SUMMARY_FILE, Summary
from feint.report.folders import read_stored
from feint.runs import format1
from feint.runs.aggregate import StudyResults, aggregate, figures_of, results_of
from feint.runs.manifest import RunManifest, read_manifest
from feint.runs.outputs import write_tables
from feint.runs.store import Store


def _manifest(folder: Path) -> RunManifest | dict[str, Any]:
    if not ((folder / STORE_FILE).is_file() and (folder / MANIFEST_FILE).is_file()):
        raise InputError(
            f"{folder} is not a run folder: it has no {MANIFEST_FILE}; give a run's --out folder"
        )
    return read_manifest(folder)


@contextmanager
def stored_results(folder: Path) -> Iterator[list[StudyResults]]:
    """A run's results, with access to their records."""
    manifest = _manifest(folder)
    with closing(Store.copy_of(folder)) as store:
        if not isinstance(manifest, RunManifest):
            manifest = format1.upgraded(manifest, store, (), format1.stored_summary(folder / SUMMARY_FILE))
            format1.upgrade_records(store, manifest.jobs)
        yield results_of(manifest, store)


def open_run(folder: Path, *, restore: bool = False) -> tuple[Summary, list[Figure]]:
    """A run's summary and figures, from its store. With `restore`, the files made from those are written."""
    manifest = _manifest(folder)
    with closing(Store.copy_of(folder)) as store:
        if isinstance(manifest, RunManifest):
            summary, studies = aggregate(manifest, store)
            return summary, write_tables(folder, summary, studies) if restore else figures_of(studies)
        stored = format1.stored_summary(folder / SUMMARY_FILE)
        upgraded = format1.upgraded(manifest, store, (), stored)
        if stored and len(stored.results) >= len(manifest["jobs"]) and stored.complete:
            summary, figures = read_stored(folder)  # as that release reported it
        else:
            format1.upgrade_records(store, upgraded.jobs)
            summary, studies = aggregate(upgraded, store)
            figures = figures_of(studies)
        format1.mark_copies(summary, upgraded.jobs)
        return summary, figures
