"""The Python interface. A keyword that is left at None takes the default of the option of its name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from feint import corruptions, tasks, training
from feint.core.attacks.transform import Scene
from feint.core.engine.allocator import keeping_memory
from feint.core.engine.devices import in_eval_mode
from feint.core.ensembles import ensemble
from feint.core.errors import InputError
from feint.core.io.images import checked_pixels, require_batch
from feint.core.parts import Choice, Part, Settings, split_choice
from feint.core.randomness import Dice, seeded
from feint.core.specs import DataSpec, ModelSpec
from feint.core.summary import REPORT_FILE
from feint.core.training import Recipe
from feint.report import write_report
from feint.runs.check import Check, check_study
from feint.runs.direct import attacked
from feint.runs.evaluation import Evaluation
from feint.runs.folder import open_run
from feint.runs.progress import wanted
from feint.runs.runner import run_studies
from feint.runs.study import Study, parse_study, read_study
from feint.training.exporting import export_model

P = ParamSpec("P")
R = TypeVar("R")
File = Path | str
Budget = float | str
"""A number, or a fraction such as ``"4/255"``."""
Size = int | tuple[int, int] | str
Normalize = Literal["imagenet", False] | str | tuple[Sequence[float], Sequence[float]]
Classes = File | Sequence[str]
TaskName = Literal["classification", "detection", "segmentation", "tracking", "flow"]
Transformation = Choice | nn.Module | Callable[..., Tensor]


def _given(arguments: Mapping[str, Any], *but: str) -> dict[str, Any]:
    """A function's keywords that are set, with those that it collects for the attack."""
    named = {**arguments, **arguments.get("attack_options", {})}
    return {
        key: value
        for key, value in named.items()
        if value is not None and key not in (*but, "attack_options")
    }


def _take(options: dict[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """Remove and return the options that belong to `settings`."""
    return {key: options.pop(key) for key in list(options) if key in settings.model_fields}


def load_model(
    model: Any,
    *,
    task: TaskName | None = None,
    weights: File | None = None,
    size: Size | None = None,
    classes: Classes | None = None,
    normalize: Normalize | None = None,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A MODEL string as a module that takes [0, 1] images, in eval mode.

    `options` are the model's own. A model from a training folder remembers its training images, and
    `evaluate` leaves them out.
    """
    spec = training.trained_spec(ModelSpec.parse(_given(locals(), "task")))
    with seeded("loading"):
        loaded = tasks.load(spec, task=task)[1]
    training.remember_seen(loaded, spec)
    return in_eval_mode(loaded) if isinstance(model, str | Path) else loaded


def attack(
    model: Any,
    images: Tensor | tuple[Tensor, Tensor],
    labels: Any = None,
    attack: Choice = "auto",
    *,
    eps: Budget | None = None,
    norm: str | None = None,
    mask: Tensor | File | None = None,
    task: TaskName | None = None,
    weights: File | None = None,
    size: Size | None = None,
    classes: Classes | None = None,
    normalize: Normalize | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    quantize: bool | None = None,
    precision: Literal["auto", "fp32", "bf16"] | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    progress: bool | None = None,
    **attack_options: Any,
) -> Tensor:
    """Attack `images` in [0, 1], and return their like. Without `labels`, the model's own answers stand in.

    A classifier takes (B, C, H, W) images with their classes, a segmenter with (B, H, W) masks, and a
    detector with a dict of ``boxes`` and ``labels`` for each. A tracker takes (T, 3, H, W) frames with the
    first box. A flow model takes (first, second) or (B, 2, 3, H, W), and gives the latter. A list of models
    is attacked as one. `attack_options` are the attack's own, such as ``steps`` or ``target``.
    Raises `Inconclusive` when over 1% of the examples are unknown: no usable gradient, or NaN.
    """
    rest = _given(locals(), "model", "images", "labels", "attack", "eps", "task", "progress")
    targets = rest.pop("target") if isinstance(rest.get("target"), Tensor | list) else None
    spec = _take(rest, ModelSpec)
    search = {
        key: rest.pop(key)
        for key in ("norm", "mask", "seed", "quantize", "precision", "batch_size", "device")
        if key in rest
    }
    study = Study.parse(
        {"models": "tensors", "data": "tensors", "eps": [] if eps is None else [eps]} | search
    )
    with seeded(study.seed), torch.inference_mode(False), torch.no_grad():
        members = [
            tasks.load(
                training.trained_spec(ModelSpec.parse(spec | {"model": each})),
                task=task or _task_of(images, labels),
            )
            for each in (model if isinstance(model, list) else [model])
        ]
        found, models = members[0][0], [each for _, each in members]
        if models[1:] and (found.has_state or any(each is not found for each, _ in members)):
            raise InputError("models that are attacked as one must be of one task, and not trackers")
        if targets is not None and found.name != "classification":
            raise InputError(
                f"only a classifier takes a `target` for each image; leave it out in {found.name}"
            )
        whole = ensemble(models, found.merged) if models[1:] else models[0]
        chosen = found.attacks.create(attack, **rest).beside(Path())
        return attacked(found, whole, chosen, study, images, labels, targets, wanted(progress))


def _task_of(images: object, labels: object) -> str | None:
    """Where the arguments' shapes say what a plain module is."""
    if (
        isinstance(images, tuple | list)
        and len(images) == 2
        and all(getattr(each, "ndim", 0) == 4 for each in images)
    ):
        return "flow"
    if getattr(images, "shape", ())[1:-3] == (2,):
        return "flow"
    return "segmentation" if getattr(labels, "ndim", 0) == 3 else None


@keeping_memory()
def corrupt(images: Tensor, name: Transformation, *, severity: int | None = None, seed: int = 0) -> Tensor:
    """(B, C, H, W) `images` under a corruption such as ``fog``; returns their like, on the 8-bit grid.

    `severity` runs from 1 to 5, and is 3 unless given. An image's draws follow from `seed` and its row.
    """
    require_batch(images)
    parts = corruptions.chosen(name)
    if len({part.name for part in parts}) > 1:
        raise InputError("corrupt takes one corruption at a time")
    part = parts[len(parts) // 2]
    if severity is not None and severity != part.severity:
        if len(parts) == 1:
            raise InputError(f"{part.label} has its severity already; leave out `severity`")
        part = corruptions.chosen(part.with_options({"severity": severity}))[0]
    with torch.no_grad():
        pixels = images if images.dtype == torch.uint8 else checked_pixels(images)
        return part.apply(pixels, Scene(Dice.of(seed, range(len(images)), images.device))).to(images)


def evaluate(
    model: Any,
    data: Any,
    attack: Choice | Sequence[Choice] | None = None,
    *,
    eps: Budget | Sequence[Budget] | None = None,
    norm: str | None = None,
    mask: Tensor | File | None = None,
    defence: Transformation | Sequence[Transformation] | None = None,
    corruption: Transformation | Sequence[Transformation] | None = None,
    certify: Choice | None = None,
    name: str | None = None,
    task: TaskName | None = None,
    weights: File | None = None,
    size: Size | None = None,
    classes: Classes | None = None,
    normalize: Normalize | None = None,
    options: Mapping[str, Any] | None = None,
    split: str | None = None,
    labels: File | None = None,
    label_column: str | None = None,
    label_order: str | None = None,
    box: Sequence[float] | str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    quantize: bool | None = None,
    save_images: bool | None = None,
    save_tensors: bool | None = None,
    save_video: bool | None = None,
    fail_under: float | None = None,
    fail_over: float | None = None,
    require: str | Sequence[str] | None = None,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16"] | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    out: File | None = None,
    progress: bool | None = None,
    command: str | None = None,
    **attack_options: Any,
) -> Evaluation:
    """Evaluate one model on one data set; with `out`, keep a run folder there, which the same call resumes.

    `model` is a module or a MODEL string. `data` is a path, a Dataset, a DataLoader or (images, labels).
    The keywords are the options of ``feint eval``, with `options` for ``--model-option``; any other goes to
    the attacks. `progress` is shown by default in a terminal or a notebook. `command` is what the report
    gives as the way to reproduce it.
    """
    study = _study_of(
        model, data, attack, _given(locals(), "model", "data", "attack", "out", "progress", "command")
    )
    return _evaluated([study], out, command, progress)


def _with_keywords_of(other: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    def describe(function: Callable[..., R]) -> Callable[P, R]:
        kept = [
            p
            for p in inspect.signature(other).parameters.values()
            if p.name not in ("out", "progress", "command")
        ]
        vars(function)["__signature__"] = inspect.signature(function).replace(parameters=kept)
        return function

    return describe


@_with_keywords_of(evaluate)
def check(model: Any, data: Any, attack: Any = None, **keywords: Any) -> Check:
    """What `evaluate` would make of the same arguments, and how long it would take. It takes seconds."""
    with torch.inference_mode(False):
        return check_study(_study_of(model, data, attack, _given(keywords)))


def _study_of(
    model: Any, data: Any, attack: Choice | Sequence[Choice] | None, options: dict[str, Any]
) -> Study:
    models, sets = _take(options, ModelSpec) | {"model": model}, _take(options, DataSpec) | {"path": data}
    settings = _take(options, Study) | {
        key: options.pop(key) for key in ("defence", "defense", "corruption") if key in options
    }
    several: Any = attack if isinstance(attack, list | tuple) else [attack or "auto"]
    chosen = (
        {}
        if attack is None and not options
        else {"attack": [_with_options(each, options) for each in several]}
    )
    return parse_study({"models": [models], "data": [sets]} | chosen | settings)


def _with_options(choice: Choice, options: dict[str, Any]) -> Choice:
    if not options:
        return choice
    if isinstance(choice, Part):
        return choice.with_options(options)
    return dict(split_choice(choice) if isinstance(choice, str) else choice) | options


def run(
    study: File | Mapping[str, Any] | Sequence[Mapping[str, Any]],
    out: File | None = None,
    *,
    name: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    quantize: bool | None = None,
    save_images: bool | None = None,
    save_tensors: bool | None = None,
    save_video: bool | None = None,
    fail_under: float | None = None,
    fail_over: float | None = None,
    require: str | Sequence[str] | None = None,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16"] | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool | None = None,
    command: str | None = None,
    **other_keys: Any,
) -> Evaluation:
    """Run a study file, a study given as a dict, or several of those dicts into one folder and report.

    The keywords, and any other keys of a study, take the place of its own. `name` is its title.
    """
    overrides = _given(locals(), "study", "out", "name", "progress", "command", "other_keys") | other_keys
    overrides |= {"title": name} if name else {}
    if isinstance(study, str | Path):
        studies = [read_study(Path(study), **overrides)]
    else:
        studies = [
            parse_study(each, overrides=overrides)
            for each in ([study] if isinstance(study, Mapping) else study)
        ]
    return _evaluated(studies, out, command, progress)


def _evaluated(
    studies: list[Study], out: File | None, command: str | None, progress: bool | None
) -> Evaluation:
    folder = None if out is None else Path(out)
    with torch.inference_mode(False):
        summary = run_studies(studies, folder, command=command or "", progress=wanted(progress))
    return Evaluation(summary, folder)


def load_run(folder: File) -> Evaluation:
    """A stored run, finished or not. Its figures come from its records; no model or data is loaded."""
    return Evaluation(open_run(Path(folder))[0], Path(folder))


def train(
    model: Any,
    data: Any,
    attack: Choice | Sequence[Choice] | None = None,
    *,
    out: File,
    eps: Budget | None = None,
    norm: str | None = None,
    clean_share: float | None = None,
    staged: bool | None = None,
    ramp: float | None = None,
    loss: Literal["madry", "trades", "ibp", "mtl-ibp"] | None = None,
    bound_weight: float | None = None,
    noise: float | None = None,
    beta: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: Literal["adamw", "sgd"] | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "constant"] | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip: float | None = None,
    dropout: float | None = None,
    average: float | None = None,
    augment: Literal["none", "crop", "crop-flip"] | None = None,
    holdout: float | None = None,
    limit: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16"] | None = None,
    name: str | None = None,
    task: TaskName | None = None,
    weights: File | None = None,
    size: Size | None = None,
    classes: Classes | None = None,
    normalize: Normalize | None = None,
    options: Mapping[str, Any] | None = None,
    split: str | None = None,
    labels: File | None = None,
    label_column: str | None = None,
    label_order: str | None = None,
    box: Sequence[float] | str | None = None,
    progress: bool | None = None,
    **other_keys: Any,
) -> Path:
    """Train a copy of `model` against `attack`, and return the folder `out`, which the same call resumes.

    The keywords are the options of ``feint train``; a recipe's ``attacks`` may stand for `attack`. The folder
    serves as a MODEL or as ``weights``.
    """
    rest = _given(locals(), "model", "data", "attack", "out", "task", "progress", "other_keys") | other_keys
    models, sets = _take(rest, ModelSpec) | {"model": model}, _take(rest, DataSpec) | {"path": data}
    study = Study.parse({"models": [models], "data": [sets]})
    recipe, folder = Recipe.parse(rest | ({} if attack is None else {"attacks": attack})), Path(out)
    leads = training.train(
        ModelSpec.parse(models),
        study.data_spec(study.data[0]),
        recipe,
        folder,
        task=task,
        progress=wanted(progress),
    )
    if leads:  # under DDP only the first process writes
        write_report([folder], folder / REPORT_FILE)
    return folder


def export(
    model: Any,
    out: File,
    *,
    task: TaskName | None = None,
    weights: File | None = None,
    size: Size | None = None,
    classes: Classes | None = None,
    normalize: Normalize | None = None,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Write a model, such as a training folder's, with its normalisation inside.

    The suffix of `out` chooses ONNX, a ``.pt2`` program, or a state dict (``.safetensors``, ``.pt``).
    """
    export_model(ModelSpec.parse(_given(locals(), "out", "task")), Path(out), task)
    return Path(out)
