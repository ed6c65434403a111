"""Where to put a patch."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from feint.core.attacks.problem import P, Problem
from feint.core.attacks.search import SearchResult
from feint.core.batches import max_abs, spread
from feint.core.steps import Adaptive, cosine
from feint.core.threats.patch import Patch

TRIAL_STEPS = 6


def likely_places(problem: Problem, count: int) -> Iterator[Tensor]:
    """Squares by what the gradient at the clean input promises, best first, that overlap by under a half."""
    threat, clean = problem.threat, problem.clean
    assert isinstance(threat, Patch)
    readings = [problem.engine.probe(clean, objective) for objective in problem.objectives()]
    losses = torch.stack([reading.loss for reading in readings]).double().nan_to_num(0, 0, 0)
    promises = []
    for reading, behind in zip(readings, losses - losses.amax(dim=0), strict=True):
        gradient = reading.gradient.nan_to_num(0, 0, 0)
        gains = gradient * torch.where(gradient > 0, 1 - clean, -clean)
        # The floor keeps a square inside the mask where the gradient is zero.
        totals = threat.totals(threat.masked(gains + spread(1e-6 * max_abs(gains) + 1e-30, gains)))
        promises.append(totals + spread(behind, totals))
    totals = torch.stack(promises).amax(dim=0)
    left, side = totals.clone(), threat.side(clean)
    for _ in range(count):
        square = threat.square(left.where(spread(left.flatten(1).amax(dim=1) > 0, left), totals), clean)
        yield square
        left *= threat.totals(square) < side**2 / 2


def tried_places(problem: P, count: int) -> tuple[SearchResult, list[Tensor]]:
    """A short search at each of the likeliest places. Returns the best point, and the places, best first."""
    threat = problem.threat
    assert isinstance(threat, Patch)
    squares = torch.stack(list(likely_places(problem, count)), dim=1)
    found = SearchResult.at(problem.clean)
    losses = found.loss[:, None].repeat(1, count)
    found.zero_gradient.fill_(True)
    # The likeliest place may owe its promise to any of the objectives.
    trials = [(0, each) for each in problem.objectives()]
    for place, objective in trials + [(place, problem.objective()) for place in range(1, count)]:
        if not len(rows := (~found.fooled).nonzero()[:, 0]):
            break
        some = problem.placed(threat.at(squares[:, place])).take(rows)
        trial = some.search(
            objective.take(rows), Adaptive(cosine(0.5, 0.2)), steps=TRIAL_STEPS, judge_last=True
        )
        losses[rows, place] = trial.loss.maximum(losses[rows, place])
        found.merge(rows, trial, trial.loss > found.loss[rows])
    order = losses.argsort(dim=1, descending=True, stable=True)
    return found, [squares[torch.arange(len(order), device=order.device), place] for place in order.T]


def plain_patches(problem: Problem, most: int) -> tuple[SearchResult, Tensor]:
    """Each colour at a corner of the cube, on a grid of places, in `most` passes. Also gives the best square.

    It needs no gradient, so it finds what a filter or a step hides from one.
    """
    threat, clean = problem.threat, problem.clean
    assert isinstance(threat, Patch)
    corners = itertools.product((0.0, 1.0), repeat=min(clean.shape[1], 3))
    colours = clean.new_tensor(list(corners)).repeat(1, clean.shape[1])[:, : clean.shape[1], None, None]
    covered = threat.totals(threat.masked(torch.ones_like(clean)))
    places = (covered.amax(dim=0) >= covered.max() / 2).nonzero()
    stride = math.ceil((len(places) * len(colours) / most) ** 0.5)
    places = places[((places - places[0]) % stride == 0).all(dim=1)]
    found, squares = SearchResult.at(clean), threat.square(covered, clean)
    found.zero_gradient.fill_(True)
    for (top, left), colour in itertools.product(places.tolist(), colours):
        if not len(rows := (~found.fooled).nonzero()[:, 0]):
            break
        (marks := torch.zeros_like(covered[:1]))[:, top, left] = 1
        some = problem.take(rows)
        square = threat.square(marks, clean)
        points = threat.take(rows).at(square).project(some.clean, colour.expand_as(some.clean))
        loss, fooled, answer, _ = problem.engine.probe(
            points, some.objective(), differentiate=False, verify=True
        )
        better = fooled | (loss > found.loss[rows])
        found.merge(rows, SearchResult(points, loss, fooled, answer, ~fooled), better)
        squares[rows[better]] = square
    return found, squares


def placed(problem: P, trials: int = 0) -> P:
    """Under a patch, the problem of its content at the likeliest place, or at the best of some `trials`."""
    if not isinstance(threat := problem.threat, Patch):
        return problem
    return problem.placed(
        threat.at(tried_places(problem, trials)[1][0] if trials else next(likely_places(problem, 1)))
    )
