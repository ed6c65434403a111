"""A trained patch or universal change on a classifier."""

from typing import Literal

import torch
from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassifierAttack
from feint.core.attacks import trained


class _Trained(ClassifierAttack):
    stop_early: Literal[False] = False
    """Every image gets it."""


@ATTACKS.add
class TrainedPatch(trained.TrainedPatch, _Trained):
    name = "patch"

    def start(self, images: Tensor, eps: float) -> Tensor:
        return torch.full_like(super().start(images, eps), 0.5)


@ATTACKS.add
class Universal(trained.Universal, _Trained):
    pass
