"""Changes that are made without looking at the model: corruptions, and what was trained beforehand."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.randomness import Dice
from feint.core.threats import Linf, Threat


@dataclass
class Scene:
    """What a transform knows beside the pixels."""

    dice: Dice
    """The same for all frames of an example."""
    eps: float = 0
    """The job's budget."""
    frame: int = 0
    objects: Tensor | None = None
    """For a detector or a tracker, its one image's true boxes, (N, 4): left, top, right and bottom."""
    mask: Tensor | None = None
    """Where pixels may change, (1 or B, ..., H, W)."""


class Transform(Attack):
    """Subclasses write `apply`, which serves every task."""

    def apply(self, images: Tensor, scene: Scene) -> Tensor:
        """(B, C, H, W) in [0, 1], to the same shape and range."""
        raise NotImplementedError

    def bound(self, threat: Threat) -> Threat:
        """What its output is held to, under a job's `threat`."""
        return Linf(1.0, threat.quantize, threat.mask)

    def run(self, problem: Problem) -> Tensor:
        scene = Scene(problem.dice, problem.threat.eps, objects=problem.objects, mask=problem.threat.mask)
        if problem.clean.ndim == 4:
            return self.apply(problem.clean, scene)
        frames = enumerate(problem.clean.unbind(1))
        return torch.stack([self.apply(images, replace(scene, frame=n)) for n, images in frames], dim=1)
