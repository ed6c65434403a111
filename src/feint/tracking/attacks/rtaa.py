"""RTAA's attack and defence (Jia et al. 2020, arXiv:2007.09919), for any head that gives `Candidates`."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.objective import Objective
from feint.core.attacks.search import search
from feint.core.engine import Engine
from feint.core.parts import Number
from feint.core.randomness import Dice
from feint.core.steps import Point, Steepest, StepRule, constant
from feint.core.threats import Linf
from feint.core.vision.boxes import from_centres, iou
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.attacks.view import View
from feint.tracking.models.tracker import Candidates, CropTracker, SearchDefence, State, candidates

POSITIVE, NEGATIVE = 0.6, 0.3
BOX_WEIGHT = 5
FRESH_EVERY = 30


class PseudoLabels(Objective):
    """The loss on the labels that the last box implies, less that on flipped ones and a displaced box."""

    def __init__(self, tracker: CropTracker, state: State, draws: Tensor) -> None:
        """`draws` is (steps, 3) in [0, 1): each call displaces the box by the next row."""
        window = tracker.window(state.box, tracker.search_factor, state.fill)
        reference = draws.new_tensor(window.fractions(state.box))
        shifts = -(0.3 + 0.2 * draws[:, :2]) * reference[2:]
        self.tracker, self.calls = tracker, 0
        # Lists, because a tensor attribute would be taken to have a row per example.
        self.reference = [reference]
        self.displaced = list(
            torch.cat([reference[:2] + shifts, (0.7 + 0.2 * draws[:, 2:]) * reference[2:]], dim=1)
        )

    def loss(self, output: Candidates, inputs: Tensor) -> Tensor:
        (reference,), displaced = self.reference, self.displaced[self.calls % len(self.displaced)]
        self.calls += 1
        overlaps = iou(from_centres(output.boxes.detach()), from_centres(reference))
        best = F.one_hot(overlaps.argmax(dim=1), overlaps.shape[1]).bool()  # stands in when none is positive
        positive = (overlaps > POSITIVE) | best
        labels = ((overlaps < NEGATIVE) & ~positive).float() - positive.float()
        margins = self.tracker.margins(output, reference[None])
        true, false = (
            F.smooth_l1_loss(output.boxes, box.expand_as(output.boxes), reduction="none")
            for box in (reference, displaced)
        )
        regression = ((true - false).sum(dim=2) * positive).sum(dim=1)
        return (labels * margins).sum(dim=1) / labels.abs().sum(dim=1) + BOX_WEIGHT * regression


def _fresh(frame: int) -> bool:
    return frame % FRESH_EVERY == 1


@ATTACKS.add
class Rtaa(TrackerAttack):
    """White box: flips the candidates' labels and displaces the box, carrying the change from frame to frame.

    The size target is the head's own output, where the authors' code divides a logarithm by mistake.
    """

    steps: Count = 5
    """Gradient steps in each frame; twice as many in every 30th, which starts afresh."""

    def perturb(self, view: View) -> Tensor:
        fresh = _fresh(view.index) or view.previous is None
        steps = self.steps * (2 if fresh else 1)
        objective = PseudoLabels(view.tracker, view.state, view.dice.uniform(steps, 3)[0])
        rule = Steepest(constant(view.threat.eps / steps))
        start = None if fresh else view.carried(view.previous)
        return view.search(objective, rule, steps, start=start, stop_early=False, judge_last=False).inputs


@dataclass
class ClippedDescent(StepRule):
    gain: float
    limit: float

    def move(self, at: Point) -> Tensor:
        return at.confine(at.inputs - (self.gain * at.gradient).clamp_(-self.limit, self.limit))


class RtaaDefence(SearchDefence):
    """RTAA's defence: a few steps down the attack's own loss before the tracker looks.

    Its displaced boxes follow from the frame's number, so the attacker knows them. The authors also start
    from 1% of the last correction, which is at most 0.05 grey levels and is left out.
    """

    name = "rtaa"

    reach: Annotated[Number, Field(gt=0, le=1)] = 5 / 255
    """The most that the correction changes a value."""
    steps: Count = 5
    """Gradient steps in each frame; twice as many in every 30th."""
    gain: Annotated[Number, Field(gt=0)] = 50_000
    """The factor from the gradient to a step, both in grey levels."""

    def purify(self, tracker: CropTracker, search: Tensor, state: State) -> Tensor:
        return search + (self._corrected(tracker, search.detach(), state) - search).detach()  # BPDA

    def _corrected(self, tracker: CropTracker, crops: Tensor, state: State) -> Tensor:
        steps = self.steps * (2 if _fresh(state.age + 1) else 1)
        objective = PseudoLabels(tracker, state, Dice.of(0, [state.age], crops.device).uniform(steps, 3)[0])
        engine = Engine(tracker, "fp32").calling(lambda _, inputs: candidates(tracker, inputs, state.memory))
        rule = ClippedDescent(self.gain / 255**2, self.reach / steps)
        threat = Linf(self.reach)
        return search(
            engine, crops, threat, objective, rule, steps=steps, stop_early=False, judge_last=False
        ).inputs
