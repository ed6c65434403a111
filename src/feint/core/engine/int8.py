"""The backward pass of linear layers as 8-bit integer products: twice bfloat16's speed on CPUs with VNNI.

Gradients hardly notice. The forward pass would, so it stays in bfloat16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_WIDTH = 192  # below this, quantising costs more than the product saves
MIN_ROWS = 48


def pays_off() -> bool:
    """Without VNNI the integer product is a plain loop; with AMX, bfloat16 is as quick."""
    return torch.cpu._is_vnni_supported() and not torch.cpu._is_amx_tile_supported()


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as integers up to 127, and the step between them."""
    rows = rows.bfloat16().contiguous()
    # Without their sign bit, floats order as integers do, and that maximum is four times quicker.
    largest = (rows.view(torch.int16) & 0x7FFF).amax(dim=1, keepdim=True).view(torch.bfloat16)
    inverse = 126 / largest.clamp_min(1e-30)  # 126 leaves room for bfloat16's rounding
    return (rows * inverse).round_().to(torch.int8), inverse.reciprocal()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, columns: Any) -> Tensor:
        context.columns = columns
        return F.linear(inputs, weight, bias).detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, row_steps = _quantized(gradient.reshape(-1, gradient.shape[-1]))
        columns, column_steps = context.columns
        product = torch._int_mm(rows, columns.T).bfloat16().mul_(row_steps).mul_(column_steps.T)
        return product.view(*gradient.shape[:-1], -1), None, None, None


class Int8Linear:
    """Stands in for ``F.linear`` on frozen weights."""

    def __init__(self) -> None:
        self._columns: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        large = (
            weight.ndim == 2
            and min(weight.shape) >= MIN_WIDTH
            and input.numel() >= MIN_ROWS * weight.shape[1]
        )
        if not (large and isinstance(weight, torch.nn.Parameter) and input.requires_grad):
            return F.linear(input, weight, bias)
        if weight not in self._columns:
            self._columns[weight] = _quantized(weight.T)
        return _Linear.apply(input, weight, bias, self._columns[weight])
