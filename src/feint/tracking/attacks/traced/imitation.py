"""A loss that needs no knowledge of the head: imitate the outputs for a frame with the target elsewhere."""

import math

import torch
from torch import Tensor

from feint.core.vision.boxes import Box
from feint.tracking.attacks.objectives import Escape
from feint.tracking.attacks.traced.frame import Output, TracedFrame
from feint.tracking.data.frames import Window

DIRECTIONS = (1, 0), (-1, 0), (0, 1), (0, -1)
STRIDES = 0.15, 0.07, 0.3  # shares of the search region; the first that the tracker would follow is taken
HABIT = 0.1  # the gain that another direction must add, for turning wastes the change carried over
DAMPING = 0.05  # an output that the shift hardly changes says nothing of the target's place
LIKENESS_WEIGHT = 0.05


class Imitate(Escape):
    """Points are ranked by the gain of the tracker's own box; the gradient is that of their `likeness`."""

    def __init__(self, traced: TracedFrame, target: Box) -> None:
        super().__init__(traced.view, target)
        self.traced, self.clean = traced, traced.clean
        direction = self.view.notes["direction of escape"] = max(DIRECTIONS, key=self._promise)
        decoys = []
        for stride in STRIDES:
            goal = self._ahead(direction, stride)
            decoys.append(traced.read(shifted(self.view.clean, target, goal)))
            self.view.attacker.engine.cost.forward += 1
            if followed := _nearer(self.located(decoys[-1]), goal, traced.box):
                break
        self.decoy = decoys[-1 if followed else 0]

    def _ahead(self, direction: tuple[int, int], stride: float) -> Box:
        box = self.view.state.box
        moved = zip(box.centre, direction, self.view.frame.size, strict=True)
        x, y = (min(max(at + sign * stride * self.traced.field.side, 0), limit) for at, sign, limit in moved)
        return Box.around(x, y, box.width, box.height)

    def _promise(self, direction: tuple[int, int]) -> float:
        """The gain of the next stride, and of the room beyond it."""
        boxes = torch.tensor([self._ahead(direction, stride) for stride in (STRIDES[0], 0.5)])
        return float(self.gain(boxes).sum()) + HABIT * (
            direction == self.view.notes.get("direction of escape")
        )

    def decides_box(self) -> bool:
        """Whether the outputs are what moves the box: given the decoy's, does the tracker go its way?"""
        return _nearer(self.traced.given(self.decoy), self.located(self.decoy), self.traced.box)

    def likeness(self, output: Output) -> Tensor:
        maps = zip(output.maps, self.clean.maps, self.decoy.maps, strict=True)
        return torch.stack([_progress(*each) for each in maps]).mean()[None]

    def loss(self, output: Output, inputs: Tensor) -> Tensor:  # type: ignore[override]
        return self.gain(output.box) + LIKENESS_WEIGHT * self.likeness(output)

    def located(self, output: Output) -> Box:  # type: ignore[override]
        box = Box(*output.box[0].tolist())
        return box if box.finite else self.view.state.box

    def window_after(self, box: Box) -> Window:
        return self.traced.field.around(box)


def _progress(values: Tensor, clean: Tensor, decoy: Tensor) -> Tensor:
    """0 at `clean` and about 1 at `decoy`. Going past that counts, since a cosine window must be overcome."""
    moved = (decoy - clean).square().sum()
    spread = (clean - clean.mean() if clean.numel() > 1 else clean).square().sum()
    weight = moved / (moved + DAMPING * spread + 1e-20)
    values, clean, decoy = scores_of(clean, values, clean, decoy)
    change = decoy - clean
    # The cube favours the old peak and the new one over the many cells of background.
    emphasis = (change / (change.abs().max() + 1e-20)) ** 3
    return weight * ((values - clean) * emphasis).sum() / ((change * emphasis).sum() + 1e-20)


def scores_of(clean: Tensor, *maps: Tensor) -> list[Tensor]:
    """`maps` as logits if `clean` holds probabilities, which saturate. Four values may be a box."""
    probabilities = clean.numel() > 4 and 0 <= clean.min() <= clean.max() <= 1
    return [_logit(each) if probabilities else each for each in maps]


def _logit(probabilities: Tensor) -> Tensor:
    probabilities = probabilities.clamp(0, 1)
    return (probabilities + 1e-9).log() - (1 - probabilities + 1e-6).log()


def _nearer(box: Box, goal: Box, start: Box) -> bool:
    """Whether `box` has come at least half the way from `start` to `goal`."""
    return math.dist(box.centre, goal.centre) < math.dist(start.centre, goal.centre) / 2


def shifted(pixels: Tensor, source: Box, goal: Box) -> Tensor:
    """The frame moved so that what was at `source` is at `goal`. Its edges are repeated."""
    for axis, old, new in zip((3, 2), source.centre, goal.centre, strict=True):
        lines = torch.arange(pixels.shape[axis], device=pixels.device) - round(new - old)
        pixels = pixels.index_select(axis, lines.clamp(0, pixels.shape[axis] - 1))
    return pixels
