"""Attacks on classifiers. Each module here registers its own, so a new attack is one new file."""

import importlib
import pkgutil

from feint.classification.attacks.base import ATTACKS, ClassifierAttack

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["ATTACKS", "ClassifierAttack"]
