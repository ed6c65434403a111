"""Attacks on trackers. Importing a module registers its attack."""

from feint.tracking.attacks import auto, csa, iou, rtaa, standard  # noqa: F401
from feint.tracking.attacks.base import ATTACKS, TrackerAttack

__all__ = ["ATTACKS", "TrackerAttack"]
