"""Moving a successful change onto the decision boundary, or safely past it."""

import torch

from feint.classification.attacks.base import ClassificationProblem
from feint.classification.attacks.masking import unmasked
from feint.core.attacks.search import SearchResult
from feint.core.batches import spread
from feint.core.steps import Momentum, cosine

ROUNDING = 1e-5  # of the largest score


def settle(problem: ClassificationProblem, found: SearchResult, steps: int = 5) -> SearchResult:
    """Scale each change to where the unmodified model's answer just flips, by a bracketing secant search."""
    objective, change = problem.objective(), found.inputs - problem.clean
    low, low_margin = torch.zeros_like(found.loss), objective.loss(problem.scores, problem.clean)
    high, high_margin = torch.full_like(low, torch.inf), torch.zeros_like(low)
    scale, best = torch.ones_like(low), SearchResult.at(problem.clean)
    best.zero_gradient = found.zero_gradient
    # Right on the boundary, the answer would depend on the size of the batch.
    rounding = ROUNDING * problem.scores.nan_to_num(0, 0, 0).abs().amax(dim=1)
    for _ in range(steps):
        inputs = problem.threat.project(problem.clean, problem.clean + spread(scale, change) * change)
        margin, fooled, answer, _ = problem.engine.judge(inputs, objective)
        clear = fooled & (margin >= rounding)
        kept = clear | (fooled & ~best.fooled)
        best.put(kept, SearchResult(inputs, margin, fooled, answer, found.zero_gradient).take(kept))
        margin, fooled = margin - rounding, clear
        before = low, low_margin
        low, low_margin = torch.where(fooled, low, scale), torch.where(fooled, low_margin, margin)
        high, high_margin = torch.where(fooled, scale, high), torch.where(fooled, margin, high_margin)
        root = low - low_margin * (high - low) / (high_margin - low_margin).clamp_min(1e-20)
        beyond = low - 1.5 * low_margin * (low - before[0]) / (low_margin - before[1]).clamp_min(1e-20)
        # Aim a little past the root, so that the bracket closes from the side that counts.
        scale = torch.where(high.isinf(), beyond.clamp(low * 1.002, low * 1.5), root + 0.1 * (high - root))
        scale = scale.nan_to_num(1).clamp(low, high)  # an image that was wrong already has no root
    return best


def past_boundary(problem: ClassificationProblem, found: SearchResult) -> SearchResult:
    """On the boundary a random model is right half the time, so go on until every draw fails."""
    eps, start = problem.threat.eps, problem.threat.confine(problem.clean, found.inputs)
    problem = unmasked(problem)
    return problem.search(
        problem.objective(), Momentum(cosine(eps / 2, eps / 10), 0.5), steps=20, start=start
    )
