"""Attacks on segmenters."""

from feint.segmentation.attacks import auto, standard  # noqa: F401
from feint.segmentation.attacks.base import ATTACKS, SegmentationProblem, SegmenterAttack

__all__ = ["ATTACKS", "SegmentationProblem", "SegmenterAttack"]
