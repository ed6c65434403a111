"""The classic gradient attacks. Each returns its last point, unless only an earlier one succeeded."""

from functools import partial
from typing import Literal

from pydantic import Field, PositiveInt

from feint.classification.attacks.base import ATTACKS, ClassifierAttack, Problem, cascade, with_float32_finish
from feint.classification.attacks.objectives import Loss
from feint.core.attacks.search import SearchResult
from feint.core.parts import Number
from feint.core.steps import AutoStep, Momentum, Schedule, Steepest, UntilCycle, constant


class _Gradient(ClassifierAttack):
    def run(self, problem: Problem) -> SearchResult:
        return with_float32_finish(problem, self._run) if self.stop_early else self._run(problem)

    def _run(self, problem: Problem) -> SearchResult:
        raise NotImplementedError


@ATTACKS.add
class Fgsm(_Gradient):
    """One step of the whole budget (Goodfellow et al. 2015, arXiv:1412.6572)."""

    def _run(self, problem: Problem) -> SearchResult:
        rule = Steepest(constant(problem.threat.eps))
        return problem.search(problem.objective("ce"), rule, steps=1, keep="last", stop_early=self.stop_early)


class _Iterative(_Gradient):
    steps: PositiveInt = 10
    step: Number | None = Field(None, gt=0)
    """The size of a step; by default a quarter of the budget, or more if there are under 10 steps."""
    loss: Loss = "ce"

    def _size(self, problem: Problem) -> Schedule:
        return constant(self.step or problem.threat.eps * max(0.25, 2.5 / self.steps))

    def _steepest(self, problem: Problem) -> Steepest:
        cycles = self.stop_early and problem.threat.norm == "linf" and not problem.engine.random
        return (UntilCycle if cycles else Steepest)(self._size(problem))

    def _search(
        self, problem: Problem, rule: Steepest | Momentum, restart: int | None = None
    ) -> SearchResult:
        start = None if restart is None else problem.random_start(restart)
        objective = problem.objective(self.loss)
        return problem.search(
            objective, rule, steps=self.steps, start=start, keep="last", stop_early=self.stop_early
        )


@ATTACKS.add
class Ifgsm(_Iterative):
    """Small steps from the clean image, also called BIM (Kurakin et al. 2017, arXiv:1607.02533)."""

    def _run(self, problem: Problem) -> SearchResult:
        return self._search(problem, self._steepest(problem))


@ATTACKS.add
class Pgd(_Iterative):
    """Small steps from a random start (Madry et al. 2018, arXiv:1706.06083)."""

    random_start: bool = True
    restarts: PositiveInt = 1

    def _run(self, problem: Problem) -> SearchResult:
        rule = self._steepest(problem)
        restarts = range(self.restarts) if self.random_start else [None]
        return cascade(problem, [partial(self._search, rule=rule, restart=restart) for restart in restarts])


@ATTACKS.add
class Mim(_Iterative):
    """Small steps with momentum, which transfer better (Dong et al. 2018, arXiv:1710.06081)."""

    decay: Number = Field(1.0, ge=0)

    def _run(self, problem: Problem) -> SearchResult:
        return self._search(problem, Momentum(self._size(problem), self.decay))


@ATTACKS.add
class Apgd(_Gradient):
    """PGD that sets its own step size (Croce and Hein 2020, arXiv:2003.01690)."""

    steps: PositiveInt = 100
    loss: Literal["ce", "dlr", "targeted"] = "ce"
    """``targeted`` is APGD-T: the DLR loss towards each of the likeliest wrong classes in turn."""
    rivals: PositiveInt = 9
    """How many classes ``targeted`` tries."""
    restarts: PositiveInt = 1

    def _run(self, problem: Problem) -> SearchResult:
        ranks = range(problem.rivals(self.rivals).shape[1]) if self.loss == "targeted" else [None]
        runs = [
            partial(self._once, rank=rank, restart=restart)
            for restart in range(self.restarts)
            for rank in ranks
        ]
        return cascade(problem, runs)

    def _once(self, problem: Problem, rank: int | None, restart: int) -> SearchResult:
        rival = None if rank is None else problem.rivals(rank + 1)[:, rank]
        objective = problem.objective("ce" if self.loss == "ce" else "dlr", rival)
        start = problem.random_start(self.loss, rank, restart, surface=problem.threat.norm == "l2")
        return problem.search(
            objective, AutoStep(), steps=self.steps, start=start, stop_early=self.stop_early
        )
