"""Loading a built-in tracker's weights, or its ONNX graphs."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from feint.core.errors import InputError
from feint.core.io.weights import TRAINED_WEIGHTS, load_weights, read_weights
from feint.core.specs import ModelSpec
from feint.tracking.models.tracker import CropTracker


def required_weights(spec: ModelSpec, what: str) -> Path:
    if spec.weights is None:
        raise InputError(f"{spec.model} needs --weights: {what}")
    return spec.weights


class GraphTracker(CropTracker):
    """A tracker whose networks are ONNX graphs. A training run keeps copies of them beside its weights."""

    sources: dict[str, Path]
    """The graphs' files, by the name that they have in a training run."""


G = TypeVar("G", bound=GraphTracker)


def from_graph(path: Path, name: str, build: Callable[[Path], G]) -> G:
    """Build from an ONNX file, or from a training run, which holds one called `name`."""
    if path.suffix.lower() == ".onnx":
        return build(path)
    folder = path if path.is_dir() else path.parent
    if not (folder / name).is_file() or not (folder / TRAINED_WEIGHTS).is_file():
        raise InputError(f"{path} is neither an .onnx file nor a training run of this tracker")
    tracker = build(folder / name)
    load_weights(tracker, read_weights(path), path)
    return tracker
