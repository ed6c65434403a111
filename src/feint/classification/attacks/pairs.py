"""Gradient searches on pairs of an image and a wrong class, and the best that each pair has reached."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.classification.attacks.base import ClassificationProblem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.smoothing import DETACH, OWN_BACKWARD, Sharpening, Smoothed, smoothable
from feint.core.attacks.sparse import SparseAutoStep, suited
from feint.core.attacks.square import random_search
from feint.core.engine import RANDOM_DRAWS
from feint.core.randomness import derive_seed
from feint.core.steps import Momentum, constant, cosine

RIVALS = 9
PAIR_VALUES = 1_000_000  # pairs searched at once hold this many values, or as many as the batch does
MASK_WIDTH = 0.1
QUERIES = 90  # of random search between two gradient searches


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
        self._detaches = not self.smoothable.isdisjoint((DETACH, OWN_BACKWARD))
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
        self.searches += 1
        reached, salts = torch.full_like(rows, torch.nan, dtype=torch.float), ranks + RIVALS * repeats
        entries = torch.arange(len(rows), device=rows.device)
        for some in entries.split(self._most):
            if len(some := some[~self.found.fooled[rows[some]]]):
                result = self._run(kind, rows[some], ranks[some], salts[some])
                reached[some] = result.loss.float()
                if kind.widths and self.masks:  # a surrogate has a slope even where the model is flat
                    result.zero_gradient |= reached[some].isclose(
                        self.first[rows[some], ranks[some]], atol=1e-6
                    )
                self._keep(rows[some], ranks[some], result)
        return reached

    def alternate(
        self, rows: Tensor, sides: Sequence[tuple[float, float]], *, from_best: bool, repeats: int = 1
    ) -> Tensor:
        """Random search and gradient steps in turn, against any wrong class. Returns the margins reached.

        Random search crosses the plateaus that stop a gradient; the gradient then climbs much faster.
        `sides` holds each turn's first and last square, as shares of the image's side.
        """
        self.searches += 1
        reached = torch.full_like(self.found.loss, -torch.inf)
        salts = torch.arange(repeats, device=rows.device).repeat_interleave(len(rows))
        for some, salt in zip(
            *(each.split(self._most) for each in (rows.repeat(repeats), salts)), strict=True
        ):
            batch = self.problem.take(some)
            batch.dice = batch.dice.salted(salt)
            result = self._alternated(batch, sides, self.found.inputs[some] if from_best else None)
            reached.scatter_reduce_(0, some, result.loss, "amax")
            self._keep_for_leader(some, result)
        return reached[rows]

    def add(self, rows: Tensor, inputs: Tensor) -> None:
        """Take in permitted points that were found in another way."""
        some = self.problem.take(rows)
        self._keep_for_leader(
            rows, some.search(some.objective(), Momentum(constant(0)), steps=0, start=inputs)
        )

    def _keep_for_leader(self, rows: Tensor, result: SearchResult) -> None:
        leading = self.problem.engine.fast(result.inputs).gather(1, self.rivals[rows]).argmax(dim=1)
        result.zero_gradient.fill_(True)  # it says nothing of the gradient alone
        self._keep(rows, leading, result)

    def _alternated(
        self, batch: ClassificationProblem, sides: Sequence[tuple[float, float]], start: Tensor | None
    ) -> SearchResult:
        whole, queries = (
            batch.clean[0, 0].numel() ** 0.5,
            QUERIES // (RANDOM_DRAWS if batch.engine.random else 1),
        )
        found = SearchResult.at(batch.clean)
        for turn, (first, last) in enumerate(sides):
            if not len(left := (~found.fooled).nonzero()[:, 0]):
                break
            rest = batch.take(left).but(seed=derive_seed(batch.seed, self.searches, turn))
            rest.dice = rest.dice.child(self.searches, turn)
            lengths = [whole * first * (last / first) ** (query / queries) for query in range(queries)]
            result = random_search(rest, lengths, found.inputs[left] if turn else start, opposing=True)
            climbed = self._descend(replace(REFINE, steps=10), rest, None, result.inputs)
            result.merge(torch.arange(len(left), device=left.device), climbed, climbed.loss > result.loss)
            found.put(left, result)
        return found

    @property
    def _most(self) -> int:
        return max(len(self.problem.clean), PAIR_VALUES // self.problem.clean[0].numel())

    def _run(self, kind: Kind, rows: Tensor, ranks: Tensor, salts: Tensor) -> SearchResult:
        batch = self.problem.take(rows)
        batch.dice = batch.dice.salted(salts)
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
        self, kind: Kind, batch: ClassificationProblem, rivals: Tensor | None, start: Tensor | None
    ) -> SearchResult:
        engine = batch.engine.unrounded() if kind.float32 else batch.engine
        first, last = (share * batch.threat.eps for share in kind.sizes)
        rule = suited(Momentum(cosine(first, last), 0.6 if kind.start == "corner" else 0.5), batch.threat)
        if batch.threat.norm == "l1" and kind.start == "blocks":
            rule = SparseAutoStep()
        if kind.widths and self.smoothable:
            surrogate = Smoothed(kind.widths[0], bool(self.masks), kind.undetach and self._detaches)
            engine, rule = surrogate.on(engine), Sharpening(rule, surrogate, *kind.widths)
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
