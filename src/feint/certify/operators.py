"""From one of PyTorch's core operators to a node of the graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from feint.certify.activations import RELU, Function, PiecewiseLinear, Smooth, clamped, leaky
from feint.certify.graph import (
    Activation,
    Affine,
    Average,
    Convolution,
    MaxPool,
    Node,
    Product,
    Selection,
    Softmax,
)

_REARRANGING = {"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "permute", "t"}
_REARRANGING |= {"transpose", "flip", "slice", "select", "constant_pad_nd", "pixel_unshuffle", "roll"}
_REARRANGING |= {"split", "split_with_sizes", "unbind"}
_REPEATING = {"cat", "stack", "expand", "repeat", "index", "index_select", "reflection_pad2d"}
_REPEATING |= {"replication_pad2d", "upsample_nearest2d"}
_AVERAGING = {"avg_pool2d", "_adaptive_avg_pool2d", "mean", "sum", "upsample_bilinear2d"}
_COPYING = {"clone", "detach", "alias", "contiguous", "_to_copy"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit"}
_BATCH_NORMS |= {"_native_batch_norm_legit_no_training"}
_FUNCTIONS: dict[str, Callable[..., Function | None]] = {
    "relu": lambda: RELU,
    "leaky_relu": lambda negative_slope: leaky(negative_slope),
    "_prelu_kernel": lambda weight: leaky(weight),
    "abs": lambda: leaky(-1.0),
    "hardtanh": lambda min_val, max_val: clamped(min_val, max_val),
    "clamp": lambda min, max: _between(min, max),
    "clamp_min": lambda min: _between(min, None),
    "clamp_max": lambda max: _between(None, max),
    "hardsigmoid": lambda: PiecewiseLinear([(-3.0, 1 / 6), (3.0, -1 / 6)]),
    "sigmoid": lambda: Smooth(torch.sigmoid, 0.1),
    "tanh": lambda: Smooth(torch.tanh, 0.77),
    "silu": lambda: Smooth(F.silu, 0.5, (-1.278464543,)),
    "gelu": lambda approximate: Smooth(
        partial(F.gelu, approximate=approximate),
        0.8,
        (-0.751791525 if approximate == "none" else -0.752461422,),
    ),
    "elu": lambda **scales: Smooth(F.elu, 1.0) if set(scales.values()) == {1} else None,
}


class Operator:
    """One call, with a `Node` in place of each tensor that depends on the input."""

    def __init__(self, func: Any, args: Any, kwargs: Any, values: dict[Node, Tensor]) -> None:
        self.func, self.args, self.kwargs, self.values = func, args, kwargs, values
        self.name = func.overloadpacket.__name__.removesuffix("_")
        schema = func._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        self.named = {each.name: given.get(each.name, each.default_value) for each in schema}
        self.inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Node)]

    def node(self, output: Tensor, place: int | None) -> Node | None:
        """The node for an output, which is at `place` if there are several. None if there is no rule."""
        name, shape, first = self.name, output.shape, self.args[0]
        if not output.is_floating_point() or (self.named.get("divisor_override") or 0) < 0:
            return None
        if name in _REARRANGING | _REPEATING | _AVERAGING:
            return self._linear(shape, place)
        if place:
            return None
        if name in ("add", "sub", "rsub", "mul", "div", "neg", "addcmul"):
            return self._arithmetic(output)
        if name in ("mm", "addmm"):
            return self._matrix_product(output)
        if self.inputs != [first]:
            return None
        if name in _COPYING:
            return first if output.element_size() >= self.values[first].element_size() else None
        if name == "as_strided":  # average pooling gives its 1 x 1 output other strides
            return first if shape == first.shape and shape[2:].numel() == 1 else None
        if name in _FUNCTIONS:
            function = _FUNCTIONS[name](**{key: value for key, value in self.named.items() if key != "self"})
            return Activation([first], shape, function) if function else None
        if name in ("convolution", "_convolution"):  # the second is what torch.jit.trace records
            return self._convolution(output)
        if name in _BATCH_NORMS:
            return self._batch_norm(shape)
        if name in ("max_pool2d", "max_pool2d_with_indices"):
            kernel, stride, padding, dilation, ceil_mode = list(self.named.values())[1:]
            return MaxPool([first], shape, kernel, stride or kernel, padding, dilation, ceil_mode)
        if name == "adaptive_max_pool2d":
            kernel, rest = zip(*map(divmod, first.shape[-2:], shape[-2:]), strict=True)
            return None if any(rest) else MaxPool([first], shape, kernel, kernel, (0,), (1,), False)
        if name in ("_softmax", "_log_softmax") and shape[self.named["dim"]] == shape[1:].numel():
            return Softmax([first], shape)
        return None

    def _linear(self, shape: torch.Size, place: int | None) -> Node:
        name, args, kwargs = self.name, self.args, self.kwargs
        func = getattr(getattr(torch.ops.aten, name), self.func._overloadname)  # never in place

        def apply(*values: Tensor) -> Tensor:
            given = iter(values)
            filled, named = tree_map_only(Node, lambda _: next(given).contiguous(), (args, kwargs))
            output = func(*tree_map_only(Tensor, lambda each: each.to(values[0].device), filled), **named)
            return output if place is None else output[place]

        if name in _AVERAGING:
            return Average(self.inputs, shape, apply)
        return Selection(self.inputs, shape, apply, name in _REPEATING)

    def _arithmetic(self, output: Tensor) -> Node | None:
        first, second, factor = self.args[0], self.named.get("other"), self.named.get("alpha", 1)
        match self.name:
            case "add" | "sub":
                terms = [(first, 1), (second, factor if self.name == "add" else -factor)]
            case "rsub":
                terms = [(first, -factor), (second, 1)]
            case "neg":
                terms = [(first, -1)]
            case "mul" if len(self.inputs) == 1:
                terms = [(first, second) if isinstance(first, Node) else (second, first)]
            case "addcmul" if sum(isinstance(each, Node) for each in self.args[1:]) == 1:
                live, scale = sorted(self.args[1:3], key=lambda each: not isinstance(each, Node))
                terms = [(first, 1), (live, _exact(scale, output) * self.named["value"])]
            case "div" if not isinstance(second, Node) and not self.named.get("rounding_mode"):
                terms = [(first, 1 / _exact(second, output))]
            case _:
                return None
        return _affine(terms, output)

    def _matrix_product(self, output: Tensor) -> Node | None:
        left, weight = self.args[-2:]
        if isinstance(weight, Node) or not isinstance(left, Node):
            return None
        product = Product([left], output.shape, F.linear, weight.T)
        if self.name == "mm":
            return product
        return _affine([(product, self.named["alpha"]), (self.args[0], self.named["beta"])], output)

    def _convolution(self, output: Tensor) -> Node:
        first, weight, bias, stride, padding, dilation, transposed = self.args[:7]
        settings = self.args[3:9]

        def multiply(values: Tensor, weight: Tensor) -> Tensor:
            return torch.convolution(values, weight, None, *settings)

        product = Product([first], output.shape, multiply, weight)
        if weight.ndim == 4 and not transposed:
            product = Convolution([first], output.shape, multiply, weight, stride, padding, dilation)
        return (
            product if bias is None else _affine([(product, 1), (_by_channel(bias, output.ndim), 1)], output)
        )

    def _batch_norm(self, shape: torch.Size) -> Node:
        named, first = self.named, self.args[0]
        mean, variance = named.get("running_mean"), named.get("running_var")
        if named.get("training"):  # the bounds take the statistics of the batch that was traced
            variance, mean = torch.var_mean(self.values[first], [0, *range(2, len(shape))], correction=0)
        assert mean is not None and variance is not None
        scale = (variance.double() + named.get("eps", named.get("epsilon"))).rsqrt()
        scale = scale if named["weight"] is None else scale * named["weight"]
        shift = (0 if named["bias"] is None else named["bias"]) - mean * scale
        return Affine([first], shape, [_by_channel(scale, len(shape))], _by_channel(shift, len(shape)))


def _between(low: Any, high: Any) -> Function | None:
    if any(isinstance(end, Tensor) and end.numel() > 1 for end in (low, high)):
        return None
    low, high = (None if end is None else float(end) for end in (low, high))
    return clamped(low, high) if None in (low, high) or low <= high else None


def _exact(constant: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(constant, dtype=torch.float64, device=like.device)


def _affine(terms: list[tuple[Any, Any]], output: Tensor) -> Affine:
    live = [(term, _exact(scale, output)) for term, scale in terms if isinstance(term, Node)]
    shifts = (_exact(term, output) * scale for term, scale in terms if not isinstance(term, Node))
    nodes, scales = zip(*live, strict=True)
    return Affine(nodes, output.shape, scales, sum(shifts, _exact(0, output)))


def _by_channel(values: Tensor, dimensions: int) -> Tensor:
    return values.view(-1, *[1] * (dimensions - 2))
