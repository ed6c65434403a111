"""The IoU attack (Jia et al. 2021, arXiv:2103.14938), held to a budget of noise and of queries."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from feint.core.batches import l2_norm, scaled_by, spread
from feint.core.vision.boxes import iou
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.attacks.view import View

HEAVY = 128 / 255
HOPELESS = 0.8  # if even heavy noise leaves this much overlap, the frame is not searched
LOUDEST = 36.9 / 255  # the RMS at which the authors stop
MOVES, PATIENCE, FIRST_STEP, SHRINK = 10, 5, 0.05, 0.9

SIDESTEP = 0.3  # the share of the budget that a pooled sidestep takes
RECALL = 0.97  # the share of the pooled direction that reaches the next frame


@ATTACKS.add
class Iou(TrackerAttack):
    """Black box, from boxes alone: tries random sidesteps and follows those that lower the overlap.

    The authors walk towards heavy noise and keep each batch's best sidestep. That needs plainly visible
    noise, so under a budget of less than 37/255 every sidestep of every frame is pooled into one direction.
    """

    guided, access = True, "boxes"

    queries: Annotated[int, Field(ge=4)] = 40
    """The most boxes asked for in one frame."""
    grain: Count = 16
    """How many cells of noise span the search region."""
    pooled: bool | None = None
    """Pool the sidesteps, or take the authors' walk cut to the budget. Default: by the budget."""

    def perturb(self, view: View) -> Tensor:
        pooled = view.threat.eps < LOUDEST if self.pooled is None else self.pooled
        return view.plus(self._pool(view) if pooled else _Walk(view, self).run())

    def _pool(self, view: View) -> Tensor:
        """The noise moves with the target's window, so what one frame teaches holds in the next."""
        assert view.unattacked is not None
        eps, target, pairs = view.threat.eps, torch.tensor(view.unattacked), self.queries // 2
        moves = view.dice.signs(pairs, *view.grid(self.grain))[0]
        direction = view.notes.get("direction", torch.zeros_like(moves[:1]))
        boxes = view.peek(saturated(direction).lerp(torch.cat([moves, -moves]), SIDESTEP) * eps)
        direction = RECALL * direction + torch.tensordot(votes(target, boxes).to(moves.device), moves, 1)
        view.notes["direction"] = direction
        return saturated(direction) * eps


def votes(target: Tensor, boxes: Tensor) -> Tensor:
    """How much better each sidestep did than its opposite, by ranks, which shrug off a box that jumps."""
    # Overlap alone falls whichever way the box goes. Favouring growth gives the frames one way to agree on.
    scores = iou(target, boxes) - boxes[:, 2:].clamp_min(0).log1p().sum(dim=1)
    forth, back = (scores[:, None] < scores).sum(dim=1).float().chunk(2)
    return (forth - back) / (forth - back).norm().clamp_min(1)


def saturated(direction: Tensor) -> Tensor:
    return (2 * direction / direction.square().mean().sqrt().clamp_min(1e-9)).clamp(-1, 1)


class _Walk:
    """The authors' search in one frame.

    Unlike in their code, the sidesteps really are orthogonal and the temporal term uses the previous box.
    """

    def __init__(self, view: View, options: Iou) -> None:
        self.view, self.left, self.grid = view, options.queries, view.grid(options.grain)
        self.best = float("inf")

    def run(self) -> Tensor:
        view = self.view
        heavy = view.dice.uniform(*self.grid).mul_(3).floor_().sub_(1).mul_(HEAVY)
        self.clean_box, noisy_box = self.ask(torch.cat([torch.zeros_like(heavy), heavy]))
        self.last_box = view.notes.get("box", self.clean_box)
        carried, goal = (
            view.notes.get("change", torch.zeros_like(heavy)),
            float(iou(self.clean_box, noisy_box)),
        )
        if goal >= HOPELESS:
            view.notes["box"] = self.clean_box
            return carried
        self.adopt(carried / 2 + FIRST_STEP * heavy)
        self.walk(heavy, goal)
        view.notes.update(change=self.change - carried / 2, box=self.box)
        return self.change

    def walk(self, heavy: Tensor, goal: float) -> None:
        sideways = forward = FIRST_STEP
        misses = 0
        while self.left and self.best > goal and self.change.square().mean().sqrt() < LOUDEST:
            share = self.adopt(self.change + sideways * self.sidesteps(heavy - self.change))
            misses = 0 if share else misses + 1
            if misses == PATIENCE or (misses and sideways > 0.3):
                return
            sideways *= 1 / SHRINK if share < 0.3 else SHRINK if share > 0.7 else 1
            while share and self.left:
                trial = self.change.lerp(heavy, forward)
                if self.adopt(trial):
                    forward *= SHRINK
                    break
                if trial.square().mean().sqrt() > LOUDEST:
                    return
                forward /= SHRINK

    def sidesteps(self, towards: Tensor) -> Tensor:
        """Random moves as long as `towards` and orthogonal to it."""
        moves = self.view.dice.child(self.left).normal(min(MOVES, self.left), *self.grid)[0]
        unit = scaled_by(towards, l2_norm(towards))
        moves -= unit * spread(moves.flatten(1) @ unit.flatten(), moves)
        return scaled_by(moves, l2_norm(moves) / l2_norm(towards))

    def ask(self, changes: Tensor) -> Tensor:
        self.left -= len(changes)
        return self.view.peek(changes)

    def adopt(self, changes: Tensor) -> float:
        """Try a batch of changes and keep the best if it is no worse. Returns the share that were."""
        changes = changes.clamp(-self.view.threat.eps, self.view.threat.eps)
        boxes = self.ask(changes)
        scores = 0.9 * iou(self.clean_box, boxes) + 0.1 * iou(self.last_box, boxes)
        share, lowest = float((scores <= self.best).float().mean()), int(scores.argmin())
        if share:
            self.change, self.box, self.best = changes[lowest, None], boxes[lowest], float(scores[lowest])
        return share
