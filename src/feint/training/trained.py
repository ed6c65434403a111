"""A training folder as a model."""

from pathlib import Path

from feint import tasks
from feint.core.errors import InputError
from feint.core.io.weights import TRAINED_WEIGHTS
from feint.core.specs import ModelSpec
from feint.training.manifest import MANIFEST_FILE, read_manifest


def trained_spec(spec: ModelSpec) -> ModelSpec:
    """Spell out a model, or weights, that is a training folder. Any other `spec` is returned as it is."""
    as_model = _folder(spec.model)
    if (folder := training_folder(spec)) is None:
        return spec
    manifest = read_manifest(folder)
    if not manifest.makes_model:
        attack = manifest.recipe["attacks"][0].partition(" ")[0].partition(":")[0]
        raise InputError(
            f"{folder} holds an attack's network, not a model; use --attack {attack}:weights=..."
        )
    if not (folder / TRAINED_WEIGHTS).is_file():
        raise InputError(f"{folder} has no weights yet; run its `feint train` command again to resume it")
    # Only these, and classes only as a list: a folder must not make feint read other files.
    options = {key: manifest.model_options.get(key) for key in ("size", "classes", "normalize")}
    if not isinstance(options["classes"], list | None):
        raise InputError(f"{folder / MANIFEST_FILE} must list its classes by name")
    options |= {key: value for key, value in spec if value is not None}
    options |= {
        "weights": folder / TRAINED_WEIGHTS,
        "options": manifest.model_options.get("options", {}) | spec.options,
    }
    if as_model:
        if spec.weights is not None:
            raise InputError(f"{folder} has its own weights; leave out --weights")
        if tasks.named_task(manifest.architecture) is None:
            raise InputError(
                f"{folder} was not trained on a named architecture, and a folder never names code to run; "
                f"give your function as the model (file.py:function) and add --weights {folder}"
            )
        options |= {"model": manifest.architecture, "name": spec.label}
    return ModelSpec.parse(options, where=str(folder))


def training_folder(spec: ModelSpec) -> Path | None:
    return _folder(spec.model) or _folder(spec.weights)


def _folder(value: object) -> Path | None:
    """The training folder that a model or weights option points at, or points into."""
    if not isinstance(value, str | Path):
        return None
    folder = Path(value).parent if Path(value).name == TRAINED_WEIGHTS else Path(value)
    return folder if (folder / MANIFEST_FILE).is_file() else None
