"""Attacks on detectors."""

from feint.detection.attacks import auto, standard  # noqa: F401
from feint.detection.attacks.base import ATTACKS, DetectionProblem, DetectorAttack

__all__ = ["ATTACKS", "DetectionProblem", "DetectorAttack"]
