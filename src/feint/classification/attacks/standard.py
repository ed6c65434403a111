"""The standard attacks on classifiers. Each returns its last point, unless only an earlier one succeeded."""

from functools import partial
from typing import Any, Literal

from pydantic import PositiveInt

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.objectives import Loss, Misclassify
from feint.core.attacks import square, standard
from feint.core.attacks.problem import cascade
from feint.core.attacks.search import SearchResult


@ATTACKS.add
class Clean(standard.Clean, ClassifierAttack):
    name = "none"


@ATTACKS.add
class Noise(standard.Noise, ClassifierAttack):
    pass


class _Gradient(standard.GradientAttack, ClassifierAttack):
    def objective(self, problem: ClassificationProblem) -> Misclassify:
        return problem.objective("ce")

    @property
    def search_options(self) -> dict[str, Any]:
        return {"keep": "last", "stop_early": self.stop_early}


class _Iterative(standard.Iterative, _Gradient):
    loss: Loss = "ce"
    """What is raised: cross-entropy, the margin, its scale-free form (dlr), or the margin in probability."""

    def objective(self, problem: ClassificationProblem) -> Misclassify:
        return problem.objective(self.loss)


@ATTACKS.add
class Fgsm(standard.Fgsm, _Gradient):
    starts_at_clean = True


@ATTACKS.add
class Ifgsm(standard.Ifgsm, _Iterative):
    starts_at_clean = True


@ATTACKS.add
class Pgd(standard.Pgd, _Iterative):
    pass


@ATTACKS.add
class Mim(standard.Mim, _Iterative):
    starts_at_clean = True


@ATTACKS.add
class Apgd(standard.Apgd, _Gradient):
    loss: Literal["ce", "dlr", "targeted"] = "ce"
    """``targeted`` is APGD-T: the DLR loss towards each of the likeliest wrong classes in turn."""
    rivals: PositiveInt = 9
    """How many classes ``targeted`` tries."""
    restarts: PositiveInt = 1
    """Searches from further random starts run on the examples that stand."""

    @property
    def gradient_steps(self) -> int:
        return self.steps * (self.rivals if self.loss == "targeted" else 1)

    def ascend(self, problem: ClassificationProblem) -> SearchResult:
        ranks = range(problem.rivals(self.rivals).shape[1]) if self.loss == "targeted" else [None]
        runs = (partial(self._towards, rank=rank, restart=n) for n in range(self.restarts) for rank in ranks)
        return cascade(problem, runs)

    def _towards(self, problem: ClassificationProblem, rank: int | None, restart: int) -> SearchResult:
        rival = None if rank is None else problem.rivals(rank + 1)[:, rank]
        objective = problem.objective("ce" if self.loss == "ce" else "dlr", rival)
        return self.once(problem, objective, self.loss, rank, restart)


@ATTACKS.add
class Square(square.Square, ClassifierAttack):
    pass
