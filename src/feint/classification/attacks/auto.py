"""Temporary."""

from feint.classification.attacks.base import ATTACKS
from feint.classification.attacks.gradient import Apgd


@ATTACKS.add
class Auto(Apgd):
    """x"""
