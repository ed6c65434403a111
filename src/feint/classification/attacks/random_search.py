"""Random search in `auto`: a check of the gradients, and a second way to break an image."""

import math

import torch
from torch import Tensor

from feint.classification.attacks.pairs import Pairs
from feint.classification.attacks.standard import Square
from feint.core.engine import RANDOM_DRAWS

_CHECKS = ((12, 0.8), (80, 1.0))
"""Queries of random search, and the share of the gradients' progress that it must match to go on."""
_TRIAL_IMAGES, _TRIAL_SHARE = 16, 0.45  # longer random searches must match this much in 100 queries
_AFRESH, _NEARBY = ((0.3, 0.18), (0.22, 0.11), (0.18, 0.07)), ((0.22, 0.07),)
_ROUNDS = ((1, 0.5), (2, 0.5), (3, 0.5))
"""Tries on each image, and the share of the images that goes on."""
_RECORD = 0.05  # random search must beat the gradients' progress on some image by this share


def _random_search(pairs: Pairs, rows: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """The rows that withstand it, and the share of the gradients' progress that it made on them."""
    problem, first = pairs.problem.take(rows), pairs.first[rows].amax(dim=1)
    result = Square(queries=queries).run(problem)
    reached = problem.engine.unrounded().probe(result.inputs, problem.objective(), differentiate=False).loss
    share = (reached - first).clamp_min(1e-20) / (pairs.found.loss[rows] - first).clamp_min(1e-20)
    pairs.found.put(rows[result.fooled], result.take(result.fooled))
    return rows[~result.fooled], share[~result.fooled]


def doubted(pairs: Pairs) -> Tensor:
    """Check the gradients against random search. Returns the survivors on which that did better."""
    rows = (~pairs.found.fooled).nonzero()[:, 0]
    for queries, least in _CHECKS:
        if len(rows):
            rows, share = _random_search(pairs, rows, queries)
            rows = rows[(share >= least) | pairs.found.zero_gradient[rows]]
    return rows


def widening_search(pairs: Pairs, effort: float) -> None:
    """Random search on the nearest survivors, longer if it beats the gradients, wider if images fall."""
    gaps, order = pairs.gaps().amin(dim=1).sort(stable=True)
    standing = int(gaps.isfinite().sum())
    draws = RANDOM_DRAWS if pairs.problem.engine.random else 1
    if not len(order := order[gaps < effort**0.5]):
        return
    _, shares = _random_search(pairs, order[:_TRIAL_IMAGES], 100 // draws)
    if standing == (~pairs.found.fooled).sum() and shares.median() < _TRIAL_SHARE / effort**0.25:
        return
    for group in order.split(max(round(standing / 4 * effort**0.5), 4)):
        if len(group := group[~pairs.found.fooled[group]]):
            narrowing_search(pairs, group, effort)
            if not pairs.found.fooled[group].any():
                return


def narrowing_search(pairs: Pairs, rows: Tensor, effort: float) -> None:
    """Ever more tries on ever fewer of `rows`, for as long as random search sets records."""
    gaps = torch.full_like(pairs.found.loss, torch.inf)
    for round_, (repeats, kept) in enumerate(_ROUNDS):
        first, before = pairs.first[rows].amax(dim=1), pairs.found.loss[rows]
        reached = pairs.alternate(rows, _AFRESH, from_best=False, repeats=round(repeats * effort**0.25) or 1)
        fell = pairs.found.fooled[rows]
        if not (round_ or fell.any() or (reached - before > _RECORD * (before - first)).any()):
            return
        gaps[rows] = gaps[rows].minimum(-reached / (reached - first).clamp_min(1e-20))
        # One random search ranks roughly, so the best point of any search counts as much.
        order = (gaps + pairs.gaps().amin(dim=1))[rows[~fell]].argsort(stable=True)
        rows = rows[~fell][order][: math.ceil(len(rows) * kept)]
        if len(rows):
            pairs.alternate(rows, _NEARBY, from_best=True)
        if not len(rows := rows[~pairs.found.fooled[rows]]):
            return
