"""A surrogate gradient for a model that hides its own (BPDA, Athalye et al. 2018, arXiv:1802.00420)."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from feint.core.engine.precision import Network

_LAYERS = {F.conv2d, F.linear}
_STAIRS = {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc", "sign")
}
_STAIRS_IN_PLACE = {Tensor.round_, Tensor.floor_, Tensor.ceil_, Tensor.trunc_}
_EXPORTS = {Tensor.numpy, Tensor.__array__}


class StraightThrough(TorchFunctionMode):
    """Within it, a forward pass is the true one, but rounding passes gradients and `no_grad` is overruled.

    A `bypass` skips all that comes before the first layer: given that layer's input, it returns a
    differentiable approximation, whose gradient is used. A second input of the same shape is treated alike.
    """

    def __init__(self, bypass: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.bypass = bypass
        self.last_layer: Tensor | None = None
        self.first_shape: torch.Size | None = None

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
            if self.bypass and (
                bypassing or (args[0].shape == self.first_shape and not args[0].requires_grad)
            ):
                smooth, self.first_shape = self.bypass(args[0]), args[0].shape
                args = (args[0].detach() + (smooth - smooth.detach()), *args[1:])
            self.last_layer = func(*args, **kwargs)
            return self.last_layer


class Undetached(TorchFunctionMode):
    """Within it, `detach` passes gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.detach else func(*args, **(kwargs or {}))


def without_nans(output: Any) -> Any:
    """Drop NaNs from `output`'s backward pass where they arise, before they spoil live branches."""
    for node in _nodes(output):
        node.register_hook(lambda grads, _: tuple(g if g is None else g.nan_to_num(0, 0, 0) for g in grads))
    return output


@dataclass
class Bpda:
    """A surrogate gradient through rounding, `no_grad` and NaNs.

    With `bypass`, what precedes the first layer counts as its best linear approximation. With `logits`, the
    last layer's output stands in for whatever the model makes of it.
    """

    bypass: bool = False
    logits: bool = False
    mixings: list[Tensor] = field(default_factory=list)

    def __call__(self, model: Network) -> Network:
        def run(inputs: Tensor) -> Any:
            calls = itertools.count()
            bypass = (lambda seen: self._linear(inputs, seen, next(calls))) if self.bypass else None
            with StraightThrough(bypass) as mode:
                output = model(inputs.detach() if self.bypass else inputs)
            if self.logits and mode.last_layer is not None:
                output = mode.last_layer.view_as(output)
            return without_nans(output)

        return run

    def _linear(self, inputs: Tensor, seen: Tensor, call: int) -> Tensor:
        """Normalising, reordering and greying channels are all one small linear map, fitted once."""
        if seen.ndim == 4:
            planes = F.interpolate(inputs.flatten(1, -3), seen.shape[2:], mode="bilinear")
            stacked = seen.detach().reshape(len(inputs), -1, *seen.shape[2:])
            pixels, wanted = planes.permute(0, 2, 3, 1), stacked.permute(0, 2, 3, 1)
        else:
            pixels, wanted = inputs.reshape(*seen.shape, 1), seen.detach()[..., None]
        if call == len(self.mixings):
            ours, theirs = (each.detach().flatten(0, -2).float() for each in (pixels, wanted))
            ours = ours - ours.mean(dim=0)
            covariance = ours.T @ ours
            ridge = 1e-4 * covariance.trace() * torch.eye(len(covariance), device=ours.device)
            self.mixings.append(torch.linalg.solve(covariance + ridge, ours.T @ theirs))
        mapped = pixels @ self.mixings[call]
        return mapped.permute(0, 3, 1, 2).reshape(seen.shape) if seen.ndim == 4 else mapped[..., 0]


def _nodes(output: Any) -> Iterator[Any]:
    seen, waiting = set(), [leaf.grad_fn for leaf in tree_leaves(output)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            yield node
