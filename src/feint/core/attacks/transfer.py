"""Attacks for transfer to other models: momentum, on randomly transformed copies of the input."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.problem import Problem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.standard import Iterative
from feint.core.engine.precision import Network
from feint.core.errors import Inconclusive
from feint.core.parts import Number
from feint.core.randomness import derive_seed
from feint.core.steps import Momentum, Point, StepRule, constant
from feint.core.vision.insets import Inset

ENLARGEMENT = 1.1


@dataclass
class Averaged(StepRule):
    """Follows `rule` along the sum of several gradients, and has the transformation drawn anew for each."""

    rule: StepRule
    copies: int
    redraw: Callable[[], None]
    smooth: bool = False
    total: Tensor | None = None

    def move(self, at: Point) -> Tensor:
        self.redraw()
        self.total = at.gradient if self.total is None else self.total + at.gradient
        if (at.step + 1) % self.copies:
            return at.inputs
        gradient, self.total = self.total, None
        if self.smooth:
            gradient = F.avg_pool2d(gradient.flatten(1, -3), 3, 1, 1).view_as(gradient)
        return self.rule.move(
            replace(at, gradient=gradient, step=at.step // self.copies, steps=at.steps // self.copies)
        )


class Diverse(Iterative):
    """Subclasses write `transformed`. It never stops early: fooling the source says little of the target."""

    copies: PositiveInt = 1
    """Transformed copies, whose gradients make one step."""
    decay: Number = Field(1.0, ge=0)
    """The share of the momentum that each step keeps."""
    smooth: bool = False
    """Average the gradient over 3 x 3 pixels (after Dong et al. 2019, arXiv:1904.02884)."""

    @property
    def gradient_steps(self) -> int:
        return self.steps * self.copies

    @property
    def expected_steps(self) -> tuple[float, float]:
        return self.gradient_steps, self.gradient_steps

    def transformed(self, problem: Problem, network: Network, inputs: Tensor, draws: random.Random) -> Any:
        """The network's output for a transformed copy. All examples of a step share the `draws`."""
        raise NotImplementedError

    def rule(self, problem: Problem) -> StepRule:
        return Momentum(
            constant(self.step or problem.threat.whole_step * max(1 / self.steps, 0.08)), self.decay
        )

    def ascend(self, problem: Problem) -> SearchResult:
        turns = [0]

        def surrogate(network: Network) -> Network:
            return lambda inputs: self.transformed(
                problem, network, inputs, random.Random(derive_seed(problem.seed, *turns))
            )

        def redraw() -> None:
            turns[0] += 1

        if fault := problem.engine.fault:
            raise Inconclusive(f"no usable gradient: {fault}")
        objective, rule = (
            self.objective(problem),
            Averaged(self.rule(problem), self.copies, redraw, self.smooth),
        )
        options = {"keep": "last", "stop_early": False, "judge_last": False}
        return problem.but(engine=problem.engine.through(surrogate)).search(
            objective, rule, steps=self.gradient_steps, **options
        )

    def run(self, problem: Problem) -> SearchResult:
        return self.ascend(problem)


class Dim(Diverse):
    """`mim` on copies that are shrunk and shifted at random (Xie et al. 2019, arXiv:1803.06978)."""

    probability: Number = Field(0.5, ge=0, le=1)
    """That a copy is transformed."""

    def transformed(self, problem: Problem, network: Network, inputs: Tensor, draws: random.Random) -> Any:
        if draws.random() >= self.probability:
            return network(inputs)
        scale = draws.uniform(1 / ENLARGEMENT, 1)
        inset = Inset(scale, draws.uniform(0, 1 - scale), draws.uniform(0, 1 - scale))
        return problem.restored(network(inset.sampled(inputs.flatten(1, -3)).view_as(inputs)), inset)
