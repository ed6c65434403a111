"""Spending gradient steps on the searches that are likeliest, on this model, to break an image."""

import torch
from torch import Tensor

from feint.classification.attacks.pairs import Kind, Pairs

STEPS_PER_BREAK = 12_000
"""A search runs if it should break an image in this many steps: AutoAttack's cost for three survivors."""
MOST_STEPS = 2000  # for each survivor
REPEATS = 8  # of one search on one pair, in a batch
FIRST_BATCH, BATCH_OVERHEAD = 16, 4  # in searches
PRIOR = ((0.3, 0.1), (0.1, 0.4), (0.03, 1.0))
"""Gains that any kind is credited with before it is tried, and how many times each in `PRIOR_SEARCHES`."""
PRIOR_SEARCHES = 4.0


class Gains:
    """How much one kind of search has raised the best margins, in the unit of a gap."""

    def __init__(self, kind: Kind, pairs: Pairs) -> None:
        self.kind, self.pairs = kind, pairs
        self.sizes, self.weights = torch.tensor(PRIOR, device=pairs.first.device).T
        self.exposure = PRIOR_SEARCHES
        self.tries = torch.zeros_like(pairs.first)
        self.stalled = torch.full_like(pairs.first, torch.nan)
        """The margin at which a pair's last search ended, if that left most of the way to go."""

    def chances(self, gaps: Tensor) -> Tensor:
        """That each of the next searches breaks a pair, (images, rivals, `REPEATS`).

        chance = sum_i weight_i exp(-(gap / gain_i)^2) / exposure / n, since the n-th search of a kind sets a
        record once in n times. Exposure is the sum of 1 / n over the searches made.
        """
        near = gaps < 3 * self.sizes.max()
        if self.kind.from_best:
            near &= self.pairs.margins == self.pairs.margins.amax(dim=1, keepdim=True)
        chance = torch.zeros_like(gaps)
        chance[near] = (-((gaps[near][:, None] / self.sizes) ** 2)).exp() @ self.weights / self.exposure
        turns = self.tries[..., None] + torch.arange(1, REPEATS + 1, device=gaps.device)
        chances = chance.clamp_max(1)[..., None] / turns
        if self.kind.start == "best":  # not random, so a repeat would stall at the same point
            chances[..., 1:] = 0
            chances[self.stalled == self.pairs.margins] = 0
        return chances

    def search(self, rows: Tensor, ranks: Tensor, repeats: Tensor) -> None:
        before, progress = self.pairs.margins[rows, ranks], self.pairs.progress[rows, ranks]
        reached = self.pairs.search(self.kind, rows, ranks, repeats)
        # A success stops at the boundary, so it shows only part of its gain.
        gains = ((reached - before) / progress * (1 + (reached > 0))).clamp_max(2)
        shares = 1 / (self.tries[rows, ranks] + repeats + 1)
        self.exposure += float(shares[~reached.isnan()].sum())
        self.sizes = torch.cat([self.sizes, gains[gains > 0]])
        self.weights = torch.cat([self.weights, 1 / (repeats[gains > 0] + 1)])
        after = self.pairs.margins[rows, ranks]
        self.stalled[rows, ranks] = torch.where(after <= before * 2 / 3, after, torch.nan)
        self.tries.index_put_((rows, ranks), torch.ones_like(shares), accumulate=True)


def allocate(pairs: Pairs, kinds: list[Kind], effort: float) -> Tensor:
    """Run the most promising batch of searches, learn from it, and go on until none is worth its steps.

    Returns each image's chance of falling to `REPEATS` more searches of the kind likeliest to break it.
    """
    records = [Gains(kind, pairs) for kind in kinds]
    worth = 1 / (STEPS_PER_BREAK * effort)
    steps = MOST_STEPS * effort * int((~pairs.found.fooled).sum())
    while steps > 0:
        gaps = pairs.gaps(doubt=1 / (1 + sum(each.tries for each in records)))
        offers = []
        for record in records:
            chances, cost = record.chances(gaps), record.kind.cost
            size = min(max(FIRST_BATCH, 2 * int(record.tries.sum())), int((chances > worth * cost).sum()))
            best = chances.flatten().sort(descending=True, stable=True)
            rate = float(best.values[:size].sum()) / (cost * (size + BATCH_OVERHEAD))
            offers.append((rate, record, torch.unravel_index(best.indices[:size], chances.shape)))
        rate, record, entries = max(offers, key=lambda offer: offer[0])
        if rate <= worth:
            break
        record.search(*entries)
        steps -= record.kind.cost * len(entries[0])
    gaps = pairs.gaps(doubt=0)
    expected = torch.stack([record.chances(gaps).sum(dim=(1, 2)) for record in records]).amax(dim=0)
    return 1 - (-expected).exp()
