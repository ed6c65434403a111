"""CSA's generator: the pix2pix U-Net, nested as in the authors' checkpoints."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.core.io.weights import load_weights, read_weights

AUTHORS_SEARCH_LEVELS, AUTHORS_SEARCH_SIDE = 8, 512


class Level(nn.Module):
    """Halves the resolution, runs the `depth` - 1 levels below, and doubles it again."""

    def __init__(self, outer: int, width: int, widest: int, depth: int, *, outermost: bool = False) -> None:
        super().__init__()
        self.outermost = outermost
        down = nn.Conv2d(outer, width, 4, 2, 1, bias=False)
        up = nn.ConvTranspose2d(2 * width if depth > 1 else width, outer, 4, 2, 1, bias=outermost)
        below = [Level(width, min(2 * width, widest), widest, depth - 1)] if depth > 1 else []
        if outermost:
            self.model = nn.Sequential(down, *below, nn.ReLU(), up, nn.Tanh())
        else:
            norm = [nn.BatchNorm2d(width)] if below else []
            dropout = [nn.Dropout(0.5)] if below and outer == widest else []
            layers = down, *norm, *below, nn.ReLU(), up, nn.BatchNorm2d(outer), *dropout
            self.model = nn.Sequential(nn.LeakyReLU(0.2), *layers)

    def forward(self, maps: Tensor) -> Tensor:
        # The authors' skip carries the activated input, but the ReLU that follows makes the two the same.
        return self.model(maps) if self.outermost else torch.cat([maps, self.model(maps)], dim=1)


class Generator(nn.Module):
    """Maps RGB crops in [0, 1] to their change, which `amplitude` bounds. The authors' have none."""

    amplitude: Tensor | None

    def __init__(self, width: int, levels: int, amplitude: float | None) -> None:
        super().__init__()
        self.levels = levels
        self.model = Level(3, width, 8 * width, levels, outermost=True)
        self.register_buffer("amplitude", None if amplitude is None else torch.tensor(amplitude))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(layer.weight, 0, 0.02)

    @property
    def for_templates(self) -> bool:
        return self.amplitude is None and self.levels < AUTHORS_SEARCH_LEVELS

    def forward(self, crops: Tensor) -> Tensor:
        inputs, size = crops.flip(1) * 2 - 1, crops.shape[-1]
        if self.amplitude is None and not self.for_templates:
            large = F.interpolate(inputs, AUTHORS_SEARCH_SIDE, mode="bilinear")
            return (F.interpolate(large + self.model(large), size, mode="bilinear") - inputs).flip(1) / 2
        edge = -size % 2**self.levels
        change = self.model(F.pad(inputs, (edge, 0, edge, 0)))[..., edge:, edge:].flip(1).float()
        return change * (0.5 if self.amplitude is None else self.amplitude)


def load_generator(path: Path) -> Generator:
    """One that `feint train` made, or one of the authors'. Its size is read from its weights."""
    weights = read_weights(path)
    if (first := weights.get("model.model.0.weight")) is None:
        raise InputError(
            f"{path} is not a CSA generator; train one with `feint train MODEL DATA --attack csa`"
        )
    levels = sum(tensor.ndim == 4 for tensor in weights.values()) // 2
    generator = Generator(len(first), levels, 0.0 if "amplitude" in weights else None)
    load_weights(generator, weights, path)
    return generator.eval().requires_grad_(False)
