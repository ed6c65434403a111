"""Float32 linear layers through oneDNN. Torch uses MKL, which can take twice as long on AMD's CPUs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_PRODUCTS = 2e6  # below this, setting the kernel up costs more than it saves
_SUPPORTED = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    output = torch.ops.mkldnn._linear_pointwise(inputs.movedim(axis, -1), weight, bias, "none", [], "")
    return output.movedim(-1, axis).detach()  # as a view, it could not be changed in place


class Linear(torch.autograd.Function):
    """Along one axis of the inputs."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
        context.weight, context.axis = weight, axis
        return _product(inputs, weight, bias, axis)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _product(gradient, context.weight.T, None, context.axis), None, None, None


def suits(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether this is a large product with frozen weights, in float32 on a CPU."""
    if not (_SUPPORTED and inputs.is_cpu and inputs.numel() * len(weight) >= MIN_PRODUCTS):
        return False
    plain = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    return plain and frozen and not torch._C._are_functorch_transforms_active()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    usual = weight.ndim == 2 and input.ndim >= 2 and (bias is None or bias.ndim == 1)
    return (
        Linear.apply(input, weight, bias, -1)
        if usual and suits(input, weight, bias)
        else F.linear(input, weight, bias)
    )
