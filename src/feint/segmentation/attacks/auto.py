"""The default attack on a segmenter."""

from pydantic import PositiveInt
from torch import Tensor

from feint.core.attacks.checked import checked_against_noise
from feint.core.attacks.problem import with_float32_finish
from feint.core.attacks.search import SearchResult
from feint.core.steps import Adaptive, cosine
from feint.segmentation.attacks.base import ATTACKS, Paced, SegmentationProblem, SegmenterAttack
from feint.segmentation.attacks.objectives import Pixels

SIZES = (1.5, 0.15)  # the first and last step, as shares of the budget
WIDTHS = (2.0, 0.3)  # of the soft count of right pixels, in logits
BALANCE = 0.5


@ATTACKS.add
class Auto(SegmenterAttack):
    """Lowers a soft mIoU, which spends nothing on pixels that are safely wrong or out of reach."""

    steps: PositiveInt = 88

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def run(self, problem: SegmentationProblem) -> SearchResult:
        def search(problem: SegmentationProblem) -> SearchResult:
            return with_float32_finish(problem, self._search)

        return checked_against_noise(problem, search)

    def _search(self, problem: SegmentationProblem) -> SearchResult:
        # A pixel is worth 1 / (its class's pixels) to the mIoU, and the same as any other to the accuracy.
        weights = problem.frequencies[0].clamp_min(1e-4) ** -BALANCE

        def soft_count(at: Pixels) -> Tensor:
            width = WIDTHS[0] * (WIDTHS[1] / WIDTHS[0]) ** at.done
            own = at.logits.gather(1, at.labels[:, None])[:, 0]
            rival = at.logits.scatter(1, at.labels[:, None], -1e9).amax(dim=1)
            return ((rival - own) / width).sigmoid() * weights[at.labels]

        objective, eps = problem.objective(soft_count), problem.threat.eps
        rule = Adaptive(cosine(SIZES[0] * eps, SIZES[1] * eps))
        return problem.search(objective, Paced(rule, objective), steps=self.steps)
