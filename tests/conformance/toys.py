"""A toy model and data for each task. A new task joins the conformance suite by adding one to `TOYS`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

import feint
from feint.core.randomness import seeded
from tests import toys
from tests.dense import toys as dense
from tests.flow import scenes
from tests.tracking import toys as clips


@dataclass
class Toy:
    model: Callable
    """Takes a function that the model is to apply to its pixels first."""
    data: Callable
    """Takes a folder, and whether a few examples will do."""
    eps: dict[str, float]
    brightest: float
    """No value in the data is above this."""
    large: Callable
    """Takes a folder; gives a model, data and options that reach the memory-saving paths."""
    slack: float
    """The share of an attack's damage that another rounding can cost."""
    options: dict[str, dict] = field(default_factory=dict)
    """What each attack needs to be quick, or to work at all."""
    prepared: Callable = lambda folder: {}
    """Gives further options for the attacks that have to be trained first."""


class Classifier(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.network, self.first = toys.convnet(), first

    def forward(self, images):
        return self.network(self.first(images))


def wide_classifier(folder):
    """Wide enough for 8-bit products, in several batches."""
    with seeded("wide"):
        layers = nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(256, 192), nn.ReLU(), nn.Linear(192, 5)).eval()
        images = torch.randint(50, 206, (100, 3, 16, 16)) / 255
    with torch.no_grad():
        model[-1].bias -= model(images).mean(dim=0)
        return model, (images, model(images).argmax(dim=1)), {"batch_size": 64}


class Flow(scenes.Convolutional):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, first, second):
        return 5 * super().forward(self.first(first), self.first(second))


def pairs(folder, few):
    return [(*scenes.moving(seed=seed), scenes.true_flow()) for seed in range(1 if few else 2)]


def raft(folder):
    """The suite lowers the size at which RAFT recomputes its activations to below these frames'."""
    model = feint.load_model("raft_small", options={"checkpoint": "none", "iterations": 1})
    return model, tuple(scenes.moving((128, 128))), {"detect": False}


class Tracker(clips.Spotter):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def detect(self, search, memory):
        return super().detect(self.first(search), memory)


def sequences(folder, few):
    for name, start in [("First", (40, 30)), ("Second", (70, 50))][: 1 if few else 2]:
        clips.write_sequence(folder / name, frames=4 if few else 8, start=start)
    return folder


def wide_window(folder):
    """A search window of over twice the crop's size, which is attacked on the crop's grid."""
    clips.write_sequence(folder / "Large", frames=8)
    for path in (folder / "Large/img").iterdir():
        image = clips.Image.open(path)
        image.resize((image.width * 3, image.height * 3), 0).save(path)
    boxes = [[3 * value for value in box] for box in clips.true_boxes(8)]
    clips.write_rows(folder / "Large/groundtruth_rect.txt", boxes)
    return clips.Spotter(), folder, {}


def generator(folder):
    data = clips.write_sequence(folder / "clip", frames=20, start=(55, 35))
    attack, options = "csa:width=8,levels=2,where=crop", {"epochs": 12, "lr": 0.02, "precision": "fp32"}
    run = feint.train(clips.Spotter(), data, attack, out=folder / "csa", **options)
    return {"csa": {"weights": run, "where": "crop"}}  # the toy's weak spot does not survive resampling


TOYS = {
    "classification": Toy(
        Classifier,
        lambda folder, few: toys.labelled(toys.convnet(), 24 if few else 40),
        {"linf": 4 / 255, "l2": 0.17},
        205 / 255,
        wide_classifier,
        slack=0.1,
        options={
            "apgd": {"steps": 10},
            "square": {"queries": 300},
            "fab": {"steps": 5, "rivals": 4},
            "auto": {"effort": 0.25},
            "cw": {"steps": 20, "rounds": 2},
            "bsr": {"copies": 2},
        },
    ),
    "flow": Toy(
        Flow,
        pairs,
        {"linf": 3 / 255, "mean-l1": 8e-3},
        0.8,
        raft,
        slack=0.1,
        options={
            "consistent": {"target": "all"},
            "apgd": {"steps": 20},
            "auto": {"effort": "low"},
            "dim": {"probability": 0.2},
        },
    ),
    "detection": Toy(
        dense.Grid,
        lambda folder, few: dense.boxed(1 if few else 2),
        {"linf": 4 / 255},
        205 / 255,
        lambda folder: (dense.Grid(), dense.boxed(1, seed=1), {}),
        slack=0.15,
        options={"apgd": {"steps": 10}, "dag": {"steps": 30}, "auto": {"steps": 10}},
    ),
    "segmentation": Toy(
        dense.Segmenter,
        lambda folder, few: dense.masked(1 if few else 2),
        {"linf": 4 / 255},
        205 / 255,
        lambda folder: (dense.Segmenter(), dense.masked(1, seed=1), {}),
        slack=0.1,
        options={"apgd": {"steps": 10}, "sea": {"steps": 10}, "auto": {"steps": 20}},
    ),
    "tracking": Toy(
        Tracker,
        sequences,
        {"linf": 10 / 255},
        150 / 255,
        wide_window,
        slack=0.3,
        options={"apgd": {"steps": 10}, "iou": {"grain": 64, "queries": 100}},
        prepared=generator,
    ),
}
