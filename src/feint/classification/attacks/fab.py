"""The targeted Fast Adaptive Boundary attack (Croce and Hein 2020, arXiv:1907.02044)."""

from functools import partial

import torch
from pydantic import PositiveInt
from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.core.attacks.problem import cascade, with_float32_finish
from feint.core.attacks.search import SearchResult, unusable
from feint.core.batches import max_abs, scaled_by, spread
from feint.core.threats import Threat

_NEWTON_STEPS = 12


def to_plane(points: Tensor, normal: Tensor, rise: Tensor, threat: Threat) -> Tensor:
    """The smallest move inside [0, 1] whose product with `normal` is `rise`, or the nearest to it."""
    signs = normal.sign() * spread(rise.sign(), normal)
    room = (signs.clamp_min(0) - signs * points).flatten(1)
    weight = normal.abs().flatten(1)
    # Each value moves at its own speed until it meets the box. The progress is concave in the time
    # allowed, so Newton's method approaches the answer from below.
    speed = weight.new_ones(1, 1) if threat.box else weight
    pull, goal = weight * speed, rise.abs()
    time = goal / pull.sum(dim=1).clamp_min(1e-30)
    for _ in range(_NEWTON_STEPS):
        wanted = time[:, None] * speed
        moves = torch.minimum(room, wanted)
        short = goal - torch.linalg.vecdot(moves, weight)
        slope = torch.linalg.vecdot((room - moves).sign_(), pull)
        if not ((short > 1e-4 * goal) & (slope > 0)).any():
            break
        time = time + torch.where(slope > 0, short / slope, 0)
    return moves.view_as(points) * signs


@ATTACKS.add
class Fab(ClassifierAttack):
    """Steps onto the linearised boundary while staying near the image (Croce and Hein 2020)."""

    ends_on_boundary = True

    steps: PositiveInt = 100
    """The most gradient steps."""
    rivals: PositiveInt = 9
    """How many of the likeliest wrong classes to try."""

    def run(self, problem: ClassificationProblem) -> SearchResult:
        ranks = range(problem.rivals(self.rivals).shape[1])
        return cascade(
            problem, [partial(with_float32_finish, stage=partial(self._towards, rank=rank)) for rank in ranks]
        )

    def _towards(self, problem: ClassificationProblem, rank: int) -> SearchResult:
        best, inputs = SearchResult.at(problem.clean), problem.clean
        nearest = torch.full_like(best.loss, torch.inf)
        rows = torch.arange(len(inputs), device=inputs.device)
        objective = problem.objective("margin", problem.rivals(rank + 1)[:, rank])
        for step in range(self.steps):
            clean, threat = problem.clean, problem.threat
            margin, _, _, gradient = problem.engine.probe(inputs, objective)
            if step == 0:
                best.zero_gradient = unusable(threat.masked(gradient))
            gradient = threat.masked(gradient.nan_to_num_(0, 0, 0))
            size = max_abs(gradient)
            normal, rise = scaled_by(gradient, size), torch.where(size > 0, -margin / size, 0)
            from_here = to_plane(inputs, normal, rise, threat)
            change = inputs - clean
            from_clean = to_plane(clean, normal, rise + (normal * change).flatten(1).sum(dim=1), threat)
            here, there = threat.size(from_here).clamp_min(1e-8), threat.size(from_clean).clamp_min(1e-8)
            bias = spread((here / (here + there)).clamp_max(0.1), inputs)
            inputs = (
                inputs.add(from_here, alpha=1.05).lerp_(clean.add(from_clean, alpha=1.05), bias).clamp_(0, 1)
            )

            crossed = problem.engine.probe(inputs, objective, differentiate=False).fooled
            change = inputs - clean
            distance = threat.size(change)
            hopeful = (crossed & (distance <= threat.eps) & (distance < nearest[rows])).nonzero()[:, 0]
            if len(hopeful):
                candidate = threat.take(hopeful).project(clean[hopeful], inputs[hopeful])
                loss, fooled, answer, _ = problem.engine.judge(candidate, objective.take(hopeful))
                best.put(
                    rows[hopeful[fooled]], SearchResult(candidate, loss, fooled, answer, ~fooled).take(fooled)
                )
                nearest[rows[hopeful[fooled]]] = distance[hopeful[fooled]]
            inputs = inputs.addcmul_(change, spread(crossed, change), value=-0.1)
            if self.stop_early and not (stay := ~best.fooled[rows]).all():
                if not stay.any():
                    break
                rows, inputs, problem, objective = (
                    rows[stay],
                    inputs[stay],
                    problem.take(stay),
                    objective.take(stay),
                )
        # A failure ends at the edge of the budget, where its margin shows how near it came.
        failed = ~best.fooled[rows]
        change, threat = inputs - problem.clean, problem.threat
        edge = problem.clean + threat.eps * scaled_by(change, threat.size(change))
        best.inputs[rows[failed]] = threat.project(problem.clean, edge)[failed]
        return best
