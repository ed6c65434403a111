"""Randomised smoothing (Cohen et al., arXiv:1902.02918) with a sequential test (Voracek, arXiv:2406.17830).

The smoothed model gives the class that the model most often gives under Gaussian noise of deviation sigma.
If that share is above Phi(r / sigma), no change of length r or less can alter it.
"""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist

import torch
from scipy.special import betaincinv, betaln
from torch import Tensor

FIRST_DRAWS, GROWTH = 24, 0.25
VOTE_DRAWS, VOTE_ERROR = 1000, 1e-3

Draw = Callable[[int], Tensor]
"""The model's answers under so many fresh draws of the noise."""


def _batches(most: int) -> Iterator[int]:
    done = 0
    while done < most:
        yield (count := min(max(int(GROWTH * done), FIRST_DRAWS), most - done))
        done += count


def _evidence(hits: int, draws: int, share: float) -> float:
    """The log of a martingale under `share`, so it ever exceeds 1 / a with probability at most a.

    W = B(hits + 1/2, misses + 1/2) / (pi share^hits (1 - share)^misses)
    """
    misses = draws - hits
    null = hits * math.log(share) + misses * math.log1p(-share)
    return betaln(hits + 0.5, misses + 0.5) - math.log(math.pi) - null


def required_share(radius: float, sigma: float) -> float:
    return NormalDist().cdf(radius / sigma)


def lower_confidence(hits: int, draws: int, error: float) -> float:
    """Clopper and Pearson's one-sided bound."""
    return float(betaincinv(hits, draws - hits + 1, error)) if hits else 0.0


def largest_radius(sigma: float, error: float, most: int) -> float:
    """What `certified` can prove if every draw is right."""
    return sigma * NormalDist().inv_cdf(lower_confidence(most, most, error / 2))


def certified(draw: Draw, label: int, share: float, error: float, most: int) -> tuple[bool, int]:
    """Whether more than `share` of the answers are `label`, and the draws taken.

    A yes is wrong with probability at most `error`. Half of that is spent on stopping early, and half on a
    fixed test after `most` draws, which is the more powerful.
    """
    hits = draws = 0
    for count in _batches(most):
        hits, draws = hits + int((draw(count) == label).sum()), draws + count
        if _evidence(hits, draws, share) >= math.log(2 / error):
            return hits > share * draws, draws
        if lower_confidence(hits + most - draws, most, error / 2) <= share:
            return False, draws
    return True, draws


def vote(draw: Draw) -> int:
    """The smoothed model's answer: draws go on until the leader is clear of the runner-up."""
    answers = []
    for count in _batches(VOTE_DRAWS):
        answers.append(draw(count))
        classes, counts = torch.cat(answers).unique(return_counts=True)
        second, first = sorted([0, *counts.tolist()])[-2:]
        if _evidence(first, first + second, 0.5) >= -math.log(VOTE_ERROR):
            break
    return int(classes[counts.argmax()])
