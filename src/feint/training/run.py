"""From a model, data and a recipe to a training folder."""

import copy
import importlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from feint import tasks
from feint.core.dice import seeded
from feint.core.errors import InputError
from feint.core.files import write_text
from feint.core.folder import claim
from feint.core.lesson import Lesson, Recipe
from feint.core.specs import DataSpec, ModelSpec
from feint.core.task import Task
from feint.core.weights import TRAINED_WEIGHTS
from feint.training.checkpoints import STATE_FILE
from feint.training.course import Course, Split
from feint.training.curves import write_curves
from feint.training.manifest import MANIFEST_FILE, SEEN_FILE, Manifest, read_manifest
from feint.training.team import Team, join
from feint.training.trained import fingerprints, seen_by, trained_spec
from feint.training.trainer import Trainer


def train(
    model: ModelSpec,
    data: DataSpec,
    recipe: Recipe,
    out: Path,
    *,
    task: str | None = None,
    progress: bool = True,
) -> Manifest | None:
    """Train a copy of `model` into the folder `out`, or resume there.

    Under torchrun, only the first process returns the manifest.
    """
    model = trained_spec(model)
    with join(recipe.device) as team, ExitStack() as held:
        with seeded(recipe.seed, "start"):
            lesson = _lesson(model, data, recipe, task, team)
        split = Split.of(len(lesson.data.ids), lesson.recipe, needs_test=_tests_on_it(lesson, data))
        course = Course(lesson, split, team.size)

        def open_folder() -> Manifest:
            held.enter_context(claim(out, MANIFEST_FILE))
            return _begin(model, data, lesson, course, out)

        manifest = team.from_leader(open_folder)
        if not manifest.complete:
            _run(Trainer(lesson, course, team, out), manifest, shown=progress and team.leads)
        return manifest if team.leads else None


def _lesson(spec: ModelSpec, data: DataSpec, recipe: Recipe, task_name: str | None, team: Team) -> Lesson:
    named = tasks.named_task(spec.model)
    if named and task_name in (None, named.name) and hasattr(_lessons(named), "load_for"):
        task, model = named, _lessons(named).load_for(spec, data)
    else:
        task, model = tasks.load(spec, data, task_name)
    model = (model if named else copy.deepcopy(model)).to(team.device).float()
    lesson: Lesson = _lessons(task).lesson(task, model, task.open_data(data, model, training=True), recipe)
    if recipe.loss not in lesson.losses:
        raise InputError(
            f"{task.name} models cannot be trained with the {recipe.loss} loss; leave out --loss"
        )
    given = {key: getattr(recipe, key) for key in recipe.model_fields_set}
    defaults = {**lesson.defaults, "batch_size": max(lesson.defaults["batch_size"], team.size)}
    lesson.recipe = Recipe.parse(defaults | {k: v for k, v in given.items() if v is not None and v != []})
    return lesson


def _lessons(task: Task) -> Any:
    return importlib.import_module(f"feint.{task.name}.lesson")


def _tests_on_it(lesson: Lesson, spec: DataSpec) -> bool:
    """Whether `feint eval`, given the same data, would read the training examples."""
    if not lesson.makes_model:
        return False
    if not isinstance(spec.path, str | Path):
        return True  # an object has no splits
    try:
        test = lesson.task.open_data(spec.model_copy(update={"split": None}), lesson.model)
    except InputError:  # there is only a training split
        return True
    return test.ids[0] == lesson.data.ids[0] and test.digest([0]) == lesson.data.digest([0])


def _begin(model: ModelSpec, data: DataSpec, lesson: Lesson, course: Course, out: Path) -> Manifest:
    """The folder's manifest: a new one, or the one that is there if it describes this very run."""
    split, ids = course.split, lesson.data.ids
    seen = fingerprints(lesson.data, split.training + split.validation)
    recipe = lesson.recipe.model_dump(mode="json", exclude={"attacks", "device", "eps", "norm"})
    threat = course.mix[0].threat
    manifest = Manifest(
        task=lesson.task.name,
        label=model.label,
        architecture=model.model if tasks.named_task(model.model) else None,
        model_options=model.model_dump(mode="json", include={"size", "normalize", "options"})
        | lesson.described(),
        makes_model=lesson.makes_model,
        data=data.label,
        recipe={"attacks": [o.label for o in course.given], "eps": threat.eps, "norm": threat.norm, **recipe},
        fingerprints={
            "the data": xxhash.xxh3_64_hexdigest("".join(seen).encode()),
            "the starting weights": _fingerprint(lesson.model),
        },
        training_examples=len(split.training),
        validation=[ids[position] for position in split.validation],
        test=[ids[position] for position in split.test],
        examiner=course.examiner.label,
        measures=dict(lesson.metrics),
    )
    if (out / TRAINED_WEIGHTS).exists() or (out / STATE_FILE).exists():  # otherwise there is nothing to lose
        earlier = read_manifest(out)
        manifest.check_same(earlier, out)
        manifest = earlier
    else:
        manifest.write(out)
    if not manifest.complete:
        write_text(out / SEEN_FILE, "\n".join(sorted(seen_by(model).union(seen))) + "\n")
    else:
        (out / STATE_FILE).unlink(missing_ok=True)
    write_curves(manifest, out)
    return manifest


def _fingerprint(model: nn.Module) -> str:
    state = xxhash.xxh3_64()
    for values in model.state_dict().values():
        state.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return state.hexdigest()


def _run(trainer: Trainer, manifest: Manifest, *, shown: bool) -> None:
    from rich import progress as bars
    from rich.console import Console

    course, progress, out = trainer.course, trainer.progress, trainer.folder
    manifest.progress = progress
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeRemainingColumn()
    with bars.Progress(
        *columns, console=console, transient=True, disable=not shown or not console.is_terminal
    ) as bar:
        row = bar.add_task("", total=course.updates, completed=progress.updates)

        def tick(loss: float) -> None:
            bar.update(row, advance=1, description=f"{name}, loss {loss:.3g}")

        while not manifest.complete:
            name = f"Epoch {len(progress.epochs) + 1} of {course.recipe.epochs}"
            trainer.run_epoch(tick)
            manifest.complete = progress.updates == course.updates
            epoch = progress.epochs[-1]
            figures = f"; held out: {manifest.show(epoch.held_out)}" if epoch.held_out else ""
            console.print(f"{name}, {epoch.seconds:.0f} s: loss {epoch.loss:.3g}{figures}")
            if trainer.team.leads:
                write_curves(manifest, out)
                manifest.write(out)
    console.print("\n".join(manifest.verdict()))
    if trainer.team.leads:
        (out / STATE_FILE).unlink(missing_ok=True)
