"""RAFT's recurrence over torchvision's layers, without the work that the last flow does not need."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.engine.rewrites import recomputed
from feint.flow.fields import pixel_grid
from feint.flow.models.correlation import Pyramid

_LAYOUT = torch.channels_last
LARGE_FRAME = 2**18  # pixels


def encode(encoder: nn.Module, frames: Tensor) -> Tensor:
    """In float32, a large frame's activations take gigabytes, so the backward pass computes them again."""
    frames = frames.contiguous(memory_format=_LAYOUT)
    large = frames[0, 0].numel() > LARGE_FRAME and not torch.is_autocast_enabled(frames.device.type)
    return recomputed(encoder, frames) if large and frames.requires_grad else encoder(frames)


def refine(
    raft: Any, first: Tensor, second_features: Tensor, iterations: int, *, through: bool = False
) -> Tensor:
    """The flow of a torchvision RAFT, from the first frame in [-1, 1] and the second one's features.

    As in RAFT, no gradient passes through the places that are looked up. RAFT's own gradient is that of the
    last update alone; `through` makes it that of their sum.
    """
    from torchvision.models.optical_flow._utils import upsample_flow

    block, matching = raft.update_block, raft.corr_block
    pyramid = Pyramid(
        encode(raft.feature_encoder, first), second_features, matching.num_levels, matching.radius
    )
    hidden, context = encode(raft.context_encoder, first).tensor_split([block.hidden_state_size], dim=1)
    hidden, context = hidden.tanh(), context.relu()
    units = [_Unit(gru, context) for gru in block.recurrent_block.children()]
    grid = pixel_grid(hidden)
    flow = grid.new_zeros(first.shape[0], *grid.shape[1:])
    for _ in range(iterations):
        held = flow.detach()
        matches = pyramid.look_up(grid + held).contiguous(memory_format=_LAYOUT)
        motion = block.motion_encoder(held.to(hidden.dtype, memory_format=_LAYOUT), matches)
        for unit in units:
            hidden = unit(hidden, motion)
        flow = (flow if through else held) + block.flow_head(hidden)
    mask = None if raft.mask_predictor is None else raft.mask_predictor(hidden).contiguous()
    return upsample_flow(flow.contiguous(), mask)


class _Unit:
    """A convolutional GRU whose context, being the same at every iteration, is convolved once."""

    def __init__(self, gru: Any, context: Tensor) -> None:
        width, self.padding = gru.convz.out_channels, gru.convz.padding
        self.gates = self._split(context, width, gru.convz, gru.convr)
        self.candidate = self._split(context, width, gru.convq)

    def _split(self, context: Tensor, width: int, *layers: Any) -> tuple[Tensor, Tensor]:
        weight, bias = (torch.cat([getattr(layer, name) for layer in layers]) for name in ("weight", "bias"))
        on_hidden, on_context, on_motion = weight.tensor_split([width, width + context.shape[1]], dim=1)
        changing = torch.cat([on_hidden, on_motion], dim=1).to(context.dtype, memory_format=_LAYOUT)
        return changing, F.conv2d(context, on_context, bias, padding=self.padding)

    def _convolve(self, layer: tuple[Tensor, Tensor], hidden: Tensor, motion: Tensor) -> Tensor:
        weight, fixed = layer
        return F.conv2d(torch.cat([hidden, motion], dim=1), weight, padding=self.padding).add_(fixed)

    def __call__(self, hidden: Tensor, motion: Tensor) -> Tensor:
        update, reset = self._convolve(self.gates, hidden, motion).sigmoid_().chunk(2, dim=1)
        return hidden.lerp(self._convolve(self.candidate, reset * hidden, motion).tanh_(), update)
