"""Surrogate gradients for the steps and kinks inside a network. The forward pass stays the true one."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from feint.core.attacks.problem import Problem
from feint.core.attacks.secants import jumps, secant_slope
from feint.core.batches import scaled_by
from feint.core.engine import Engine
from feint.core.engine.precision import Network
from feint.core.steps import Point, StepRule

_SOFT = "_feint_soft"
"""The attribute in which a boolean or integer tensor carries a differentiable version of itself."""
_TRACED = "_feint_traced"
"""The attribute in which a tensor made without gradients carries a copy of itself made with them."""
DETACH, OWN_BACKWARD = "detach", "custom backward"


def _operators(*names: str) -> set[Any]:
    owners = torch, Tensor, F, torch.ops.aten  # an exported program calls the last
    return {
        getattr(owner, name) for owner in owners for name in names if callable(getattr(owner, name, None))
    }


_RELUS = _operators("relu")
_ABOVE = _operators("gt", "ge", "greater", "greater_equal", "__gt__", "__ge__")
_BELOW = _operators("lt", "le", "less", "less_equal", "__lt__", "__le__")
_STAIRS = _operators("round", "floor", "ceil", "trunc", "floor_divide", "__floordiv__")
_CASTS = {getattr(Tensor, name) for name in "float double half to type type_as byte int long short".split()}  # noqa: SIM905
_CASTS |= _operators("to", "type_as", "_to_copy")
_VIEWS = _operators("view", "view_as", "reshape", "flatten", "expand", "expand_as", "permute", "contiguous")
_PRODUCTS = _operators("mul", "__mul__", "__rmul__")
_SIGNS, _SCATTERS = _operators("sign", "sgn"), _operators("scatter", "scatter_")
_WHERES, _FILLS = _operators("where"), _operators("masked_fill", "masked_fill_")
_RANKINGS, _SIGMOIDS = _operators("topk", "sort", "argsort", "argmax", "max"), _operators("sigmoid", "tanh")
_SLICES = _operators("__getitem__", "narrow", "slice", "unsqueeze")
_EQUALS, _ONE_HOTS = _operators("eq", "__eq__"), _operators("one_hot")
_QUANTISERS = _operators("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine")
_EXPORTS = {Tensor.numpy, Tensor.__array__}
_IN_PLACE = {
    Tensor.mul_: Tensor.mul,
    Tensor.__imul__: Tensor.mul,
    Tensor.gt_: Tensor.gt,
    Tensor.ge_: Tensor.ge,
    Tensor.sign_: Tensor.sign,
    Tensor.round_: Tensor.round,
    Tensor.floor_: Tensor.floor,
}
_HEAVISIDES, _BUCKETS = _operators("heaviside"), _operators("bucketize")
_NEGATIONS = _operators("logical_not", "__invert__")
_DETACHES = _operators("detach") | {Tensor.data.__get__}  # type: ignore[attr-defined]
MOST_BUCKETS = 32  # each edge takes a pass over the tensor
STEEP = 8  # a sigmoid whose inputs are typically this large is a threshold


def _live(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.ndim > 1


def _packet(func: Any) -> Any:
    return getattr(func, "overloadpacket", func)


def _soft(value: object) -> Any:
    return getattr(value, _SOFT, None)


def _slope_of(smooth: Tensor) -> Tensor:
    """Zero, with the gradient of `smooth`."""
    return smooth - smooth.detach()


def _step(excess: Tensor, width: float) -> Tensor:
    """A smooth `excess > 0`; `width` is a share of each example's deviation."""
    deviation = excess.detach().float().flatten(1).std(dim=1, correction=0)
    return scaled_by(excess, width * deviation.where(deviation > 0, 1)).sigmoid()


class _SoftSlope(torch.autograd.Function):
    """ReLU, with the slope of a softplus: units that are just off still pull."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, width: float | Tensor, in_place: bool) -> Tensor:
        sizes = torch.linalg.vector_norm(inputs, dim=tuple(range(1, inputs.ndim)))
        context.slope = scaled_by(inputs, (sizes * (width / inputs[0].numel() ** 0.5)).to(inputs)).sigmoid_()
        if not in_place:
            return inputs.relu()
        context.mark_dirty(inputs)
        return inputs.relu_()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


@dataclass
class Smoothed:
    """A surrogate in which ReLU's slope is spread over `width`, a share of a layer's typical activation.

    With `masks`, thresholds, top-k, signs and rounding get a slope as well. With `undetach`, gradients pass
    `detach` and what has a backward pass of its own, which undoes a straight-through estimator.
    `found` collects the kinds of operation met.
    """

    width: Any
    masks: bool = True
    undetach: bool = False
    found: set[str] = field(default_factory=set)
    jumping: dict[nn.Module, bool] = field(default_factory=dict)
    """Whether each layer in which no step was seen is discontinuous all the same."""

    @property
    def recordable(self) -> bool:
        return not self.masks

    def on(self, engine: Engine) -> Engine:
        """The fast path has backward passes of its own, which `undetach` must not meet."""
        return (engine.in_float32() if self.undetach else engine).through(self)

    def with_width(self, width: Tensor) -> Self:
        return replace(self, width=width)

    def __call__(self, model: Network) -> Network:
        def run(inputs: Tensor) -> Any:
            with _Mode(self) as mode, ExitStack() as hooks:
                if self.masks:
                    hooks.enter_context(register_module_forward_pre_hook(mode.before_layer))
                    hooks.enter_context(register_module_forward_hook(mode.after_layer))
                return model(inputs)

        return run


@dataclass
class Sharpening(StepRule):
    """Follow `rule` while the `surrogate`'s width shrinks geometrically from `first` to `last`."""

    rule: StepRule
    surrogate: Smoothed
    first: float
    last: float

    def move(self, at: Point) -> Tensor:
        self.surrogate.width = self.first * (self.last / self.first) ** at.done
        return self.rule.move(at)


def smoothable(problem: Problem) -> set[str]:
    """The kinds of operation in the problem's model for which `Smoothed` works."""
    leaf = problem.clean[:1].detach().requires_grad_()
    own = not problem.engine.has_surrogate  # an earlier surrogate is built on `detach`
    for masks, undetach in ((True, own), (True, False), (False, False)):
        surrogate = Smoothed(0.1, masks, undetach)
        # A model may use a mask in a way that the surrogate has no rule for, or export what it detached.
        with suppress(RuntimeError, TypeError, ValueError, IndexError), torch.enable_grad():
            torch.autograd.grad(surrogate.on(problem.engine).search_pass(leaf).sum(), leaf)
            return surrogate.found
    return set()


class _Mode(TorchFunctionMode):
    def __init__(self, surrogate: Smoothed) -> None:
        super().__init__()
        self.width, self.masks, self.found = surrogate.width, surrogate.masks, surrogate.found
        self.undetach, self.slopes = surrogate.undetach, 0
        self.jumping, self.entered = surrogate.jumping, dict[nn.Module, tuple[Tensor, int]]()

    def before_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        stock = type(layer).__module__.startswith("torch.nn.")
        if stock or len(args) != 1 or next(layer.children(), None) is not None:
            return None
        if _live(given := getattr(args[0], _TRACED, args[0])) and self.jumping.get(layer, True):
            self.entered[layer] = given.clone(), self.slopes  # the layer may work in place
        return None

    def after_layer(self, layer: nn.Module, _: Any, output: Any) -> Any:
        """Where a layer jumps and no rule saw why, its slope is measured."""
        given, slopes = self.entered.pop(layer, (None, None))
        if given is None or slopes != self.slopes or getattr(output, "shape", None) != given.shape:
            return None
        with torch._C.DisableTorchFunction():
            if layer not in self.jumping:
                try:
                    self.jumping[layer] = output.is_floating_point() and jumps(layer.forward, given)
                except Exception:  # it may need further arguments, or insist on [0, 1]
                    self.jumping[layer] = False
            if not self.jumping[layer]:
                return None
            slope = secant_slope(layer.forward, given, self.width)
            return self._with_slope(type(layer).__name__, output.detach(), given * slope)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPORTS:
            return func(args[0].detach(), *args[1:], **kwargs)
        if not (self.undetach and self.masks):
            return self._smoothed(func, args, kwargs)
        traced_args, traced_kwargs = tree_map(lambda each: getattr(each, _TRACED, each), (args, kwargs))
        if torch.is_grad_enabled():
            return self._smoothed(func, traced_args, traced_kwargs)
        given = [each for each in tree_leaves((args, kwargs)) if _live(each) or hasattr(each, _TRACED)]
        if not given or (func.__name__ == "__get__" and func not in _DETACHES):
            return func(*args, **kwargs)
        # Inside an `autograd.Function`: do everything twice, and let later steps take the copy with a graph.
        with torch.enable_grad():
            for each in (args[0], *given) if args and isinstance(args[0], Tensor) else given:
                if not hasattr(each, _TRACED):
                    setattr(each, _TRACED, each.clone())
            slopes = self.slopes
            traced = self.__torch_function__(func, types, args, kwargs)
            if self.slopes > slopes:
                self.found.add(OWN_BACKWARD)
        output = func(*args, **kwargs)
        for true, copy in zip(tree_leaves(output), tree_leaves(traced), strict=True):
            if isinstance(true, Tensor):
                setattr(true, _TRACED, copy)
        return output

    def _smoothed(self, func: Any, args: Any, kwargs: Any) -> Any:
        if _packet(func) in _RELUS and args and _live(args[0]):
            self.found.add("ReLU")
            return _SoftSlope.apply(args[0], self.width, bool(kwargs.get("inplace")))
        if not (self.masks and args and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if _packet(func) in _DETACHES and self.undetach and _live(args[0]):
            self.found.add(DETACH)
            return args[0].clone()
        if func is F.threshold and kwargs.get("inplace") and _live(args[0]):
            return args[0].copy_(self._making_mask(func, (args[0].clone(), *args[1:]), {}))
        if func in _IN_PLACE and _live(args[0]) and (len(args) == 1 or self._is_mask_step(func, args[1])):
            output = self._smoothed(_IN_PLACE[func], (args[0].clone(), *args[1:]), kwargs)
            if (soft := _soft(output)) is not None:
                output = self._with_slope("threshold", output.to(args[0].dtype), soft)
            return args[0].copy_(output)
        if any(_soft(each) is not None for each in args):
            return self._using_mask(func, args, kwargs)
        return self._making_mask(func, args, kwargs)

    @staticmethod
    def _is_mask_step(func: Callable[..., Any], operand: object) -> bool:
        return _IN_PLACE[func] is not Tensor.mul or _soft(operand) is not None

    def _making_mask(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output, first, width, func = func(*args, **kwargs), args[0], self.width, _packet(func)
        if func in _ABOVE | _BELOW and len(args) == 2 and any(map(_live, args)):
            setattr(output, _SOFT, _step(first - args[1] if func in _ABOVE else args[1] - first, width))
        elif func in _EQUALS and len(args) == 2 and all(map(_live, args)):  # as in x == x.max()
            setattr(output, _SOFT, _step(first - args[1].detach(), width))
        elif not _live(first):
            pass
        elif func in _CASTS and isinstance(output, Tensor) and not output.is_floating_point():
            setattr(output, _SOFT, first)
        elif func is Tensor.bool:  # after a ReLU, the widened slope leads back to its input
            setattr(output, _SOFT, _step(first, width))
        elif func in _HEAVISIDES:
            return self._with_slope("threshold", output.detach(), _step(first, width))
        elif func in _BUCKETS and len(args) > 1 and len(args[1]) <= MOST_BUCKETS:
            setattr(output, _SOFT, sum(_step(first - edge, width) for edge in args[1]))
        elif func in _RANKINGS:
            if not (indices := output if isinstance(output, Tensor) else output[1]).is_floating_point():
                setattr(indices, _SOFT, (first,))
        elif func in _QUANTISERS:
            slope = secant_slope(lambda values: func(values, *args[1:], **kwargs), first, width)
            return self._with_slope("rounding", output.detach(), first * slope)
        elif func in _STAIRS and (len(args) == 1 or not isinstance(args[1], Tensor)):
            return self._with_slope("rounding", output.detach(), first / (args[1] if len(args) > 1 else 1))
        elif func in _SIGNS:
            return self._with_slope("sign", output, 2 * _step(first, width))
        elif func is F.threshold:
            return self._with_slope("threshold", output, _step(first - args[1], width) * (args[1] - args[2]))
        elif func in _SIGMOIDS and first.detach().abs().median() > STEEP:
            return self._with_slope("steep sigmoid", output.detach(), _step(first, width))
        return output

    def _using_mask(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        masks = [_soft(each) for each in args]
        soft, first = next(mask for mask in masks if mask is not None), args[0]
        call, func = func, _packet(func)
        before = first.detach().clone() if func in _FILLS | _SCATTERS or func is Tensor.__setitem__ else first
        output = call(*args, **kwargs)
        if isinstance(soft, tuple):  # indices into the tensor that it holds, in order of size
            if func in _SLICES and masks[0] is not None:
                setattr(output, _SOFT, soft)
            (ranked,) = soft
            if func in _ONE_HOTS and output.shape == ranked.shape:
                border = ranked.detach().topk(2).values.mean(dim=-1, keepdim=True)
                setattr(output, _SOFT, _step(ranked - border, self.width))
            if func not in _SCATTERS or len(args) < 4 or first.shape != ranked.shape:
                return output
            chosen = ranked.detach().gather(args[1], args[2])
            sign = 1 if chosen.mean() >= ranked.mean() else -1
            soft = _step(sign * ranked - (sign * chosen).amin(dim=args[1], keepdim=True), self.width)
            if not output.is_floating_point():
                setattr(output, _SOFT, soft if args[3] else 1 - soft)
                return output
            kept = ranked.detach() if _live(args[3]) else torch.as_tensor(args[3]).float().mean()
            return self._in_place("top-k", output, soft * (kept - before))
        if func in _VIEWS | _NEGATIONS and masks[0] is not None:
            setattr(output, _SOFT, 1 - soft if func in _NEGATIONS else call(soft, *args[1:], **kwargs))
        elif func in _CASTS and masks[0] is not None and isinstance(output, Tensor):
            if output.is_floating_point():
                return self._with_slope(
                    "threshold" if first.dtype == torch.bool else "rounding", output, soft
                )
            setattr(output, _SOFT, soft)
        elif func in _PRODUCTS and output.is_floating_point():
            return self._with_slope("threshold", output, soft * _constant(args[masks[0] is not None]))
        elif func in _WHERES and len(args) == 3:
            chosen, other = (_constant(each) for each, mask in zip(args, masks, strict=True) if mask is None)
            return self._with_slope("threshold", output, soft * (chosen - other))
        elif (func in _FILLS or func is Tensor.__setitem__) and first.is_floating_point() and len(args) == 3:
            scalar = torch.as_tensor(args[2])
            if scalar.numel() == 1 and scalar.isfinite():
                target = first if output is None else output
                self._in_place("threshold", target, soft * (_constant(args[2]) - before))
        return output

    def _with_slope(self, kind: str, output: Tensor, smooth: Tensor) -> Tensor:
        self.found.add(kind)
        self.slopes += 1
        return output + _slope_of(smooth.nan_to_num(0, 0, 0)).to(output.dtype)

    def _in_place(self, kind: str, output: Tensor, smooth: Tensor) -> Tensor:
        """The same in place, for operations whose callers may keep the tensor that they passed."""
        self.found.add(kind)
        self.slopes += 1
        return output.add_(_slope_of(smooth.nan_to_num(0, 0, 0)).to(output.dtype))


def _constant(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
