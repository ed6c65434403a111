"""The default attack, which measures on each model where more search can still change a verdict.

An image is attacked towards each of its likeliest wrong classes. A pair's *gap* is the margin still to close,
as a multiple of what the searches have closed so far. What is learnt is shared among the images of a shard.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from feint.classification.attacks.allocation import allocate
from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.masking import unmasked
from feint.classification.attacks.pairs import MASK_WIDTH, REFINE, RIVALS, Kind, Pairs
from feint.classification.attacks.random_search import doubted, narrowing_search, widening_search
from feint.classification.attacks.standard import Square
from feint.core.attacks.problem import Problem, cascade
from feint.core.attacks.scripted import scripted_steps
from feint.core.attacks.search import SearchResult
from feint.core.attacks.surrogates import users_layers, with_bpda
from feint.core.engine import RANDOM_DRAWS
from feint.core.parts import Number
from feint.core.steps import Momentum, cosine

_SCREEN = Kind(2, "clean", (1, 0.2))
_SHORT = Kind(9, widths=(0.3, 0.1))
_KINDS = (
    REFINE,
    Kind(20),
    Kind(40, sizes=(0.5, 0.02), widths=(0.5, 0.02), finish=10),
    Kind(40, "blocks", (1, 0.01), widths=(0.2, 0.005), finish=10),
)
_THROUGH_MASKS = Kind(100, widths=(MASK_WIDTH, MASK_WIDTH), undetach=True)
_ESTIMATED = Kind(20, "best", (1, 0.2))  # each step costs hundreds of passes
_FULL_SEARCH = 5000
_MASKED_SHARE = 0.15  # of the survivors: where random search wins on more, the model masks its gradient


def _nearest(pairs: Pairs, kind: Kind, rivals: int, gap: float = torch.inf) -> None:
    """Search each survivor's nearest pairs, the nearest of every image first."""
    gaps, order = (each[:, :rivals] for each in pairs.gaps().sort(dim=1, stable=True))
    places, rows = (gaps <= gap).T.nonzero().T
    pairs.search(kind, rows, order[rows, places])


@ATTACKS.add
class Auto(ClassifierAttack):
    """Tries several kinds of search, keeps to those that break images, and sees through masked gradients."""

    effort: Number = Field(1, gt=0, le=1000)
    """Scales the work that one more broken image is worth."""

    @property
    def expected_steps(self) -> tuple[float, float]:
        return 1, 150 * self.effort**0.5  # measured: 100 to 250

    def run(self, problem: ClassificationProblem) -> SearchResult:
        found = cascade(unmasked(problem), [self._first_pass, self._survivors])
        if users_layers(problem) and len(rows := (~found.fooled).nonzero()[:, 0]):
            # The user's surrogate may be worse than the one that would have been found without it.
            rest = problem.take(rows)
            if other := with_bpda(rest, None) if problem.engine.fault else rest:
                self._gradients(pairs := Pairs(other), self.effort)
                found.merge(rows, pairs.found, False)
        return found

    def _first_pass(self, problem: ClassificationProblem) -> SearchResult:
        """Enough for most images on an undefended model. For transfer it goes on past the boundary."""
        eps, steps = problem.threat.eps, 5 if self.stop_early else 20
        rule = Momentum(cosine(eps / 2, eps / 5), 0.5 if self.stop_early else 1)
        return problem.search(problem.objective("ce"), rule, steps=steps, stop_early=self.stop_early)

    def _gradients(self, pairs: Pairs, effort: float) -> Tensor:
        """Run the gradient searches. Returns where the gradient at the clean image gained nothing at all."""
        _nearest(pairs, _SCREEN, RIVALS)
        misled = (pairs.margins - pairs.first <= pairs.rounding).all(dim=1)
        _nearest(pairs, _SHORT, 1)
        _nearest(pairs, _SHORT, 3, gap=effort**0.5)
        kinds = list(_KINDS)
        if pairs.masks:
            pairs.problem.log.notes.append(
                f"The network has steps that hide gradients ({', '.join(pairs.masks)}). "
                "The attack also searched with a surrogate gradient for them."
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
                f"The TorchScript model has steps that hide gradients ({', '.join(steps)}), and no "
                "surrogate can reach them. The attack added a random search, which is weaker. "
                "Evaluate the unscripted model."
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
                "On some images random search did better than the gradient, so it ran in full."
            )
            searched = search(problem.take(rows))
            found.merge(rows, searched, searched.loss > found.loss[rows])
        return found
