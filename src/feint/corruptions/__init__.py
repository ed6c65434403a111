"""ImageNet-C's common corruptions (Hendrycks and Dietterich 2019, arXiv:1903.12261), and users' own."""

from feint.corruptions.base import CORRUPTIONS, SEVERITIES, Corruption
from feint.corruptions.choices import ALEXNET_ERRORS, chosen

__all__ = ["ALEXNET_ERRORS", "CORRUPTIONS", "SEVERITIES", "Corruption", "chosen"]
