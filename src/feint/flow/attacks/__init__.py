"""Attacks on optical flow. Importing a module registers its attacks."""

from feint.flow.attacks import auto, consistent, standard
from feint.flow.attacks.base import ATTACKS, FlowAttack

__all__ = ["ATTACKS", "FlowAttack", "auto", "consistent", "standard"]
