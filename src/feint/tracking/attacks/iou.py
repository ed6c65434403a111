"""The IoU attack (Jia et al. 2021, arXiv:2103.14938), held to a budget of noise and of queries."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from feint.core.batches import l2_norm, scaled_by, spread
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.boxes import iou
from feint.tracking.view import View

HEAVY = 128 / 255
HOPELESS = 0.8
"""If even heavy noise leaves this much overlap, the frame is not searched."""
LOUDEST = 36.9 / 255
"""The RMS at which the authors stop."""
STRIDES = 12.8  # under a small budget the heavy noise is this many budgets, which keeps the steps in scale
MOVES, PATIENCE, FIRST_STEP, SHRINK = 10, 5, 0.05, 0.9


@ATTACKS.add
class Iou(TrackerAttack):
    """Black box, from boxes alone: walks towards heavy noise, sidestepping to wherever the overlap falls most.

    Unlike in the authors' code, the sidesteps really are orthogonal, the temporal term uses the previous
    frame's box, the noise is coarse, and queries are capped. The authors hold the noise down by giving up,
    stopping early and halving what is carried over. A budget under 37/255 does that job, so there the walk
    goes on from frame to frame instead.
    """

    queries: Annotated[int, Field(ge=4)] = 35
    """The most boxes asked for in one frame."""
    grain: Count = 16
    """How many cells of noise span the search region."""

    def perturb(self, view: View) -> Tensor:
        return _Walk(view, self).run()


class _Walk:
    def __init__(self, view: View, options: Iou) -> None:
        self.view, self.left, self.draws = view, options.queries, 0
        self.grid = view.grid(options.grain)
        self.best = float("inf")

    def run(self) -> Tensor:
        view, eps = self.view, self.view.threat.eps
        heavy = view.dice.uniform(*self.grid).mul_(3).floor_().sub_(1).mul_(min(HEAVY, STRIDES * eps))
        carried, bounded = view.notes.get("change", torch.zeros_like(heavy)), eps < LOUDEST
        # The second query is where a bounded walk goes on from, or else the authors' goal.
        self.clean_box, box = view.peek(torch.cat([view.clean, self.pixels(carried if bounded else heavy)]))
        self.last_box, self.left = view.notes.get("box", self.clean_box), self.left - 2
        if bounded:
            self.change, self.box, self.best = carried, box, float(self.score(box))
            self.walk(heavy, goal=0)
            view.notes.update(change=self.change, box=self.box)
        elif (goal := float(iou(self.clean_box, box))) < HOPELESS:
            self.adopt(carried / 2 + FIRST_STEP * heavy)
            self.walk(heavy, goal)
            view.notes.update(change=self.change - carried / 2, box=self.box)
        else:
            self.change, view.notes["box"] = carried, self.clean_box
        return self.pixels(self.change)

    def walk(self, heavy: Tensor, goal: float) -> None:
        sideways = forward = FIRST_STEP
        misses = 0
        while self.left and self.best > goal and self.change.square().mean().sqrt() < LOUDEST:
            share = self.adopt(self.change + sideways * self.sidesteps(heavy - self.change))
            misses = 0 if share else misses + 1
            if misses == PATIENCE or (misses and sideways > 0.3):
                break
            sideways *= 1 / SHRINK if share < 0.3 else SHRINK if share > 0.7 else 1
            while share and self.left and forward < 1:
                adopted = self.adopt(self.change.lerp(heavy, forward))
                forward *= SHRINK if adopted else 1 / SHRINK
                if adopted or self.view.threat.eps < LOUDEST:
                    break

    def score(self, boxes: Tensor) -> Tensor:
        return 0.9 * iou(self.clean_box, boxes) + 0.1 * iou(self.last_box, boxes)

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
        scores = self.score(boxes)
        share, lowest = float((scores <= self.best).float().mean()), int(scores.argmin())
        if share:
            self.change, self.box, self.best = changes[lowest, None], boxes[lowest], float(scores[lowest])
        return share

    def pixels(self, changes: Tensor) -> Tensor:
        return self.view.threat.snap(self.view.clean, self.view.plus(changes))
