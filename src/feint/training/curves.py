"""A training run as the report reads it."""

from pathlib import Path

from feint.core.figures import FIGURES, FIGURES_FILE, Figure, Lines, Series, Table
from feint.core.io.files import write_text
from feint.core.stats import Estimate
from feint.core.summary import SUMMARY_FILE, Summary
from feint.training.manifest import Epoch, TrainingManifest


def write_curves(manifest: TrainingManifest, folder: Path) -> None:
    section = f"Training {manifest.label} on {manifest.data}"
    epochs = manifest.progress.epochs if manifest.progress else []
    figures = [*_before_and_after(manifest), *_curves(manifest, epochs), _recipe(manifest)]
    for figure in figures:
        figure.section = section
    summary = Summary(
        complete=manifest.complete,
        results=[],
        title=section,
        remark=" ".join(manifest.verdict()),
        seed=manifest.recipe["seed"],
    )
    write_text(folder / FIGURES_FILE, FIGURES.dump_json(figures).decode())
    write_text(folder / SUMMARY_FILE, summary.model_dump_json(indent=1) + "\n")


def _before_and_after(manifest: TrainingManifest) -> list[Figure]:
    if not ((progress := manifest.progress) and progress.best and progress.start):
        return []
    kept, measures = progress.epochs[progress.best - 1].held_out, manifest.measures
    rows = [
        [measures[n].label, *(measures[n].show(each[n].value) for each in (progress.start, kept))]
        for n in kept
        if n in progress.start
    ]
    about = f"On {len(manifest.validation):,} held-out examples, under {manifest.validation_attack}."
    tables: list[Figure] = [
        Table(
            title="Before and after",
            caption=about,
            header=["Measure", "Starting model", "Trained"],
            rows=rows,
        )
    ]
    before = {own.name: own for own in progress.start_classes}
    pairs = [(before[own.name], own) for own in progress.best_classes if own.name in before]
    pairs.sort(
        key=lambda pair: pair[1].clean.value - pair[0].clean.value if pair[0].clean and pair[1].clean else 0
    )
    if pairs:
        show = measures[next(iter(kept))].show
        rows = [
            [
                new.name,
                f"{new.n:,}",
                *(
                    show(each.value) if each else ""
                    for each in (old.clean, new.clean, old.attacked, new.attacked)
                ),
            ]
            for old, new in pairs
        ]
        header = ["Class", "Examples", "Clean before", "Clean after", "Attacked before", "Attacked after"]
        tables.append(
            Table(title="By class", caption="The largest clean losses come first.", header=header, rows=rows)
        )
    return tables


def _curves(manifest: TrainingManifest, epochs: list[Epoch]) -> list[Figure]:
    if not epochs:
        return []
    loss = Series(label="Loss", x=list(range(1, len(epochs) + 1)), y=[epoch.loss for epoch in epochs])
    curves: list[Figure] = [Lines(title="Training loss", x_label="Epoch", y_label="Loss", series=[loss])]
    names = list(dict.fromkeys(name for epoch in epochs for name in epoch.held_out))
    if names:
        first, start = manifest.measures[names[0]], manifest.progress.start if manifest.progress else {}
        held_out = Lines(
            title="Held-out examples",
            x_label="Epoch",
            y_label=first.label,
            series=[
                _series(manifest.measures[name].label, name, [start, *(e.held_out for e in epochs)])
                for name in names
            ],
            percent=first.unit == "percent",
            y_range=(0, 1) if first.unit == "percent" else None,
        )
        curves.insert(0, held_out)
    return curves


def _series(label: str, name: str, held_out: list[dict[str, Estimate]]) -> Series:
    points = {number: figures[name] for number, figures in enumerate(held_out) if name in figures}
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
