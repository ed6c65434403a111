"""ONNX operators as torch functions: a node's inputs are positional, its attributes are keywords.

Shapes and other small constants are tensors that stay on the CPU, so reading them never waits for a GPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.onnx.resize import resize, upsample

Ints = Sequence[int]
DTYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64}
DTYPES |= {9: torch.bool, 10: torch.float32, 11: torch.float32, 16: torch.float32}  # every float is float32


def _listed(values: Tensor | Ints | None) -> list[Any]:
    return values.reshape(-1).tolist() if isinstance(values, Tensor) else list(values or ())


def _together(*tensors: Tensor) -> Sequence[Tensor]:
    """Bring constants made on the CPU to the device of the other operands."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return tensors if device is None else [t.to(device) if t.ndim else t for t in tensors]


def _beside(x: Tensor, indices: Tensor) -> Tensor:
    """Indices on the CPU suit a tensor anywhere, but not the other way round."""
    return x if indices.is_cpu else x.to(indices.device)


def _elementwise(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: reduce(function, _together(*operands))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def _margins(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> list[int]:
    """The padding before each spatial axis, then after each."""
    if not auto_pad.startswith("SAME"):
        return list(pads) or [0] * 2 * len(kernel)
    totals = [
        max((-(-size // stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=False)
    ]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if auto_pad == "SAME_UPPER" else large + small


def _last_axis_first(margins: Ints) -> list[int]:
    half = len(margins) // 2
    return [margins[axis + side] for axis in reversed(range(half)) for side in (0, half)]


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = (1, 1, 1),
    pads: Ints = (),
    dilations: Ints = (1, 1, 1),
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints = (),
) -> Tensor:
    x, weight = _together(x, weight)
    x, rank = x.to(weight.dtype), weight.ndim - 2  # autocast does not reach a convolution under vmap
    margins = _margins(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    if margins[:rank] != margins[rank:]:
        x, margins = F.pad(x, _last_axis_first(margins)), [0] * rank
    settings = (tuple(values[:rank]) for values in (strides, margins, dilations))
    return (F.conv1d, F.conv2d, F.conv3d)[rank - 1](x, weight, bias, *settings, group)  # type: ignore[call-overload]


def _pool(
    x: Tensor,
    *,
    average: bool,
    kernel_shape: Ints,
    strides: Ints = (1, 1, 1),
    pads: Ints = (),
    dilations: Ints = (1, 1, 1),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Tensor:
    rank = len(kernel_shape)
    margins = _margins(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool = getattr(F, f"{'avg' if average else 'max'}_pool{rank}d")
    if average and max(dilations) > 1:
        raise NotImplementedError("dilated average pooling")
    extra = {"count_include_pad": bool(count_include_pad)} if average else {"dilation": dilations[:rank]}

    def run(values: Tensor, padding: Ints | int) -> Tensor:
        return pool(values, kernel_shape, strides[:rank], padding, ceil_mode=bool(ceil_mode), **extra)

    if margins[:rank] == margins[rank:] and 2 * max(margins) <= min(kernel_shape):
        return run(x, margins[:rank])
    sides = _last_axis_first(margins)
    pooled = run(F.pad(x, sides, value=0 if average else -math.inf), 0)
    return pooled / run(F.pad(torch.ones_like(x), sides), 0) if average and not count_include_pad else pooled


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = _together(a, b)
    a, b = a.T if transA else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.ndim == 1):
        return F.linear(a, b, c)
    return alpha * F.linear(a, b) + (0 if c is None else beta * c)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(-1, *[1] * (x.ndim - 2))


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise NotImplementedError("batch statistics; export the model in eval mode")
    gain = scale * (variance + epsilon).rsqrt()
    return torch.addcmul(_per_channel(bias - mean * gain, x), x, _per_channel(gain, x))


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    scale, shift = scale.to(x.dtype).expand(shape), None if bias is None else bias.to(x.dtype).expand(shape)
    return F.layer_norm(x, shape, scale, shift, epsilon)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: Tensor | Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        over = _listed(axes)
        if not over and noop_with_empty_axes:
            return x
        return function(x, dim=over or list(range(x.ndim)), keepdim=bool(keepdims))

    return run


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape.tolist())])


def unsqueeze(x: Tensor, axes: Tensor | Ints) -> Tensor:
    rank = x.ndim + len(_listed(axes))
    return reduce(torch.unsqueeze, sorted(axis % rank for axis in _listed(axes)), x)


def slice_(
    x: Tensor,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Tensor | Ints | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = _listed(starts)
    over, strides = _listed(axes) or range(len(firsts)), _listed(steps) or [1] * len(firsts)
    for axis, start, end, step in zip(over, firsts, _listed(ends), strides, strict=True):
        kept = range(x.shape[axis])[start:end:step]
        if step < 0:
            x = x.index_select(axis, torch.tensor(kept, dtype=torch.long, device=x.device))
        else:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(kept.start, kept.stop, step),)]
    return x


def split(
    x: Tensor, split: Tensor | Ints | None = None, *, axis: int = 0, num_outputs: int
) -> tuple[Tensor, ...]:
    return x.split(_listed(split) or -(-x.shape[axis] // num_outputs), axis)


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _beside(x, indices)[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def pad(
    x: Tensor,
    pads: Tensor | Ints,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    given, margins = _listed(pads), [0] * 2 * x.ndim
    for place, axis in enumerate(_listed(axes) or range(x.ndim)):
        margins[axis % x.ndim], margins[axis % x.ndim + x.ndim] = given[place :: len(given) // 2]
    if mode == "constant":
        return F.pad(x, _last_axis_first(margins), value=float(0 if value is None else value))
    return F.pad(x, _last_axis_first(margins)[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Ints = (1, 1, 1),
    pads: Ints = (),
    dilations: Ints = (1, 1, 1),
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints = (),
    output_padding: Ints = (0, 0, 0),
    output_shape: Ints = (),
) -> Tensor:
    (x, weight), rank = _together(x, weight), weight.ndim - 2
    transposed = getattr(F, f"conv_transpose{rank}d")
    full = transposed(x.to(weight.dtype), weight, None, strides[:rank], 0, 0, group, dilations[:rank])
    before, after = list(pads[:rank]) or [0] * rank, list(pads[rank:]) or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * step for n, step in zip(x.shape[2:], strides, strict=False)]
        totals = [
            n + extra - want for n, extra, want in zip(full.shape[2:], output_padding, wanted, strict=False)
        ]
        before = [max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0) for total in totals]
        after = [total - first for total, first in zip(totals, before, strict=True)]
    margins = [-n for n in before] + [extra - n for extra, n in zip(output_padding, after, strict=False)]
    cropped = F.pad(full, _last_axis_first(margins))
    return cropped if bias is None else cropped + _per_channel(bias, cropped)


def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x.float(), grid.to(x.device).float(), mode, padding_mode, bool(align_corners))


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    # Before opset 21 there is one scale and bias for each group.
    scale, bias = (_per_channel(t.repeat_interleave(x.shape[1] // len(t)), x) for t in (scale, bias))
    return torch.addcmul(bias, F.group_norm(x, num_groups, eps=epsilon), scale)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
) -> Tensor:
    if packed := query.ndim == 3:
        parts = (query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads)
        query, key, value = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t, heads in parts)
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        mask = mask.to(scores.device)
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    blind = scores.isneginf().all(dim=-1, keepdim=True)  # a query that may see nothing gives zeros
    output = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ value
    return output.transpose(1, 2).flatten(2) if packed else output


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise NotImplementedError(f"reduction={reduction}")
    x, updates = _together(_beside(x, indices), updates)
    return x.index_put(indices.unbind(-1), updates.to(x.dtype), accumulate=reduction == "add")


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    leading = [torch.arange(x.shape[a]).view(-1, *[1] * (indices.ndim - 2 - a)) for a in range(batch_dims)]
    return _beside(x, indices)[(*leading, *indices.unbind(-1))]


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.to(x.device).long() % x.shape[axis])


def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    """ONNX gives the first of equal values, which `torch.topk` does not promise."""
    return tuple(
        each.narrow(axis, 0, int(k)) for each in x.sort(dim=axis, descending=bool(largest), stable=True)
    )


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    return F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


def _product(x: Tensor, dim: Ints, keepdim: bool) -> Tensor:
    x = reduce(lambda values, axis: values.prod(axis, keepdim=True), dim, x)
    return x if keepdim else x.squeeze(list(dim))


def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = -math.inf if min is None else float(min), math.inf if max is None else float(max)
    return F.hardtanh(x, low, high) if x.is_floating_point() else x.double().clamp(low, high).to(x.dtype)


def flat_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    """Softmax before opset 13, which spans all axes from `axis` on."""
    return x.flatten(axis).softmax(-1).reshape(x.shape)


_UNARY = (
    "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh IsNaN Selu".split()  # noqa: SIM905
)
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Div": _divide,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Pow": lambda x, power: x ** (power if power.ndim or not power.is_cpu else power.item()),
    "PRelu": lambda x, slope: x.relu() - (-x).relu() * slope,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: (lambda f: lambda x: f(x))(getattr(torch, name.lower())) for name in _UNARY},
    **{name: _elementwise(function) for name, function in _BINARY.items()},
    "ArgMax": lambda x, *, axis=0, keepdims=1, select_last_index=0: (
        x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
        if select_last_index
        else x.argmax(axis, bool(keepdims))
    ),
    "Attention": attention,
    "AveragePool": lambda x, **attributes: _pool(x, average=True, **attributes),
    "BatchNormalization": batch_norm,
    "Cast": lambda x, *, to, saturate=1: x.to(DTYPES[to]),
    "CastLike": lambda x, like, *, saturate=1: x.to(like.dtype),
    "Clip": clip,
    "Concat": lambda *parts, axis: torch.cat(list(_together(*parts)), axis),
    "ConstantOfShape": lambda shape, *, value=None: (
        (torch.zeros(1) if value is None else value).reshape(()).expand(shape.tolist())
    ),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": depth_to_space,
    "Dropout": lambda x, ratio=None, training_mode=None, *, seed=0: x,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *_together(*operands)),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GridSample": grid_sample,
    "GroupNormalization": group_norm,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: F.hardtanh(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: F.hardswish(x),
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: torch.addcmul(
        _per_channel(bias, x), F.instance_norm(x, eps=epsilon), _per_channel(scale, x)
    ),
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "LRN": lambda x, *, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "MaxPool": lambda x, **attributes: _pool(x, average=False, **attributes),
    "Mish": lambda x: F.mish(x),
    "Mod": lambda a, b, *, fmod=0: (torch.fmod if fmod else torch.remainder)(*_together(a, b)),
    "Not": lambda x: ~x,
    "Pad": pad,
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item()),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, **over: x.square().sum(**over)),
    "Reshape": reshape,
    "Resize": resize,
    "RMSNormalization": lambda x, scale, *, axis=-1, epsilon=1e-5, stash_type=1: (
        F.rms_norm(x, x.shape[axis:], eps=epsilon) * scale
    ),
    "ScatterND": scatter_nd,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": slice_,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": lambda x: F.softplus(x),
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_listed(axes)),
    "Swish": lambda x, *, alpha=1.0: x * (alpha * x).sigmoid(),
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "TopK": top_k,
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": unsqueeze,
    "Upsample": upsample,
    "Where": lambda *operands: torch.where(*_together(*operands)),
}
