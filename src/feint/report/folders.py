"""Reading run folders, and joining several into one study."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from feint.core.errors import InputError
from feint.core.figures import FIGURES, FIGURES_FILE, Figure
from feint.core.summary import EXAMPLES_FILE, FORMAT, STORE_FILE, SUMMARY_FILE, Summary

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Run:
    name: str
    summary: Summary
    figures: list[Figure]
    folder: Path
    shared: frozenset[str] = frozenset()
    """The names of models that other runs use too."""

    def renamed(self, item: M) -> M:
        """A result or a comparison, in which such a model carries its run's name."""
        changes = {}
        for key in ("model", "source", "first", "second"):
            name = getattr(item, key, None) or ""
            for model in (each for each in self.shared if name == each or name.startswith(f"{each} with ")):
                changes[key] = f"{model} ({self.name}){name.removeprefix(model)}"
        return item.model_copy(update=changes)


class _Versioned(BaseModel):
    format: int


Rebuild = Callable[[Path], tuple[Summary, list[Figure]]]


def read_runs(folders: Sequence[Path], rebuild: Rebuild | None = None) -> list[Run]:
    """Each run, named by as much of its path as tells it from the others.

    `rebuild` makes a summary from a folder's store, where the one in the folder may not be that.
    """
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if not paths:
        raise InputError("give at least one run folder to report on")
    root = os.path.commonpath([path.parent for path in paths])
    runs = [Run(path.relative_to(root).as_posix(), *_read(path, rebuild), path) for path in paths]
    uses = Counter(model for run in runs for model in {result.model for result in run.summary.results})
    shared = frozenset(model for model, count in uses.items() if count > 1)
    titled = len({run.summary.title for run in runs} - {""}) == len(runs)
    return [replace(run, shared=shared, name=run.summary.title if titled else run.name) for run in runs]


def _read(folder: Path, rebuild: Rebuild | None) -> tuple[Summary, list[Figure]]:
    if rebuild is None or not (folder / STORE_FILE).is_file():
        return read_stored(folder)
    with suppress(InputError):
        summary, figures = read_stored(folder)
        whole = all((folder / name).is_file() for name in (FIGURES_FILE, EXAMPLES_FILE))
        if whole and summary.format == FORMAT:
            return summary, figures
    return rebuild(folder)


def read_stored(folder: Path) -> tuple[Summary, list[Figure]]:
    summary, figures = folder / SUMMARY_FILE, folder / FIGURES_FILE
    if not summary.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SUMMARY_FILE}; give a run's --out folder")
    try:
        text = summary.read_bytes()
        if (written := _Versioned.model_validate_json(text).format) > FORMAT:
            raise InputError(f"{folder} has format {written}, and this feint reads {FORMAT}; upgrade feint")
        drawn = FIGURES.validate_json(figures.read_bytes()) if figures.is_file() else []
        return Summary.model_validate_json(text), drawn
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise InputError(
            f"{folder} is not a run folder or is damaged ({cause}); run its command again to rebuild it"
        ) from error


def joined(runs: Sequence[Run]) -> Summary:
    """One summary of all the runs, in which a model that several of them name carries its run's name."""
    lists = {
        field: [run.renamed(item) for run in runs for item in getattr(run.summary, field)]
        for field in (
            "results",
            "worst_case",
            "context",
            "proofs",
            "corruptions",
            "corruption_means",
            "comparisons",
            "differences",
        )
    }
    measures = {name: measure for run in runs for name, measure in run.summary.measures.items()}
    doubts = list(dict.fromkeys(doubt for run in runs for doubt in run.summary.doubts))
    remark = " ".join(run.summary.remark for run in runs).strip()
    complete = all(run.summary.complete for run in runs)
    return Summary.model_validate(
        {"complete": complete, "measures": measures, "doubts": doubts, "remark": remark, **lists}
    )
