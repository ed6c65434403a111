"""The protocol that every flow model is put behind."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.task import Defence
from feint.flow.fields import resize_flow


class Approximation(NamedTuple):
    """Asks for a pass that is cheap to differentiate. By default it is the model's own function."""

    depth: float = 1
    """The share of its updates that an iterative model runs."""
    through: bool = False
    """Whether the gradient passes through all of them, where the model would cut it."""


FAITHFUL, THROUGH = Approximation(), Approximation(through=True)


class FlowModel(nn.Module):
    """Two RGB frames in [0, 1], each (B, 3, H, W), to the flow between them in pixels, (B, 2, H, W).

    Subclasses write `estimate`. Frames reach it defended, resized to `size` and padded as it needs.
    """

    copies_inputs = True
    multiple: int = 1
    min_side: int = 1
    size: tuple[int, int] | None = None
    sample_size: tuple[int | None, int | None] = (None, None)
    """The height and width of a crop that is enough to admit the model on; None for the frame's own."""
    defences: tuple[Defence, ...] = ()

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        """The plain architecture: what checkpoints hold and training updates."""

    def estimate(self, first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError

    def approximate(self, first: Tensor, second: Tensor, how: Approximation) -> Tensor:
        return self.estimate(first, second)

    def forward(self, first: Tensor, second: Tensor, how: Approximation | None = None) -> Tensor:
        first, second = first.clone(), second.clone()  # the network may work on either in place
        for defence in self.defences:
            first, second = defence(first), defence(second)
        given = first.shape[2:]
        if self.size not in (None, given):
            first, second = (
                F.interpolate(frame, self.size, mode="bilinear", antialias=True) for frame in (first, second)
            )
        height, width = first.shape[2:]
        down, across = (max(side + -side % self.multiple, self.min_side) - side for side in (height, width))
        top, left = down // 2, across // 2
        if down or across:
            margins = [left, across - left, top, down - top]
            first, second = (F.pad(frame, margins, mode="replicate") for frame in (first, second))
        flow = self.estimate(first, second) if how is None else self.approximate(first, second, how)
        flow = flow[..., top : top + height, left : left + width].float()
        return flow if flow.shape[2:] == given else resize_flow(flow, given)
