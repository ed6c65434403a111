"""What the commands print."""

from collections.abc import Iterator

import click

from feint import report, tasks
from feint.core.attacks.base import Attack
from feint.core.errors import unknown
from feint.core.grouping import grouped
from feint.core.parts import Part
from feint.core.tables import text_table
from feint.core.text import printable
from feint.corruptions import ALEXNET_ERRORS, CORRUPTIONS
from feint.corruptions.base import Corruption
from feint.runs.evaluation import Evaluation


def print_evaluation(evaluation: Evaluation) -> None:
    for table in report.text_tables(evaluation.summary):
        click.echo(f"\n{table}")
    lines: list[tuple[str, str | None]] = [
        ("", None),
        *((line, None) for line in report.verdict(evaluation.summary)),
    ]
    lines += [(f"Note: {warning}", "yellow") for warning in evaluation.warnings]
    lines += [(f"Passed: {line}", "green") for line in evaluation.passed]
    lines += [(f"Failed: {reason}", "red") for reason in evaluation.failures]
    for line, colour in [*lines, (f"Report: {evaluation.report}", None)]:
        click.secho(printable(line), fg=colour)


def _parts(kind: str) -> list[tuple[str, type[Part]]]:
    """Each with the name of a task that has it."""
    if kind == "corruptions":
        named = {part.name: part for part in CORRUPTIONS}
        return [(task, named[name]) for name in ALEXNET_ERRORS for task in tasks.NAMES]
    return [
        (task.name, part)
        for task in tasks.all_tasks()
        for part in {"attacks": task.attacks, "proofs": task.certifiers or ()}.get(
            kind, tasks.defences_of(task)
        )
    ]


def _tasks(names: list[str]) -> str:
    return "every task" if len(names) == len(tasks.NAMES) else ", ".join(names)


def served(own: list[tuple[str, type[Part]]]) -> list[str]:
    """The tasks of an attack or a defence, each with its norms."""

    def norms(pair: tuple[str, type[Part]]) -> str:
        return (
            ", ".join(pair[1].all_norms())
            if issubclass(pair[1], Attack) and pair[1].name != "none" and not issubclass(pair[1], Corruption)
            else ""
        )

    return [
        ": ".join(filter(None, [_tasks([task for task, _ in alike]), shown]))
        for shown, alike in grouped(own, norms).items()
    ]


def _options(part: type[Part]) -> Iterator[list[str]]:
    for name, field in part.model_fields.items():
        if name not in ("eps", "norm"):
            default = (
                f"{field.default:.4g}" if isinstance(field.default, float) else str(field.default).lower()
            )
            unset = field.is_required() or field.default is None
            yield [name, "" if unset else default, " ".join(explained(part, name).split())]


def _described(part: type[Part]) -> str:
    options = ", ".join(f"{name}={default}" if default else name for name, default, _ in _options(part))
    return f"{part.summary()} Options: {options}." if options else part.summary()


def explained(part: type[Part], option: str) -> str:
    """A subclass that only changes a default keeps the description."""
    fields = (getattr(base, "model_fields", {}).get(option) for base in part.__mro__)
    return next((field.description for field in fields if field and field.description), "")


def listing(kind: str, name: str | None) -> Iterator[str]:
    if kind == "models":
        for task in tasks.all_tasks():
            yield text_table(
                ["Name", "What it is"], list(task.models.items()), f"{task.name.capitalize()} models"
            )
        return
    by_name = grouped(_parts(kind), lambda pair: pair[1].name)
    if name is None:
        rows = [[label, "; ".join(served(own)), _described(own[0][1])] for label, own in by_name.items()]
        title = f"{kind.capitalize()}. Each task's options are explained by: feint list {kind} NAME"
        yield text_table(["Name", "Tasks and norms", "What it does"], rows, title)
        return
    if name.lower() not in by_name:
        raise unknown(kind[:-1], name, by_name)
    for part, own in grouped(by_name[name.lower()], lambda pair: pair[1]).items():
        title = f"{part.name} for {'; '.join(served(own))}. {part.summary()}"
        yield text_table(["Option", "Default", "Meaning"], list(_options(part)), title)
