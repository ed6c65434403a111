"""A tracker without training: normalised cross-correlation of a classifier's early features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.core.io.weights import load_weights, read_weights
from feint.core.parts import Settings
from feint.core.specs import IMAGENET, ModelSpec
from feint.tracking.data.frames import Colour, Frame
from feint.tracking.models.layers import Normalise, tokens_of
from feint.tracking.models.tracker import Candidates, CropTracker, truncated_mean

STRIDE = 8
KERNEL = 5  # cells of the template that are matched; the target's own side is about four
SHARPNESS, EVEN_ODDS = 10, 0.4  # a correlation becomes the logit SHARPNESS * (correlation - EVEN_ODDS)


class Options(Settings):
    backbone: str = "resnet18.a1_in1k"
    """A timm network that has a feature map of stride 8."""


class Memory(NamedTuple):
    kernel: Tensor
    mean: Tensor
    size: Tensor


class Correlation(CropTracker):
    """Follows the target's position, not its size. `features` takes [0, 1] images to a map of stride 8."""

    template_size, search_size = 72, 136
    template_factor, search_factor = 72 / 32, 136 / 32
    window_weight = 0.2

    def __init__(self, features: nn.Module) -> None:
        super().__init__()
        self.features = features

    def padding(self, first: Frame) -> Colour:
        return truncated_mean(first)

    def encode(self, template: Tensor, boxes: Tensor) -> Memory:
        maps = self.features(template).float()
        mean, edge = maps.mean(dim=(2, 3), keepdim=True), (maps.shape[-1] - KERNEL) // 2
        kernel = F.normalize((maps - mean)[..., edge : edge + KERNEL, edge : edge + KERNEL], dim=1)
        return Memory(kernel / KERNEL**2, mean, boxes[:, 2:] * self.template_size / self.search_size)

    def detect(self, search: Tensor, memory: Memory) -> Candidates:
        maps = F.normalize(self.features(search) - memory.mean, dim=1)
        rows, side = len(maps), maps.shape[-1]
        kernels = memory.kernel.expand(rows, -1, -1, -1)
        match = F.conv2d(maps.flatten(0, 1)[None], kernels, padding=KERNEL // 2, groups=rows)[0].float()
        scores = SHARPNESS * (match - EVEN_ODDS)
        # Each cell points at the centre of mass of its neighbourhood, which resolves a fraction of a cell.
        cells = self.cells(side**2).to(scores.device).T.reshape(2, side, side)
        mass = scores[:, None].exp()
        centres = F.avg_pool2d(mass * cells, 3, 1, 1) / F.avg_pool2d(mass, 3, 1, 1)
        sizes = memory.size[:, None].expand(rows, side**2, 2)
        return Candidates(scores.flatten(1), torch.cat([tokens_of(centres), sizes], dim=2))


class Features(nn.Module):
    def __init__(self, name: str, pretrained: bool) -> None:
        import timm

        super().__init__()
        try:
            strides = timm.create_model(name, features_only=True).feature_info.reduction()
            self.network = timm.create_model(
                name, pretrained, features_only=True, out_indices=[strides.index(STRIDE)]
            )
        except (RuntimeError, ValueError, OSError) as error:
            raise InputError(
                f"cannot get features of stride {STRIDE} from timm's '{name}': {error}"
            ) from error
        settings = self.network.pretrained_cfg
        self.normalise = Normalise(settings.get("mean", IMAGENET[0]), settings.get("std", IMAGENET[1]))

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))[0]


def load(spec: ModelSpec) -> Correlation:
    name = Options.parse(spec.options, "correlation").backbone.removeprefix("timm:")
    tracker = Correlation(Features(name, pretrained=spec.weights is None))
    if spec.weights is not None:
        load_weights(tracker, read_weights(spec.weights), spec.weights)
    return tracker
