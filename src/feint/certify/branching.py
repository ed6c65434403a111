"""Optimised bounds, and then branch and bound on the ReLUs, for one image."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from feint.certify.crown import Bounds
from feint.certify.dual import Dual
from feint.certify.network import Layer
from feint.certify.regions import Box

BATCH_VALUES = {"cpu": 400_000, "cuda": 12_000_000}  # parameters of the subdomains that are bounded at once
STEPS, RATE = 6, 0.1
FIRST_STEPS, FIRST_RATE = 10, 0.3  # for bounds that have no parent to start from
ROOT_ROUNDS = 2
CANDIDATES = 3
LATE_PREFERENCE = 9  # the last ReLUs' score counts this many times the first's: their splits tighten more
TIGHTENING_SHARE, ATTACK_SHARE = 0.3, 0.05  # of the time
SEEDS = 16
LEAF_STEPS, LEAF_RATES = 60, (3, 30, 0.3)  # for subdomains with nothing left to split

Attack = Callable[[int, Tensor], bool]
"""Given a wrong class and inputs to start from, (values, points), says whether it broke the image."""


@dataclass
class _Subdomains:
    """Open ones, each with the neuron that it is to be split on, or -1."""

    sides: Tensor
    parameters: Tensor
    neurons: Tensor

    def take(self, columns: Tensor | slice) -> "_Subdomains":
        return _Subdomains(*(each[..., columns] for each in vars(self).values()))

    def children(self) -> tuple[Tensor, Tensor]:
        """Their sides and parameters. One that cannot be split is its own child."""
        whole, split = self.take(self.neurons < 0), self.take(self.neurons >= 0)
        sides, parameters = _both_sides(split.sides, split.parameters, split.neurons[None])
        return torch.cat([sides, whole.sides], dim=1), torch.cat([parameters, whole.parameters], dim=1)


def _both_sides(sides: Tensor, parameters: Tensor, neurons: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `neurons` in turn, the columns split on; then the same, split off."""
    sides, parameters = (each.repeat(1, 2 * len(neurons)) for each in (sides, parameters))
    at = neurons.flatten().repeat(2), torch.arange(sides.shape[1], device=sides.device)
    sides[at], parameters[at] = sides.new_tensor([1, -1]).repeat_interleave(neurons.numel()), 0
    return sides, parameters


class Prover:
    """Shows within `seconds` that margins are above `least` on a region. It tightens `bounds` in place."""

    def __init__(
        self,
        layers: Sequence[Layer],
        bounds: Bounds,
        region: Box,
        least: float,
        seconds: float,
        attack: Attack,
    ) -> None:
        self.layers, self.bounds, self.region, self.least, self.attack = layers, bounds, region, least, attack
        self.began, self.seconds = time.perf_counter(), seconds
        self.subdomains, self.attacking = 0, 0.0
        self.budget = BATCH_VALUES["cuda" if region.centre.is_cuda else "cpu"]

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def prove(self, label: int, rivals: Sequence[int]) -> bool:
        for index, layer in enumerate(self.layers[:-1]):
            if layer.is_relu and any(layer.weights):
                self._tighten(index)
        classes = np.arange(len(self.layers[-1].bias))
        dual = Dual(self.layers, self.bounds, self.region, classes, cuts=True)
        objectives = self.region.centre.new_zeros(len(classes), len(rivals)).float()
        objectives[label], objectives[list(rivals), torch.arange(len(rivals))] = 1, -1
        sides, parameters = dual.start(len(rivals))
        values, parameters, means = dual.ascend(
            objectives, sides, parameters, 2 * FIRST_STEPS, FIRST_RATE, self.least
        )
        unproved = ~self._proved(dual, objectives, sides, parameters, values)
        order = [at for at in values.argsort().tolist() if unproved[at]]
        if any(self.attack(rivals[at], means[0][:, at, None]) for at in order):
            return False
        return all(
            self._branch(dual, rivals[at], objectives[:, at, None], parameters[:, at, None]) for at in order
        )

    def _tighten(self, index: int) -> None:
        """Bound a layer's unstable neurons again, each with slopes of its own."""
        low, high = self.bounds.low[index][:, 0], self.bounds.high[index][:, 0]
        neurons = ((low < 0) & (high > 0)).nonzero()[:, 0]
        if not len(neurons) or self.elapsed > TIGHTENING_SHARE * self.seconds:
            return
        dual = Dual(self.layers[: index + 1], self.bounds, self.region, neurons.cpu().numpy())
        places = torch.arange(len(neurons), device=low.device)
        for some in places.split(max(self._batch(dual) // 2, 1)) if dual.count else ():
            if self.elapsed > TIGHTENING_SHARE * self.seconds:
                return
            picked = (places[:, None] == some).float()
            objective, (sides, parameters) = torch.cat([picked, -picked], dim=1), dual.start(2 * len(some))
            _, parameters, _ = dual.ascend(objective, sides, parameters, FIRST_STEPS, FIRST_RATE)
            lower, upper = dual.bound(objective, sides, parameters.double()).value.chunk(2)
            at = neurons[some]
            low[at], high[at] = low[at].fmax(lower), high[at].fmin(-upper)

    def _batch(self, dual: Dual) -> int:
        return max(self.budget // max(dual.size, len(self.region.centre), 500), 16)

    def _proved(
        self, dual: Dual, objective: Tensor, sides: Tensor, parameters: Tensor, values: Tensor
    ) -> Tensor:
        """Only float64 decides."""
        proved = values > self.least
        if proved.any():
            exact = dual.bound(objective[:, proved], sides[:, proved], parameters[:, proved].double()).value
            proved[proved.clone()] = exact.isfinite() & (exact > self.least)
        return proved

    def _branch(self, dual: Dual, rival: int, objective: Tensor, parameters: Tensor) -> bool:
        """Depth first, so that a batch's subdomains are alike and one set of planes suits them all."""
        sides, stack, batch = dual.start(1)[0], deque[_Subdomains](), self._batch(dual)
        dual.fit_scales(dual.bound(objective, sides, parameters))
        for _ in range(ROOT_ROUNDS):
            _, parameters, means = dual.ascend(
                objective, sides, parameters, FIRST_STEPS, FIRST_RATE, self.least
            )
            dual.move_planes(means)
        stuck = False
        for turn in count():
            objectives = objective.repeat(1, sides.shape[1])
            steps = LEAF_STEPS if stuck else FIRST_STEPS if sides.shape[1] < batch / 8 else STEPS
            rate = RATE * (LEAF_RATES[turn % len(LEAF_RATES)] if stuck else 1)
            values, parameters, means = dual.ascend(objectives, sides, parameters, steps, rate, self.least)
            left = (~self._proved(dual, objectives, sides, parameters, values)).nonzero()[:, 0]
            left = left[values[left].argsort(descending=True)]
            self.subdomains += len(values)
            if len(left):
                if self._attacked(rival, means[0][:, left[-SEEDS:]]):
                    return False
                found = _chosen(dual, objective, sides[:, left], parameters[:, left])
                for at in (
                    (found.neurons < 0).nonzero()[:, 0] if dual.count and type(self.region) is Box else ()
                ):
                    if self.elapsed < self.seconds:
                        found.parameters[:, at] = dual.solved(objective, found.sides[:, at, None])
                dual.move_planes(means)
                for chosen, put in (
                    (found.neurons >= 0, stack.append),
                    (found.neurons < 0, stack.appendleft),
                ):
                    if chosen.any():
                        put(found.take(chosen))
            if not stack or self.elapsed > self.seconds or not dual.count:
                break
            parents = _popped(stack, batch // 2)
            (sides, parameters), stuck = parents.children(), bool((parents.neurons < 0).any())
        return not stack

    def _attacked(self, rival: int, points: Tensor) -> bool:
        if self.attacking > ATTACK_SHARE * (began := self.elapsed):
            return False
        broken = self.attack(rival, points)
        self.attacking += self.elapsed - began
        return broken


def _popped(stack: deque[_Subdomains], most: int) -> _Subdomains:
    taken: list[_Subdomains] = []
    while stack and (room := most - sum(len(each.neurons) for each in taken)):
        top = stack.pop()
        if len(top.neurons) > room:
            stack.append(top.take(slice(-room)))
        taken.append(top.take(slice(-room, None)))
    return _Subdomains(
        *(torch.cat(parts, dim=-1) for parts in zip(*(vars(each).values() for each in taken), strict=True))
    )


def _chosen(dual: Dual, objective: Tensor, sides: Tensor, parameters: Tensor) -> _Subdomains:
    """Try splitting each of the ReLUs whose chords cost most (De Palma et al. 2021, arXiv:2104.06718)."""
    columns, unsplit = sides.shape[1], sides == 0
    if not dual.count:
        return _Subdomains(sides, parameters, sides.new_full((columns,), -1, dtype=torch.long))
    found = dual.bound(objective.repeat(1, columns), sides, parameters)
    costs = [
        (1e-3 * found.positive[index] - found.negative[index])
        * LATE_PREFERENCE ** (rank / max(len(dual.unstable) - 1, 1))
        for rank, index in enumerate(dual.unstable)
    ]
    scores = (torch.cat(costs) * dual.chord.over.float()).nan_to_num_(0).masked_fill_(~unsplit, -1)
    candidates = scores.T.topk(min(CANDIDATES, dual.count)).indices.T
    tried = _both_sides(sides, parameters, candidates)
    values = dual.bound(objective.repeat(1, tried[0].shape[1]), *tried).value.clamp_max(0).nan_to_num(-1e30)
    gains = (
        values.view(2, *candidates.shape).amax(dim=0).masked_fill(~unsplit.gather(0, candidates), -torch.inf)
    )
    neurons = candidates.gather(0, gains.argmax(dim=0, keepdim=True))[0]
    return _Subdomains(sides, parameters, neurons.masked_fill(~unsplit.any(dim=0), -1))
