"""Upper planes for ReLUs that use each input's own range, and so cut into the usual triangle.

They are the facets of a neuron's exact convex hull over a box (Anderson et al. 2020, arXiv:1811.01988).
Write a neuron as v = least + sum_j span_j t_j, with each t_j in [0, 1]. For any shares g_j in [0, 1],

    ReLU(v) <= sum_j g_j span_j t_j + ReLU(least + sum_j (1 - g_j) span_j).

The triangle's chord has all shares equal. One plane for each neuron serves a whole batch of subdomains, and
follows the search as it moves on.
"""

from collections.abc import Mapping

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from feint.certify.linear import add_product, as_tensor

MOST_EDGES = 1_000_000  # of a layer; they are sorted after each batch
PACE = 0.25  # the share of the way to the tightest plane that one update goes


class Planes:
    """One for each row of `weights`. `ranges` are the least and greatest outputs of each source layer."""

    def __init__(
        self,
        weights: Mapping[int, sparse.csr_array],
        bias: Tensor,
        ranges: Mapping[int, tuple[Tensor, Tensor]],
    ) -> None:
        self.sources, self.matrix = list(weights), sparse.hstack(list(weights.values()), format="csr")
        self.matrix.sort_indices()
        self.widths = [each.shape[1] for each in weights.values()]
        counts = np.diff(self.matrix.indptr)
        self.real = torch.from_numpy(np.arange(counts.max()) < counts[:, None]).to(bias.device)
        """The edges, in rows that are padded to one length."""
        self.columns = torch.zeros_like(self.real, dtype=torch.long)
        self.weights = torch.zeros_like(self.real, dtype=bias.dtype)
        self.columns[self.real] = torch.from_numpy(self.matrix.indices).to(self.columns)
        self.weights[self.real] = torch.from_numpy(self.matrix.data).to(bias)
        low, high = (torch.cat([ranges[source][end] for source in weights])[self.columns] for end in (0, 1))
        self.corner, self.spans = torch.where(self.weights > 0, low, high), self.weights.abs() * (high - low)
        self.least = bias + (self.weights * self.corner).sum(dim=1)
        self.most = (self.least + self.spans.sum(dim=1))[:, None]
        chord = self.most / (self.most - self.least[:, None]).clamp_min(1e-300)
        self._set(chord.clamp(0, 1).expand_as(self.weights))

    def _set(self, shares: Tensor) -> None:
        self.shares, slopes = shares, shares * self.weights
        rest = (self.least + ((1 - shares) * self.spans).sum(dim=1)).relu()
        constant = rest - (slopes * self.corner).sum(dim=1)
        matrix = sparse.csr_array(
            (slopes[self.real].cpu().numpy(), self.matrix.indices, self.matrix.indptr), self.matrix.shape
        )
        transpose = as_tensor(matrix.T, constant)
        self._matrix = as_tensor(matrix, constant.float())
        self._by_type = {
            each: (transpose.to(each), constant.to(each)) for each in (torch.float32, torch.float64)
        }

    def backward(self, coefficients: Tensor, waiting: dict[int, Tensor]) -> Tensor:
        """Add the weighted planes to the coefficients `waiting` on their sources. Returns the constant."""
        transpose, constant = self._by_type[coefficients.dtype]
        parts = add_product(None, transpose, coefficients).split(self.widths)
        for source, part in zip(self.sources, parts, strict=True):
            waiting[source] = waiting[source].add_(part) if source in waiting else part
        return constant @ coefficients

    def forward(self, outputs: list[Tensor]) -> Tensor:
        return add_product(None, self._matrix, self._joined(outputs)).add_(
            self._by_type[torch.float32][1][:, None]
        )

    def approach(self, outputs: list[Tensor]) -> None:
        """Move towards the planes that are lowest at one point: full shares for the smallest t_j."""
        point = self._joined(outputs)[self.columns]
        order = (self.weights * (point - self.corner) / self.spans.clamp_min(1e-300)).float().argsort(dim=1)
        spans = self.spans.gather(1, order)
        shares = ((self.most - spans.cumsum(dim=1) + spans) / spans.clamp_min(1e-300)).clamp_(0, 1)
        self._set(self.shares.lerp(torch.empty_like(shares).scatter_(1, order, shares), PACE))

    def _joined(self, outputs: list[Tensor]) -> Tensor:
        parts = [outputs[source] for source in self.sources]
        return torch.cat(parts) if parts[1:] else parts[0]
