"""The runs under ``fixtures/format-1-stopped``, which the release of format 1 left after one epoch of two.

Their examples share images, so today's split differs from theirs. ``<task>.safetensors`` holds the weights
that the same release reached without a break.
"""

from pathlib import Path

import torch
from torch import nn

import feint

STOPPED = Path(__file__).parent / "fixtures/format-1-stopped"


def pictures(count):
    """Integer arithmetic, so that the fingerprints are the same on every machine."""
    return (torch.arange(count * 192).square() % 251).view(count, 3, 8, 8) / 256


def patterned(module):
    for weight in module.parameters():
        weight.data = (torch.arange(weight.numel()).view_as(weight) % 7 - 3) / 64
    return module


def classifier():
    return patterned(nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(12, 2)))


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = patterned(nn.Conv2d(6, 2, 1))

    def forward(self, first, second):
        return self.layer(torch.cat([first, second], dim=1))


def tracker():
    from tests.tracking.toys import Spotter

    return patterned(Spotter())


MODELS = {
    task: f"tests.training.stopped:{name}"
    for task, name in (("classification", "classifier"), ("flow", "Flow"), ("tracking", "tracker"))
}
DATA = {
    "classification": (pictures(10).repeat(2, 1, 1, 1), torch.arange(20) % 2),
    "flow": (pictures(21)[:-1], pictures(21)[1:], pictures(20)[:, :2]),
    "tracking": STOPPED / "clip",
}


def train(task, out):
    attack = "fgsm" if task == "classification" else "none"
    options = {"epochs": 2, "optimizer": "sgd", "lr": 0.03, "precision": "fp32", "device": "cpu"}
    return feint.train(MODELS[task], DATA[task], attack, out=out, **options)
