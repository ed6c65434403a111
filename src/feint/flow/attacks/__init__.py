"""Attacks on optical flow. Importing a module registers its attacks."""

from feint.flow.attacks import auto, consistent, plain
from feint.flow.attacks.base import ATTACKS, FlowAttack, Problem

__all__ = ["ATTACKS", "FlowAttack", "Problem", "auto", "consistent", "plain"]
