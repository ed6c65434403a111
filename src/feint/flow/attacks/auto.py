"""The default attack: as much shift as the budget allows, with no step size or weight to choose."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from feint.core.attacks.base import SPARSE_NORMS
from feint.core.attacks.checked import at_least, checked_against_noise
from feint.core.attacks.objective import Objective
from feint.core.attacks.queries import Queried
from feint.core.attacks.search import SearchResult
from feint.core.attacks.sparse import suited
from feint.core.parts import Number
from feint.core.steps import Momentum, Point, StepRule, constant
from feint.core.threats import Threat
from feint.flow.attacks.base import ATTACKS, FlowAttack
from feint.flow.attacks.objectives import NUDGE
from feint.flow.attacks.problem import FlowProblem
from feint.flow.attacks.standard import Pgd
from feint.flow.fields import length, mean_over
from feint.flow.models.base import THROUGH, Approximation

TARGETED_CAP = 8 / 255
HELD_SHARE = 0.3  # of the off-target shift that the first, unrestrained step causes
EARLY = Approximation(depth=0.5, through=True)
DECAY = 0.75
SHORTEST_SCHEDULE = 20  # a shorter search is the start of one this long: it has no time to settle


class Effort(NamedTuple):
    directions: int
    """The directions in which the target's flow is first pushed. The best one is carried on."""
    early: int
    late: int

    @property
    def steps(self) -> int:
        return self.directions * self.early + self.late


EFFORTS = {"low": Effort(1, 3, 0), "medium": Effort(1, 12, 18), "high": Effort(4, 16, 44)}


def _geometric(first: float, last: float, done: float) -> float:
    return first * (last / first) ** done


@dataclass
class Shift(Objective):
    """The target's shift, restrained so that the rest of the flow moves by about `hold` pixels or less.

    The loss's value ranks points. Its gradient is that of ``on - alpha * off``, with a new alpha each step.
    """

    target: Tensor
    hold: Tensor | float | None
    turn: float
    """The angle between the first push and the reverse of the target's own motion."""
    done: float = 0
    clean_flows: list[Tensor] = field(default_factory=list)
    """What the first step saw: one flow, or one for each draw of a random model."""

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        if self.done == 0:
            self.clean_flows.append(output.detach())
            return self._push(output)
        shift = length(output - sum(self.clean_flows) / len(self.clean_flows) + NUDGE)
        on = mean_over(shift, self.target)
        if self.target.all():
            return on
        off = mean_over(shift.detach(), ~self.target) + NUDGE
        self.hold = HELD_SHARE * off if self.hold is None else self.hold
        # Leakage grows in proportion to the target's shift, so a weight of 1 is about the balance. It stays
        # low at first, when the rest moves because the steps are long, and more weight would only stall.
        weight = (0.5 * (off / self.hold) ** 2).clamp(0.1, _geometric(0.3, 2, self.done))
        # Smoothed near zero, so that pixels which have hardly moved do not jerk the gradient about.
        penalty = mean_over(torch.hypot(shift, off[:, None, None]), ~self.target)
        steering = on - weight * on.detach() / off * penalty
        merit = on * (self.hold / off).clamp_max(1) ** 3
        return merit.detach() + (steering - steering.detach())

    def _push(self, flow: Tensor) -> Tensor:
        """At the clean frames there is no shift to grow, so the whole target is pushed one way."""
        u, v = (mean_over(part, self.target) for part in flow.unbind(1))
        first_u, first_v = (mean_over(part, self.target) for part in self.clean_flows[0].unbind(1))
        angle = torch.atan2(-first_v, -first_u) + self.turn
        along = u * angle.cos() + v * angle.sin()
        return along - along.detach()


@dataclass
class Annealed(StepRule):
    """Momentum whose step shrinks geometrically over `total` moves, which may span several searches."""

    goal: Shift
    total: int
    momentum: Momentum = field(default_factory=lambda: Momentum(constant(0), DECAY))
    moves: int = 0
    rule: StepRule | None = None

    def move(self, at: Point) -> Tensor:
        first = 1.0
        if at.threat.sparse:
            # A few huge gradients would take the whole step, and then lose it to the cap or the range.
            at, first = replace(at, gradient=at.gradient.abs().sqrt_().copysign_(at.gradient)), 2.0
        self.momentum.size = constant(at.threat.eps * _geometric(first, 0.08, self.goal.done))
        self.moves += 1
        self.goal.done = self.moves / self.total
        self.rule = self.rule or suited(self.momentum, at.threat)
        return self.rule.move(at)


@ATTACKS.add
class Auto(Queried, FlowAttack):
    """The strongest attack here. With a target it holds the rest of the flow still."""

    further_norms = SPARSE_NORMS

    effort: Literal["low", "medium", "high"] = "medium"
    """3, 30 or 108 gradient steps. Three are too few to hold the rest still."""
    hold: Number | None = Field(None, gt=0)
    """The mean shift allowed off the target, in pixels; by default 30% of an unrestrained step's."""

    def bounded(self, threat: Threat, clean: Tensor) -> Threat:
        if (
            self.cap is not None
            or self.target == "all"
            or threat.reach <= TARGETED_CAP
            or threat.norm in SPARSE_NORMS
        ):
            return threat
        most = threat.size(threat.masked(torch.full_like(clean, TARGETED_CAP)))
        return replace(threat, cap=TARGETED_CAP if most >= threat.eps else None)

    @property
    def expected_steps(self) -> tuple[float, float]:
        return (steps := EFFORTS[self.effort].steps), steps

    def run(self, problem: FlowProblem) -> SearchResult:
        if self.queries:
            return self.by_scores(problem)

        def left_a_frame_alone(found: SearchResult) -> bool:
            return bool((found.inputs == problem.clean).flatten(2).all(dim=2).any())

        found = checked_against_noise(problem, self._search, 0, left_a_frame_alone)
        return at_least(Pgd(), problem, found) if self.target == "all" else found

    def _search(self, problem: FlowProblem) -> SearchResult:
        directions, early, late = EFFORTS[self.effort]
        planned = EFFORTS[self.effort].steps
        hold: Tensor | float | None = self.hold
        tried = []
        for direction in range(directions):
            goal = Shift(problem.target, hold, turn=2 * math.pi * direction / directions)
            rule = Annealed(goal, max(early + late, SHORTEST_SCHEDULE))
            found = problem.approximated(EARLY).search(
                goal, rule, steps=early, planned=planned, judge_last=directions > 1
            )
            tried.append((found, rule))
            hold = goal.hold
        found, rule = max(tried, key=lambda each: (each[0].fooled.item(), each[0].loss.item()))
        if not late or found.fooled:
            return found
        rule.goal.clean_flows = [problem.reference()]
        best = {"keep": "strongest", "judge_last": True}
        return problem.approximated(THROUGH).search(
            rule.goal, rule, steps=late, planned=planned, start=found.inputs, **best
        )
