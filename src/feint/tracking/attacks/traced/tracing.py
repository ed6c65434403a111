"""Recording a network inside any code: the inputs of its first layers, and the tensors that leave torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Key = tuple[int, torch.Size]
"""A tensor's place in the order of a run, and its shape."""


def _named(*names: str) -> set[Any]:
    return {getattr(owner, name) for owner in (torch, Tensor) for name in names if hasattr(owner, name)}


_LAYERS = {F.conv2d, F.linear, F.unfold, F.batch_norm, F.avg_pool2d}
_EXPORTS = _named("numpy", "__array__", "tolist", "item", "__float__", "__int__")
_CHOICES = _named("argmax", "argmin", "argsort", "topk", "sort", "eq", "__eq__")
_MAXIMA = _named("max", "amax")
_SOFTMAXES = _named("softmax") | {F.softmax}
_DETACHES = _named("detach", "detach_") | {Tensor.data.__get__}  # type: ignore[attr-defined]
_CLAMPS = _named("clamp", "clip", "clamp_", "clip_")
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
MOST_CHANNELS = 4


class _Enough(BaseException):
    """Ends a run. It is no `Exception`, which the tracker might catch."""


class Trace(TorchFunctionMode):
    """Within it every value is the true one, but a graph is kept whatever the code does to prevent that.

    `crops` gives, for some of the first layers' inputs, a differentiable approximation whose gradient is
    used. The run ends at input number `last`. `replaced` stands in for outputs.
    """

    def __init__(
        self,
        crops: Mapping[Key, Callable[[], Tensor]] | None = None,
        last: int | None = None,
        replaced: Mapping[Key, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.crops, self.last, self.replaced = crops or {}, last, replaced or {}
        self.inputs: dict[Key, Tensor] = {}
        self.outputs: dict[Key, Tensor] = {}
        self.used: list[Key] = []
        """The inputs that came before some output. A later one serves only the next frames."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Code that expects no gradient writes over the tensors that the backward pass needs.
        saving = torch.autograd.graph.saved_tensors_hooks(
            lambda kept: kept.detach().clone(), lambda kept: kept
        )
        with suppress(_Enough), saving, register_module_forward_hook(self._scripted), self:
            yield

    def _scripted(self, module: nn.Module, args: Any, output: Any) -> Any:
        """TorchScript's operators cannot be seen, so such a module is run again as one layer."""
        if not isinstance(module, torch.jit.ScriptModule):
            return None
        with torch._C.DisableTorchFunction():
            return self._call(module.forward, args, {}, range(len(args)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARDS:  # a tracker that learns online must not free the graph
            return func(*args, **kwargs | {"retain_graph": True})
        return self._call(func, args, kwargs, range(min(len(args), 1) if func in _LAYERS else 0))

    def _call(self, func: Any, args: Any, kwargs: Any, layer_inputs: range) -> Any:
        tensors = list(_tensors([*args, *kwargs.values()]))
        first = [place for place in layer_inputs if self._is_input(args[place])]
        if not first and not any(map(_traced, tensors)):
            if (
                func in _EXPORTS
                or not torch.is_inference_mode_enabled()
                or func is torch._C._set_grad_enabled
            ):
                return func(*args, **kwargs)
            if any(map(Tensor.is_inference, tensors)):
                return func(*args, **kwargs)
            with torch.inference_mode(False), torch.no_grad():  # traced values may be written into its result
                return func(*args, **kwargs)
        leaving = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        with leaving, torch.enable_grad(), suppress(RuntimeError):
            args = tuple(self._entered(each) if place in first else each for place, each in enumerate(args))
            if any(map(Tensor.is_inference, tensors)):
                return self._run(func, *tree_map_only(Tensor, _ordinary, (args, kwargs)))
            return self._run(func, args, kwargs)
        # Autograd refuses some things that are fine without it, such as writing into a parameter.
        args, kwargs = tree_map_only(Tensor, lambda t: t.detach() if _traced(t) else t, (args, kwargs))
        return func(*args, **kwargs)

    def _is_input(self, given: Any) -> bool:
        """Once an image has been seen, what else enters a layer untraced is a stored feature."""
        if not isinstance(given, Tensor) or _traced(given):
            return False
        return is_image(given) or not any(map(is_image, self.inputs.values()))

    def _entered(self, crop: Tensor) -> Tensor:
        key = len(self.inputs), crop.shape
        self.inputs[key] = crop.detach().clone()
        if key[0] == self.last:
            raise _Enough
        smooth = self.crops[key]().to(crop) if key in self.crops else crop.new_zeros((), requires_grad=True)
        return crop + (smooth - smooth.detach())

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not (args and isinstance(args[0], Tensor) and _traced(args[0])):
            return func(*args, **kwargs)
        tensor, *rest = args
        if func in _DETACHES:
            return tensor
        if func in _CLAMPS and tensor.grad_fn.name().startswith("Sigmoid"):  # it flattens unlikely cells
            return func(tensor.detach().clone(), *rest, **kwargs) + (tensor - tensor.detach())
        reduces = func in _MAXIMA and not any(_tensors(rest))
        if func in _SOFTMAXES:  # over a whole map it chooses a place; in attention, it has many rows
            reduces = tensor.numel() == max(tensor.shape, default=1)
        if func in _EXPORTS or func in _CHOICES or reduces:
            key = len(self.outputs), tensor.shape
            self.outputs[key], self.used = tensor.clone().float(), list(self.inputs)
            tensor = self.replaced[key].to(tensor, copy=True) if key in self.replaced else tensor
        return func(tensor.detach() if func in _EXPORTS else tensor, *rest, **kwargs)


def is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] <= MOST_CHANNELS


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _traced(tensor: Tensor) -> bool:
    return tensor.requires_grad and not tensor.is_leaf


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor
