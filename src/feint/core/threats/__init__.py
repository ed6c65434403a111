"""What an attacker may change: a class for each norm."""

from typing import TYPE_CHECKING, Literal

from feint.core.threats.base import LEVELS, Threat
from feint.core.threats.l2 import L2
from feint.core.threats.linf import Linf
from feint.core.threats.mean_l1 import MeanL1

THREATS: dict[str, type[Threat]] = {threat.norm: threat for threat in (Linf, L2, MeanL1)}

if TYPE_CHECKING:
    Norm = str
else:
    Norm = Literal[tuple(THREATS)]

__all__ = ["L2", "LEVELS", "THREATS", "Linf", "MeanL1", "Norm", "Threat"]
