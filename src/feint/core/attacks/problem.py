"""What an attack is given, and the ways to combine searches on it."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from feint.core.attacks.objective import Objective, answered
from feint.core.attacks.search import SearchResult, search
from feint.core.batches import PerExample
from feint.core.engine import Engine
from feint.core.randomness import Dice
from feint.core.steps import StepRule
from feint.core.summary import Access
from feint.core.threats import Threat
from feint.core.threats.patch import PlacedPatch
from feint.core.vision.insets import Inset

CLEAR_OF_ROUNDING = 30  # a smaller multiple of bfloat16's error may be all that a search could see


@dataclass
class AttackLog:
    """What one attack did, shared by all the parts and variants of its problem."""

    notes: list[str] = field(default_factory=list)
    """What it found out and did about it, for the report."""
    access: Access | None = None
    """What it had to use in place of the model's own gradient."""
    steps: int = 0
    chances: dict[int, float] = field(default_factory=dict)
    """By the seed of an example's dice, the estimated chance that more search would break it."""
    queries: Counter[int] = field(default_factory=Counter)
    """By the same seed, the points that a black-box search has tried."""

    def count_queries(self, dice: Dice, count: int) -> None:
        self.queries.update(dict.fromkeys(dice.seeds.tolist(), count))


@dataclass
class Problem(PerExample, ABC):
    """A batch to attack: `clean` inputs in [0, 1], which `engine` maps to the model's outputs."""

    engine: Engine
    clean: Tensor
    threat: Threat
    dice: Dice
    seed: int = field(default=0, kw_only=True)
    """For choices that all examples share; `dice` serves the rest."""
    log: AttackLog = field(default_factory=AttackLog, kw_only=True)

    @abstractmethod
    def objective(self) -> Objective:
        """The task's usual objective."""

    def objectives(self) -> list[Objective]:
        """The ways of doing harm whose gradients differ much, on one scale."""
        return [self.objective()]

    def shared_objective(self, inputs: Tensor, copies: int) -> Objective:
        """The objective of a change that many examples share. `inputs` hold that many `copies` of it."""
        return self.objective()

    def restored(self, output: Any, inset: Inset) -> Any:
        """The output for a shrunk and shifted copy, moved back over the inputs."""
        return output

    @property
    def objects(self) -> Tensor | None:
        """The true boxes in its one image, (N, 4), if its task has any."""
        return None

    def but(self, **changes: Any) -> Self:
        """A copy with some fields replaced, which keeps whatever has been computed."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def copied(self) -> Self:
        """The same problem with tensors of its own."""
        return self.take(torch.arange(len(self.clean), device=self.clean.device))

    def placed(self, threat: PlacedPatch) -> Self:
        """The problem once its patch has a place."""
        return self.but(threat=threat)

    def random_start(self, *labels: object, surface: bool = False) -> Tensor:
        return self.threat.sample(self.clean, self.dice.child("start", *labels), surface=surface)

    def search(self, objective: Objective, rule: StepRule, **options: Any) -> SearchResult:
        """The gradient loop on this batch."""
        return search(self.engine, self.clean, self.threat, objective, rule, **options)

    def passes(self, inputs: Tensor) -> list[Any]:
        """The unmodified model's output, or one for each fresh draw of a random model."""
        return self.engine.passes(inputs, self.dice.seeds.tolist())

    def answer(self, output: Any) -> Tensor:
        return answered(output)

    def damage(self, inputs: Tensor) -> Tensor:
        """The usual objective's loss on the unmodified model, (B,)."""
        return self.engine.judge(inputs, self.objective()).loss

    def rounding_error(self) -> Tensor:
        """How far the search's precision moves the `damage` of the clean inputs."""
        fast = self.engine.probe(self.clean, self.objective(), differentiate=False).loss
        return (fast - self.damage(self.clean)).abs()

    def limited_by_rounding(self, found: SearchResult) -> Tensor:
        """Where a search in float32 might have done markedly better, (B,)."""
        return self.damage(found.inputs) - self.damage(self.clean) < CLEAR_OF_ROUNDING * self.rounding_error()


P = TypeVar("P", bound=Problem)


def cascade(
    problem: P, stages: Iterable[Callable[[P], SearchResult]], *, same_loss: bool = False
) -> SearchResult:
    """Run each stage on the examples that withstood those before it.

    With `same_loss` their losses can be compared, and the highest is kept.
    """
    stages = iter(stages)
    found = next(stages)(problem)
    for stage in stages:
        rows = (~found.fooled).nonzero()[:, 0]
        if not len(rows):
            break
        later = stage(problem.take(rows))
        # On a random model a failure still does some damage, and later stages are the stronger.
        found.merge(rows, later, later.loss > found.loss[rows] if same_loss else problem.engine.random)
    return found


def with_float32_finish(problem: P, stage: Callable[[P], SearchResult]) -> SearchResult:
    """Run `stage`, then again in float32 on the examples where low precision may have held it back."""
    found = stage(problem)
    rows = (~found.fooled).nonzero()[:, 0]
    if not problem.engine.rounds or problem.engine.random or not len(rows):
        return found
    rows = rows[problem.take(rows).limited_by_rounding(found.take(rows)) | found.zero_gradient[rows]]
    if len(rows):
        exact = problem.take(rows).but(engine=problem.engine.unrounded())
        again = stage(exact)
        better = again.fooled | found.zero_gradient[rows]
        if not better.all():
            better |= exact.damage(again.inputs) > exact.damage(found.inputs[rows])
        found.merge(rows, again, better)
    return found
