"""Losses that lead a tracker's box away from its target."""

from abc import abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.objective import Objective
from feint.core.vision.boxes import Box, centres, iou
from feint.tracking.data.frames import Window
from feint.tracking.models.tracker import Candidates

if TYPE_CHECKING:
    from feint.tracking.attacks.view import View

OPTIMISM = 3  # how much a better box outweighs a likelier one
PRIOR_WEIGHT = 8  # turns the tracker's own preference for a candidate into a logit
CONFIDENCE_WEIGHT = 0.05  # a tracker that is sure of nothing stays put, right on the target
OVERLAP_WEIGHT = 2
SMALLEST = 0.25
PROGRESS = 0.1  # the gain that is enough for one frame


class Steering(Objective):
    """Raises the gain that can be expected of the tracker's next box, whichever candidate supplies it."""

    def __init__(self, view: "View", target: Box) -> None:
        self.view, self.target = view, target

    @abstractmethod
    def gain(self, boxes: Tensor) -> Tensor:
        """The worth of (..., 4) boxes in the frame."""

    def loss(self, output: Candidates, inputs: Tensor) -> Tensor:
        tracker, state, window = self.view.tracker, self.view.state, self.view.window
        with torch.no_grad():
            reach, _ = tracker.weigh(
                state, window, output._replace(scores=torch.full_like(output.scores, 20))
            )
        # Logits, since probabilities have no slope where the tracker is confident.
        logits = output.scores + PRIOR_WEIGHT * (reach / reach.amax()).clamp_min(1e-6).log()
        gains = self.gain(tracker.weigh(state, window, output)[1])
        promise = logits.log_softmax(dim=1) + OPTIMISM * gains
        confidence = F.logsigmoid(logits.gather(1, promise.argmax(dim=1, keepdim=True)))[:, 0]
        return promise.logsumexp(dim=1) / OPTIMISM + CONFIDENCE_WEIGHT * confidence

    def overlap(self, box: Box) -> float:
        return float(iou(torch.tensor(box), torch.tensor(self.target)))


class Escape(Steering):
    """Far from the target and small, so that the next search region misses it."""

    def gain(self, boxes: Tensor) -> Tensor:
        target = boxes.new_tensor(self.target)
        gap = ((centres(boxes) - centres(target)).abs() - target[2:] / 2).amax(dim=-1)
        distance = gap + min(self.target[2:]) / 2 + self.target.scale / 2
        # A tiny box has a tiny window, and so few pixels to attack: shrinking stops paying before that.
        size = _log_size(boxes, self.target.scale * SMALLEST)
        return distance.log1p() - size - OVERLAP_WEIGHT * iou(boxes, target)

    def success(self, output: Candidates) -> Tensor:
        box = self.located(output)
        before, after = self.gain(torch.tensor([self.view.state.box, box], dtype=torch.float32)).tolist()
        gone = not in_sight(self.target, self.window_after(box))
        done = not box.meets(self.target) and (
            gone or after > before + PROGRESS or "cornered" in self.view.notes
        )
        return torch.tensor([done], device=output[0].device)

    @torch.no_grad()
    def located(self, output: Candidates) -> Box:
        return self.view.tracker.locate(self.view.state, self.view.window, output)[0]

    def window_after(self, box: Box) -> Window:
        tracker = self.view.tracker
        return tracker.window(box, tracker.search_factor, self.view.state.fill)


class Inflate(Steering):
    """A larger box shrinks the target in the next crop, and a small target is easier to leave."""

    def gain(self, boxes: Tensor) -> Tensor:
        return _log_size(boxes)


def _log_size(boxes: Tensor, offset: float = 0) -> Tensor:
    return (boxes[..., 2:].clamp_min(0) + offset).log1p().mean(dim=-1)


def in_sight(target: Box, window: Window) -> bool:
    """Whether the window holds the target's centre, or its middle half holds any part of it."""
    middle = Box.around(*window.box.centre, window.side / 2, window.side / 2)
    return window.box.meets(Box(*target.centre, 0, 0)) or middle.meets(target)
