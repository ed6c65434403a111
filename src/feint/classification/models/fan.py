"""Fully attentional networks (Zhou et al. 2022, arXiv:2204.12451), under their checkpoints' key names."""

from collections import OrderedDict
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from timm.models.convnext import ConvNeXtBlock
from timm.models.xcit import ClassAttentionBlock, ConvPatchEmbed, PositionalEncodingFourier
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.errors import unknown


class Size(NamedTuple):
    width: int
    depth: int
    heads: int
    hybrid: bool


SIZES = {
    "fan_tiny_12_p16_224": Size(192, 12, 4, hybrid=False),
    "fan_small_12_p16_224": Size(384, 12, 8, hybrid=False),
    "fan_base_18_p16_224": Size(448, 18, 8, hybrid=False),
    "fan_tiny_8_p4_hybrid": Size(192, 8, 8, hybrid=True),
    "fan_small_12_p4_hybrid": Size(384, 10, 8, hybrid=True),  # ten blocks, despite its name
    "fan_base_16_p4_hybrid": Size(448, 16, 8, hybrid=True),
}

_EPS = 1e-6
_norm = partial(nn.LayerNorm, eps=_EPS)


def create_fan(name: str, num_classes: int = 1000) -> nn.Module:
    """An untrained network from normalised (B, 3, H, W) images to logits."""
    if name not in SIZES:
        raise unknown("FAN", name, SIZES)
    return FAN(SIZES[name], num_classes)


def official_keys(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint in either published layout, under the keys of `create_fan`'s networks."""
    renamed = {}
    for key, tensor in weights.items():
        if "cls_attn_blocks." in key and ".qkv." in key:
            for name, third in zip("qkv", tensor.tensor_split(3), strict=True):
                renamed[key.replace(".qkv.", f".{name}.")] = third
        else:
            renamed[key.replace("pos_embeder.", "pos_embed.")] = tensor
    return renamed


class FAN(nn.Module):
    def __init__(self, size: Size, num_classes: int) -> None:
        super().__init__()
        width, depth, heads, hybrid = size
        self.cls_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
        self.patch_embed = (
            _hybrid_stem(width) if hybrid else _named(proj=ConvPatchEmbed(embed_dim=width).proj)
        )
        self.pos_embed = PositionalEncodingFourier(dim=width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        readout = partial(
            ClassAttentionBlock, width, heads, qkv_bias=True, norm_layer=_norm, tokens_norm=True
        )
        self.cls_attn_blocks = nn.Sequential(readout(), readout())
        self.norm = _norm(width)
        self.head = nn.Linear(width, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, images: Tensor) -> Tensor:
        # Tokens stay on their grid, (B, H, W, D). Going by flatten(2).transpose(1, 2) gives a lone image
        # strides on which the CPU's BatchNorm computes a wrong gradient (torch 2.14).
        features = self.patch_embed(images)
        grid = (features + self.pos_embed(1, *features.shape[2:])).permute(0, 2, 3, 1).contiguous()
        tokens = torch.cat([self.cls_token.expand(len(grid), -1, -1), self.blocks(grid).flatten(1, 2)], dim=1)
        return self.head(self.norm(self.cls_attn_blocks(tokens)[:, 0]))


def _hybrid_stem(width: int) -> nn.Module:
    """Two stages of ConvNeXt, then patches."""

    def blocks(channels: int) -> nn.Module:
        return nn.Sequential(*(StemBlock(channels, conv_mlp=True, norm_layer=PixelNorm) for _ in range(3)))

    stem = nn.Sequential(nn.Conv2d(3, 128, 4, 4), PixelNorm(128, unbiased=False))
    downsample = nn.Sequential(PixelNorm(128), nn.Conv2d(128, 256, 2, 2))
    stages = nn.Sequential(_named(blocks=blocks(128)), _named(downsample=downsample, blocks=blocks(256)))
    return _named(backbone=_named(stem=stem, stages=stages), proj=nn.Conv2d(256, width, 2, 2))


class StemBlock(ConvNeXtBlock):
    def streamline(self) -> None:
        """Run the 1x1 convolutions as matrix products, with gamma folded into the second."""
        fc1, fc2 = self.mlp.fc1, self.mlp.fc2
        self.widen = _frozen(fc1.weight.flatten(1))
        self.narrow = _frozen(self.gamma[:, None] * fc2.weight.flatten(1))
        self.shift = _frozen(self.gamma * fc2.bias)

        def forward(features: Tensor) -> Tensor:
            hidden = F.linear(self.norm(self.conv_dw(features)).permute(0, 2, 3, 1), self.widen, fc1.bias)
            return features + F.linear(F.gelu(hidden), self.narrow, self.shift).permute(0, 3, 1, 2)

        self.forward = forward


class PixelNorm(nn.LayerNorm):
    """A norm over each pixel's channels. The published weights expect the unbiased variance in most."""

    def __init__(self, channels: int, unbiased: bool = True, **_placement: object) -> None:
        # Scaling eps and the output does what dividing the variance would, and keeps the fused kernel.
        self.share = 1 - unbiased / channels
        super().__init__(channels, _EPS * self.share)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight * self.share**0.5
        pixels = F.layer_norm(input.permute(0, 2, 3, 1), self.normalized_shape, weight, self.bias, self.eps)
        return pixels.permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.gamma1 = nn.Parameter(torch.ones(width))
        self.gamma2 = nn.Parameter(torch.ones(width))
        self.norm1 = _norm(width)
        self.attn = TokenMixing(width, heads)
        self.norm2 = _norm(width)
        self.mlp = ChannelProcessing(width, heads)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.addcmul(self.gamma1, self.attn(self.norm1(tokens)))
        gate, values = self.mlp(self.norm2(tokens))
        return tokens.addcmul(self.gamma2 * gate, values)


class TokenMixing(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = (self.q(tokens), *self.kv(tokens).chunk(2, dim=3))
        query, key, value = (p.flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2) for p in parts)
        mixed = F.scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).reshape(tokens.shape))


class ChannelProcessing(nn.Module):
    """Gives a gate for each image and channel, and the values that it scales."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.mlp_v = ConvolutionalMlp(width)
        self.norm_v = _norm(width)
        self.q = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = (
            part.flatten(1, 2).mT.softmax(dim=2).unflatten(1, (len(self.temperature), -1))
            for part in (self.q(tokens), tokens)
        )
        gate = self.temperature * (queries * keys.mean(2, keepdim=True)).sum(3, keepdim=True).sigmoid()
        return gate.view(len(tokens), 1, 1, -1), self.norm_v(self.mlp_v(tokens))


class ConvolutionalMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 4 * width
        depthwise = partial(nn.Conv2d, wide, wide, 3, padding=1, groups=wide)
        self.gamma = nn.Parameter(torch.ones(wide))
        self.fc1 = nn.Linear(width, wide)
        self.dwconv = _named(conv1=depthwise(), act=nn.GELU(), bn=nn.BatchNorm2d(wide), conv2=depthwise())
        self.fc2 = nn.Linear(wide, width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.fc1(tokens)
        local = self.dwconv(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.fc2(hidden.addcmul(self.gamma, local))

    def streamline(self) -> None:
        """Fold gamma and the BatchNorm into the last convolution, which saves passes over the wide tensor."""
        layers: Any = self.dwconv
        conv1, act, bn, conv2 = layers
        scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
        shift = bn.bias - scale * bn.running_mean
        self.kernel = _frozen((self.gamma * scale).view(-1, 1, 1, 1) * conv2.weight)

        @cache
        def offset(grid: torch.Size) -> Tensor:
            """What the shift adds to the output. Zero padding makes it differ at the edges."""
            local = conv2(shift.view(1, -1, 1, 1).expand(-1, -1, *grid))
            return self.fc2(self.gamma * local.permute(0, 2, 3, 1))

        def forward(tokens: Tensor) -> Tensor:
            hidden = self.fc1(tokens)
            local = F.conv2d(
                act(conv1(hidden.permute(0, 3, 1, 2))), self.kernel, padding=1, groups=len(scale)
            )
            mixed = F.linear(local.permute(0, 2, 3, 1).add_(hidden), self.fc2.weight)
            return mixed + offset(tokens.shape[1:3]).to(mixed.dtype)

        self.forward = forward  # type: ignore[method-assign]


def _frozen(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight, requires_grad=False)


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
