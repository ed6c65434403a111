"""The files of a run folder that people and other tools read."""

import csv
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from feint.core.figures import FIGURES, FIGURES_FILE
from feint.core.io.files import replacing, write_text
from feint.core.summary import SUMMARY_FILE, Summary
from feint.report import write_report
from feint.runs.aggregate import Results
from feint.runs.worker import saves_images

REPORT_FILE = "report.html"
EXAMPLES_FILE = "examples.csv"


def summarise(studies: Sequence[Results], complete: bool, command: str) -> Summary:
    first = studies[0].shop
    device = torch.cuda.get_device_name(first.device) if first.device.type == "cuda" else str(first.device)
    return Summary(
        complete=complete,
        results=[result for study in studies for result in study.of_role("direct", "transfer")],
        worst_case=[result for study in studies for result in study.worst_cases()],
        context=[result for study in studies for result in study.of_role("unaware", "undefended")],
        comparisons=[comparison for study in studies for comparison in study.comparisons()],
        measures={
            name: metric
            for study in studies
            for name, metric in study.task.metrics.items()
            if any(name in each.result.metrics for each in study.finished.values())
        },
        title=first.study.title,
        command=command,
        seed=first.study.seed,
        environment={
            "feint": version("feint"),
            "torch": torch.__version__,
            "python": platform.python_version(),
            "device": device,
        },
    )


def write_outputs(folder: Path, summary: Summary, studies: Sequence[Results]) -> None:
    _write_examples(folder / EXAMPLES_FILE, studies)
    for study in studies:
        for job in study.jobs:
            if job.role == "direct" and study.finished[job.key].result.headline:
                study.task.export(study.records(job), folder / "results" / job.folder_name)
                if study.shop.study.save_images and saves_images(job):
                    study.shop.data(job.victim.model, job.data).finish_saving(
                        folder / "images" / job.folder_name
                    )
    figures = [figure for study in studies for figure in study.figures()]
    write_text(folder / FIGURES_FILE, FIGURES.dump_json(figures).decode())
    write_text(folder / SUMMARY_FILE, summary.model_dump_json(indent=1))
    write_report([folder], folder / REPORT_FILE)


def _write_examples(path: Path, studies: Sequence[Results]) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        for study in studies:
            for job in study.jobs:
                if job.role in ("direct", "transfer"):
                    finished = study.finished[job.key]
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
        writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows())


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value
    )
