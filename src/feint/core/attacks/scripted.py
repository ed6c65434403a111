"""Finding the steps inside TorchScript, which runs below the level at which a surrogate can be put in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from feint.core.attacks.problem import Problem

_STEPS = {
    "gt",
    "ge",
    "lt",
    "le",
    "heaviside",
    "bucketize",
    "sign",
    "sgn",
    "round",
    "floor",
    "ceil",
    "topk",
    "argmax",
    "sort",
}


def scripted_steps(problem: Problem) -> list[str]:
    """The step functions that a model with TorchScript in it applies to values that depend on its input."""
    model = problem.engine.model
    layers = model.modules() if isinstance(model, nn.Module) else ()
    if not any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
        return []
    with torch.enable_grad(), _Watching() as watching:
        problem.engine.in_float32().search_pass(problem.clean[:1].detach().requires_grad_())
    return sorted(watching.steps)


class _Watching(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        if (name in _STEPS or "fake_quantize" in name) and any(
            isinstance(each, Tensor) and each.requires_grad for each in args
        ):
            self.steps.add(name)
        return func(*args, **(kwargs or {}))
