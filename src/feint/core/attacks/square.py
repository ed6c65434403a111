"""Square Attack, a random search that needs only scores (Andriushchenko et al. 2020, arXiv:1912.00049)."""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.attacks.search import SearchResult
from feint.core.batches import l2_norm, scaled_by, spread
from feint.core.engine import Reading
from feint.core.parts import Number
from feint.core.threats import L2, Linf, Threat, highest
from feint.core.threats.base import changed_pixels
from feint.core.threats.l0 import L0
from feint.core.threats.l1 import L1, MeanL1
from feint.core.threats.patch import PlacedPatch

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)  # of the window's area, out of 10,000 queries
WORTH_A_COPY = 40  # queries; fewer do not repay building and checking a faster float32 copy
Window = tuple[Any, ...]
Change = tuple[Window, Tensor]


class Square(Attack):
    """Tries random squares and keeps those that help; needs no gradient (Andriushchenko et al. 2020)."""

    access = "scores"

    queries: PositiveInt = 5000
    """The most that an example gets."""
    share: Number = Field(0.8, gt=0, le=1)
    """The share of the image that the first squares cover."""
    rescale: bool = True
    """Fit the shrinking of the squares to the number of queries. AutoAttack does not."""

    def run(self, problem: Problem) -> SearchResult:
        area, scale = problem.clean.shape[-2:].numel(), 10_000 / self.queries if self.rescale else 1
        sides = [
            (self.share / 2 ** bisect_left(_HALVINGS, query * scale) * area) ** 0.5
            for query in range(self.queries - 1)
        ]
        return random_search(problem, sides, stop_early=getattr(self, "stop_early", True))


def random_search(
    problem: Problem,
    sides: Sequence[float],
    start: Tensor | None = None,
    *,
    stop_early: bool = True,
    opposing: bool = False,
) -> SearchResult:
    """Try a square of each of `sides` in turn, and keep those that raise the loss.

    With `opposing`, a square's sign is likelier to be the one that changes more of what it covers.
    """
    if len(sides) * len(problem.clean) >= WORTH_A_COPY:
        problem = problem.but(engine=problem.engine.unrounded())
    first, propose = _PROPOSALS[type(problem.threat)]
    places = random.Random(problem.seed)  # shared by all examples, so a step is one slice of the batch
    draws = problem.dice.child("square").uniform(len(sides) + 1, *problem.clean.shape[1:-2], 1, 1)
    inputs = problem.threat.project(problem.clean, first(problem) if start is None else start)
    rows = torch.arange(len(inputs), device=inputs.device)
    objective, found = problem.objective(), SearchResult.at(inputs)

    def read(candidate: Tensor) -> Reading:
        return problem.engine.query(candidate, objective, stop_early)

    margin, fooled, answer, _ = read(inputs)
    flat, any_flat = ~fooled, True
    for query, length in enumerate(sides):
        if stop_early and fooled.any():
            found.put(rows[fooled], SearchResult(inputs, margin, fooled, answer, ~fooled).take(fooled))
            problem.log.count_queries(problem.dice.take(fooled), query + 1)
            if not len(stay := (~fooled).nonzero()[:, 0]):
                return found
            rows, inputs, margin, fooled, answer, flat, draws = (
                each[stay] for each in (rows, inputs, margin, fooled, answer, flat, draws)
            )
            problem, objective = problem.take(stay), objective.take(stay)
        side = min(max(round(length), 1), *inputs.shape[-2:])
        where, pixels = propose(problem, inputs, places, side, draws[:, query], opposing)
        before, inputs[where] = inputs[where].clone(), pixels
        reading = read(inputs)
        if any_flat:  # a score's last bits vary with the size of its batch
            flat &= torch.isclose(reading.loss, margin, atol=1e-6)
            any_flat = bool(flat.any())
        better = (reading.loss > margin) | (reading.fooled & ~fooled)
        inputs[where] = torch.where(spread(better, pixels), pixels, before)
        margin, fooled, answer = (
            torch.where(better, *pair) for pair in zip(reading, (margin, fooled, answer), strict=False)
        )
    found.put(rows, SearchResult(inputs, margin, fooled, answer, flat))
    problem.log.count_queries(problem.dice, len(sides) + 1)
    return found


def _window(images: Tensor, places: random.Random, side: int) -> Window:
    top, left = (places.randint(0, length - side) for length in images.shape[-2:])
    return ..., slice(top, top + side), slice(left, left + side)


def _flat_square(
    problem: Problem, inputs: Tensor, places: random.Random, side: int, draw: Tensor, opposing: bool
) -> Change:
    threat, clean, where = problem.threat, problem.clean, _window(inputs, places, side)
    low, high = (clean[where] - threat.eps).clamp_min_(0), (clean[where] + threat.eps).clamp_max_(1)
    raised = ((inputs[where] - low) / (high - low)).mean(dim=(-2, -1), keepdim=True) if opposing else 0.5
    patch = torch.where(draw >= raised, high, low)
    if threat.mask is not None:
        patch = torch.where(threat.mask.expand_as(clean)[where], patch, inputs[where])
    return where, threat.snap(clean[where], patch)


def _peaked_square(
    problem: Problem, inputs: Tensor, places: random.Random, side: int, draw: Tensor, opposing: bool
) -> Change:
    threat, clean, side = problem.threat, problem.clean, min(max(side | 1, 3), *inputs.shape[-2:])
    sign = torch.where(draw >= 0.5, 1.0, -1.0)
    pattern = _pattern(side).to(sign) if places.random() < 0.5 else _pattern(side).T.to(sign)
    into, out_of = (_window(inputs, places, side) for _ in range(2))
    change = _moved_mass(inputs - clean, into, out_of, sign * pattern, threat.eps)
    return (...,), threat.project(clean, clean + change)


def _moved_pixels(
    problem: Problem, inputs: Tensor, places: random.Random, side: int, draw: Tensor, opposing: bool
) -> Change:
    """Trade a share of the changed pixels for others (Sparse-RS, Croce et al. 2022, arXiv:2006.12834)."""
    threat, clean = problem.threat, problem.clean
    count = math.ceil(threat.eps if isinstance(threat, L0) else 2 * threat.eps / clean.shape[-3])
    if threat.sparse:
        count = math.ceil(2 * threat.eps * clean[0].numel() / clean.shape[-3])
    generator = torch.Generator().manual_seed(places.getrandbits(63))
    order = threat.masked(torch.rand(clean[:1].narrow(-3, 0, 1).shape, generator=generator).to(clean))
    new = highest(order, math.ceil(count * side**2 / clean.shape[-2:].numel() / 2))
    kept = highest(order.expand(len(clean), *order.shape[1:]) * (new | changed_pixels(inputs - clean)), count)
    return (...,), threat.project(clean, torch.where(new, (draw >= 0.5).to(clean), inputs.where(kept, clean)))


def _square_in_patch(
    problem: Problem, inputs: Tensor, places: random.Random, side: int, draw: Tensor, opposing: bool
) -> Change:
    """The square repeats at the patch's own period, so that it falls in the patch wherever that is."""
    threat, (height, width) = problem.threat, inputs.shape[-2:]
    assert isinstance(threat, PlacedPatch)
    side = math.ceil(side * threat.side / (height * width) ** 0.5)
    rows, columns = (
        (torch.arange(length, device=inputs.device) + places.randrange(threat.side)) % threat.side < side
        for length in (height, width)
    )
    return (...,), threat.project(
        problem.clean, (draw >= 0.5).to(inputs).where(rows[:, None] & columns, inputs)
    )


def _random(problem: Problem) -> Tensor:
    return problem.random_start("square", surface=True)


def _stripes(problem: Problem) -> Tensor:
    _, *channels, _, width = problem.clean.shape
    return problem.clean + problem.threat.eps * problem.dice.child("stripes").signs(*channels, 1, width)


def _tiles(problem: Problem) -> Tensor:
    _, *channels, height, width = problem.clean.shape
    side = max(min(height, width) // 5, 1)
    signs = problem.dice.child("tiles").signs(*channels, height // side, width // side)
    tiles = torch.kron(signs, _pattern(side).to(signs))
    change = torch.zeros_like(problem.clean)
    top, left = height % side // 2, width % side // 2
    change[..., top : top + tiles.shape[-2], left : left + tiles.shape[-1]] = tiles
    return problem.clean + problem.threat.eps * scaled_by(change, l2_norm(change))


@cache
def _pattern(side: int) -> Tensor:
    """A bump above a dip, of unit norm."""

    def bump(height: int) -> Tensor:
        down, across = ((torch.arange(length) - length // 2).abs() for length in (height, side))
        rings = torch.arange(max(height, side) // 2 + 1)
        values = ((rings >= torch.maximum(down[:, None], across)[..., None]) / (rings + 1) ** 2).sum(dim=-1)
        return values / values.norm()

    pattern = torch.cat([bump(side // 2), -bump(side - side // 2)])
    return pattern / pattern.norm()


def _moved_mass(change: Tensor, into: Window, out_of: Window, pattern: Tensor, eps: float) -> Tensor:
    """Gather the change in two windows, and any unspent budget, into the first."""

    def energy(values: Tensor) -> Tensor:
        return values.square().sum(dim=(-2, -1), keepdim=True)

    unspent = spread(eps**2 - l2_norm(change) ** 2, change).clamp_min(0) / change.shape[1:-2].numel()
    direction = pattern + change[into] / (energy(change[into]).sqrt() + 1e-12)
    mass = energy(change[out_of])
    change[out_of] = 0
    mass += energy(change[into]) + unspent
    change[into] = direction * (mass / (energy(direction) + 1e-24)).sqrt()
    return eps * scaled_by(change, l2_norm(change))


_PROPOSALS: dict[type[Threat], tuple[Callable[[Problem], Tensor], Callable[..., Change]]] = {
    Linf: (_stripes, _flat_square),
    L2: (_tiles, _peaked_square),
    **dict.fromkeys((L1, MeanL1, L0), (_random, _moved_pixels)),
    PlacedPatch: (_stripes, _square_in_patch),
}
