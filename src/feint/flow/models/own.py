"""A user's own module or ONNX file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.flow.models.base import FlowModel


class Own(FlowModel):
    """Calls ``network(first, second)``. Of a list of ever finer flows, the last counts."""

    def __init__(self, network: nn.Module, normalize: Any, multiple: int) -> None:
        super().__init__(network)
        self.normalize, self.multiple = normalize, multiple

    def estimate(self, first: Tensor, second: Tensor) -> Tensor:
        if self.normalize:
            mean, deviation = (first.new_tensor(values)[:, None, None] for values in self.normalize)
            first, second = (first - mean) / deviation, (second - mean) / deviation
        flow = self.network(first, second)
        if isinstance(flow, Mapping):
            flow = flow.get("flow", flow)
        if isinstance(flow, list | tuple) and flow:
            flow = flow[-1]
        flow = torch.as_tensor(flow, device=first.device) if isinstance(flow, np.ndarray) else flow
        wanted = (first.shape[0], 2, *first.shape[2:])
        if not isinstance(flow, Tensor) or flow.shape != wanted:
            given = tuple(flow.shape) if isinstance(flow, Tensor) else f"a {type(flow).__name__}"
            raise InputError(
                f"a flow model must return pixels shaped {wanted}, not {given}; if its sides must be "
                "multiples of, say, 8, add --model-option multiple=8"
            )
        return flow
