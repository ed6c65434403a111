"""Several models as one source of transferred examples (Liu et al. 2017, arXiv:1611.02770)."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from feint.core.errors import InputError


def ensemble(models: Sequence[nn.Module], merge: Callable[[list[Any]], Any]) -> nn.Module:
    """The first model, whose kind and preprocessing it keeps, answering with the merged outputs of all."""

    def merged(whole: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        others = whole.get_submodule("others").children()
        return merge([output, *(other(*tree_map_only(Tensor, Tensor.clone, inputs)) for other in others)])

    whole = copy.copy(models[0])
    whole._modules = {**whole._modules, "others": nn.ModuleList(models[1:])}
    whole._forward_hooks = whole._forward_hooks.copy()
    whole.register_forward_hook(merged)
    return whole


def mean_output(outputs: list[Tensor]) -> Tensor:
    if len(shapes := {tuple(output.shape[1:]) for output in outputs}) > 1:
        raise InputError(f"sources that attack together must have the same outputs, not {sorted(shapes)}")
    return torch.stack(outputs).mean(dim=0)
