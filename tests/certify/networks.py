"""Small seeded networks of every kind that can be bounded, and exact answers for plain ones."""

from itertools import pairwise

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn
from torch.nn import functional as F

from feint.core.randomness import seeded

SHAPE = 2, 6, 6
ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky": lambda: nn.LeakyReLU(0.2),
    "prelu": lambda: nn.PReLU(init=-0.3),
    "relu6": nn.ReLU6,
    "hardtanh": lambda: nn.Hardtanh(-0.2, 0.3),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "gelu by tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "elu": nn.ELU,
}


class Residual(nn.Sequential):
    def forward(self, maps):
        output = super().forward(maps)
        output += maps
        return output


class Branches(nn.Module):
    def __init__(self, active):
        super().__init__()
        self.side, self.active = nn.Conv2d(2, 2, 1), active()

    def forward(self, maps):
        left, right = (1 - maps / 2).chunk(2, dim=1)
        joined = torch.cat([self.active(self.side(left)), F.pad(right[..., 1:], (1, 0), value=0.3)], dim=1)
        return F.interpolate(joined.flip(2), scale_factor=2, mode="bilinear").mean(dim=3).unsqueeze(3)


class Scaled(nn.Module):
    def forward(self, maps):
        return torch.addcmul(maps, torch.tensor([1.0, -3, 0, 2]).view(4, 1, 1), maps.relu(), value=-0.5)


MIDDLES = {
    "adaptive max pool": lambda active: [Scaled(), nn.AdaptiveMaxPool2d((2, 1)), active()],
    "plain": lambda active: [nn.Conv2d(4, 4, 3, 2), active()],
    "batch norm": lambda active: [nn.Conv2d(4, 4, 2, dilation=2, groups=2), nn.BatchNorm2d(4), active()],
    "residual": lambda active: [Residual(nn.Conv2d(4, 4, 3, 1, 1), active(), nn.Conv2d(4, 4, 1)), active()],
    "max pool": lambda active: [
        nn.MaxPool2d(2),
        nn.Conv2d(4, 3, 1),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        active(),
    ],
    "average pool": lambda active: [
        nn.AvgPool2d(3, 2, 1),
        nn.Conv2d(4, 6, 1),
        active(),
        nn.AdaptiveAvgPool2d(1),
    ],
    "branches": lambda active: [Branches(active)],
    "transposed": lambda active: [nn.ConvTranspose2d(4, 1, 2, 2), active()],
}


def network(seed, middle="plain", activation="relu"):
    active = ACTIVATIONS[activation]
    with seeded(seed), torch.no_grad():
        body = nn.Sequential(
            nn.Conv2d(2, 4, 3, 1, 1, padding_mode="reflect"), active(), *MIDDLES[middle](active)
        )
        width = body(torch.rand(8, *SHAPE))[0].numel()  # this also gives BatchNorm some statistics
        model = nn.Sequential(*body, nn.Flatten(), nn.Linear(width, 8), active(), nn.Linear(8, 3)).eval()
        for weight in model.parameters():
            weight *= 2.5 if weight.ndim > 1 else 1
        images = (1.2 * torch.rand(4, *SHAPE) - 0.1).clamp(0, 1)
        return model.requires_grad_(False), images, model(images).argmax(dim=1)


def dense(seed, widths=(6, 10, 8, 2)):
    with seeded(seed):
        layers = [each for a, b in pairwise(widths) for each in (nn.Linear(a, b), nn.ReLU())]
        model = nn.Sequential(nn.Flatten(), *layers[:-1]).requires_grad_(False)
        for layer in model[1::2]:
            layer.weight.normal_(std=layer.in_features**-0.5)
        return model, torch.rand(1, 1, 2, widths[0] // 2)


def exact_margin(model, image, label, eps):
    """The least margin of a two-class `dense` network over a Linf box, by mixed-integer programming."""
    layers = [(each.weight.double().numpy(), each.bias.double().numpy()) for each in model[1::2]]
    clean = image.flatten().double().numpy()
    low, high = (clean - eps).clip(0, 1), (clean + eps).clip(0, 1)
    size = len(clean) + 2 * sum(len(bias) for _, bias in layers[:-1])
    columns, before, at = np.eye(size), slice(len(clean)), len(clean)
    lows, highs, whole, constraints = [low], [high], [0 * low], []
    for weight, bias in layers[:-1]:
        centre, radius = weight @ (low + high) / 2 + bias, abs(weight) @ (high - low) / 2
        least, most, count = centre - radius, centre + radius, len(bias)
        values, outputs, on = (
            weight @ columns[before],
            columns[at : at + count],
            columns[at + count :][:count],
        )
        constraints += [
            LinearConstraint(outputs - values, lb=bias),
            LinearConstraint(outputs - values - least[:, None] * on, ub=bias - least),
            LinearConstraint(outputs - most[:, None] * on, ub=0),
        ]
        low, high, before, at = least.clip(0), most.clip(0), slice(at, at + count), at + 2 * count
        lows, highs = [*lows, low, np.zeros(count)], [*highs, high, np.ones(count)]
        whole += [np.zeros(count), np.ones(count)]
    weight, bias = (each[label] - each[1 - label] for each in layers[-1])
    limits, options = Bounds(np.concatenate(lows), np.concatenate(highs)), {"mip_rel_gap": 0}
    found = milp(
        weight @ columns[before],
        constraints=constraints,
        integrality=np.concatenate(whole),
        bounds=limits,
        options=options,
    )
    return found.fun + bias
