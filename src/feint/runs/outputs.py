"""The files of a run folder that people and other tools read."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feint.core.figures import FIGURES, FIGURES_FILE, Figure
from feint.core.io.files import replacing, write_text
from feint.core.summary import EXAMPLES_FILE, SUMMARY_FILE, Summary
from feint.core.text import spreadsheet_cell
from feint.runs.aggregate import StudyResults, figures_of


def write_tables(folder: Path, summary: Summary, studies: Sequence[StudyResults]) -> list[Figure]:
    """Write the examples, the figures and, last, the summary. Returns the figures."""
    _write_examples(folder / EXAMPLES_FILE, studies)
    figures = figures_of(studies)
    write_text(folder / FIGURES_FILE, FIGURES.dump_json(figures).decode())
    write_text(folder / SUMMARY_FILE, summary.model_dump_json(indent=1))
    return figures


def _write_examples(path: Path, studies: Sequence[StudyResults]) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        for study in studies:
            for job in study.jobs:
                if job.asked_for:
                    finished = study.finished[job.id]
                    about = finished.result.model_dump(
                        include={"model", "data", "defence", "attack", "norm", "eps", "source"}
                    )
                    for record in finished.records():
                        yield about | {
                            key: value for key, value in record.items() if not isinstance(value, list | dict)
                        }

    columns = list(dict.fromkeys(column for row in rows() for column in row))
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({key: spreadsheet_cell(value) for key, value in row.items()} for row in rows())
