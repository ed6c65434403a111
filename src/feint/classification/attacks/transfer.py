"""Attacks on a classifier whose examples are meant for others."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.objectives import Misclassify
from feint.core.attacks import transfer
from feint.core.attacks.problem import Problem
from feint.core.engine.precision import Network

STRIPS, MOST_DEGREES = 3, 24


@dataclass
class _CrossEntropy(Misclassify):
    """Among several copies, its size counts as well as its direction. The last term cannot underflow."""

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        margin = super().loss(output, inputs)
        return (-F.softplus(-margin) if self.targeted else F.softplus(margin)) + 1e-4 * margin


class _Diverse(transfer.Diverse, ClassifierAttack):
    stop_early: Literal[False] = False
    """It never stops early."""

    def objective(self, problem: ClassificationProblem) -> Misclassify:
        return _CrossEntropy(**vars(problem.objective("ce")))


@ATTACKS.add
class Dim(transfer.Dim, _Diverse):
    pass


def _shuffled(images: Tensor, axis: int, draws: random.Random) -> list[Tensor]:
    ends = list(itertools.accumulate(draws.uniform(1, 2) for _ in range(STRIPS)))
    strips = images.tensor_split([round(end / ends[-1] * images.shape[axis]) for end in ends[:-1]], axis)
    return [strip for strip in draws.sample(strips, STRIPS) if strip.numel()]


def _rotated(images: Tensor, degrees: float) -> Tensor:
    cos, sin, ratio = (
        math.cos(math.radians(degrees)),
        math.sin(math.radians(degrees)),
        images.shape[2] / images.shape[3],
    )
    grid = F.affine_grid(
        images.new_tensor([[[cos, -sin * ratio, 0], [sin / ratio, cos, 0]]]),
        [1, *images.shape[1:]],
        align_corners=False,
    )
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False)


@ATTACKS.add
class Bsr(_Diverse):
    """`mim` on copies whose blocks are shuffled and rotated (Wang et al. 2024, arXiv:2308.10299)."""

    copies: PositiveInt = 20
    """Transformed copies, whose gradients make one step."""

    def transformed(self, problem: Problem, network: Network, inputs: Tensor, draws: random.Random) -> Any:
        first, second = draws.sample((2, 3), 2)
        strips = (
            _rotated(strip, draws.uniform(-MOST_DEGREES, MOST_DEGREES))
            for strip in _shuffled(inputs, first, draws)
        )
        return network(
            torch.cat([torch.cat(_shuffled(strip, second, draws), second) for strip in strips], first)
        )
