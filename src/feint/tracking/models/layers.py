"""What several trackers share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.core.io.weights import TRAINED_WEIGHTS, load_weights, read_weights
from feint.core.specs import IMAGENET, ModelSpec
from feint.tracking.models.tracker import CropTracker


class Normalise(nn.Module):
    def __init__(self, mean: tuple[float, ...] = IMAGENET[0], std: tuple[float, ...] = IMAGENET[1]) -> None:
        super().__init__()
        self.gain: Tensor = nn.Buffer(1 / torch.tensor(std), persistent=False)
        self.shift: Tensor = nn.Buffer(-torch.tensor(mean) * self.gain, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # By whole rows of pixels: broadcasting over three interleaved channels is ten times slower.
        rows, width = images.permute(0, 2, 3, 1).flatten(2), images.shape[3]
        rows = torch.addcmul(self.shift.repeat(width), rows, self.gain.repeat(width))
        return rows.unflatten(2, (width, -1)).permute(0, 3, 1, 2)


class Perceptron(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, size) for size in (width, width, outputs))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers[2](self.layers[1](self.layers[0](tokens).relu()).relu()).float()


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float | None = None) -> Tensor:
    """Attention over (B, tokens, width); an argument with one row serves every row of the others."""
    rows = max(len(query), len(key))
    query, key, value = (
        t.expand(rows, -1, -1).unflatten(2, (heads, -1)).transpose(1, 2) for t in (query, key, value)
    )
    return F.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2).flatten(2)


def tokens_of(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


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
