"""TransT (Chen et al. 2021, arXiv:2103.15436). Attribute names are those of the authors' checkpoints."""

import math
from collections import OrderedDict
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.io.weights import load_weights, read_weights
from feint.core.parts import Settings
from feint.core.specs import ModelSpec
from feint.core.vision.boxes import Box
from feint.tracking.data.frames import Colour, Frame, Window
from feint.tracking.models.layers import Normalise, Perceptron, attend, tokens_of
from feint.tracking.models.loading import required_weights
from feint.tracking.models.tracker import Candidates, CropTracker, centred_window, truncated_mean

WIDTH, HEADS, HIDDEN = 256, 8, 2048


@lru_cache
def positions(count: int, device: torch.device) -> Tensor:
    """The sine code of a square map's tokens, (count, WIDTH): the row's half, then the column's."""
    side, channels = math.isqrt(count), torch.arange(WIDTH // 2)
    angles = torch.arange(1, side + 1)[:, None] * (2 * math.pi / (side + 1e-6))
    angles = angles / 10000 ** (channels // 2 * 4 / WIDTH)
    code = torch.where(channels % 2 == 0, angles.sin(), angles.cos())
    return torch.cat([code.repeat_interleave(side, dim=0), code.repeat(side, 1)], dim=1).to(device)


def _placed(tokens: Tensor) -> Tensor:
    return tokens + positions(tokens.shape[1], tokens.device).to(tokens.dtype)


class Attention(nn.Module):
    """`nn.MultiheadAttention` with position codes on queries and keys, added to its input."""

    def __init__(self) -> None:
        super().__init__()
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * WIDTH, WIDTH)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * WIDTH))
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor, other: Tensor) -> Tensor:
        inputs = _placed(tokens), _placed(other), other
        query, key, value = map(F.linear, inputs, self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3))
        return tokens + self.out_proj(attend(query, key, value, HEADS))


class Fusion(nn.ModuleDict):
    """One layer for both streams; a name's first digit is 1 for the template and 2 for the search."""

    def __init__(self) -> None:
        super().__init__()
        for stream in "12":
            self[f"self_attn{stream}"], self[f"multihead_attn{stream}"] = Attention(), Attention()
            self[f"linear{stream}1"], self[f"linear{stream}2"] = (
                nn.Linear(WIDTH, HIDDEN),
                nn.Linear(HIDDEN, WIDTH),
            )
            self.update({f"norm{stream}{stage}": nn.LayerNorm(WIDTH) for stage in "123"})

    def forward(self, template: Tensor, search: Tensor) -> tuple[Tensor, Tensor]:
        template = self["norm11"](self["self_attn1"](template, template))
        search = self["norm21"](self["self_attn2"](search, search))
        return self._cross("1", template, search), self._cross("2", search, template)

    def _cross(self, stream: str, tokens: Tensor, other: Tensor) -> Tensor:
        tokens = self[f"norm{stream}2"](self[f"multihead_attn{stream}"](tokens, other))
        return self[f"norm{stream}3"](
            tokens + self[f"linear{stream}2"](self[f"linear{stream}1"](tokens).relu())
        )


class Readout(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.multihead_attn = Attention()
        self.linear1, self.linear2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, search: Tensor, template: Tensor) -> Tensor:
        search = self.norm1(self.multihead_attn(search, template))
        return self.norm2(search + self.linear2(self.linear1(search).relu()))


class FusionNetwork(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(Fusion() for _ in range(depth))})
        self.decoder = nn.ModuleDict({"layers": nn.ModuleList([Readout()]), "norm": nn.LayerNorm(WIDTH)})

    def forward(self, template: Tensor, search: Tensor) -> Tensor:
        for layer in self.encoder["layers"].children():
            template, search = layer(template, search)
        return self.decoder["norm"](self.decoder.get_submodule("layers.0")(search, template))


def _backbone() -> nn.Module:
    """ResNet-50 up to its third stage, which keeps the resolution and dilates only its first block."""
    from torchvision.models import resnet50

    resnet = resnet50()
    first = resnet.layer3[0]
    first.conv2.stride = first.downsample[0].stride = (1, 1)
    first.conv2.dilation = first.conv2.padding = (2, 2)
    body = nn.Sequential(OrderedDict(list(resnet.named_children())[:7]))
    return nn.Sequential(nn.Sequential(OrderedDict(body=body)))


class TransT(CropTracker):
    def __init__(self, depth: int = 4) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.backbone = _backbone()
        self.input_proj = nn.Conv2d(1024, WIDTH, 1)
        self.featurefusion_network = FusionNetwork(depth)
        self.class_embed, self.bbox_embed = Perceptron(WIDTH, 2), Perceptron(WIDTH, 4)

    def encode(self, template: Tensor, boxes: Tensor | None = None) -> Tensor:
        return tokens_of(self.input_proj(self.backbone(self.normalise(template))))

    def detect(self, search: Tensor, memory: Tensor) -> Candidates:
        tokens = self.encode(search)
        tokens = self.featurefusion_network(memory.to(tokens.dtype), tokens)
        logits = self.class_embed(tokens)
        return Candidates(logits[..., 0] - logits[..., 1], self.bbox_embed(tokens).sigmoid())

    def padding(self, first: Frame) -> Colour:
        return truncated_mean(first)

    def window(self, box: Box, factor: float, fill: Colour) -> Window:
        context = (factor - 1) * (box.width + box.height) / 2
        side = math.ceil(math.sqrt((box.width + context) * (box.height + context)))
        return centred_window(*box.centre, side, fill)


def load(spec: ModelSpec) -> TransT:
    Settings.parse(spec.options, "transt")
    weights = read_weights(required_weights(spec, "transt.pth from github.com/chenxin-dlut/TransT"))
    tracker = TransT(sum(key.endswith("self_attn1.in_proj_bias") for key in weights) or 4)
    load_weights(tracker, weights, spec.weights)
    return tracker
