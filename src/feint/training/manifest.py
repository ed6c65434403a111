"""The record of a training run: what was asked for, and how far it has come."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from feint.core.errors import InputError
from feint.core.io.files import write_text
from feint.core.stats import Estimate
from feint.core.summary import FEWEST, ClassResult, Metric

FORMAT = 2
MANIFEST_FILE = "training.json"


class Epoch(BaseModel):
    loss: float
    seconds: float
    held_out: dict[str, Estimate]
    """The first figure chooses the best epoch. Empty when there were too few examples to hold any out."""


class Progress(BaseModel):
    """Everything that resuming needs beside tensors."""

    precision: str
    updates: int = 0
    epochs: list[Epoch] = []
    best: int | None = None
    """The epoch whose weights are saved, from 1."""
    start: dict[str, Estimate] = {}
    """The starting model's held-out figures."""
    start_classes: list[ClassResult] = []
    best_classes: list[ClassResult] = []
    overfitted: int | None = None
    """The epoch after which single-step attacks were replaced."""
    loss_sum: float = 0
    seconds: float = 0
    """These two cover the epoch in progress."""


class TrainingManifest(BaseModel):
    format: int = FORMAT
    complete: bool = False
    task: str
    label: str
    architecture: str | None
    """A named model. None for a user's own code, which a folder never names."""
    model_options: dict[str, Any]
    makes_model: bool
    input_shape: list[int] | None = None
    data: str
    recipe: dict[str, Any]
    """With every default filled in."""
    fingerprints: dict[str, str]
    seen_checksum: str | None
    """Of ``seen.txt``. None in format 1."""
    disjoint_split: bool
    """Whether examples that share an image were kept on one side. Resuming must split in the same way."""
    training_examples: int
    validation: list[str]
    test: list[str]
    """Examples kept back for `feint eval`, from data that has no test split."""
    validation_attack: str
    """The attack and budget behind the held-out figures."""
    measures: dict[str, Metric]
    progress: Progress | None = None

    def write(self, folder: Path) -> None:
        write_text(folder / MANIFEST_FILE, self.model_dump_json(indent=1) + "\n")

    def check_same(self, earlier: "TrainingManifest", folder: Path) -> None:
        """Refuse to continue `earlier` unless it is this very run."""
        ours, theirs = (
            {"task": run.task, "model": run.architecture, **run.model_options, **run.recipe}
            for run in (self, earlier)
        )
        changed = [
            f"{key} (was {_brief(theirs.get(key))}, now {_brief(ours.get(key))})"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
        changed = changed or [k for k, v in self.fingerprints.items() if earlier.fingerprints.get(k) != v]
        if changed:
            raise InputError(
                f"{folder} holds a training run with other settings: {'; '.join(changed)}. "
                "Restore them to resume, or choose another --out"
            )

    def show(self, figures: dict[str, Estimate]) -> str:
        shown = [(self.measures[name], figure.value) for name, figure in figures.items()]
        return ", ".join(f"{metric.label} {metric.show(value)}" for metric, value in shown)

    def verdict(self) -> list[str]:
        """What a person should know of the run, a sentence or two a line."""
        progress = self.progress
        if progress is None or progress.best is None:
            return ["No epoch has finished yet."]
        kept = f"Kept epoch {progress.best} of {self.recipe['epochs']}"
        figures = progress.epochs[progress.best - 1].held_out
        lines = [
            f"{kept}. On {len(self.validation):,} held-out examples under {self.validation_attack}: "
            f"{self.show(figures)}. These figures chose the epoch; `feint eval` gives the ones to report."
            if figures
            else f"{kept}, the latest: there are no held-out figures to choose by."
        ]
        if progress.start:
            lines.append(f"The starting model had: {self.show(progress.start)}.")
        before = {own.name: own.clean for own in progress.start_classes}
        changes = [
            (own.clean.value - old.value, own.name, old, own.clean)
            for own in progress.best_classes
            if own.clean and own.n >= FEWEST and (old := before.get(own.name))
        ]
        if changes and (largest := min(changes, key=lambda change: change[0]))[0] < 0:
            _, name, old, new = largest
            show = self.measures[next(iter(figures))].show
            lines.append(
                f"When clean, {name} lost most: from {show(old.value)} to {show(new.value)} (n = {new.n:,})."
            )
        if progress.overfitted:
            lines.append(
                f"In epoch {progress.overfitted} the model overfitted to its single-step attack, so training "
                "went on from the best weights with several steps."
            )
        if self.test:
            lines.append(f"The data has no test split, so {len(self.test):,} examples were kept back as one.")
        return lines


def _brief(value: Any) -> str:
    text = "unset" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    return content | {
        "validation_attack": content["examiner"],
        "seen_checksum": None,
        "disjoint_split": False,
    }


def read_manifest(folder: Path) -> TrainingManifest:
    path = folder / MANIFEST_FILE
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return TrainingManifest.model_validate(
                _from_format_1(content) if content["format"] == 1 else content
            )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot read {path} ({str(error).splitlines()[0]}); restore it or train again"
        ) from error
    raise InputError(f"{folder} has format {content['format']}, and this feint reads {FORMAT}; upgrade feint")
