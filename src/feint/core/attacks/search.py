"""The one gradient loop."""

import copy
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from feint.core.attacks.objective import NO_ANSWER, UNVERIFIED, Decision, Objective
from feint.core.batches import PerExample, max_abs, overwrite
from feint.core.engine import Engine, Reading
from feint.core.steps import Point, StepRule
from feint.core.threats import Threat

Keep = Literal["strongest", "last", "closest"]
RANDOM_STREAK = 4  # points in a row at which every draw of a random model must fail
DEVICE_LOOKS = 8  # steps between two looks at which searches have run into a cycle, on a GPU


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
    """The unfinished examples, their `rows` in the whole batch, and their `best` points so far."""

    rows: Tensor
    inputs: Tensor
    clean: Tensor
    threat: Threat
    objective: Objective
    rule: StepRule
    streak: Tensor
    best: SearchResult
    merit: Tensor

    def record(self, candidate: Tensor, reading: Reading, keep: Keep, step: int) -> None:
        best, merit = self.best, torch.full_like(reading.loss, step) if keep == "last" else reading.loss
        if keep == "closest":
            merit = torch.where(reading.fooled, -self.threat.size(candidate - self.clean), merit)
        better = torch.where(reading.fooled == best.fooled, merit > self.merit, reading.fooled)
        overwrite(best.inputs, better, candidate)
        best.loss, best.answer = (
            reading.loss.where(better, best.loss),
            reading.answer.where(better, best.answer),
        )
        best.fooled, self.merit = best.fooled | reading.fooled, merit.where(better, self.merit)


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
    found.zero_gradient.fill_(flat := steps > 0)
    rows = torch.arange(len(clean), device=clean.device)
    first, streak = clean if start is None else start, torch.zeros_like(rows)
    active = _Active(
        rows, first, clean, threat, objective, rule, streak, copy.copy(found), found.loss.clone()
    )

    def retire(rows: Tensor, best: SearchResult) -> None:
        if best.inputs is found.inputs:  # none has left before
            vars(found).update(vars(best))
        else:
            found.put(rows, best)

    def finish(some: _Active) -> None:
        candidate, best = some.threat.snap(some.clean, some.inputs), some.best
        if steps and (still := max_abs(candidate - some.clean) == 0).any():  # rounding swallowed every step
            best.zero_gradient |= still & (max_abs(best.inputs - some.clean) == 0) & ~best.fooled
        if not judge_last:
            overwrite(best.inputs, answered := best.answer != NO_ANSWER, candidate)
            best.answer, best.fooled = best.answer.masked_fill(answered, UNVERIFIED), best.fooled & ~answered
        elif keep == "last" and isinstance(objective, Decision) and not engine.random:
            # This is the point to be reported, so it may as well have its float32 verdict now.
            some.record(candidate, engine.judge(candidate, some.objective), keep, steps)
        else:
            reading = engine.probe(candidate, some.objective, differentiate=False, verify=stop_early)
            some.record(candidate, reading, keep, steps)
        retire(some.rows, best)

    # A usual step reads nothing back from the device beyond the engine's own look at the forward pass.
    for step in range(steps):
        candidate, successes = active.threat.snap(active.clean, active.inputs), engine.cost.successes
        reading = engine.probe(candidate, active.objective, verify=stop_early)
        active.record(candidate, reading, keep, step)
        if flat:
            active.best.zero_gradient &= unusable(active.threat.masked(reading.gradient)) & ~reading.fooled
            flat = bool(active.best.zero_gradient.any())
        loss, fooled, gradient = reading.loss, reading.fooled, reading.gradient.nan_to_num_(0, 0, 0)
        if stop_early and (engine.random or engine.cost.successes > successes):
            active.streak = (active.streak + 1) * fooled
            done = active.streak >= (RANDOM_STREAK if engine.random else 1)
            if len(leave := done.nonzero()[:, 0]) == len(done):
                retire(active.rows, active.best)
                break
            if len(leave):
                retire(active.rows[leave], active.best.take(leave))
                # Those about to fall then share batches, which the engine can skip the gradient for.
                order = loss.nan_to_num().masked_fill(done, -torch.inf).argsort(descending=True, stable=True)
                stay = order[: len(done) - len(leave)]
                active, loss, fooled, gradient = active.take(stay), loss[stay], fooled[stay], gradient[stay]
        point = Point(active.inputs, active.clean, active.threat, loss, gradient, fooled, step, steps)
        active.inputs = active.rule.move(point)
        spent = active.rule.spent() if clean.is_cpu or (step + 1) % DEVICE_LOOKS == 0 else None
        if spent is not None and len(leave := spent.nonzero()[:, 0]):
            finish(active.take(leave))
            if len(leave) == len(spent):
                break
            active = active.take((~spent).nonzero()[:, 0])
    else:
        finish(active)
    if verified and not engine.random and (claimed := found.fooled & (found.answer == UNVERIFIED)).any():
        judged = engine.judge(found.inputs[claimed], objective.take(claimed))
        found.fooled[claimed], found.answer[claimed] = judged.fooled, judged.answer
    return found
