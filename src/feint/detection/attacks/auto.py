"""The default attack on a detector, which lowers a smooth form of the average precision."""

from pydantic import PositiveInt

from feint.core.attacks.base import SPARSE_NORMS
from feint.core.attacks.checked import at_least, checked_against_noise
from feint.core.attacks.problem import with_float32_finish
from feint.core.attacks.queries import Queried
from feint.core.attacks.search import SearchResult
from feint.core.attacks.sparse import suited
from feint.core.steps import Adaptive, cosine
from feint.detection.attacks.base import ATTACKS, DetectionProblem, DetectorAttack
from feint.detection.attacks.objectives import Demote, Goal
from feint.detection.attacks.standard import Pgd

SIZES = (1.0, 0.2)  # the first and last step, as shares of the budget


@ATTACKS.add
class Auto(Queried, DetectorAttack):
    """Lowers each object's share of the average precision, and leaves alone those that have fallen."""

    further_norms = SPARSE_NORMS

    goal: Goal = "any"
    """Lower the mAP, hide objects, invent them, or give them a wrong class."""
    steps: PositiveInt = 38
    """The most gradient steps."""

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def run(self, problem: DetectionProblem) -> SearchResult:
        def search(problem: DetectionProblem) -> SearchResult:
            return with_float32_finish(problem, self._search)

        aimed = problem.but(usual=Demote(problem.truth, problem.scored, self.goal, problem.threshold))
        if self.queries:
            return self.by_scores(aimed)
        found = checked_against_noise(aimed, search)
        return at_least(Pgd(), problem, found) if self.goal == "any" else found

    def _search(self, problem: DetectionProblem) -> SearchResult:
        rule = Adaptive(cosine(*(share * problem.threat.eps for share in SIZES)))
        return problem.search(problem.objective(), suited(rule, problem.threat), steps=self.steps)
