"""What every attack on a classifier receives and returns."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from feint.classification.attacks.objectives import Loss, Misclassify, without
from feint.core.attacks.objective import Objective
from feint.core.attacks.search import SearchResult, search
from feint.core.batches import PerExample, spread
from feint.core.engine import Engine
from feint.core.parts import Registry
from feint.core.randomness import Dice
from feint.core.steps import StepRule
from feint.core.task import Attack
from feint.core.threats.base import Threat

NEAR_MISS = 0.07  # the margin left, as a share of the margin closed
LOG_FLOOR = -85.0  # the logarithm that stands for a probability of zero


@dataclass
class Problem(PerExample):
    """A batch to attack: (B, C, H, W) `clean` images in [0, 1] and their (B,) `labels`."""

    engine: Engine
    clean: Tensor
    labels: Tensor
    threat: Threat
    dice: Dice
    targets: Tensor | None = None
    seed: int = 0
    """For choices that all examples share; `dice` serves the rest."""
    scores_only: bool = False
    """Whether the engine's gradients are mere estimates."""
    notes: list[str] = field(default_factory=list)
    """What the attack found out and did about it, for the report."""

    @cached_property
    def scores(self) -> Tensor:
        """The model's clean output, (B, classes)."""
        return self.engine.exact(self.clean)

    def but(self, **changes: Any) -> Self:
        """A copy with some fields replaced, which keeps the clean output if that is known."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def objective(self, kind: Loss = "margin", rival: Tensor | None = None) -> Misclassify:
        if self.targets is not None:
            return Misclassify(self.targets, kind, targeted=True)
        return Misclassify(self.labels, kind, rival=rival)

    def rivals(self, count: int) -> Tensor:
        """The likeliest wrong classes, best first, (B, at most `count`). With a target, only that."""
        if self.targets is not None:
            return self.targets[:, None]
        return without(self.scores, self.labels).topk(min(count, self.scores.shape[1] - 1)).indices

    def random_start(self, *labels: object, surface: bool = False) -> Tensor:
        return self.threat.sample(self.clean, self.dice.child("start", *labels), surface=surface)

    def search(self, objective: Objective, rule: StepRule, **options: Any) -> SearchResult:
        """`core.search.search` on this batch."""
        return search(self.engine, self.clean, self.threat, objective, rule, **options)


Stage = Callable[[Problem], SearchResult]


def settle(problem: Problem, found: SearchResult, steps: int = 5) -> SearchResult:
    """Scale each change to where the unmodified model's answer just flips, by a bracketing secant search."""
    objective, change = problem.objective(), found.inputs - problem.clean
    low, low_margin = torch.zeros_like(found.loss), objective.loss(problem.scores, problem.clean)
    high, high_margin = torch.full_like(low, torch.inf), torch.zeros_like(low)
    scale, best = torch.ones_like(low), SearchResult.at(problem.clean)
    best.zero_gradient = found.zero_gradient
    for _ in range(steps):
        inputs = problem.threat.project(problem.clean, problem.clean + spread(scale, change) * change)
        margin, fooled, answer, _ = problem.engine.judge(inputs, objective)
        best.put(fooled, SearchResult(inputs, margin, fooled, answer, found.zero_gradient).take(fooled))
        before = low, low_margin
        low, low_margin = torch.where(fooled, low, scale), torch.where(fooled, low_margin, margin)
        high, high_margin = torch.where(fooled, scale, high), torch.where(fooled, margin, high_margin)
        root = low - low_margin * (high - low) / (high_margin - low_margin).clamp_min(1e-20)
        beyond = low - 1.5 * low_margin * (low - before[0]) / (low_margin - before[1]).clamp_min(1e-20)
        # Aim a little past the root, so that the bracket closes from the side that counts.
        scale = torch.where(high.isinf(), beyond.clamp(low * 1.002, low * 1.5), root + 0.1 * (high - root))
        scale = scale.nan_to_num(1).clamp(low, high)  # an image that was wrong already has no root
    return best


def cascade(problem: Problem, stages: Iterable[Stage]) -> SearchResult:
    """Run each stage on the examples that withstood those before it."""
    first, *rest = stages
    found = first(problem)
    for stage in rest:
        rows = (~found.fooled).nonzero()[:, 0]
        if not len(rows):
            break
        later = stage(problem.take(rows))
        zero_gradient = found.zero_gradient[rows] & later.zero_gradient
        # On a random model a failure still does some damage, and later stages are the stronger.
        kept = later.fooled | problem.engine.random
        found.put(rows[kept], later.take(kept))
        found.zero_gradient[rows] = zero_gradient
    return found


def with_float32_finish(problem: Problem, stage: Stage) -> SearchResult:
    """Run `stage`, then again in float32 on its near misses: rounding costs a few percent of the progress."""
    found = stage(problem)
    rows = (~found.fooled).nonzero()[:, 0]
    if problem.engine.plan != "bf16" or problem.engine.random or not len(rows):
        return found
    objective = problem.objective().take(rows)
    first, last = (
        problem.engine.probe(x[rows], objective, differentiate=False).loss
        for x in (problem.clean, found.inputs)
    )
    if len(rows := rows[-last <= NEAR_MISS * (last - first)]):
        again = stage(problem.take(rows).but(engine=problem.engine.in_float32()))
        found.put(rows[again.fooled], again.take(again.fooled))
    return found


class ClassifierAttack(Attack):
    """Subclass this, give it options as fields, and write `run`."""

    finds_distance: ClassVar[bool] = False
    """Whether `run` ignores the budget and returns each example's smallest breaking change."""

    target: NonNegativeInt | Literal["random", "least-likely"] | None = None
    """The class to reach; by default any wrong one."""
    stop_early: bool = True
    """Stop an example at its first verified success."""

    def run(self, problem: Problem) -> SearchResult | Tensor:
        """The attacked images. They are projected and judged afterwards, so a plain tensor will do."""
        raise NotImplementedError

    def for_transfer(self) -> Self:
        return (
            self if "stop_early" in self.model_fields_set else self.model_copy(update={"stop_early": False})
        )

    def targets(self, problem: Problem, classes: int) -> Tensor | None:
        if self.target == "least-likely":
            return without(-problem.scores, problem.labels).argmax(dim=1)
        if self.target == "random":
            return (
                problem.labels + 1 + (problem.dice.child("target").uniform() * (classes - 1)).long()
            ) % classes
        return None if self.target is None else torch.full_like(problem.labels, self.target)


ATTACKS = Registry("attack", ClassifierAttack)
