"""The standard AutoAttack ensemble."""

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.fab import Fab
from feint.classification.attacks.standard import Apgd, Square
from feint.core.attacks.problem import cascade
from feint.core.attacks.search import SearchResult


@ATTACKS.add
class AutoAttack(ClassifierAttack):
    """APGD-CE, APGD-T, FAB-T and Square in turn (Croce and Hein 2020, arXiv:2003.01690).

    On a random model it is the paper's ``rand`` version, APGD-CE and APGD-DLR, on the engine's averages.
    """

    @property
    def expected_steps(self) -> tuple[float, float]:
        return 1, 3500  # 1,900 gradients and 5,000 queries

    def run(self, problem: ClassificationProblem) -> SearchResult:
        early = {"stop_early": self.stop_early}
        stages: list[Apgd | Fab | Square] = [Apgd(**early)]
        if problem.engine.random:
            stages.append(Apgd(loss="dlr", **early))
        else:
            stages += [Apgd(loss="targeted", **early), Fab(**early), Square(rescale=False, **early)]
        return cascade(problem, [stage.run for stage in stages])
