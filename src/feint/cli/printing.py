"""What the commands print."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feint import report, tasks
from feint.core.parts import Part
from feint.core.text import printable
from feint.corruptions import ALEXNET_ERRORS, CORRUPTIONS
from feint.runs.evaluation import Evaluation


def _console() -> Console:
    # Users' names stay text, and a log file gets whole lines.
    return Console(markup=False, highlight=False, emoji=False, width=None if Console().is_terminal else 200)


def _table(header: list[str], rows: list[list[str]], title: str | None = None) -> Table:
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold")
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def print_evaluation(evaluation: Evaluation) -> None:
    console = _console()
    console.print(_table(*report.table(evaluation.summary)))
    for title, header, rows in report.corruption_tables(evaluation.summary):
        console.print(_table(header, rows, title))
    lines = [(line, "bold") for line in report.verdict(evaluation.summary)]
    lines += [(f"Note: {warning}", "yellow") for warning in evaluation.warnings]
    lines += [(f"Passed: {line}", "green") for line in evaluation.passed]
    lines += [(f"Failed: {reason}", "red") for reason in evaluation.failures]
    for line, style in [*lines, (f"Report: {evaluation.report}", "")]:
        console.print(printable(line), style=style, soft_wrap=True)


def _defaults(part: type[Part]) -> str:
    fields = {name: field.default for name, field in part.model_fields.items() if name not in ("eps", "norm")}
    shown = {
        name: f"{value:.4g}" if isinstance(value, float) else str(value).lower()
        for name, value in fields.items()
    }
    return ", ".join(
        name if part.model_fields[name].is_required() or value == "none" else f"{name}={value}"
        for name, value in shown.items()
    )


def print_parts(kind: str) -> None:
    if kind == "corruptions":
        named = {part.name: part for part in CORRUPTIONS}
        _console().print(
            _table(
                ["Name", "What it is"],
                [[name, named[name].summary()] for name in ALEXNET_ERRORS],
                "Corruptions",
            )
        )
        return
    for task in tasks.all_tasks():
        if kind == "models":
            header, rows = ["Name", "What it is"], [list(item) for item in task.models.items()]
        elif kind in ("attacks", "proofs"):
            if (parts := task.attacks if kind == "attacks" else task.certifiers) is None:
                continue
            header = ["Name", "What it does", "Norms", "Options"]
            rows = [
                [part.name, part.summary(), ", ".join(part.all_norms()), _defaults(part)] for part in parts
            ]
        else:
            header = ["Name", "What it does", "Options"]
            rows = [[part.name, part.summary(), _defaults(part)] for part in tasks.defences_of(task)]
        _console().print(_table(header, rows, f"{task.name.capitalize()} {kind}"))
