"""The published attacks on segmenters."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveInt
from torch import Tensor

from feint.core.attacks import standard, trained, transfer
from feint.core.attacks.problem import cascade
from feint.core.attacks.search import SearchResult
from feint.core.steps import AutoStep, StepRule
from feint.segmentation.attacks import objectives
from feint.segmentation.attacks.base import ATTACKS, Paced, SegmentationProblem, SegmenterAttack
from feint.segmentation.attacks.objectives import PixelLoss, Pixels

_RADII = ((2, 0.3), (1.5, 0.3), (1, 0.4))  # as multiples of the budget, each with its share of the steps


@ATTACKS.add
class Clean(standard.Clean, SegmenterAttack):
    name = "none"


@ATTACKS.add
class Noise(standard.Noise, SegmenterAttack):
    pass


class _Gradient(standard.GradientAttack, SegmenterAttack):
    steering: ClassVar[Any] = staticmethod(objectives.cross_entropy)

    def search(self, problem: Any, rule: StepRule, steps: int, **options: Any) -> SearchResult:
        objective = problem.objective(type(self).steering)
        return problem.search(objective, Paced(rule, objective), steps=steps, **self.search_options | options)


@ATTACKS.add
class Fgsm(standard.Fgsm, _Gradient):
    pass


@ATTACKS.add
class Ifgsm(standard.Ifgsm, _Gradient):
    pass


@ATTACKS.add
class Pgd(standard.Pgd, _Gradient):
    pass


@ATTACKS.add
class Mim(standard.Mim, _Gradient):
    pass


@ATTACKS.add
class Apgd(standard.Apgd, _Gradient):
    def ascend(self, problem: SegmentationProblem) -> SearchResult:
        return self.search(problem, self.rule(problem), self.steps, start=problem.random_start())


@ATTACKS.add
class Segpgd(Pgd):
    """PGD that starts on the pixels that are still right (Gu et al. 2022, arXiv:2207.12391)."""

    steering = staticmethod(objectives.segpgd)


@ATTACKS.add
class Cospgd(Pgd):
    """PGD that weighs each pixel by its likeness to the label (Agnihotri et al. 2024, arXiv:2302.02213)."""

    steering = staticmethod(objectives.cospgd)


@ATTACKS.add
class Sea(SegmenterAttack):
    """The worst of three APGD runs with shrinking budgets (Croce et al. 2024, arXiv:2306.12941)."""

    steps: PositiveInt = 300
    """For each of the three losses."""

    @property
    def gradient_steps(self) -> int:
        return 3 * self.steps

    def run(self, problem: SegmentationProblem) -> SearchResult:
        weights = 1 / problem.frequencies[0].clamp_min(1e-6)

        def balanced(at: Pixels) -> Tensor:
            return objectives.masked(at) * weights[at.labels]

        losses: list[PixelLoss] = [balanced, objectives.masked, objectives.jensen_shannon]
        runs = (lambda rest, steering=each: self._run(rest, steering) for each in losses)
        return cascade(problem, runs, same_loss=True)

    def _run(self, problem: SegmentationProblem, steering: PixelLoss) -> SearchResult:
        found = None
        for factor, share in _RADII:
            threat = replace(problem.threat, eps=min(factor * problem.threat.eps, problem.threat.largest))
            wider, objective = problem.but(threat=threat), problem.objective(steering)
            start = wider.random_start() if found is None else threat.confine(problem.clean, found.inputs)
            steps = max(round(share * self.steps), 1)
            found = wider.search(objective, Paced(AutoStep(), objective), steps=steps, start=start)
        assert found is not None
        return found


@ATTACKS.add
class Dim(transfer.Dim, _Gradient):
    pass


@ATTACKS.add
class TrainedPatch(trained.TrainedPatch, SegmenterAttack):
    name = "patch"


@ATTACKS.add
class Universal(trained.Universal, SegmenterAttack):
    pass
