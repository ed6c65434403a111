"""A search for as much damage as it can do, with its gradient checked against noise."""

from collections.abc import Callable

from torch import Tensor

from feint.core.advice import sound
from feint.core.attacks.base import SPARSE_NORMS, Attack
from feint.core.attacks.placement import placed
from feint.core.attacks.problem import P, Problem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.surrogates import with_bpda
from feint.core.attacks.verdict import constrain

PLACES = 4  # that a patch is tried at
CLEAR_OF_NOISE = 3  # a sound gradient does more than this many times the damage that noise does


def checked_against_noise(
    problem: P,
    search: Callable[[P], SearchResult],
    unharmed: Tensor | float | None = None,
    suspect: Callable[[SearchResult], bool] = lambda found: False,
) -> SearchResult:
    """For one example. `unharmed` is its clean damage, if known. `suspect` sees other signs of masking."""
    if problem.engine.fault:
        problem = with_bpda(problem, problem.engine.fault) or problem
    problem = placed(problem, PLACES)
    found = search(problem)
    if found.fooled or found.zero_gradient:
        return found
    unharmed = problem.damage(problem.clean) if unharmed is None else unharmed
    noise = SearchResult.at(problem.threat.snap(problem.clean, problem.random_start(surface=True)))
    damage, chance = (problem.damage(each.inputs) - unharmed for each in (found, noise))
    doubted = not problem.engine.fault and (suspect(found) or damage < CLEAR_OF_NOISE * chance)
    if doubted and (repaired := with_bpda(problem, None)):
        again = search(repaired)
        if (more := problem.damage(again.inputs) - unharmed) > damage or again.fooled:
            found, damage = again, more
            problem.log.notes.append(sound("A surrogate gradient did better than the model's own."))
    return noise if chance > damage and not found.fooled else found


def at_least(other: Attack, problem: Problem, found: SearchResult) -> SearchResult:
    """Under a sparse threat, whichever of `found` and another attack's point does more damage.

    Which pixels a search settles on depends much on its loss and its start, so a second one often wins.
    """
    if problem.threat.norm not in SPARSE_NORMS or found.fooled or problem.engine.fault:
        return found
    second = constrain(problem.threat, problem.clean, other.run(problem))
    better = problem.damage(second.inputs) > problem.damage(found.inputs) and not second.zero_gradient
    return second if better else found
