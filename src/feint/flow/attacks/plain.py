"""The classic attacks, which hold nothing still."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.core.attacks.objective import Objective
from feint.core.parts import Number
from feint.core.steps import Steepest, constant
from feint.flow.attacks.base import ATTACKS, NUDGE, FlowAttack, LeftOut, Problem
from feint.flow.fields import length, mean_over


@dataclass
class EndPointError(Objective):
    """The mean distance from the flow `aim` within `mask`: to be raised, or with `approach` lowered."""

    aim: Tensor
    mask: Tensor
    approach: bool = False
    by_cosine: bool = False

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        error = length(output - self.aim + NUDGE)
        if self.by_cosine:
            alike = torch.cosine_similarity(output.detach().softmax(dim=1), self.aim.softmax(dim=1))
            error = error * (1 - alike if self.approach else alike)
        return mean_over(-error if self.approach else error, self.mask)


@ATTACKS.add
class Clean(FlowAttack):
    """No attack: the clean figures alone."""

    name = "none"

    def run(self, problem: Problem) -> Tensor:
        return problem.clean


@ATTACKS.add
class Noise(FlowAttack):
    """Random changes that use the whole budget: what any real attack must beat."""

    def run(self, problem: Problem) -> Tensor:
        return problem.threat.sample(problem.clean, problem.dice.child("noise"), surface=True)


class _Gradient(FlowAttack):
    by_cosine: ClassVar[bool] = False

    towards: Literal["zero", "negated"] | None = None
    """A flow to approach: none at all, or the clean flow reversed."""
    away_from: Literal["clean", "truth"] = "clean"
    """Without `towards`, the flow to get away from: the model's clean one, or the ground truth."""

    def objective(self, problem: Problem) -> EndPointError:
        mask, truth = problem.target, problem.pair.truth
        if self.towards == "zero":
            aim = problem.clean.new_zeros((1, 2, *problem.pair.size))
        elif self.towards == "negated":
            aim = -problem.reference()
        elif self.away_from == "clean":
            aim = problem.reference()
        elif truth is not None and (mask := mask & truth.isfinite().all(dim=1)).any():
            aim = truth.nan_to_num(0)
        else:
            raise LeftOut("they have no ground truth to get away from")
        return EndPointError(aim, mask, self.towards is not None, self.by_cosine)


@ATTACKS.add
class Fgsm(_Gradient):
    """One step of the whole budget (Goodfellow et al. 2015, arXiv:1412.6572)."""

    def run(self, problem: Problem) -> Tensor:
        # Under mean L1 the projection shares the budget among the values that have a gradient.
        size = 1 if problem.threat.norm == "mean-l1" else problem.threat.eps
        return problem.search(self.objective(problem), Steepest(constant(size)), steps=1).inputs


@ATTACKS.add
class Pgd(_Gradient):
    """Small steps from a random start (Madry et al. 2018, arXiv:1706.06083)."""

    steps: PositiveInt = 10
    step: Number | None = Field(None, gt=0)
    """The size of a step; by default a quarter of the budget, or more if there are under 10 steps."""
    random_start: bool = True

    def run(self, problem: Problem) -> Tensor:
        rule = Steepest(constant(self.step or problem.whole_step * max(0.25, 2.5 / self.steps)))
        start = (
            problem.threat.sample(problem.clean, problem.dice.child("start")) if self.random_start else None
        )
        return problem.search(self.objective(problem), rule, steps=self.steps, start=start).inputs


@ATTACKS.add
class Cospgd(Pgd):
    """PGD that favours the pixels on which it has yet to succeed (Agnihotri, Jung and Keuper's CosPGD)."""

    by_cosine = True
