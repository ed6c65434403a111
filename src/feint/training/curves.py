"""A training run as the report reads it."""

from pathlib import Path

from feint.core.figures import FIGURES, FIGURES_FILE, Figure, Lines, Series, Table
from feint.core.io.files import write_text
from feint.core.summary import SUMMARY_FILE, Summary
from feint.training.manifest import Epoch, TrainingManifest


def write_curves(manifest: TrainingManifest, folder: Path) -> None:
    section = f"Training {manifest.label} on {manifest.data}"
    epochs = manifest.progress.epochs if manifest.progress else []
    figures = [*_curves(manifest, epochs), _recipe(manifest)]
    figures[0].caption = " ".join(manifest.verdict())
    for figure in figures:
        figure.section = section
    summary = Summary(complete=manifest.complete, results=[], title=section, seed=manifest.recipe["seed"])
    write_text(folder / FIGURES_FILE, FIGURES.dump_json(figures).decode())
    write_text(folder / SUMMARY_FILE, summary.model_dump_json(indent=1) + "\n")


def _curves(manifest: TrainingManifest, epochs: list[Epoch]) -> list[Figure]:
    if not epochs:
        return []
    loss = Series(label="Loss", x=list(range(1, len(epochs) + 1)), y=[epoch.loss for epoch in epochs])
    curves: list[Figure] = [Lines(title="Training loss", x_label="Epoch", y_label="Loss", series=[loss])]
    names = list(dict.fromkeys(name for epoch in epochs for name in epoch.held_out))
    if names:
        first = manifest.measures[names[0]]
        held_out = Lines(
            title="Held-out examples",
            x_label="Epoch",
            y_label=first.label,
            series=[_series(manifest.measures[name].label, name, epochs) for name in names],
            percent=first.unit == "percent",
            y_range=(0, 1) if first.unit == "percent" else None,
        )
        curves.insert(0, held_out)
    return curves


def _series(label: str, name: str, epochs: list[Epoch]) -> Series:
    points = {number: e.held_out[name] for number, e in enumerate(epochs, 1) if name in e.held_out}
    return Series.of(label, list(points.values()), list(points))


def _recipe(manifest: TrainingManifest) -> Table:
    settings = {"training examples": manifest.training_examples, **manifest.recipe}
    if manifest.progress:
        settings["precision"] = manifest.progress.precision
        settings["seconds"] = round(sum(epoch.seconds for epoch in manifest.progress.epochs))
    rows = [[key.replace("_", " "), _shown(value)] for key, value in settings.items() if value is not None]
    return Table(title="Recipe", header=["Setting", "Value"], rows=rows)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return "; ".join(value)
    return f"{value:.3g}" if isinstance(value, float) else str(value)
