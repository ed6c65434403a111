"""The models of ptlflow."""

import io
import logging
import warnings
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from types import ModuleType

import torch
from torch import Tensor, nn

from feint.core.attacks.bpda import Undetached
from feint.core.errors import import_extra
from feint.flow.models.base import Approximation, FlowModel


def import_ptlflow() -> ModuleType:
    """The package, without its notices about optional kernels and without its logging set-up."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        ptlflow = import_extra("ptlflow", "ptlflow")
    root.setLevel(level)
    root.handlers[:] = handlers
    return ptlflow


class Zoo(FlowModel):
    min_side = 128  # on less, HD3's backward pass can crash the interpreter
    sample_size = (128, None)  # coordinates held in bfloat16 only go wrong across a wide frame

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        if type(network).__name__.lower().startswith("vcn"):
            self.min_side = 193

    def estimate(self, first: Tensor, second: Tensor) -> Tensor:
        # One pair at a time: in a batch, VCN and LiteFlowNet silently mix up the frames.
        return torch.cat([self._one(*pair) for pair in zip(first.split(1), second.split(1), strict=True)])

    def approximate(self, first: Tensor, second: Tensor, how: Approximation) -> Tensor:
        # These two detach the flow between their levels, which hides part of the gradient.
        detaches = type(self.network).__name__.lower().startswith(("vcn", "liteflownet"))
        with Undetached() if how.through and detaches else nullcontext():
            return self.estimate(first, second)

    def _one(self, first: Tensor, second: Tensor) -> Tensor:
        return self.network(self.inputs(first, second))["flows"][:, 0]

    @staticmethod
    def inputs(first: Tensor, second: Tensor) -> dict[str, Tensor]:
        return {"images": torch.stack([first, second], dim=1).flip(2)}  # BGR
