"""The default attack on a segmenter."""

from dataclasses import dataclass, replace

from pydantic import PositiveInt
from torch import Tensor

from feint.core.attacks.base import SPARSE_NORMS
from feint.core.attacks.checked import at_least, checked_against_noise
from feint.core.attacks.problem import with_float32_finish
from feint.core.attacks.queries import Queried
from feint.core.attacks.search import SearchResult
from feint.core.attacks.sparse import suited
from feint.core.steps import Adaptive, Point, StepRule, cosine
from feint.segmentation.attacks.base import ATTACKS, Paced, SegmentationProblem, SegmenterAttack
from feint.segmentation.attacks.objectives import Pixels
from feint.segmentation.attacks.standard import Pgd

SIZES = (1.5, 0.4)  # the first and last step, as shares of the budget
WIDTHS = (4.0, 0.05)  # of the soft count of right pixels, in logits
DECAYS = (0.5, 0.9)
BALANCE = 0.5
WIDER, WIDER_SHARE = 2, 0.6  # the first budget as a multiple of the true one, and the share of steps above it


@dataclass
class _Narrowing(StepRule):
    """Follows `rule` over several searches, under a budget that falls to `eps` in the first `wide` steps.

    A region often turns only as a whole. A larger budget turns it, and most of it then holds.
    """

    rule: StepRule
    eps: float
    wide: int
    steps: int
    moves: int = 0

    def move(self, at: Point) -> Tensor:
        self.moves += 1
        if self.moves <= self.wide:
            eps = at.threat.eps + (self.eps - at.threat.eps) * self.moves / self.wide
            at = replace(at, threat=replace(at.threat, eps=eps))
        return self.rule.move(replace(at, step=self.moves - 1, steps=self.steps))


@ATTACKS.add
class Auto(Queried, SegmenterAttack):
    """Lowers a soft mIoU, which spends nothing on pixels that are safely wrong or out of reach."""

    further_norms = SPARSE_NORMS

    steps: PositiveInt = 88
    """The most gradient steps."""

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def run(self, problem: SegmentationProblem) -> SearchResult:
        if self.queries:
            return self.by_scores(problem)

        def search(problem: SegmentationProblem) -> SearchResult:
            return with_float32_finish(problem, self._search)

        return at_least(Pgd(), problem, checked_against_noise(problem, search))

    def _search(self, problem: SegmentationProblem) -> SearchResult:
        # A pixel is worth 1 / (its class's pixels) to the mIoU, and the same as any other to the accuracy.
        weights = problem.frequencies[0].clamp_min(1e-4) ** -BALANCE

        def soft_count(at: Pixels) -> Tensor:
            width = WIDTHS[0] * (WIDTHS[1] / WIDTHS[0]) ** at.done
            own = at.logits.gather(1, at.labels[:, None])[:, 0]
            rival = at.logits.scatter(1, at.labels[:, None], -1e9).amax(dim=1)
            return ((rival - own) / width).sigmoid() * weights[at.labels]

        objective, eps = problem.objective(soft_count), problem.threat.eps
        rule = suited(Adaptive(cosine(SIZES[0] * eps, SIZES[1] * eps), DECAYS), problem.threat)
        threat, start = problem.threat, None
        wide = (
            int(WIDER_SHARE * self.steps)
            if isinstance(rule, Adaptive) and eps * WIDER <= threat.largest
            else 0
        )
        narrowing = _Narrowing(Paced(rule, objective), eps, wide, self.steps)
        if wide:
            wider = problem.but(threat=replace(threat, eps=WIDER * eps))
            found = wider.search(
                objective, narrowing, steps=wide, keep="last", stop_early=False, judge_last=False
            )
            start = threat.confine(problem.clean, found.inputs)
        return problem.search(objective, narrowing, steps=self.steps - wide, start=start)
