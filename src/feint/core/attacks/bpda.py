"""Laying a gradient through a model that hides its own (BPDA, Athalye et al. 2018, arXiv:1802.00420)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LAYERS = {F.conv2d, F.linear}
_STAIRS = {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc", "sign")
}
_STAIRS_IN_PLACE = {Tensor.round_, Tensor.floor_, Tensor.ceil_, Tensor.trunc_}
_EXPORTS = {Tensor.numpy, Tensor.__array__}


class StraightThrough(TorchFunctionMode):
    """Within it, a forward pass is the true one, but rounding passes gradients and `no_grad` is overruled.

    A `bypass` skips all that comes before the first layer: given that layer's input, it returns a
    differentiable likeness, whose gradient is used.
    """

    def __init__(self, bypass: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.bypass = bypass
        self.last_layer: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        bypassing = self.bypass is not None and self.last_layer is None
        if func in _EXPORTS:
            return func(args[0].detach(), *args[1:], **kwargs)
        if func is torch._C._set_grad_enabled or (bypassing and func not in _LAYERS):
            return func(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            if func in _STAIRS_IN_PLACE and args[0].requires_grad:
                func(args[0].data)
                return args[0]
            if func in _STAIRS and args[0].requires_grad:
                return func(args[0].detach(), *args[1:], **kwargs) + (args[0] - args[0].detach())
            if func not in _LAYERS:
                return func(*args, **kwargs)
            if self.bypass and bypassing:
                likeness = self.bypass(args[0])
                args = (args[0].detach() + (likeness - likeness.detach()), *args[1:])
            self.last_layer = func(*args, **kwargs)
            return self.last_layer


def without_nans(output: Tensor) -> Tensor:
    """Drop NaNs from `output`'s backward pass where they arise, before they spoil live branches."""
    for node in _nodes(output):
        node.register_hook(lambda grads, _: tuple(g if g is None else g.nan_to_num(0, 0, 0) for g in grads))
    return output


def straight_through(run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`run` with a gradient through rounding, `no_grad` and NaNs; for `Engine.searching_with`."""

    def rewired(inputs: Tensor) -> Tensor:
        with StraightThrough():
            output = run(inputs)
        return without_nans(output)

    return rewired


def _nodes(output: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            yield node
