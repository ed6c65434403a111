"""Part of a network as torch matrices, and the pass of linear bounds through it.

Tensors are (neurons, columns). Each column is one linear function that is being bounded.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from feint.certify.network import Layer

DENSE_SHARE = 0.12  # of a matrix: with more entries, a dense product is the faster
Relaxation = Callable[[int, Tensor, dict[int, Tensor]], tuple[Tensor, Tensor | float]]
"""From coefficients on a layer's outputs to coefficients on its pre-activations, and a constant.

It may also add to the coefficients on earlier layers' outputs, which it is given by layer.
"""


def as_tensor(matrix: sparse.sparray, like: Tensor) -> Tensor:
    if matrix.nnz >= DENSE_SHARE * np.prod(matrix.shape):
        return torch.from_numpy(matrix.toarray()).to(like)
    rows = matrix.tocsr()
    rows = rows if rows.has_sorted_indices else rows.sorted_indices()  # a copy: the indices may be shared
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR")
        starts, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
        return torch.sparse_csr_tensor(starts, columns, values, size=rows.shape, check_invariants=False).to(
            like
        )


def add_product(total: Tensor | None, matrix: Tensor, columns: Tensor) -> Tensor:
    if total is None:  # a sparse `@` would first fill its result with zeros, and then copy it
        return columns.new_empty(len(matrix), columns.shape[1]).addmm_(matrix, columns, beta=0)
    return total.addmm_(matrix, columns)


@dataclass
class Part:
    """Some of a layer's neurons."""

    weights: dict[int, sparse.csr_array]
    bias: Tensor

    @cached_property
    def matrices(self) -> dict[int, Tensor]:
        return {source: as_tensor(each, self.bias) for source, each in self.weights.items()}

    @cached_property
    def transposes(self) -> dict[int, Tensor]:
        return {source: as_tensor(each.T, self.bias) for source, each in self.weights.items()}


class Subnetwork:
    """The neurons `kept` of each of the first layers, in that order. The others give 0, or are unused."""

    def __init__(
        self, layers: Sequence[Layer], kept: Sequence[np.ndarray], like: Tensor, lower: Sequence[Part] = ()
    ) -> None:
        """`lower` are the first parts, if they have been made before."""
        self.like, self.sizes = like, list(map(len, kept))
        self.kept = [torch.from_numpy(each).to(like.device) for each in kept]
        self.parts = list(lower)
        for layer, own in list(zip(layers, kept, strict=False))[len(lower) :]:
            weights = {source: matrix[own][:, kept[source]] for source, matrix in layer.weights.items()}
            self.parts.append(Part(weights, torch.from_numpy(layer.bias[own]).to(like)))

    def in_float32(self) -> "Subnetwork":
        other = copy.copy(self)
        other.like, other.parts = (
            self.like.float(),
            [Part(each.weights, each.bias.float()) for each in self.parts],
        )
        return other

    def backward(self, objective: Tensor, relax: Relaxation) -> tuple[Tensor, Tensor]:
        """A lower bound on objective . (the last layer's values), as input coefficients and a constant."""
        last, waiting = len(self.sizes) - 1, dict[int, Tensor]()
        constant = self.like.new_zeros(objective.shape[1])
        for index in range(last, 0, -1):
            coefficients, offset = (
                (objective, 0) if index == last else relax(index, waiting.pop(index), waiting)
            )
            constant += self.parts[index].bias @ coefficients + offset
            for source, matrix in self.parts[index].transposes.items():
                waiting[source] = add_product(waiting.get(source), matrix, coefficients)
            if index - 1 not in waiting:  # a side branch that this layer does not depend on
                waiting[index - 1] = self.like.new_zeros(self.sizes[index - 1], len(constant))
        return waiting[0], constant

    def forward(self, inputs: Tensor, activate: Callable[[int, Tensor, list[Tensor]], None]) -> list[Tensor]:
        """Every hidden layer's outputs. `activate` makes them of its pre-activations, in place."""
        outputs = [inputs]
        for index in range(1, len(self.sizes) - 1):
            values = None
            for source, matrix in self.parts[index].matrices.items():
                values = add_product(values, matrix, outputs[source])
            assert values is not None
            activate(index, values.add_(self.parts[index].bias[:, None]), outputs)
            outputs.append(values)
        return outputs
