"""Measure and improve the adversarial robustness of vision models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feint.api import attack, check, corrupt, evaluate, export, load_model, load_run, run, train
    from feint.classification.attacks import ClassifierAttack
    from feint.core.attacks.problem import Problem
    from feint.core.errors import Inconclusive, InputError
    from feint.core.task import Defence
    from feint.corruptions import Corruption
    from feint.runs.evaluation import Evaluation
    from feint.runs.reports import write_report

__all__ = [
    "ClassifierAttack",
    "Corruption",
    "Defence",
    "Evaluation",
    "Inconclusive",
    "InputError",
    "Problem",
    "attack",
    "check",
    "corrupt",
    "evaluate",
    "export",
    "load_model",
    "load_run",
    "run",
    "train",
    "write_report",
]

# Loaded on first use, so that `feint --help` does not wait for torch.
_MODULES = {
    "ClassifierAttack": "classification.attacks",
    "Problem": "core.attacks.problem",
    "Corruption": "corruptions",
    "Defence": "core.task",
    "Inconclusive": "core.errors",
    "InputError": "core.errors",
    "Evaluation": "runs.evaluation",
    "write_report": "runs.reports",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'feint' has no attribute '{name}'")
    return getattr(importlib.import_module(f"feint.{_MODULES.get(name, 'api')}"), name)
