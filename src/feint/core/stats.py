"""Figures with their 95% intervals."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import TypeVar

import numpy as np
from pydantic import BaseModel

T = TypeVar("T")
RESAMPLES = 1000
FEWEST_RESAMPLED = 6  # with fewer, even the sample's whole range covers its centre less than 95% of the time
_Z = NormalDist().inv_cdf(0.975)


class Estimate(BaseModel, frozen=True):
    value: float
    low: float | None = None
    high: float | None = None
    """Both are None where no valid interval can be given."""
    n: int
    """The examples, sequences or pairs behind the figure."""

    @property
    def clear_of_zero(self) -> bool:
        """False without an interval."""
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def rate(hits: float, n: int) -> Estimate:
    """A share with its Wilson interval. `hits` is fractional for a random model, which SciPy refuses."""
    share = hits / n
    centre = share + _Z**2 / (2 * n)
    half = _Z * (share * (1 - share) / n + _Z**2 / (4 * n * n)) ** 0.5
    low, high = ((centre + sign * half) / (1 + _Z**2 / n) for sign in (-1, 1))
    return Estimate(value=share, low=min(max(low, 0), share), high=max(min(high, 1), share), n=n)


def bootstrap(
    values: Sequence[float] | np.ndarray, statistic: Callable[..., np.ndarray] = np.mean
) -> Estimate:
    """A statistic of one number per example, with a percentile bootstrap. It must take ``axis``."""
    values = np.asarray(values, dtype=float)
    generator = np.random.default_rng(0)
    batch = min(max(10**6 // len(values), 1), RESAMPLES)  # bounds memory on large data sets
    draws = [
        statistic(generator.choice(values, (batch, len(values))), axis=1) for _ in range(RESAMPLES // batch)
    ]
    return _percentiles(float(statistic(values, axis=0)), np.concatenate(draws), len(values))


def bootstrap_pooled(items: Sequence[T], statistic: Callable[[Sequence[T]], float]) -> Estimate:
    """The same for a figure that pools whole items, such as the frames of resampled sequences."""
    picks = np.random.default_rng(0).integers(len(items), size=(RESAMPLES, len(items)))
    draws = np.array([statistic([items[index] for index in pick]) for pick in picks])
    return _percentiles(float(statistic(items)), draws, len(items))


def bootstrap_weighted(
    n: int, statistics: Callable[[np.ndarray], np.ndarray], resamples: int = RESAMPLES
) -> list[Estimate]:
    """The same for figures that can pool weighted items: from (draws, n) weights to (figures, draws)."""
    return [of_resamples(each, n) for each in statistics(resampling(n, resamples))]


def resampling(n: int, resamples: int) -> np.ndarray:
    """Weights for `n` items: a row of ones, then how often each resample holds each."""
    draws = np.random.default_rng(0).multinomial(
        n, np.full(n, 1 / n), resamples if n >= FEWEST_RESAMPLED else 0
    )
    return np.vstack([np.ones(n), draws])


def of_resamples(figures: np.ndarray, n: int) -> Estimate:
    """From a figure under each row of `resampling`."""
    return _percentiles(float(figures[0]), figures[1:], n)


def weighted_mean(weights: np.ndarray, values: Sequence[float] | np.ndarray) -> np.ndarray:
    """For each row of weights; NaN where it is all zero."""
    with np.errstate(invalid="ignore"):
        return weights @ np.asarray(values, dtype=float) / weights.sum(axis=1)


def maximum(values: Sequence[float]) -> Estimate:
    """The largest value. Resampling cannot give it an interval."""
    return Estimate(value=max(values), n=len(values))


def _percentiles(value: float, draws: np.ndarray, n: int) -> Estimate:
    """Hesterberg's expanded percentile interval: the plain one is too narrow for small samples."""
    if n < FEWEST_RESAMPLED:
        return Estimate(value=value, n=n)
    from scipy.special import stdtrit

    # tail = Phi(sqrt(n / (n - 1)) * t(0.025; n - 1))
    tail = NormalDist().cdf((n / (n - 1)) ** 0.5 * stdtrit(n - 1, 0.025))
    low, high = np.nanquantile(draws, [tail, 1 - tail], method="nearest")
    if np.isclose(low, high, rtol=1e-5, atol=0):  # equal values say nothing of the spread
        return Estimate(value=value, n=n)
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n)


def sign_test(wins: int, losses: int) -> float:
    """The two-sided p-value of a paired difference. On right-or-wrong outcomes this is exact McNemar."""
    from scipy.stats import binomtest

    return float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
