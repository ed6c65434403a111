"""The IoU attack (Jia et al. 2021, arXiv:2103.14938), held to a budget of noise and of queries."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from feint.core.batches import l2_norm, scaled_by, spread
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.boxes import iou
from feint.tracking.view import View

HEAVY = 128 / 255
HOPELESS = 0.8
"""If even heavy noise leaves this much overlap, the frame is not searched."""
LOUDEST = 36.9 / 255
"""The RMS at which the authors stop."""
MOVES, PATIENCE, FIRST_STEP, SHRINK = 10, 5, 0.05, 0.9


@ATTACKS.add
class Iou(TrackerAttack):
    """Black box, from boxes alone: walks towards heavy noise, sidestepping to wherever the overlap falls most.

    Unlike in the authors' code, the sidesteps really are orthogonal, the temporal term uses the previous
    frame's box, and the queries are counted and capped.
    """

    queries: Annotated[int, Field(ge=4)] = 50
    """The most boxes asked for in one frame."""
    grain: Count = 64
    """How many cells of noise span the pixels' shorter side."""

    def perturb(self, view: View) -> Tensor:
        return _Walk(view, self).run()


class _Walk:
    def __init__(self, view: View, options: Iou) -> None:
        self.view, self.left, self.draws = view, options.queries, 0
        height, width = view.clean.shape[2:]
        cells = min(options.grain / min(height, width), 1)
        self.grid = 3, round(height * cells), round(width * cells)

    def run(self) -> Tensor:
        view = self.view
        heavy = view.dice.uniform(*self.grid).mul_(3).floor_().sub_(1).mul_(HEAVY)
        noisy = (view.clean + view.threat.masked(self.stretched(heavy))).clamp_(0, 1)
        self.clean_box, noisy_box = view.peek(torch.cat([view.clean, noisy]))
        self.last_box = view.notes.get("box", self.clean_box)
        self.left -= 2
        goal = float(iou(self.clean_box, noisy_box))
        carried = view.notes.get("change", torch.zeros_like(heavy))
        if goal >= HOPELESS:
            view.notes["box"] = self.clean_box
            return self.pixels(carried)
        sideways = forward = FIRST_STEP
        self.change, self.best = carried / 2, float("inf")
        self.adopt(self.change + forward * heavy)
        misses = 0
        while self.left and self.best > goal and self.change.square().mean().sqrt() < LOUDEST:
            share = self.adopt(self.change + sideways * self.sidesteps(heavy - self.change))
            misses = 0 if share else misses + 1
            if misses == PATIENCE or (misses and sideways > 0.3):
                break
            sideways *= 1 / SHRINK if share < 0.3 else SHRINK if share > 0.7 else 1
            if share and self.left:
                forward *= SHRINK if self.adopt(self.change.lerp(heavy, forward)) else 1 / SHRINK
        view.notes.update(change=self.change - carried / 2, box=self.box)
        return self.pixels(self.change)

    def sidesteps(self, towards: Tensor) -> Tensor:
        """Random moves as long as `towards` and orthogonal to it."""
        self.draws += 1
        moves = self.view.dice.child(self.draws).normal(min(MOVES, self.left), *self.grid)[0]
        unit = scaled_by(towards, l2_norm(towards))
        moves -= unit * spread(moves.flatten(1) @ unit.flatten(), moves)
        return scaled_by(moves, l2_norm(moves) / l2_norm(towards))

    def adopt(self, changes: Tensor) -> float:
        """Try changes in one batch and keep the best if it is no worse. Returns the share that were no worse."""
        eps = self.view.threat.eps
        changes = changes.clamp(-eps, eps)
        boxes = self.view.peek(self.pixels(changes))
        self.left -= len(changes)
        scores = 0.9 * iou(self.clean_box, boxes) + 0.1 * iou(self.last_box, boxes)
        share, lowest = float((scores <= self.best).float().mean()), int(scores.argmin())
        if share:
            self.change, self.box, self.best = changes[lowest, None], boxes[lowest], float(scores[lowest])
        return share

    def pixels(self, changes: Tensor) -> Tensor:
        view = self.view
        return view.threat.snap(
            view.clean, view.threat.masked(self.stretched(changes)).add_(view.clean).clamp_(0, 1)
        )

    def stretched(self, changes: Tensor) -> Tensor:
        changes = changes.contiguous(memory_format=torch.channels_last)
        return F.interpolate(changes, self.view.clean.shape[2:], mode="nearest-exact")
