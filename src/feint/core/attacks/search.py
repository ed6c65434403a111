"""The one gradient loop."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from feint.core.attacks.objective import NO_ANSWER, UNVERIFIED, Decision, Objective
from feint.core.batches import PerExample, max_abs
from feint.core.engine import Engine, Reading
from feint.core.steps import Point, StepRule
from feint.core.threats import Threat

Keep = Literal["strongest", "last", "closest"]
RANDOM_STREAK = 4  # points in a row at which every draw of a random model must fail


@dataclass
class SearchResult(PerExample):
    """Each example's best point."""

    inputs: Tensor
    loss: Tensor
    fooled: Tensor
    answer: Tensor
    """The unmodified model's answer at `inputs`. Where it is `UNVERIFIED`, so is `fooled`."""
    zero_gradient: Tensor
    """True where the search could not work: no step had a usable gradient, or none changed the input."""

    @classmethod
    def at(cls, inputs: Tensor) -> Self:
        """Points that no model has seen yet."""
        loss = inputs.new_full((len(inputs),), -torch.inf)
        no = torch.zeros_like(loss, dtype=torch.bool)
        return cls(inputs.clone(), loss, no, torch.full_like(loss, UNVERIFIED, dtype=torch.long), no.clone())

    def put(self, rows: Tensor, other: "SearchResult") -> None:
        for name, values in vars(self).items():
            values[rows] = vars(other)[name]

    def merge(self, rows: Tensor, other: "SearchResult", preferred: Tensor | bool) -> None:
        """Take in a further search on some examples: its successes, and its points where `preferred`."""
        zero_gradient, kept = self.zero_gradient[rows] & other.zero_gradient, other.fooled | preferred
        self.put(rows[kept], other.take(kept))
        self.zero_gradient[rows] = zero_gradient


@dataclass
class _Active(PerExample):
    """The unfinished examples, and their `rows` in the whole batch."""

    rows: Tensor
    inputs: Tensor
    clean: Tensor
    threat: Threat
    objective: Objective
    rule: StepRule
    streak: Tensor


def unusable(gradient: Tensor) -> Tensor:
    """Where a gradient is all zero, or anywhere not finite, (B,)."""
    largest = max_abs(gradient)
    return ~((largest > 0) & (largest < torch.inf))


def search(
    engine: Engine,
    clean: Tensor,
    threat: Threat,
    objective: Objective,
    rule: StepRule,
    *,
    steps: int,
    start: Tensor | None = None,
    keep: Keep = "strongest",
    stop_early: bool = True,
    judge_last: bool = True,
    verified: bool = True,
) -> SearchResult:
    """Raise `objective` by `steps` moves of `rule`, from `start` (confined already) or from `clean`.

    Each step runs all unfinished examples, so the engine's batches stay full as others leave. A success
    always outranks a failure; beyond that, `keep` prefers the highest loss, the latest point, or the
    success nearest to `clean`. Successes are verified, unless a caller that only ranks them or verifies
    them later says otherwise. Without `judge_last` the final point is returned unseen, which saves a forward
    pass when the caller is about to run it anyway.
    """
    found = SearchResult.at(clean)
    found.zero_gradient.fill_(steps > 0)
    rank = found.loss.clone()
    rows = torch.arange(len(clean), device=clean.device)
    active = _Active(
        rows, clean if start is None else start, clean, threat, objective, rule, torch.zeros_like(rows)
    )

    def record(some: _Active, candidate: Tensor, reading: Reading, step: int) -> None:
        merit = torch.full_like(reading.loss, step) if keep == "last" else reading.loss
        if keep == "closest":
            merit = torch.where(reading.fooled, -threat.size(candidate - some.clean), merit)
        level = reading.fooled == found.fooled[some.rows]
        better = torch.where(level, merit > rank[some.rows], reading.fooled).nonzero()[:, 0]
        improved = some.rows[better]
        found.inputs[improved] = candidate if len(better) == len(candidate) else candidate[better]
        found.loss[improved], found.fooled[improved] = reading.loss[better], reading.fooled[better]
        found.answer[improved], rank[improved] = reading.answer[better], merit[better]

    def finish(some: _Active) -> None:
        candidate = some.threat.snap(some.clean, some.inputs)
        if steps and (still := max_abs(candidate - some.clean) == 0).any():  # rounding swallowed every step
            still &= max_abs(found.inputs[some.rows] - some.clean) == 0
            found.zero_gradient[some.rows] |= still & ~found.fooled[some.rows]
        if not judge_last:
            answered = found.answer[some.rows] != NO_ANSWER
            rows = some.rows[answered]
            found.inputs[rows] = candidate if answered.all() else candidate[answered]
            found.answer[rows], found.fooled[rows] = UNVERIFIED, False
        elif keep == "last" and isinstance(objective, Decision) and not engine.random:
            # This is the point to be reported, so it may as well have its float32 verdict now.
            record(some, candidate, engine.judge(candidate, some.objective), steps)
        else:
            record(
                some,
                candidate,
                engine.probe(candidate, some.objective, differentiate=False, verify=stop_early),
                steps,
            )

    for step in range(steps):
        candidate = active.threat.snap(active.clean, active.inputs)
        reading = engine.probe(candidate, active.objective, verify=stop_early)
        record(active, candidate, reading, step)
        if step == 0 or found.zero_gradient.any():
            found.zero_gradient[active.rows] &= (
                unusable(active.threat.masked(reading.gradient)) & ~reading.fooled
            )
        loss, fooled, gradient = reading.loss, reading.fooled, reading.gradient.nan_to_num_(0, 0, 0)
        if stop_early:
            active.streak = (active.streak + 1) * fooled
            stay = (active.streak < (RANDOM_STREAK if engine.random else 1)).nonzero()[:, 0]
            if not len(stay):
                break
            if len(stay) < len(fooled):
                # Those about to fall then share batches, which the engine can skip the gradient for.
                stay = stay[loss[stay].argsort(descending=True, stable=True)]
                active, loss, fooled, gradient = active.take(stay), loss[stay], fooled[stay], gradient[stay]
        point = Point(active.inputs, active.clean, active.threat, loss, gradient, fooled, step, steps)
        active.inputs = active.rule.move(point)
        if (spent := active.rule.spent()) is not None and spent.any():
            finish(active.take(spent))
            if spent.all():
                break
            active = active.take(~spent)
    else:
        finish(active)
    if verified and not engine.random and (claimed := found.fooled & (found.answer == UNVERIFIED)).any():
        judged = engine.judge(found.inputs[claimed], objective.take(claimed))
        found.fooled[claimed], found.answer[claimed] = judged.fooled, judged.answer
    return found
