"""The classic attacks, for any task. A task combines each with its own base class to register it."""

from functools import partial
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor

from feint.core.attacks.base import SPARSE_NORMS, Attack
from feint.core.attacks.objective import Objective
from feint.core.attacks.placement import placed
from feint.core.attacks.problem import Problem, cascade, with_float32_finish
from feint.core.attacks.search import SearchResult
from feint.core.attacks.sparse import SparseAutoStep, suited
from feint.core.errors import InputError
from feint.core.parts import Number
from feint.core.steps import AutoStep, Momentum, Schedule, Steepest, StepRule, UntilCycle, constant


class Clean(Attack):
    """No attack: the clean figures only."""

    access = "none"

    def run(self, problem: Problem) -> Tensor:
        return problem.clean


class Noise(Attack):
    """Random noise that uses the whole budget: what any real attack must beat."""

    access, further_norms = "none", SPARSE_NORMS

    @property
    def gradient_steps(self) -> int:
        return 0

    def run(self, problem: Problem) -> Tensor:
        return problem.random_start(surface=True)


class GradientAttack(Attack):
    """Subclasses write `ascend`."""

    def objective(self, problem: Any) -> Objective:
        return problem.objective()

    @property
    def search_options(self) -> dict[str, Any]:
        return {"keep": "strongest", "judge_last": True, "stop_early": True}

    def ascend(self, problem: Any) -> SearchResult:
        raise NotImplementedError

    def run(self, problem: Problem) -> SearchResult:
        problem, finish = placed(problem), self.search_options["stop_early"]
        return with_float32_finish(problem, self.ascend) if finish else self.ascend(problem)

    def search(self, problem: Problem, rule: StepRule, steps: int, **options: Any) -> SearchResult:
        return problem.search(self.objective(problem), rule, steps=steps, **self.search_options | options)


class Fgsm(GradientAttack):
    """One step of the whole budget (Goodfellow et al. 2015, arXiv:1412.6572)."""

    @property
    def gradient_steps(self) -> int:
        return 1

    def ascend(self, problem: Problem) -> SearchResult:
        # Under a sparse norm the projection shares the budget among the values that have a gradient.
        return self.search(problem, Steepest(constant(1 if problem.threat.sparse else problem.threat.eps)), 1)


class Iterative(GradientAttack):
    steps: PositiveInt = 10
    """The most gradient steps."""
    step: Number | None = Field(None, gt=0)
    """The size of a step; by default a quarter of the budget, or more if there are under 10 steps."""

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def schedule(self, problem: Problem) -> Schedule:
        return constant(self.step or problem.threat.whole_step * max(0.25, 2.5 / self.steps))

    def steepest(self, problem: Problem) -> StepRule:
        cycles = self.search_options["stop_early"] and problem.threat.box and not problem.engine.random
        rule = (UntilCycle if cycles else Steepest)(self.schedule(problem))
        if self.step and problem.threat.norm in ("l1", "l0"):
            raise InputError(f"in {problem.threat.norm}, {self.name} sets its own steps; leave out `step`")
        return rule if self.step else suited(rule, problem.threat)


class Ifgsm(Iterative):
    """Small steps from the clean input, also called BIM (Kurakin et al. 2017, arXiv:1607.02533)."""

    def ascend(self, problem: Problem) -> SearchResult:
        return self.search(problem, self.steepest(problem), self.steps)


class Pgd(Iterative):
    """Small steps from a random start (Madry et al. 2018, arXiv:1706.06083)."""

    further_norms = SPARSE_NORMS

    random_start: bool = True
    """Start at a random point of the budget, and not at the clean input."""
    restarts: PositiveInt = 1
    """Searches from further random starts run on the examples that stand."""

    def ascend(self, problem: Problem) -> SearchResult:
        restarts = range(self.restarts if self.random_start else 1)
        return cascade(problem, (partial(self._once, restart=each) for each in restarts), same_loss=True)

    def _once(self, problem: Problem, restart: int) -> SearchResult:
        start = problem.random_start(restart) if self.random_start else None
        return self.search(problem, self.steepest(problem), self.steps, start=start)


class Mim(Iterative):
    """Small steps with momentum, which transfer better (Dong et al. 2018, arXiv:1710.06081)."""

    decay: Number = Field(1.0, ge=0)
    """The share of the momentum that each step keeps."""

    def ascend(self, problem: Problem) -> SearchResult:
        return self.search(problem, Momentum(self.schedule(problem), self.decay), self.steps)


class Apgd(GradientAttack):
    """PGD that sets its own step size (Croce and Hein 2020, arXiv:2003.01690)."""

    further_norms = ("l1",)

    steps: PositiveInt = 100
    """The most gradient steps."""

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def ascend(self, problem: Any) -> SearchResult:
        return self.once(problem, self.objective(problem))

    def rule(self, problem: Problem) -> StepRule:
        return SparseAutoStep() if problem.threat.norm == "l1" else AutoStep()

    def once(self, problem: Problem, objective: Objective, *labels: object) -> SearchResult:
        start = problem.random_start(*labels, surface=not problem.threat.box)
        options = self.search_options | {"keep": "strongest"}
        return problem.search(objective, self.rule(problem), steps=self.steps, start=start, **options)
