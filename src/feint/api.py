"""The Python interface."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint import corruptions, tasks, training
from feint.classification.attacks import ATTACKS
from feint.classification.attacks.batch import ImageBatch
from feint.classification.data.sources import UNLABELLED, checked_labels
from feint.core.attacks.transform import Scene
from feint.core.attacks.verdict import too_many, unknown_summary
from feint.core.engine import Engine
from feint.core.engine.devices import choose_device, device_of, frozen_eval, in_eval_mode
from feint.core.ensembles import ensemble
from feint.core.errors import Inconclusive, InputError
from feint.core.io.images import checked_pixels, on_grid
from feint.core.parts import Choice, Part, Settings, split_choice
from feint.core.randomness import Dice, seeded
from feint.core.specs import DataSpec, ModelSpec
from feint.core.summary import BLACK_BOX, REPORT_FILE
from feint.core.threats import LEVELS
from feint.core.training import Recipe
from feint.report import write_report
from feint.runs.check import Check, check_study
from feint.runs.evaluation import Evaluation
from feint.runs.folder import open_run
from feint.runs.runner import run_studies
from feint.runs.study import Study, parse_study, read_study

WORTH_A_COPY = 16  # gradients; fewer do not repay building and checking a fast copy


def load_model(model: Any, *, task: str | None = None, **options: Any) -> nn.Module:
    """A MODEL string as a module that takes [0, 1] images, in eval mode.

    `options` are ``weights``, ``size``, ``classes``, ``normalize``, and ``options`` for the model's own.
    A model from a training folder remembers its training images, and `evaluate` leaves them out.
    """
    spec = training.trained_spec(ModelSpec.parse(options | {"model": model}))
    with seeded("loading"):
        loaded = tasks.load(spec, task=task)[1]
    training.remember_seen(loaded, spec)
    return in_eval_mode(loaded) if isinstance(model, str | Path) else loaded


def attack(
    model: Any,
    images: Tensor,
    labels: Tensor | Sequence[int] | None = None,
    attack: Choice = "auto",
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Attack a batch of (B, C, H, W) `images` in [0, 1] on a classifier; returns the like of `images`.

    Without `labels`, the model's own answers stand in. `mask` is true where a value may change.
    `options` are the attack's own (``steps``; ``target``, also as a tensor), the model's (``normalize``,
    ``weights``) and ``seed``, ``quantize``, ``precision``, ``batch_size`` and ``device``.
    Raises `Inconclusive` when over 1% of the images are unknown: no usable gradient, or NaN.
    """
    _require_batch(images)
    targets = options.pop("target") if isinstance(options.get("target"), Tensor | list) else None
    spec = _take(options, ModelSpec) | {"model": model}
    shared = {
        key: options.pop(key)
        for key in ("seed", "quantize", "precision", "batch_size", "device")
        if key in options
    }
    study = Study.parse(
        {"models": "tensors", "data": "tensors", "eps": [] if eps is None else [eps], "norm": norm} | shared
    )
    chosen = ATTACKS.create(attack, **options)
    coarse = images.dtype == torch.uint8
    task = tasks.get_task("classification")
    (threat,) = task.threats(chosen, study.norm, study.eps, study.quantize or coarse)

    with seeded(study.seed), torch.inference_mode(False), torch.no_grad():
        specs = [
            ModelSpec.parse(spec | {"model": each})
            for each in (model if isinstance(model, list) else [model])
        ]
        members = [tasks.load(training.trained_spec(each), task="classification")[1] for each in specs]
        classifier = ensemble(members, task.merged) if members[1:] else members[0]
        home = device_of(classifier)
        device = choose_device(study.device or str(images.device if home.type == "cpu" else home))
        clean = checked_pixels(images).to(device, copy=True)
        if threat.quantize:
            clean = on_grid(clean)
        threat = replace(threat, mask=_full_mask(mask, clean))
        truth = (
            torch.full((len(clean),), UNLABELLED) if labels is None else checked_labels(labels, len(clean))
        )
        few = chosen.gradient_steps is not None and chosen.gradient_steps * len(clean) < WORTH_A_COPY
        with frozen_eval(classifier, device) as frozen:
            batch = ImageBatch(
                Engine(
                    frozen, "fp32" if few and study.precision == "auto" else study.precision, study.batch_size
                ),
                clean,
                truth.to(device, copy=True),
                Dice.of(study.seed, range(len(clean)), device),
                study.seed,
                clean_pass=labels is None or chosen.finds_distance or chosen.access in BLACK_BOX,
            )
            result = batch.attack(
                chosen, threat, None if targets is None else checked_labels(targets, len(clean)).to(device)
            )
    if unknown := unknown_summary(result.unknown, len(clean), task.unit):
        if too_many(sum(map(bool, result.unknown)), len(clean)):
            raise Inconclusive(unknown)
        warnings.warn(f"{unknown}; do not count them as robust", stacklevel=2)
    if result.log.access in BLACK_BOX and chosen.access not in BLACK_BOX:
        warnings.warn(" ".join(result.log.notes), stacklevel=2)
    if coarse:
        return (result.images * LEVELS).round().to(images)
    attacked, exact = result.images.to(images), result.images.to(images.device)
    # A 16-bit type can round a change up, past its budget; such values go one notch back.
    over = (attacked.float() - images.float()).abs() > (exact - images.float()).abs()
    return torch.where(over & (images.element_size() < 4), attacked.nextafter(images.detach()), attacked)


def corrupt(images: Tensor, name: Any, *, severity: int | None = None, seed: int = 0) -> Tensor:
    """(B, C, H, W) `images` under a corruption such as ``fog``; returns their like, on the 8-bit grid.

    `severity` runs from 1 to 5, and is 3 unless given. An image's draws follow from `seed` and its row.
    """
    _require_batch(images)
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


def _require_batch(images: object) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4 or not len(images):
        raise InputError(
            "images must be a tensor shaped (batch, channels, height, width) with at least one image"
        )


def _full_mask(mask: Tensor | None, images: Tensor) -> Tensor | None:
    if mask is None:
        return None
    try:
        return mask.to(images.device).bool().expand_as(images)
    except RuntimeError as error:
        raise InputError(
            f"a mask shaped {tuple(mask.shape)} does not fit images shaped {tuple(images.shape)}"
        ) from error


def evaluate(
    model: Any,
    data: Any,
    attack: Choice | list[Choice] | None = None,
    *,
    out: Path | str | None = None,
    progress: bool = False,
    command: str = "",
    **options: Any,
) -> Evaluation:
    """Evaluate one model on one data set; with `out`, keep a run folder there, which the same call resumes.

    `model` is a module or a MODEL string. `data` is a path, a Dataset, a DataLoader or (images, labels).
    `options` are those of ``feint eval`` (``eps``, ``norm``, ``defence``, ``limit``, ``normalize``, ...);
    any other goes to the attacks. `command` is what the report gives as the way to reproduce it.
    """
    return _evaluated([_study_of(model, data, attack, options)], out, command, progress)


def check(model: Any, data: Any, attack: Choice | list[Choice] | None = None, **options: Any) -> Check:
    """What `evaluate` would make of the same arguments, and how long it would take. It takes seconds."""
    with torch.inference_mode(False):
        return check_study(_study_of(model, data, attack, options))


def _study_of(model: Any, data: Any, attack: Choice | list[Choice] | None, options: dict[str, Any]) -> Study:
    options = {key: value for key, value in options.items() if value is not None}
    models, sets = _take(options, ModelSpec) | {"model": model}, _take(options, DataSpec) | {"path": data}
    settings = _take(options, Study) | {
        key: options.pop(key) for key in ("defence", "defense", "corruption") if key in options
    }
    attacks = [
        _with_options(each, options)
        for each in (attack if isinstance(attack, list | tuple) else [attack or "auto"])
    ]
    chosen = {} if attack is None and not options else {"attack": attacks}
    return parse_study({"models": [models], "data": [sets]} | chosen | settings)


def _with_options(choice: Choice, options: dict[str, Any]) -> Choice:
    if not options:
        return choice
    if isinstance(choice, Part):
        return choice.with_options(options)
    return dict(split_choice(choice) if isinstance(choice, str) else choice) | options


def run(
    study: Path | str | Mapping[str, Any] | Sequence[Mapping[str, Any]],
    out: Path | str | None = None,
    *,
    progress: bool = False,
    command: str = "",
    **overrides: Any,
) -> Evaluation:
    """Run a study file, a study given as a dict, or several of those dicts into one folder and report."""
    if isinstance(study, str | Path):
        studies = [read_study(Path(study), **overrides)]
    else:
        studies = [
            parse_study(each, overrides=overrides)
            for each in ([study] if isinstance(study, Mapping) else study)
        ]
    return _evaluated(studies, out, command, progress)


def _evaluated(studies: list[Study], out: Path | str | None, command: str, progress: bool) -> Evaluation:
    folder = None if out is None else Path(out)
    with torch.inference_mode(False):
        summary = run_studies(studies, folder, command=command, progress=progress)
    return Evaluation(summary, folder)


def load_run(folder: Path | str) -> Evaluation:
    """A stored run, finished or not. Its figures come from its records; no model or data is loaded."""
    return Evaluation(open_run(Path(folder))[0], Path(folder))


def train(
    model: Any,
    data: Any,
    attack: Choice | list[Choice] | None = None,
    *,
    out: Path | str,
    task: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Path:
    """Train a copy of `model` against `attack`, and return the folder `out`, which the same call resumes.

    `options` are those of ``feint train``. The folder serves as a MODEL or as ``weights``.
    """
    models, sets = _take(options, ModelSpec) | {"model": model}, _take(options, DataSpec) | {"path": data}
    study = Study.parse({"models": [models], "data": [sets]})
    recipe = Recipe.parse(options | ({} if attack is None else {"attacks": attack}))
    folder = Path(out)
    leads = training.train(
        ModelSpec.parse(models), study.data_spec(study.data[0]), recipe, folder, task=task, progress=progress
    )
    if leads:  # under DDP only the first process writes
        write_report([folder], folder / REPORT_FILE)
    return folder


def _take(options: dict[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """Remove and return the options that belong to `settings`."""
    return {key: options.pop(key) for key in list(options) if key in settings.model_fields}
