"""A small seeded segmenter and detector, with data on which they are right."""

import numpy as np
import torch
from torch import nn

from feint.detection import Candidates, Detector
from tests.toys import _randomised

NAMES = ["ant", "bee", "cat"]


def photos(count, side=32, seed=0):
    return (
        torch.from_numpy(np.random.RandomState(seed).randint(50, 206, (count, 3, side, side))).float() / 255
    )


class Segmenter(nn.Module):
    def __init__(self, first=lambda images: images):
        super().__init__()
        self.first = first
        self.layers = _randomised(nn.Sequential(nn.Conv2d(3, 16, 5, 1, 2), nn.ReLU(), nn.Conv2d(16, 3, 1)), 0)

    def forward(self, images):
        return 20 * self.layers(self.first(images) - 0.5)


def segmenter():
    return Segmenter()


@torch.no_grad()
def masked(count, seed=0):
    images = photos(count, seed=seed)
    return images, Segmenter()(images).argmax(dim=1)


class Grid(Detector):
    """A candidate for each cell of 8 x 8 pixels."""

    classes = NAMES

    def __init__(self, first=lambda images: images):
        super().__init__()
        self.first = first
        self.layers = _randomised(nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 5, 1)), 0)

    def candidates(self, images):
        maps = self.layers(self.first(images) - 0.5)
        corners = torch.cartesian_prod(*(torch.arange(side) * 8.0 for side in maps.shape[2:])).flip(1)
        rows = maps.flatten(2).transpose(1, 2)
        corners = corners.to(rows.device) + rows[..., 3:].float()
        return Candidates(torch.cat([corners, corners + 8], dim=2), 8 * rows[..., :3] - 1.5)


def detector():
    return Grid()


@torch.no_grad()
def boxed(count, seed=0):
    images = photos(count, seed=seed)
    sure = [rows[rows[:, 4] > 0.5] for rows in Grid()(images).detections]
    return images, [{"boxes": rows[:, :4].clamp(0, 32), "labels": rows[:, 5].long()} for rows in sure]
