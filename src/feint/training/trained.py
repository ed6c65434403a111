"""A training folder as a model."""

import re
from os.path import isfile
from pathlib import Path
from typing import Any

from feint import tasks
from feint.core.errors import InputError
from feint.core.io.weights import TRAINED_WEIGHTS, export_metadata
from feint.core.specs import ModelSpec
from feint.training.manifest import MANIFEST_FILE, TrainingManifest, read_manifest

_HUB_NAME = re.compile(r"(hf[-_]hub:)?\w[\w.-]{,95}(/\w[\w.-]{,95})?(@\w[\w.-]{,95})?", re.ASCII)


def trained_spec(spec: ModelSpec) -> ModelSpec:
    """Spell out a model, or weights, that is a training folder. Any other `spec` is returned as it is."""
    as_model = _folder(spec.model)
    if (folder := training_folder(spec)) is None:
        return _of_export(spec)
    manifest = read_manifest(folder)
    if not manifest.makes_model:
        attack = manifest.recipe["attacks"][0].partition(" ")[0].partition(":")[0]
        raise InputError(f"{folder} holds a trained attack, not a model; use --attack {attack}:weights=...")
    if not (folder / TRAINED_WEIGHTS).is_file():
        raise InputError(f"{folder} has no weights yet; run its `feint train` command again to resume it")
    # Only these, and classes only as a list: a folder must not make feint read other files.
    options = {key: manifest.model_options.get(key) for key in ("size", "classes", "normalize")}
    if not isinstance(options["classes"], list | None):
        raise InputError(f"{folder / MANIFEST_FILE} must list its classes by name")
    options |= {key: value for key, value in spec if value is not None}
    options |= {
        "weights": folder / TRAINED_WEIGHTS,
        "options": _own_options(manifest, spec, folder) | spec.options,
    }
    if as_model:
        if spec.weights is not None:
            raise InputError(f"{folder} has its own weights; leave out --weights")
        if tasks.named_task(manifest.architecture) is None:
            raise InputError(
                f"{folder} was not trained on a named architecture, and a folder never names code to run; "
                f"give your function as the model (file.py:function) and add --weights {folder}"
            )
        if _is_local(str(manifest.architecture)):
            raise _outside(folder, f"its architecture {manifest.architecture!r}", "name the model yourself")
        options |= {"model": manifest.architecture, "name": spec.label}
    return ModelSpec.parse(options, where=str(folder))


def _of_export(spec: ModelSpec) -> ModelSpec:
    """A state dict from `feint export` brings its normalisation and classes."""
    if spec.weights is None:
        return spec
    path = spec.weights.with_name(spec.weights.name.removesuffix(":network"))
    if not path.is_file() or (about := export_metadata(path)) is None:
        return spec
    stored = {key: about.get(key) for key in ("normalize", "classes") if isinstance(about.get(key), list)}
    stated = {key: value for key, value in spec if value is not None}
    return ModelSpec.parse(stored | stated | {"weights": f"{path}:network"}, where=str(path))


def _own_options(manifest: TrainingManifest, spec: ModelSpec, folder: Path) -> dict[str, Any]:
    """The stored options of the model, none of which may name a file."""
    stored = manifest.model_options.get("options", {})
    if not isinstance(stored, dict):
        raise InputError(f"{folder / MANIFEST_FILE} must hold the model's options as a table")
    kept = {}
    for key, value in stored.items():
        if key in spec.options:
            continue
        checkpoint, text = key.lower() == "checkpoint", str(value)
        # Path.is_file raises on a long text.
        path = Path(text).is_absolute() or isfile(text) or "local-dir:" in text.lower()  # noqa: PTH113
        if not path and (not checkpoint or re.fullmatch(r"[\w-]+", text)):
            kept[key] = value
        elif not checkpoint:
            raise _outside(folder, f"its option {key}={text!r}", "name the model with that --model-option")
        elif _folder(spec.model):  # as --weights, the folder replaces the checkpoint
            raise _outside(folder, f"its checkpoint {text!r}", "name the model yourself")
    return kept


def _is_local(architecture: str) -> bool:
    source, _, name = architecture.partition(":")
    # transformers prefers a folder to the hub's model of the same name.
    return bool(name) and (not _HUB_NAME.fullmatch(name) or (source.lower() == "hf" and Path(name).exists()))


def _outside(folder: Path, what: str, remedy: str) -> InputError:
    return InputError(
        f"{folder} gives a local path as {what}, and a folder never makes feint read outside it; "
        f"{remedy} and add --weights {folder}"
    )


def training_folder(spec: ModelSpec) -> Path | None:
    return _folder(spec.model) or _folder(spec.weights)


def _folder(value: object) -> Path | None:
    """The training folder that a model or weights option points at, or points into."""
    if not isinstance(value, str | Path):
        return None
    folder = Path(value).parent if Path(value).name == TRAINED_WEIGHTS else Path(value)
    return folder if (folder / MANIFEST_FILE).is_file() else None
