"""From a model, data and a recipe to a training folder."""

import copy
import importlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from feint import tasks
from feint.core.errors import InputError
from feint.core.io.files import write_text
from feint.core.io.folder import claim
from feint.core.io.weights import TRAINED_WEIGHTS
from feint.core.randomness import seeded
from feint.core.specs import DataSpec, ModelSpec
from feint.core.task import Task
from feint.core.text import printable
from feint.core.training import Recipe, TrainingTask
from feint.training.checkpoints import STATE_FILE
from feint.training.curves import write_curves
from feint.training.distributed import DistributedContext, process_group
from feint.training.manifest import FORMAT, MANIFEST_FILE, TrainingManifest, read_manifest
from feint.training.patterns import PatternTraining, names_pattern, pattern_attack
from feint.training.schedule import TrainingSchedule
from feint.training.seen import SEEN_FILE, checksum, read_seen, seen_by, seen_text
from feint.training.split import Fingerprints, Split, fingerprints
from feint.training.trained import trained_spec
from feint.training.trainer import Trainer


def train(
    model: ModelSpec,
    data: DataSpec,
    recipe: Recipe,
    out: Path,
    *,
    task: str | None = None,
    progress: bool = True,
) -> TrainingManifest | None:
    """Train a copy of `model` into the folder `out`, or resume there.

    Under torchrun, only the first process returns the manifest.
    """
    model = trained_spec(model)
    with process_group(recipe.device) as distributed, ExitStack() as held:
        with seeded(recipe.seed, "start"):
            training_task = _training_task(model, data, recipe, task, distributed)
        inherited = seen_by(model, training_task.model)
        needs_test = _tests_on_it(training_task, data)
        drawn = Split.random(len(training_task.data.ids), training_task.recipe, needs_test=needs_test)
        TrainingSchedule(training_task, drawn, distributed.size)  # refuse a bad recipe before the slow part

        def prepare() -> tuple[TrainingManifest, Split]:
            held.enter_context(claim(out, MANIFEST_FILE))
            # Without weights or a checkpoint there is nothing to lose by starting afresh.
            started = (out / TRAINED_WEIGHTS).exists() or (out / STATE_FILE).exists()
            earlier = read_manifest(out) if started else None
            marks = fingerprints(training_task.data, drawn.training + drawn.validation + drawn.test)
            split = drawn if earlier and not earlier.disjoint_split else drawn.disjoint(marks, recipe.seed)
            used = [marks[position] for position in split.training + split.validation]
            seen = seen_text(inherited.union(*(mark.images for mark in used)))
            schedule = TrainingSchedule(training_task, split, distributed.size)
            manifest = _new_manifest(model, data, training_task, schedule, used)
            if earlier:
                manifest.check_same(earlier, out)
            return _begin(earlier or manifest, seen, out), split

        manifest, split = distributed.run_on_main(prepare)
        if not manifest.complete:
            schedule = TrainingSchedule(training_task, split, distributed.size)
            trainer = Trainer(training_task, schedule, distributed, out)
            _run(trainer, manifest, shown=progress and distributed.is_main)
        return manifest if distributed.is_main else None


def _training_task(
    spec: ModelSpec, data: DataSpec, recipe: Recipe, task_name: str | None, distributed: DistributedContext
) -> TrainingTask:
    named = tasks.named_task(spec.model)
    hardens = not any(map(names_pattern, recipe.attacks))
    if hardens and named and task_name in (None, named.name) and hasattr(_training_module(named), "load_for"):
        task, model = named, _training_module(named).load_for(spec, data)
    else:
        task, model = tasks.load(spec, data, task_name)
    model = (model if named else copy.deepcopy(model)).to(distributed.device).float()
    for weight in (weight for weight in model.parameters() if not weight.is_leaf):
        weight.detach_().requires_grad_()  # TorchScript copies weights as results of the originals
    given = task, model, task.open_data(data, model, training=True), recipe
    pattern = pattern_attack(task, recipe)
    training_task: TrainingTask = (
        PatternTraining(*given, pattern) if pattern else _training_module(task).training_task(*given)
    )
    if recipe.loss not in training_task.losses:
        raise InputError(
            f"{task.name} models cannot be trained with the {recipe.loss} loss; leave out --loss"
        )
    if recipe.noise and not training_task.takes_noise:
        raise InputError(f"{task.name} models cannot be smoothed; leave out --noise")
    if recipe.bound_weight is not None and "ibp" not in recipe.loss:
        raise InputError("--bound-weight is for the ibp and mtl-ibp losses")
    stated = {key: getattr(recipe, key) for key in recipe.model_fields_set}
    defaults = {
        **training_task.defaults,
        "batch_size": max(training_task.defaults["batch_size"], distributed.size),
    }
    training_task.recipe = Recipe.parse(
        defaults | {k: v for k, v in stated.items() if v is not None and v != []}
    )
    return training_task


def _training_module(task: Task) -> Any:
    return importlib.import_module(f"feint.{task.name}.training")


def _tests_on_it(training_task: TrainingTask, spec: DataSpec) -> bool:
    """Whether `feint eval`, given the same data, would read the training examples."""
    if not training_task.scored_on_test:
        return False
    if not isinstance(spec.path, str | Path):
        return True  # an object has no splits
    try:
        test = training_task.task.open_data(spec.model_copy(update={"split": None}), training_task.model)
    except InputError:  # there is only a training split
        return True
    return test.ids[0] == training_task.data.ids[0] and test.digest([0]) == training_task.data.digest([0])


def _new_manifest(
    model: ModelSpec,
    data: DataSpec,
    training_task: TrainingTask,
    schedule: TrainingSchedule,
    used: list[Fingerprints],
) -> TrainingManifest:
    split, ids = schedule.split, training_task.data.ids
    recipe = training_task.recipe.model_dump(mode="json", exclude={"attacks", "device", "eps", "norm"})
    threat = schedule.mix[0].threat
    return TrainingManifest(
        task=training_task.task.name,
        label=model.label,
        architecture=model.model if tasks.named_task(model.model) else None,
        model_options=model.model_dump(mode="json", include={"size", "normalize", "options"})
        | training_task.model_options(),
        makes_model=training_task.makes_model,
        input_shape=list(training_task.task.whole_input(training_task.model, training_task.data).shape[-3:]),
        data=data.label,
        recipe={
            "attacks": [config.label for config in schedule.given],
            "eps": threat.eps,
            "norm": threat.norm,
            **recipe,
        },
        fingerprints={
            "the data": checksum("".join(mark.example for mark in used)),
            "the starting weights": _fingerprint(training_task.model),
        },
        seen_checksum=None,
        disjoint_split=True,
        training_examples=len(split.training),
        validation=[ids[position] for position in split.validation],
        test=[ids[position] for position in split.test],
        validation_attack=schedule.validation_attack.label,
        measures=dict(training_task.metrics),
    )


def _begin(manifest: TrainingManifest, seen: str, out: Path) -> TrainingManifest:
    """Write the folder's records. A finished run's are rewritten only if its ``seen.txt`` is unusable."""
    intact = False
    if manifest.complete:
        (out / STATE_FILE).unlink(missing_ok=True)
        with suppress(InputError):
            intact = bool(read_seen(out))
    if not intact:
        manifest.format, manifest.seen_checksum = FORMAT, checksum(seen)
        manifest.write(out)
        write_text(out / SEEN_FILE, seen)
    write_curves(manifest, out)
    return manifest


def _fingerprint(model: nn.Module) -> str:
    state = xxhash.xxh3_64()
    for values in model.state_dict().values():
        state.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return state.hexdigest()


def _run(trainer: Trainer, manifest: TrainingManifest, *, shown: bool) -> None:
    from rich import progress as bars
    from rich.console import Console

    schedule, progress, out = trainer.schedule, trainer.progress, trainer.folder
    manifest.progress = progress
    console = Console(
        stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False, soft_wrap=True
    )
    text = bars.TextColumn("{task.description}", markup=False)
    columns = text, bars.BarColumn(), bars.TimeRemainingColumn()
    with bars.Progress(
        *columns, console=console, transient=True, disable=not shown or not console.is_terminal
    ) as bar:
        row = bar.add_task("", total=schedule.updates, completed=progress.updates)

        def tick(loss: float) -> None:
            bar.update(row, advance=1, description=f"{name}, loss {loss:.3g}")

        while not manifest.complete:
            name = f"Epoch {len(progress.epochs) + 1} of {schedule.recipe.epochs}"
            trainer.run_epoch(tick)
            manifest.complete = progress.updates == schedule.updates
            epoch = progress.epochs[-1]
            figures = f"; held out: {manifest.show(epoch.held_out)}" if epoch.held_out else ""
            console.print(f"{name}, {epoch.seconds:.0f} s: loss {epoch.loss:.3g}{figures}")
            if trainer.distributed.is_main:
                write_curves(manifest, out)
                manifest.write(out)
    console.print(printable("\n".join(manifest.verdict()), lines=True))
    if trainer.distributed.is_main:
        (out / STATE_FILE).unlink(missing_ok=True)
