"""The one gradient loop."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from feint.core.batches import PerExample, max_abs
from feint.core.engine import UNVERIFIED, Engine
from feint.core.objective import Decision, Objective
from feint.core.steps import Point, StepRule
from feint.core.threat import Threat

Keep = Literal["strongest", "last", "closest"]
RANDOM_STREAK = 4  # points in a row at which every draw of a random model must fail


@dataclass
class Found(PerExample):
    """Each example's best point."""

    inputs: Tensor
    loss: Tensor
    fooled: Tensor
    answer: Tensor
    """The unmodified model's answer at `inputs`. Where it is `UNVERIFIED`, `fooled` is the fast path's view."""
    blind: Tensor
    """True where the gradient was zero or not finite at every step."""

    @classmethod
    def at(cls, inputs: Tensor) -> Self:
        """Points that no model has seen yet."""
        loss = inputs.new_full((len(inputs),), -torch.inf)
        no = torch.zeros_like(loss, dtype=torch.bool)
        return cls(inputs.clone(), loss, no, torch.full_like(loss, UNVERIFIED, dtype=torch.long), no.clone())

    def put(self, rows: Tensor, other: "Found") -> None:
        for name, values in vars(self).items():
            values[rows] = vars(other)[name]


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
) -> Found:
    """Raise `objective` by `steps` moves of `rule`, from `start` (confined already) or from `clean`.

    Each step runs all unfinished examples, so the engine's batches stay full as others leave. A success
    always outranks a failure; beyond that, `keep` prefers the highest loss, the latest point, or the
    success nearest to `clean`. Without `judge_last` the final point is returned unseen, which saves a
    forward pass when the caller is about to run it anyway.
    """
    inputs = clean if start is None else start
    rows = torch.arange(len(clean), device=clean.device)
    found = Found.at(clean)
    found.blind.fill_(steps > 0)
    rank, streak = found.loss.clone(), torch.zeros_like(rows)

    for step in range(steps + 1):
        last = step == steps
        candidate = threat.snap(clean, inputs)
        if last and not judge_last:
            open_rows = ~found.fooled[rows] if stop_early else slice(None)
            found.inputs[rows[open_rows]] = candidate[open_rows]
            break
        if last and isinstance(objective, Decision) and not engine.random:
            loss, fooled, answer, gradient = engine.judge(candidate, objective)
        else:
            loss, fooled, answer, gradient = engine.probe(
                candidate, objective, differentiate=not last, verify=stop_early
            )

        merit = torch.full_like(loss, step) if keep == "last" else loss
        if keep == "closest":
            merit = torch.where(fooled, -threat.size(candidate - clean), loss)
        before = found.fooled[rows]
        better = torch.where(fooled == before, merit > rank[rows], fooled).nonzero()[:, 0]
        improved = rows[better]
        found.inputs[improved] = candidate if len(better) == len(rows) else candidate[better]
        found.loss[improved], found.fooled[improved] = loss[better], fooled[better]
        found.answer[improved], rank[improved] = answer[better], merit[better]
        if last:
            break

        gradient = gradient.nan_to_num_(0, 0, 0)
        if step == 0 or found.blind.any():
            found.blind[rows] &= (max_abs(gradient) == 0) & ~fooled
        point = Point(inputs, clean, threat, loss, gradient, fooled, step, steps)
        streak = (streak + 1) * fooled
        finished = (streak >= (RANDOM_STREAK if engine.random else 1)) & stop_early
        if (spent := rule.spent(point)) is not None:
            finished |= spent
        if finished.any():
            stay = (~finished).nonzero()[:, 0]
            if not len(stay):
                break
            point = point.take(stay)
            rows, streak, objective, rule = rows[stay], streak[stay], objective.take(stay), rule.take(stay)
            clean, threat = point.clean, point.threat
        inputs = rule.move(point)
    return found
