"""MixFormer's backbone: a CvT whose search tokens also attend to the templates."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.tracking.models.layers import attend, tokens_of

Cached = tuple[Tensor, Tensor]
"""The templates' keys and values in one block. They never depend on the search."""

EMBEDDINGS = ((7, 4, 2), (3, 2, 1), (3, 2, 1))


def _maps(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (int(tokens.shape[1] ** 0.5), -1)).permute(0, 3, 1, 2)


class MixedAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, width**-0.5  # the full width, not a head's
        for name, stride in (("q", 1), ("k", 2), ("v", 2)):
            conv = nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False)
            self.add_module(
                f"conv_proj_{name}", nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(width)))
            )
            self.add_module(f"proj_{name}", nn.Linear(width, width))
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor, images: int, templates: Cached | None) -> tuple[Tensor, Cached]:
        """Each run of `images` rows attends to itself and to `templates`."""
        maps, layers = _maps(tokens), dict(self.named_children())
        query, key, value = (
            layers[f"proj_{name}"](tokens_of(layers[f"conv_proj_{name}"](maps)))
            .unflatten(0, (-1, images))
            .flatten(1, 2)
            for name in "qkv"
        )
        if templates is not None:
            key, value = (
                torch.cat([cached.to(own.dtype).expand(len(own), -1, -1), own], dim=1)
                for cached, own in zip(templates, (key, value), strict=True)
            )
        return self.proj(attend(query, key, value, self.heads, self.scale)).view(tokens.shape), (key, value)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = MixedAttention(width, heads)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, tokens: Tensor, images: int, templates: Cached | None) -> tuple[Tensor, Cached]:
        mixed, cached = self.attn(self.norm1(tokens), images, templates)
        tokens = tokens + mixed
        hidden = F.silu(1.702 * self.mlp["fc1"](self.norm2(tokens))) / 1.702  # v * sigmoid(1.702 v)
        return tokens + self.mlp["fc2"](hidden), cached


class Stage(nn.Module):
    def __init__(self, before: int, width: int, depth: int, embedding: tuple[int, int, int]) -> None:
        super().__init__()
        self.patch_embed = nn.ModuleDict(
            {"proj": nn.Conv2d(before, width, *embedding), "norm": nn.LayerNorm(width)}
        )
        self.blocks = nn.ModuleList(Block(width, width // 64) for _ in range(depth))

    def forward(self, maps: Tensor, images: int, cache: Iterator[Cached], made: list[Cached]) -> Tensor:
        tokens = self.patch_embed["norm"](tokens_of(self.patch_embed["proj"](maps)))
        for block in self.blocks:
            tokens, cached = block(tokens, images, next(cache, None))
            made.append(cached)
        return _maps(tokens)


class Backbone(nn.ModuleDict):
    def __init__(self, widths: Sequence[int], depths: Sequence[int]) -> None:
        stages = map(Stage, (3, *widths), widths, depths, EMBEDDINGS)
        super().__init__({f"stage{index}": stage for index, stage in enumerate(stages)})

    def forward(
        self, maps: Tensor, images: int = 1, cache: Sequence[Cached] = ()
    ) -> tuple[Tensor, list[Cached]]:
        """The last feature maps, and each block's keys and values."""
        remaining, made = iter(cache), list[Cached]()
        for stage in self.values():
            maps = stage(maps, images, remaining, made)
        return maps, made
