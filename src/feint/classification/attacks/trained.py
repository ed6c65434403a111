"""A trained patch or universal change on a classifier."""

from typing import Literal

from feint.classification.attacks.base import ATTACKS, ClassifierAttack
from feint.core.attacks import trained


class _Trained(ClassifierAttack):
    stop_early: Literal[False] = False
    """Every image gets it."""


@ATTACKS.add
class TrainedPatch(trained.TrainedPatch, _Trained):
    name = "patch"


@ATTACKS.add
class Universal(trained.Universal, _Trained):
    pass
