"""What an attacker may change: a class for each norm."""

from typing import TYPE_CHECKING, Literal

from feint.core.threats.base import LEVELS, Selection, Threat, changed_pixels
from feint.core.threats.l0 import L0, highest
from feint.core.threats.l1 import L1, MeanL1
from feint.core.threats.l2 import L2
from feint.core.threats.linf import Linf
from feint.core.threats.patch import Patch, PlacedPatch

THREATS: dict[str, type[Threat]] = {threat.norm: threat for threat in (Linf, L2, L1, L0, MeanL1, Patch)}

if TYPE_CHECKING:
    Norm = str
else:
    Norm = Literal[tuple(THREATS)]

__all__ = [
    "L0",
    "L1",
    "L2",
    "LEVELS",
    "THREATS",
    "Linf",
    "MeanL1",
    "Norm",
    "Patch",
    "PlacedPatch",
    "Selection",
    "Threat",
    "changed_pixels",
    "highest",
]
