"""Small problems whose right answers are known, shared by the tests and by the processes they start."""

import torch
from safetensors.torch import save_file
from torch import nn

from feint.core.specs import DataSpec, ModelSpec
from feint.core.training import Recipe
from feint.training import train

EPS = 0.05


def two_cues(count, seed=0):
    """Two classes. Every pixel leans their way by less than EPS; one bright patch is right 9 times in 10.

    So a model that reads the lean is perfect and has no robustness, and the best robust one reaches 90%.
    """
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    side = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.02 * side + 0.01 * torch.randn(count, 1, 12, 12, generator=generator)
    honest = torch.where(torch.rand(count, 1, 1, 1, generator=generator) < 0.9, side, -side)
    images[..., 5:7, 5:7] = 0.5 + 0.25 * honest
    return images, labels


def save_two_cues(path, count):
    images, labels = two_cues(count)
    save_file({"images": (images * 255).round().byte(), "labels": labels}, path)
    return path


class Centre(nn.Module):
    def forward(self, images):
        return (images - 0.5) * 8


def linear():
    return nn.Sequential(Centre(), nn.Flatten(), nn.Linear(144, 2))


def convnet():
    """Has batch norm and dropout, which both make resuming harder."""
    body = nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)
    return nn.Sequential(Centre(), *body, nn.Linear(200, 2))


def built(make):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return make()


def run(model, data, out, **options):
    options = {"eps": EPS, "epochs": 2, "precision": "fp32", "augment": "none"} | options
    recipe = Recipe.parse({key: value for key, value in options.items() if value is not None})
    spec = model if isinstance(model, ModelSpec) else ModelSpec(model=model)
    return train(spec, DataSpec(path=data), recipe, out, progress=False)
