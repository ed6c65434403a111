"""Searches that see only the model's answer.

Each is a generator for one image: it yields a change, and is sent whether that fooled the model. One driver
batches the queries of all images, counts them, and ends a search at its first success inside the budget.
"""

import itertools
import math
from collections.abc import Callable, Generator

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.classification.attacks.base import ClassificationProblem
from feint.core.attacks.search import SearchResult
from feint.core.errors import InputError
from feint.core.io.images import on_grid

Search = Generator[Tensor, bool, None]
COMPARISONS = 8  # radii at which two candidates are compared
MEDIAN_SHARE = 0.85  # of the way up a bracket: two candidates' distances mostly lie just under the best one
PROBES = 30  # for the first normal
PROBE_CELLS = 32  # along a side: on a large image, low frequencies move the answer most
HALVINGS = 8


def gives_labels(scores: Tensor) -> bool:
    return bool((scores.softmax(dim=1).amax(dim=1) == 1).all() and scores.unique().numel() == 2)


def by_labels(problem: ClassificationProblem, queries: int) -> SearchResult:
    if problem.engine.random or problem.targets is not None or problem.threat.norm not in _SEARCHES:
        raise InputError(
            "from labels alone, `auto` works in linf or l2, without a target, on a model that is not random"
        )
    found, objective = SearchResult.at(problem.clean), problem.objective()
    found.zero_gradient.fill_(True)  # until the answer is seen to change at all
    each = (problem.take(slice(row, row + 1)) for row in range(len(problem.clean)))
    searches = dict(enumerate(map(_SEARCHES[problem.threat.norm], each)))
    changes, nearest = (
        {row: next(search) for row, search in searches.items()},
        torch.full_like(found.loss, torch.inf),
    )
    for _ in range(queries):
        rows = torch.tensor(list(changes), device=problem.clean.device)
        clean, threat = problem.clean[rows], problem.threat.take(rows)
        points = threat.masked(torch.cat(list(changes.values()))).add_(clean).clamp_(0, 1)
        points = on_grid(points) if threat.quantize else points
        loss, fooled, answer, _ = problem.engine.judge(points, objective.take(rows))
        problem.log.count_queries(problem.dice.take(rows), 1)
        sizes = threat.size(points - clean)
        done, nearer = fooled & threat.permits(clean, points), fooled & (sizes < nearest[rows])
        found.inputs[rows[nearer]], nearest[rows[nearer]] = points[nearer], sizes[nearer]
        found.zero_gradient[rows[fooled]] = False
        found.put(rows[done], SearchResult(points, loss, fooled, answer, ~fooled).take(done))
        replies = zip(changes, fooled.tolist(), done.tolist(), strict=True)
        if not (changes := {row: searches[row].send(reply) for row, reply, ended in replies if not ended}):
            break
    return found


def _adba(problem: ClassificationProblem) -> Search:
    """Flips ever smaller blocks of signs, two at a time, and keeps the one that fools at the smaller radius.

    ADBA (Wang et al. 2025, arXiv:2406.04998). No radius is tried that is under the budget.
    """
    threat, shape = problem.threat, problem.clean.shape
    signs, radius = torch.ones_like(problem.clean).flatten(), 1.0
    free = threat.masked(signs.view(shape)).flatten().nonzero()[:, 0]
    for level in itertools.cycle(range(max((len(free) - 1).bit_length(), 1))):
        for number in range(2**level):
            block = free[number * len(free) // 2**level : (number + 1) * len(free) // 2**level]
            pair = [signs.index_put((half,), -signs[half]) for half in block.tensor_split(2)]
            low, at, both = 0.0, radius, False
            for _ in range(COMPARISONS + 1):
                change = max(at, threat.reach)
                fooled = [(yield pair[0].view(shape) * change), (yield pair[1].view(shape) * change)]
                if any(fooled):
                    signs, radius, both = pair[fooled.index(True)], at, all(fooled)
                else:
                    low = at
                if not both:
                    break
                at = low + MEDIAN_SHARE * (radius - low)


def _cgba(problem: ClassificationProblem) -> Search:
    """Estimates the boundary's normal, then follows the half circle on which every point is nearer.

    CGBA (Reza et al. 2023, arXiv:2308.03163).
    """
    clean, threat, numbers = problem.clean, problem.threat, itertools.count()

    def direction(cells: int = PROBE_CELLS) -> Tensor:
        noise = problem.dice.child("probe", next(numbers)).normal(
            clean.shape[1], *(min(side, cells) for side in clean.shape[2:])
        )
        return threat.direction(F.interpolate(noise, clean.shape[2:], mode="bilinear"))

    def farthest(path: Callable[[float], Tensor], high: float) -> Generator[Tensor, bool, Tensor]:
        """Along a path that fools at 0 and not at `high`, the last change that does."""
        low = 0.0
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            low, high = (middle, high) if (yield path(middle)) else (low, middle)
        return path(low)

    size = threat.eps
    while not (yield (change := size * direction())):
        size = min(1.3 * size, threat.diameter(clean))
    change = yield from farthest(lambda share: change * (1 - share), 1)
    normal = torch.zeros_like(change)
    for turn in itertools.count(1):
        change = (clean + change).clamp(0, 1) - clean
        size, normal, votes = float(change.norm()), 0.5 * normal, []
        for _ in range(int(PROBES * turn**0.5)):
            probe = direction()
            votes.append(1.0 if (yield change + 0.1 * size * probe) else -1.0)
            normal.add_(probe, alpha=votes[-1] - sum(votes[:-1]) / len(votes))
        aside = size * threat.direction(normal - change * (normal * change).sum() / size**2)

        def arc(angle: float, change: Tensor = change, aside: Tensor = aside) -> Tensor:
            return math.cos(angle) * (math.cos(angle) * change + math.sin(angle) * aside)

        change = yield from farthest(arc, math.pi / 3)


_SEARCHES = {"linf": _adba, "l2": _cgba}
