"""Layers that several trackers share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.specs import IMAGENET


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
