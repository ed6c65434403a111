"""The default attack, which measures on each model where more search can still change a verdict.

An image is attacked towards each of its likeliest wrong classes. A pair's *gap* is the margin still to close,
as a multiple of what the searches have closed so far. What is learnt is shared among the images of a shard.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from feint.classification.attacks.allocation import allocate
from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.label_only import by_labels, gives_labels
from feint.classification.attacks.masking import unmasked
from feint.classification.attacks.min_norm import MinNorm
from feint.classification.attacks.pairs import MASK_WIDTH, REFINE, RIVALS, Kind, Pairs
from feint.classification.attacks.random_search import doubted, narrowing_search, widening_search
from feint.classification.attacks.standard import Square
from feint.classification.attacks.transfer import Bsr
from feint.core.advice import doubtful, sound
from feint.core.attacks.base import SPARSE_NORMS
from feint.core.attacks.placement import plain_patches, tried_places
from feint.core.attacks.problem import Problem, cascade
from feint.core.attacks.queries import Queried
from feint.core.attacks.scripted import scripted_steps
from feint.core.attacks.search import SearchResult
from feint.core.attacks.sparse import suited
from feint.core.attacks.surrogates import users_layers, with_bpda
from feint.core.engine import RANDOM_DRAWS
from feint.core.parts import Number
from feint.core.steps import Momentum, cosine
from feint.core.threats.patch import Patch

_SCREEN = Kind(2, "clean", (1, 0.2))
_SHORT = Kind(9, widths=(0.3, 0.1))
_KINDS = (
    REFINE,
    Kind(20),
    Kind(40, sizes=(0.5, 0.02), widths=(0.5, 0.02), finish=10),
    Kind(40, "blocks", (1, 0.01), widths=(0.2, 0.005), finish=10),
)
_SPARSE_KINDS = {
    "l1": (Kind(40, widths=(1, 0.05)), Kind(40, "blocks", widths=(0.5, 0.02))),
    "l0": (Kind(30, widths=(1, 0.1)),),
}
_THROUGH_MASKS = Kind(100, widths=(MASK_WIDTH, MASK_WIDTH), undetach=True)
_ESTIMATED = Kind(20, "best", (1, 0.2))  # each step costs hundreds of passes
_PATCH = Kind(80, "clean", widths=(0.3, 0.1))
_PLACES, _BEST_PLACES = 6, 3
_PLAIN_PATCHES = {False: 400, True: 2000}  # passes, by whether the image is small
_SMALL_IMAGE = 64 * 64  # its passes are cheap, and a patch of a few pixels has many places that differ
_SINGLE_DRAW_STEPS = (6, 12)
_DRAWS, _CLEAR = 5, 5  # a mean margin of this many deviations, over this many draws, is a success
_FULL_SEARCH = 5000
_MASKED_SHARE = 0.15  # of the survivors: where random search wins on more, the model masks its gradient


def _nearest(pairs: Pairs, kind: Kind, rivals: int, gap: float = torch.inf) -> None:
    """Search each survivor's nearest pairs, the nearest of every image first."""
    gaps, order = (each[:, :rivals] for each in pairs.gaps().sort(dim=1, stable=True))
    places, rows = (gaps <= gap).T.nonzero().T
    pairs.search(kind, rows, order[rows, places])


def _from_outside(pairs: Pairs) -> None:
    """The pixels that matter most often show only under a larger budget, which is then shrunk."""
    if not len(rows := (~pairs.found.fooled).nonzero()[:, 0]):
        return
    some = pairs.problem.take(rows)
    free = some.but(threat=replace(some.threat.unbounded(some.clean), quantize=False))
    inputs = some.threat.project(some.clean, MinNorm(rivals=3).sparse_search(free).inputs)
    pairs.add(rows, inputs)


def _single_draws(problem: ClassificationProblem) -> SearchResult:
    """On a random model, let momentum do the averaging. A success must be clear of the draws' spread."""
    engine, eps = problem.engine.drawing(1), problem.threat.eps
    found = SearchResult.at(problem.clean)
    found.zero_gradient.fill_(True)
    for steps in _SINGLE_DRAW_STEPS:
        if not len(rows := (~found.fooled).nonzero()[:, 0]):
            break
        some, rule = problem.take(rows), suited(Momentum(cosine(eps, eps / 3), 0.8), problem.threat)
        options = {"start": found.inputs[rows], "stop_early": False, "judge_last": False}
        result = some.but(engine=engine).search(some.objective("ce"), rule, steps=steps, **options)
        draws = (engine.probe(result.inputs, some.objective(), differentiate=False) for _ in range(_DRAWS))
        spread, result.loss = torch.std_mean(torch.stack([each.loss for each in draws]), dim=0)
        result.fooled = result.loss > _CLEAR * spread
        found.merge(rows, result, True)
    return found


@ATTACKS.add
class Auto(Queried, ClassifierAttack):
    """Tries several kinds of search, keeps to those that break images, and sees through masked gradients."""

    further_norms = SPARSE_NORMS

    effort: Number = Field(1, gt=0, le=1000)
    """Scales the work that one more broken image is worth."""
    transfer: bool = False
    """Make examples that are meant for other models. A transfer study sets it."""

    @property
    def starts_at_clean(self) -> bool:  # type: ignore[override]
        return not (self.transfer or self.queries)

    def for_other_models(self) -> Self:
        return self.for_transfer().model_copy(
            update={"transfer": self.transfer or not ({"transfer", "queries"} & self.model_fields_set)}
        )

    @property
    def expected_steps(self) -> tuple[float, float]:
        return 1, 150 * self.effort**0.5  # measured: 100 to 250

    def run(self, problem: ClassificationProblem) -> SearchResult:
        if self.queries:
            return self._asking(problem)
        usable = unmasked(problem)
        if isinstance(problem.threat, Patch):
            return self._patches(usable, problem.threat)
        transfers = self.transfer and problem.threat.norm in self.norms and usable.log.access != "scores"
        quick = usable.engine.random and self.stop_early and usable.log.access != "scores"
        first = [self._for_others] * transfers + [_single_draws] * quick
        found = cascade(usable, [*first, self._first_pass, self._survivors])
        if users_layers(problem) and len(rows := (~found.fooled).nonzero()[:, 0]):
            # The user's surrogate may be worse than the one that would have been found without it.
            rest = problem.take(rows)
            if other := with_bpda(rest, None) if problem.engine.fault else rest:
                self._gradients(pairs := Pairs(other), self.effort)
                found.merge(rows, pairs.found, False)
        return found

    def _asking(self, problem: ClassificationProblem) -> SearchResult:
        if not gives_labels(problem.scores):
            return self.by_scores(problem)
        problem.log.access = "labels"
        return by_labels(problem, self.allowance(problem))

    def _for_others(self, problem: ClassificationProblem) -> SearchResult:
        found = Bsr(steps=16, copies=16, smooth=problem.clean.shape[2:].numel() > _SMALL_IMAGE).run(problem)
        _, found.fooled, found.answer, _ = problem.engine.judge(found.inputs, problem.objective())
        return found

    def _patches(self, problem: ClassificationProblem, threat: Patch) -> SearchResult:
        """Many places briefly, the usual searches at the best few, and plain colours everywhere."""
        small = problem.clean.shape[2:].numel() <= _SMALL_IMAGE
        found, squares = tried_places(problem, round(_PLACES * (4 if small else 1) * self.effort**0.5) or 1)
        best = squares[: math.ceil(_BEST_PLACES * self.effort**0.5)]

        def search_at(square: Tensor, stage: Callable[[ClassificationProblem], SearchResult]) -> None:
            if len(rows := (~found.fooled).nonzero()[:, 0]):
                later = stage(problem.placed(threat.at(square)).take(rows))
                found.merge(rows, later, later.loss > found.loss[rows])

        for square in best:
            search_at(square, self._one_patch)
        if len(rows := (~found.fooled).nonzero()[:, 0]):
            most = _PLAIN_PATCHES[small] * self.effort**0.5 / (RANDOM_DRAWS if problem.engine.random else 1)
            plain, places = plain_patches(problem.take(rows), math.ceil(most))
            found.merge(rows, plain, plain.loss > found.loss[rows])
            search_at(best[0].index_put((rows,), places), self._one_patch)
        search_at(best[0], self._survivors)
        problem.log.chances.clear()  # they are for one place only
        return found

    def _one_patch(self, problem: ClassificationProblem) -> SearchResult:
        pairs = Pairs(problem)
        _nearest(pairs, _SCREEN, 3)
        _nearest(pairs, _PATCH, 1)
        return pairs.found

    def _first_pass(self, problem: ClassificationProblem) -> SearchResult:
        """Enough for most images on an undefended model. For transfer it goes on past the boundary."""
        eps, steps = problem.threat.eps, 5 if self.stop_early else 20
        rule = suited(Momentum(cosine(eps / 2, eps / 5), 0.5 if self.stop_early else 1), problem.threat)
        return problem.search(problem.objective("ce"), rule, steps=steps, stop_early=self.stop_early)

    def _gradients(self, pairs: Pairs, effort: float) -> Tensor:
        """Run the gradient searches. Returns where the gradient at the clean image gained nothing at all."""
        _nearest(pairs, _SCREEN, RIVALS)
        misled = (pairs.margins - pairs.first <= pairs.rounding).all(dim=1)
        _nearest(pairs, _SHORT, 1)
        if (norm := pairs.problem.threat.norm) in _SPARSE_KINDS:
            _from_outside(pairs)
        else:
            _nearest(pairs, _SHORT, 3, gap=effort**0.5)
        kinds = list(_SPARSE_KINDS.get(norm, _KINDS))
        if pairs.masks:
            pairs.problem.log.notes.append(
                sound(
                    f"The network has steps that hide gradients ({', '.join(pairs.masks)}). "
                    "The attack also searched with a surrogate gradient for them."
                )
            )
            _nearest(pairs, replace(_THROUGH_MASKS, steps=20, widths=(0.5, MASK_WIDTH)), RIVALS)
            _nearest(pairs, _THROUGH_MASKS, 2, gap=effort**0.5)
            kinds.append(_THROUGH_MASKS)
        chances = allocate(pairs, kinds, effort)
        pairs.problem.log.chances.update(
            zip(pairs.problem.dice.seeds.tolist(), chances.tolist(), strict=True)
        )
        return misled

    def _survivors(self, problem: ClassificationProblem) -> SearchResult:
        draws = RANDOM_DRAWS if problem.engine.random else 1
        search = Square(queries=max(round(_FULL_SEARCH * self.effort**0.5 / draws), 1)).run
        pairs = Pairs(problem)
        found = pairs.found
        if problem.log.access == "scores":
            _nearest(pairs, replace(_ESTIMATED, steps=max(round(_ESTIMATED.steps * self.effort**0.5), 1)), 1)
            return cascade(problem, [lambda _: found, search], same_loss=True)
        misled = self._gradients(pairs, self.effort)
        misled[doubted(pairs)] = True
        widening_search(pairs, self.effort)
        if len(rows := (misled & ~found.fooled).nonzero()[:, 0]):
            retried = self._repaired(problem.take(rows), search, int((~found.fooled).sum()))
            found.merge(rows, retried, retried.loss > found.loss[rows])
        if steps := scripted_steps(problem):
            problem.log.access = "scores"
            problem.log.notes.append(
                doubtful(
                    f"The TorchScript model has steps that hide gradients ({', '.join(steps)}), and no "
                    "surrogate can reach them. The attack added a random search, which is weaker.",
                    "evaluate the unscripted model",
                )
            )
            return cascade(problem, [lambda _: found, search], same_loss=True)
        return found

    def _repaired(
        self, problem: ClassificationProblem, search: Callable[[Problem], SearchResult], survivors: int
    ) -> SearchResult:
        """Search again, with the best surrogate, those of the `survivors` whose gradient misled."""
        pairs = Pairs(unmasked(problem, doubted=True))
        self._gradients(pairs, 2 * self.effort)
        found, rows = pairs.found, doubted(pairs)
        if 0 < len(rows) < _MASKED_SHARE * survivors:  # any robust model has some images on a plateau
            narrowing_search(pairs, rows, self.effort)
            rows = rows[found.zero_gradient[rows] & ~found.fooled[rows]]
        if len(rows):
            problem.log.notes.append(
                doubtful(
                    "On some images random search did better than the gradient, which may be misleading.",
                    "give auto:effort=4 or more, until it stops falling",
                )
            )
            searched = search(problem.take(rows))
            found.merge(rows, searched, searched.loss > found.loss[rows])
        return found
