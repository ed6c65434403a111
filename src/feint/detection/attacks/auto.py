"""The default attack on a detector, which lowers a smooth form of the average precision."""

import math
from dataclasses import dataclass

from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.checked import checked_against_noise
from feint.core.attacks.problem import with_float32_finish
from feint.core.attacks.search import SearchResult
from feint.core.steps import Adaptive, cosine
from feint.detection.attacks.base import ATTACKS, DetectionProblem, DetectorAttack
from feint.detection.attacks.objectives import MATCH, DetectionObjective, Goal
from feint.detection.matching import overlaps
from feint.detection.models.base import Output

SIZES = (1.0, 0.2)  # the first and last step, as shares of the budget
OVERLAP_WIDTH = 0.06
SCORE_WIDTH = 1.0  # in logits
FLOOR = -8.0  # a logit below what detectors report
FALSE_DETECTIONS = 30  # of each class, that are raised
FALSE_WEIGHT = 0.1


@dataclass
class Demote(DetectionObjective):
    """An object adds to the AP by the precision at its rank: 1 / (1 + the false detections above it).

    Its evidence is the highest score among candidates of its class, less a steep cost for overlapping it by
    under a half. So an object can fall by its score, by its box or behind false ones, and one that has
    fallen draws no more gradient.
    """

    goal: Goal = "any"
    threshold: float = 0.25

    def loss(self, output: Output, inputs: Tensor) -> Tensor:
        (real, ious), logits = self.near(output), output.logits[0]
        fit = F.logsigmoid((ious - MATCH) / OVERLAP_WIDTH)
        own = logits[:, real.classes] + (fit if self.goal == "any" else fit.detach())
        evidence, working = own.logsumexp(dim=0), math.log(self.threshold / (1 - self.threshold))
        best = logits.masked_fill(~self.scored, -1e9).amax(dim=1)
        if self.goal == "vanish":
            return -(F.softplus(evidence - working + 1).sum() + F.softplus(best - working + 1).sum())[None]
        if self.goal == "mislabel":
            rivals = logits.masked_fill(~self.scored, -1e9)[:, None].masked_fill(
                F.one_hot(real.classes, logits.shape[1]).bool(), -1e9
            )
            wrong = (rivals.amax(dim=2) + fit.detach()).logsumexp(dim=0)
            return -(F.softplus(evidence - working + 1) + F.softplus(working + 1 - wrong)).sum()[None]
        false = overlaps(output.boxes[0].detach(), self.truth.boxes.float(), self.truth.crowds) < MATCH - 0.1
        if self.goal == "fabricate" or not len(real.classes):
            return ((best - working) / SCORE_WIDTH).sigmoid().mul(false.all(dim=1)).sum()[None]
        elsewhere = (false[:, None] | (self.truth.classes != real.classes[:, None])).all(dim=2)
        rivals = (
            logits[:, real.classes]
            .masked_fill(~elsewhere, -1e9)
            .topk(min(FALSE_DETECTIONS, len(logits)), dim=0)
            .values
        )
        above = FALSE_WEIGHT * F.softplus((rivals - evidence) / SCORE_WIDTH).sum(dim=0)
        shares = 1 / (real.classes[:, None] == real.classes).sum(dim=1)  # each class counts once
        return -(shares.sqrt() * ((evidence - FLOOR) / 2).sigmoid() / (1 + above)).sum()[None]

    def success(self, output: Output) -> Tensor | None:
        real, rows = self.truth.where(~self.truth.ignored), output.detections[0]
        if self.goal != "any" or not len(real.classes):
            return None
        right = (overlaps(rows[:, :4], real.boxes.float()) >= MATCH - 1e-3) & (
            rows[:, 5, None] == real.classes
        )
        return ~right[rows[:, 4] > 0].any()[None]


@ATTACKS.add
class Auto(DetectorAttack):
    """Lowers each object's share of the average precision, and leaves alone those that have fallen."""

    goal: Goal = "any"
    """Lower the mAP, hide objects, invent them, or give them a wrong class."""
    steps: PositiveInt = 38

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def run(self, problem: DetectionProblem) -> SearchResult:
        def search(problem: DetectionProblem) -> SearchResult:
            return with_float32_finish(problem, self._search)

        return checked_against_noise(
            problem.but(usual=Demote(problem.truth, problem.scored, self.goal, problem.threshold)), search
        )

    def _search(self, problem: DetectionProblem) -> SearchResult:
        rule = Adaptive(cosine(*(share * problem.threat.eps for share in SIZES)))
        return problem.search(problem.objective(), rule, steps=self.steps)
