"""The default attack: as much shift as the budget allows, with no step size or weight to choose."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from feint.core.objective import Objective
from feint.core.parts import Number
from feint.core.steps import Momentum, Point, StepRule, constant
from feint.core.threat import Threat
from feint.flow.attacks.base import ATTACKS, NUDGE, FlowAttack, Problem
from feint.flow.fields import length, mean_over

TARGETED_CAP = 8 / 255
HELD_SHARE = 0.35  # of the off-target shift that the first, unrestrained step causes
SKETCH = 0.5  # the depth at which the early steps run an iterative model
DECAY = 0.75
W0, W1, R0, R1, POW, AIM = 0.3, 2.0, 2.0, 0.08, 2, 0


class Effort(NamedTuple):
    openings: int
    """The directions in which the target's flow is first pushed. The best one is carried on."""
    early: int
    late: int


EFFORTS = {"low": Effort(1, 3, 0), "medium": Effort(1, 12, 18), "high": Effort(4, 16, 44)}


@dataclass
class Shift(Objective):
    """The target's shift, restrained so that the rest of the flow moves by about `hold` pixels or less.

    The loss's value ranks points; its gradient is that of ``on - alpha * off``, with alpha set anew each step.
    """

    reference: Tensor
    target: Tensor
    push: Tensor
    """The direction of the first step, (B, 2, 1, 1). The clean frames have no shift to grow."""
    hold: Tensor | float | None
    done: float = 0

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        change = output - self.reference
        if self.done == 0:
            return mean_over((change * self.push).sum(dim=1), self.target)
        shift = length(change + NUDGE)
        on = mean_over(shift, self.target)
        if self.target.all():
            return on
        off = mean_over(shift.detach(), ~self.target) + NUDGE
        self.hold = HELD_SHARE * off if self.hold is None else self.hold
        # Leakage grows in proportion to the target's shift, so a weight of 1 is about the balance. It stays
        # low at first, when the rest moves because the steps are long and more weight would only stall.
        weight = (0.5 * (off / self.hold) ** POW).clamp(0.1, W0 * (W1 / W0) ** self.done)
        # Smoothed near zero, so that pixels which have hardly moved do not jerk the gradient about.
        penalty = mean_over(torch.hypot(shift, off[:, None, None]), ~self.target)
        steer = on - weight * on.detach() / off * penalty
        return (on * (self.hold / off).clamp_max(1) ** 3).detach() + (steer - steer.detach())


@dataclass
class Annealed(StepRule):
    """Momentum whose step shrinks geometrically over `total` moves, which may span several searches."""

    goal: Shift
    total: int
    momentum: Momentum
    moves: int = 0

    def move(self, at: Point) -> Tensor:
        first, last = 1.0, R1
        if at.threat.norm == "mean-l1":
            # A few huge gradients would take the whole step, and then lose it to the cap or the range.
            at, first = replace(at, gradient=at.gradient.abs().sqrt_().copysign_(at.gradient)), R0
        share = self.moves / max(self.total, 20)
        self.momentum.size = constant(at.threat.eps * first * (last / first) ** share)
        self.moves += 1
        self.goal.done = self.moves / max(self.total, 20)
        return self.momentum.move(at)


@ATTACKS.add
class Auto(FlowAttack):
    """The strongest attack here. With a target it holds the rest of the flow still."""

    effort: Literal["low", "medium", "high"] = "medium"
    """3, 30 or 108 gradient steps."""
    hold: Number | None = Field(None, gt=0)
    """The mean shift allowed off the target, in pixels; by default a third of an unrestrained step's."""

    def bounded(self, threat: Threat, clean: Tensor) -> Threat:
        if self.cap is None and self.target != "all":
            most = threat.size(threat.masked(torch.full_like(clean, TARGETED_CAP)))
            return replace(threat, cap=TARGETED_CAP if most >= threat.eps else None)
        return super().bounded(threat, clean)

    def run(self, problem: Problem) -> Tensor:
        openings, early, late = EFFORTS[self.effort]
        planned = openings * early + late
        reference, hold = problem.reference(SKETCH), self.hold
        u, v = (mean_over(part, problem.target).item() for part in reference.unbind(1))
        tried = []
        for opening in range(openings):
            angle = math.atan2(-v, -u) + 2 * math.pi * opening / openings + AIM
            push = reference.new_tensor([math.cos(angle), math.sin(angle)]).view(1, 2, 1, 1)
            goal = Shift(reference, problem.target, push, tried[0][1].goal.hold if tried else hold)
            rule = Annealed(goal, early + late, Momentum(constant(0), DECAY))
            found = problem.search(
                goal, rule, steps=early, planned=planned, depth=SKETCH, judge_last=openings > 1
            )
            tried.append((found, rule))
        found, rule = max(tried, key=lambda each: each[0].loss.item())
        if late:
            rule.goal.reference = problem.reference(1)
            found = problem.search(
                rule.goal,
                rule,
                steps=late,
                planned=planned,
                depth=1,
                start=found.inputs,
                keep="strongest",
                judge_last=True,
            )
        return found.inputs
