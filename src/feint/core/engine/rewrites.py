"""Rewrites that compute the same function sooner. They only ever touch the search's copy of a model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from feint.core.engine import onednn
from feint.core.engine.int8 import Int8Linear
from feint.core.randomness import seeded

LONG_SEQUENCE = 512  # beyond it the scores fall out of the cache, and in float32 the fused kernel wins


def rewrite_layers(network: nn.Module, exercise: Callable[[nn.Module], Any]) -> None:
    """Rewrite `network` in place. A module can add its own rewrite as a method ``streamline()``."""
    for module in list(network.modules()):
        if callable(streamline := getattr(module, "streamline", None)):
            streamline()
    _fold_batch_norms(network, exercise)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


def _has_fixed_statistics(layer: nn.Module) -> bool:
    """Detectors' backbones have a frozen BatchNorm, for which each library has classes of its own."""
    if type(layer) is nn.BatchNorm2d or type(layer).__name__.endswith("FrozenBatchNorm2d"):
        return getattr(layer, "running_var", None) is not None
    return False


def _fold_batch_norms(network: nn.Module, exercise: Callable[[nn.Module], Any]) -> None:
    """Fold each BatchNorm into the convolution that, in a real pass, always feeds it."""
    norms = list(filter(_has_fixed_statistics, network.modules()))
    if not norms:
        return
    latest: list[Any] = [None, None]
    calls: Counter[nn.Module] = Counter()
    pairs: Counter[tuple[nn.Conv2d, Any]] = Counter()

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.Conv2d):
            latest[:] = module, output
        elif inputs[0] is latest[1]:
            pairs[latest[0], module] += 1

    convolutions = [module for module in network.modules() if type(module) is nn.Conv2d]
    hooks = [module.register_forward_hook(note) for module in (*convolutions, *norms)]

    def outputs() -> list[Tensor]:
        with torch.no_grad(), seeded("folding"):
            return [leaf for leaf in tree_leaves(exercise(network)) if isinstance(leaf, Tensor)]

    before = outputs()
    for hook in hooks:
        hook.remove()
    folded = [
        (conv, norm, conv.weight, conv.bias)
        for (conv, norm), n in pairs.items()
        if calls[conv] == calls[norm] == n
    ]
    for conv, norm, weight, bias in folded:
        eps = getattr(norm, "eps", 1e-5)  # transformers' frozen norms have it in their code
        conv.weight, conv.bias = fuse_conv_bn_weights(
            weight, bias, norm.running_mean, norm.running_var, eps, norm.weight, norm.bias
        )
        norm.forward = lambda input: input
    # Hooks cannot see a convolution's output also feeding a shortcut, but the result shows it.
    if any(
        (new - old).float().norm() > 3e-3 * old.float().norm()
        for new, old in zip(outputs(), before, strict=True)
    ):
        for conv, norm, weight, bias in folded:
            conv.weight, conv.bias = weight, bias
            del norm.forward


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    """Attention as plain matrix products: the CPU's fused kernel has a slow backward pass."""
    special = args or options.get("attn_mask") is not None
    special = special or any(options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    if query.is_cuda:  # cuDNN's kernel is compiled anew for each batch size
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(query, key, value, *args, **options)
    special = special or (key.shape[-2] > LONG_SEQUENCE and not torch.is_autocast_enabled("cpu"))
    if special or not (query.requires_grad or key.requires_grad):
        return F.scaled_dot_product_attention(query, key, value, *args, **options)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    return ((query * scale) @ key.transpose(-2, -1)).softmax(dim=-1) @ value


def _convolution(images: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """A strided convolution, with each stride-sized block of pixels turned into channels.

    For patches that do not overlap, that is one matrix product. For a stem it fills the vector lanes that
    three colours leave empty, which the backward pass needs most.
    """
    size = weight.shape[2]
    if weight.requires_grad and min(images.shape[-2:]) < size:
        # On a map smaller than its kernel, oneDNN leaves part of a bfloat16 weight gradient unwritten.
        with torch.autocast(images.device.type, enabled=False):
            return F.conv2d(images.to(weight.dtype), weight, *args, **options)
    if images.ndim != 4 or args[3:] != ((1, 1), 1) or weight.shape[3] != size:
        return F.conv2d(images, weight, *args, **options)
    (bias, stride, padding), (channels, height, width) = args[:3], images.shape[1:]
    if size == 1 and (stride, padding) == ((1, 1), (0, 0)) and onednn.suits(images, weight, bias):
        return onednn.Linear.apply(images, weight.flatten(1), bias, 1)
    if size >= 4 and (stride, padding) == ((size, size), (0, 0)):
        whole = images.to(weight.dtype)[..., : height // size * size, : width // size * size]
        patches = whole.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 1, 3, 5)
        return onednn.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
    if channels > 3 or stride != (2, 2) or isinstance(padding, str) or not images.is_cpu:
        return F.conv2d(images, weight, *args)

    def margins(side: int, pad: int) -> tuple[int, int]:
        return pad, 2 * ((side + 2 * pad - size) // 2 + (size + 1) // 2) - side - pad

    padded = F.pad(images.to(weight.dtype), (*margins(width, padding[1]), *margins(height, padding[0])))
    kernel = F.pixel_unshuffle(F.pad(weight, (0, size % 2) * 2), 2)
    return F.conv2d(F.pixel_unshuffle(padded, 2), kernel.contiguous(memory_format=torch.channels_last), bias)


def _layer_norm(input: Tensor, *args: Any, **options: Any) -> Tensor:
    """CUDA's autocast would widen the result to float32, only for the next layer to narrow it again."""
    weight = options.get("weight")
    if not input.is_cuda or weight is None or weight.dtype != input.dtype:
        return F.layer_norm(input, *args, **options)
    with torch.autocast("cuda", enabled=False):
        return F.layer_norm(input, *args, **options)


def _flatten(features: Tensor, *args: Any, **options: Any) -> Tensor:
    """Hands the gradient back in the features' own layout; a mixed pair makes the next operator crawl."""
    if features.requires_grad and features.ndim == 4 and features.stride(1) == 1:
        features.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return features.flatten(*args, **options)


class FasterOperators(TorchFunctionMode):
    """Swaps operators whatever layer calls them, so it serves timm, transformers and users' code alike."""

    def __init__(self, int8: bool) -> None:
        super().__init__()
        self.faster: dict[Any, Callable[..., Tensor]] = {
            F.scaled_dot_product_attention: _attention,
            F.conv2d: _convolution,
            F.layer_norm: _layer_norm,
            F.linear: Int8Linear() if int8 else onednn.linear,
            Tensor.flatten: _flatten,
            torch.flatten: _flatten,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.faster.get(func, func)(*args, **(kwargs or {}))


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """An activation checkpoint that recomputes under the operator rewrites of its forward pass."""
    modes = _get_current_function_mode_stack()

    @contextmanager
    def same_operators() -> Iterator[None]:
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            yield

    return checkpoint(
        function, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), same_operators())
    )
