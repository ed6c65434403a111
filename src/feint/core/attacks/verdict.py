"""The rules of a verdict. Nothing that an attack claims is taken on trust.

An example is *broken* when a point inside the threat fails on the unmodified model in float32, *standing*
when a search that was seen to work found nothing, and otherwise *unknown*. Unknown is never robust.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.objective import NO_ANSWER, UNVERIFIED
from feint.core.attacks.problem import Problem
from feint.core.attacks.search import SearchResult, unusable
from feint.core.attacks.transform import Transform
from feint.core.batches import spread
from feint.core.errors import InputError
from feint.core.threats import Threat

MOST_UNKNOWN = 0.01
NAN = "the model or the attack gave NaN or infinity"
NO_GRADIENT = "no usable gradient or scores: they were flat or NaN, or no step changed the input"


@dataclass
class Verdict:
    inputs: Tensor
    answers: Tensor
    """(B, passes): one pass, or 20 for a random model."""
    zero_gradient: Tensor
    outputs: list[Any]
    """The output of each pass; empty if the search had verified some answers already."""

    def unknown(self, broken: Iterable[bool]) -> list[str | None]:
        """Why nothing can be said of each example, or None."""
        flags = (self.answers == NO_ANSWER).any(dim=1).tolist(), self.zero_gradient.tolist(), broken
        return [why_unknown(*each) for each in zip(*flags, strict=True)]


def why_unknown(nan: bool, zero_gradient: bool, broken: bool) -> str | None:
    return NAN if nan else NO_GRADIENT if zero_gradient and not broken else None


def constrain(threat: Threat, clean: Tensor, output: SearchResult | Tensor) -> SearchResult:
    """Hold what an attack returned to its threat."""
    inputs = output.inputs if isinstance(output, SearchResult) else output
    if not isinstance(inputs, Tensor) or inputs.shape != clean.shape:
        given = tuple(inputs.shape) if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
        raise InputError(f"the attack must return pixels shaped {tuple(clean.shape)}, not {given}")
    inputs = inputs.detach().to(clean)
    found = output if isinstance(output, SearchResult) else SearchResult.at(inputs)
    stray = (found.answer == UNVERIFIED) | (found.answer == NO_ANSWER)
    if not stray.all():  # projecting again would move a verified point by a rounding error
        stray = ~threat.permits(clean, inputs)
    if not (finite := inputs.flatten(1).sum(dim=1).isfinite()).all():
        inputs = inputs.where(spread(finite, inputs), clean)
    if stray.any():
        inside = threat.project(clean, inputs)
        inputs = inside if stray.all() else inside.where(spread(stray, inputs), inputs)
    found.inputs = inputs
    found.answer.masked_fill_(stray & (found.answer != NO_ANSWER), UNVERIFIED).masked_fill_(
        ~finite, NO_ANSWER
    )
    return found


def attempt(attack: Attack, problem: Problem) -> SearchResult:
    """Run an attack, and hold its output to the threat."""
    engine, backward = problem.engine, problem.engine.cost.backward
    if isinstance(attack, Transform):
        return constrain(attack.bound(problem.threat), problem.clean, attack.run(problem))
    if attack.built_in:
        return constrain(problem.threat, problem.clean, attack.run(problem))
    # A user's attack may write over what it is given, or over points that the search has verified.
    output = attack.run(problem.copied())
    found = constrain(problem.threat, problem.clean, output)
    found.answer.clamp_max_(UNVERIFIED)
    if isinstance(output, Tensor) and engine.cost.backward > backward:
        readings = (engine.probe(point, problem.objective()) for point in (problem.clean, found.inputs))
        at_start, at_end = (unusable(problem.threat.masked(each.gradient)) for each in readings)
        found.zero_gradient = at_start & at_end
    return found


def judge(problem: Problem, found: SearchResult, *, reuse: bool = False) -> Verdict:
    """The unmodified model's answers at constrained points. `reuse` spares those that the search verified."""
    if reuse and not problem.engine.random:
        if (unseen := found.answer == UNVERIFIED).any():
            found.answer[unseen] = problem.answer(problem.engine.exact(found.inputs[unseen]))
        return Verdict(found.inputs, found.answer[:, None], found.zero_gradient, [])
    outputs = problem.passes(found.inputs)
    answers = torch.stack([problem.answer(output) for output in outputs], dim=1)
    answers[found.answer == NO_ANSWER] = NO_ANSWER
    return Verdict(found.inputs, answers, found.zero_gradient, outputs)


def require_answers(answers: Tensor, names: Iterable[object]) -> None:
    """Refuse a model that gives no finite answer for a clean example. `answers` is (B, passes)."""
    for name, missing in zip(names, (answers == NO_ANSWER).any(dim=1).tolist(), strict=True):
        if missing:
            raise no_clean_answer(name)


def no_clean_answer(name: object) -> InputError:
    return InputError(
        f"the model gives NaN or infinity for the clean example {name}; check its weights and preprocessing"
    )


def too_many(unknown: int, total: int) -> bool:
    return unknown > MOST_UNKNOWN * total


def unknown_summary(reasons: Iterable[str | None], total: int, what: str = "examples") -> str:
    """How many are unknown and why; empty if none is."""
    counts = Counter(filter(None, reasons))
    return "; ".join(f"{count:,} of {total:,} {what} are unknown ({why})" for why, count in counts.items())
