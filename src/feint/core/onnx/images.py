"""A graph with one image input, in the layout and type that its file declares."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.onnx.graph import Graph
from feint.core.specs import ModelSpec
from feint.core.threats import LEVELS

_CHANNELS = (1, 3)


class ImageGraph(nn.Module):
    """Takes (B, C, H, W) floats, whether the file takes those, channels last, flat grey images or bytes."""

    def __init__(self, graph: Graph, source: object) -> None:
        super().__init__()
        self.graph, self.takes_bytes = graph, graph.input_types[0] == torch.uint8
        if len(graph.input_shapes) != 1:
            raise InputError(
                f"{source} takes {', '.join(graph.input_names)}, but a classifier takes one image"
            )
        if not (self.takes_bytes or graph.input_types[0].is_floating_point):
            raise InputError(f"{source} takes {graph.input_types[0]}, but an image is floats or bytes")
        shape = graph.input_shapes[0][1:]
        self.rank = len(shape)
        self.channels_last = self.rank == 3 and shape[0] not in _CHANNELS and shape[2] in _CHANNELS
        if self.rank == 1 and shape[0] and math.isqrt(shape[0]) ** 2 == shape[0]:
            shape = (math.isqrt(shape[0]),) * 2
        if len(shape) == 2:
            shape = (1, *shape)
        elif self.channels_last:
            shape = (shape[2], *shape[:2])
        if len(shape) != 3 or shape[0] not in (*_CHANNELS, None):
            raise InputError(
                f"{source} takes {graph.input_shapes[0]}, which is no batch of grey or RGB images"
            )
        self.in_channels = shape[0] or 3
        self.size = (shape[1], shape[2]) if shape[1] and shape[2] else None

    def require_suited(self, spec: ModelSpec) -> None:
        """Refuse a stated size or normalisation that the file cannot take."""
        if self.takes_bytes and spec.normalize:
            raise InputError(f"{spec.model} takes bytes, which cannot be normalised; leave out --normalize")
        if spec.size and self.size and spec.size != self.size:
            raise InputError(
                f"{spec.model} takes only {self.size[0]}x{self.size[1]} images; leave out --size"
            )
        if spec.normalize and len(spec.normalize[0]) not in (1, self.in_channels):
            raise InputError(
                f"{spec.model} takes {self.in_channels} channels; give --normalize a mean for each"
            )

    def arranged(self, images: Tensor) -> Tensor:
        if self.takes_bytes:  # whole levels, with the gradient of the values before rounding
            images = images * LEVELS
            images = images + (images.round() - images).detach()
        if self.rank < 3:
            return images.squeeze(1) if self.rank == 2 else images.flatten(1)
        return images.permute(0, 2, 3, 1) if self.channels_last else images

    def forward(self, images: Tensor) -> Any:
        output = self.graph(self.arranged(images))
        return _Named(output, self.graph.output_names) if isinstance(output, tuple) else output


class _Named(tuple[Tensor, ...]):
    """Like a named tuple, with names that need not be identifiers."""

    names: list[str]

    def __new__(cls, values: tuple[Tensor, ...], names: list[str]) -> "_Named":
        named = super().__new__(cls, values)
        named.names = names
        return named

    def _asdict(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self, strict=True))
