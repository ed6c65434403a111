"""Gradient searches on pairs of an image and a wrong class, and the best that each pair has reached."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.classification.attacks.base import ClassificationProblem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.smoothing import Sharpening, Smoothed, smoothable
from feint.core.randomness import Dice
from feint.core.steps import Momentum, cosine

RIVALS = 9
PAIR_VALUES = 1_000_000  # pairs searched at once hold this many values, or as many as the batch does
MASK_WIDTH = 0.1


@dataclass(frozen=True)
class Kind:
    """A kind of gradient search."""

    steps: int
    start: Literal["clean", "corner", "best", "blocks"] = "corner"
    """`blocks` is the best point so far, with a third of the image drawn afresh."""
    sizes: tuple[float, float] = (2, 0.02)
    """The first and last step, as shares of the budget."""
    widths: tuple[float, float] | None = None
    """The first and last width of the surrogate gradient; without them, the model's own."""
    undetach: bool = False
    finish: int = 0
    """Further small steps in float32, along the model's own gradient."""
    float32: bool = False

    @property
    def cost(self) -> int:
        return self.steps + self.finish

    @property
    def from_best(self) -> bool:
        return self.start in ("best", "blocks")


REFINE = Kind(20, "best", (0.25, 0.005), float32=True)


class Pairs:
    """Each image against its likeliest wrong classes. Tensors are (images, rivals)."""

    def __init__(self, problem: ClassificationProblem) -> None:
        self.problem, self.rivals = problem, problem.rivals(RIVALS)
        self.first = self._margins(problem.scores)
        self.margins = self.first.clone()
        self.rounding = torch.zeros_like(self.first[:, :1])
        """How far low precision moves each image's margins."""
        if problem.engine.rounds and not problem.engine.random:
            fast = self._margins(problem.engine.fast(problem.clean))
            self.rounding = (fast - self.first).abs().amax(dim=1, keepdim=True)
        self.found = SearchResult.at(problem.clean)
        self.found.zero_gradient.fill_(True)
        self.smoothable = smoothable(problem) if problem.log.access != "scores" else set()
        self.masks = sorted(self.smoothable - {"ReLU"})
        self.searches = 0

    def _margins(self, scores: Tensor) -> Tensor:
        goals = (self.problem.objective(rival=rival) for rival in self.rivals.T)
        return torch.stack([goal.loss(scores, self.problem.clean) for goal in goals], dim=1)

    @property
    def progress(self) -> Tensor:
        return (self.margins - self.first).clamp_min(1e-20)

    def gaps(self, doubt: Tensor | float = 1) -> Tensor:
        """The margin still to close, as a multiple of that closed so far, less `doubt` rounding errors."""
        gaps = (-self.margins - doubt * self.rounding).clamp_min(0) / self.progress
        return gaps.masked_fill(self.found.fooled[:, None], torch.inf)

    def search(self, kind: Kind, rows: Tensor, ranks: Tensor, repeats: Tensor | int = 0) -> Tensor:
        """Search these pairs. Returns the margins reached, or NaN where the image had already fallen."""
        clean, self.searches = self.problem.clean, self.searches + 1
        reached, salts = torch.full_like(rows, torch.nan, dtype=torch.float), ranks + RIVALS * repeats
        entries = torch.arange(len(rows), device=rows.device)
        for some in entries.split(max(len(clean), PAIR_VALUES // clean[0].numel())):
            if len(some := some[~self.found.fooled[rows[some]]]):
                result = self._run(kind, rows[some], ranks[some], salts[some])
                reached[some] = result.loss.float()
                if kind.widths and self.masks:  # a surrogate has a slope even where the model is flat
                    result.zero_gradient |= reached[some].isclose(
                        self.first[rows[some], ranks[some]], atol=1e-6
                    )
                self._keep(rows[some], ranks[some], result)
        return reached

    def _run(self, kind: Kind, rows: Tensor, ranks: Tensor, salts: Tensor) -> SearchResult:
        batch = self.problem.take(rows)
        batch.dice = Dice(batch.dice.seeds ^ salts)
        rivals = self.rivals[rows, ranks]
        result = self._descend(kind, batch, rivals, self._start(kind, batch, rows))
        if kind.finish and len(left := (~result.fooled).nonzero()[:, 0]):
            last = replace(REFINE, steps=kind.finish)
            finished = self._descend(last, batch.take(left), rivals[left], result.inputs[left])
            result.merge(left, finished, True)
        return result

    def _start(self, kind: Kind, batch: ClassificationProblem, rows: Tensor) -> Tensor | None:
        if kind.start in ("clean", "best"):
            return self.found.inputs[rows] if kind.from_best else None
        corner = batch.random_start(self.searches, surface=True)
        if kind.start == "corner":
            return corner
        blocks = F.interpolate(batch.dice.child("blocks", self.searches).uniform(1, 4, 4), corner.shape[2:])
        return batch.threat.confine(batch.clean, torch.where(blocks < 1 / 3, corner, self.found.inputs[rows]))

    def _descend(
        self, kind: Kind, batch: ClassificationProblem, rivals: Tensor, start: Tensor | None
    ) -> SearchResult:
        engine = batch.engine.in_float32() if kind.float32 else batch.engine
        first, last = (share * batch.threat.eps for share in kind.sizes)
        rule: Momentum | Sharpening = Momentum(cosine(first, last), 0.6 if kind.start == "corner" else 0.5)
        if kind.widths and self.smoothable:
            surrogate = Smoothed(kind.widths[0], bool(self.masks), kind.undetach and "detach" in self.masks)
            engine, rule = engine.through(surrogate), Sharpening(rule, surrogate, *kind.widths)
        objective = batch.objective("margin", rivals)
        return batch.but(engine=engine).search(objective, rule, steps=kind.steps, start=start)

    def _keep(self, rows: Tensor, ranks: Tensor, result: SearchResult) -> None:
        self.margins.view(-1).scatter_reduce_(0, rows * self.rivals.shape[1] + ranks, result.loss, "amax")
        merit = result.loss.masked_fill(result.fooled, torch.inf)
        order = merit.argsort(stable=True)
        last = torch.full_like(self.found.answer, -1)
        last.scatter_reduce_(0, rows[order], torch.arange(len(rows), device=rows.device), "amax")
        best = order[last[last >= 0]]
        best = best[merit[best] > self.found.loss[rows[best]]]
        self.found.merge(rows[best], result.take(best), True)
        self.found.zero_gradient[rows[~result.zero_gradient]] = False
