"""The graph as layers of neurons joined by sparse matrices, which is all that the tighter bounds know."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from feint.certify.activations import RELU, Function, PiecewiseLinear
from feint.certify.graph import (
    Activation,
    Affine,
    Average,
    Convolution,
    MaxPool,
    Node,
    Product,
    Selection,
    in_order,
)
from feint.core.errors import InputError

MOST_CONNECTIONS = 50_000_000
MOST_VALUES = 100_000  # in one layer
PROBED_VALUES = 4_000_000  # at once


class TooLarge(InputError):
    def __init__(self) -> None:
        super().__init__(
            f"the network is over the limit for CROWN of {MOST_CONNECTIONS:,} connections between neurons, "
            f"or {MOST_VALUES:,} neurons in a layer. `ibp` and `smoothing` have no limit"
        )


@dataclass
class Layer:
    """activation(bias + sum of weights[k] @ the output of layer k). Layer 0 is the input."""

    weights: dict[int, sparse.csr_array]
    bias: np.ndarray
    activation: Function | None = None

    @property
    def is_relu(self) -> bool:
        return isinstance(self.activation, PiecewiseLinear)

    def __add__(self, other: "Layer") -> "Layer":
        weights = dict(self.weights)
        for source, matrix in other.weights.items():
            weights[source] = weights[source] + matrix if source in weights else matrix
        return Layer(weights, self.bias + other.bias)

    def times(self, matrix: sparse.csr_array) -> "Layer":
        for weight in self.weights.values():
            if (
                min(np.diff(weight.indptr)[matrix.indices].sum(), matrix.shape[0] * weight.shape[1])
                > MOST_CONNECTIONS
            ):
                raise TooLarge
        return Layer({source: matrix @ each for source, each in self.weights.items()}, matrix @ self.bias)

    def shifted(self, shift: Any) -> "Layer":
        return Layer(self.weights, self.bias + shift)


def layers_of(scores: Node) -> list[Layer]:
    """For a graph that was traced on one example. The last layer gives the scores."""
    nodes = in_order(scores)
    if max(node.shape.numel() for node in nodes) > MOST_VALUES:
        raise TooLarge
    builder = _Builder()
    found = {nodes[0]: builder.added(Layer({}, np.zeros(nodes[0].shape.numel())))}
    for node in nodes[1:]:
        found[node] = builder.through(node, [found[each] for each in node.inputs])
    builder.added(found[scores])
    return builder.layers


class _Builder:
    """Linear steps are multiplied together. Only an activation ends a layer."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def added(self, layer: Layer, activation: Function | None = None) -> Layer:
        """Make `layer` one of the network's, and return its output."""
        self.layers.append(Layer(layer.weights, layer.bias, activation))
        if sum(matrix.nnz for each in self.layers for matrix in each.weights.values()) > MOST_CONNECTIONS:
            raise TooLarge
        size = len(layer.bias)
        return Layer({len(self.layers) - 1: sparse.eye_array(size, format="csr")}, np.zeros(size))

    def through(self, node: Node, given: list[Layer]) -> Layer:
        match node:
            case Activation(function=PiecewiseLinear() as function) if not function.is_relu:
                values = self.added(given[0])
                bent = (
                    _scaled(self.added(values.shifted(-knot), RELU), change, node.shape)
                    for knot, change in function.bends
                )
                return sum(bent, _scaled(values, function.slope, node.shape).shifted(function.constant))
            case Activation():
                return self.added(given[0], node.function)
            case MaxPool():
                values = (
                    given[0]
                    if max(w.nnz for w in given[0].weights.values()) <= len(given[0].bias)
                    else self.added(given[0])
                )
                return self._largest([values.times(each) for each in _window_members(node)])
        terms = (each.times(matrix) for each, matrix in zip(given, _matrices(node), strict=True))
        return reduce(Layer.__add__, terms).shifted(_constant(node))

    def _largest(self, rivals: list[Layer]) -> Layer:
        """max(a, b) = a + ReLU(b - a), so that branching can split a maximum too."""
        if len(rivals) == 1:
            return rivals[0]
        first, second = self._largest(rivals[::2]), self._largest(rivals[1::2])
        return first + self.added(second + _scaled(first, -1.0, torch.Size([len(first.bias)])), RELU)


def _flat(values: Tensor | float, shape: torch.Size) -> np.ndarray:
    return torch.as_tensor(values, dtype=torch.float64).detach().cpu().expand(shape).flatten().numpy()


def _scaled(layer: Layer, scale: Tensor | float, shape: torch.Size) -> Layer:
    return layer.times(sparse.diags_array(_flat(scale, shape), format="csr"))


def _numbered(shape: torch.Size, device: Any = None) -> Tensor:
    """From 1, so that 0 can stand for a constant."""
    return torch.arange(1, shape.numel() + 1, dtype=torch.float64, device=device).view(shape)


def _sparse(numbers: np.ndarray, values: Any, width: int) -> sparse.csr_array:
    """A matrix from each row's column `numbers`, (rows, any), and their `values`."""
    values = np.broadcast_to(values, numbers.shape)
    kept = (numbers > 0) & (values != 0)
    starts = np.concatenate([[0], kept.sum(axis=1).cumsum()]).astype(np.int32)
    columns = numbers[kept].round().astype(np.int32) - 1
    return sparse.csr_array((values[kept].astype(np.float64), columns, starts), (len(numbers), width))


def _constant(node: Node) -> Any:
    if isinstance(node, Average):
        return _flat(node.apply(*_zeros(node)), node.shape)
    return _flat(node.shift, node.shape) if isinstance(node, Affine) else 0


def _zeros(node: Node) -> list[Tensor]:
    return [torch.zeros(each.shape, dtype=torch.float64) for each in node.inputs]


def _matrices(node: Node) -> list[sparse.csr_array]:
    """The linear map from each input."""
    shapes = [each.shape for each in node.inputs]
    match node:
        case Affine():
            return [
                _sparse(
                    _flat(_numbered(shape), node.shape)[:, None],
                    _flat(scale, node.shape)[:, None],
                    shape.numel(),
                )
                for shape, scale in zip(shapes, node.scales, strict=True)
            ]
        case Selection():
            zeros, constant = _zeros(node), _constant(node)
            taken = (
                node.apply(*zeros[:at], _numbered(shape), *zeros[at + 1 :]) for at, shape in enumerate(shapes)
            )
            return [
                _sparse((_flat(each, node.shape) - constant)[:, None], 1, shape.numel())
                for each, shape in zip(taken, shapes, strict=True)
            ]
        case Convolution():
            return [_convolution(node)]
        case Product():
            weight = node.weight.detach().cpu().double()
            return [_probed(lambda values: node.multiply(values, weight), shapes[0], node.shape)]
    assert isinstance(node, Average)
    return [_probed(node.apply, shapes[0], node.shape)]


def _convolution(node: Convolution) -> sparse.csr_array:
    shape, weight = node.inputs[0].shape, node.weight.detach().cpu().flatten(1).numpy()
    if node.shape.numel() * weight.shape[1] > MOST_CONNECTIONS:
        raise TooLarge
    windows = F.unfold(_numbered(shape), node.weight.shape[2:], node.dilation, node.padding, node.stride)
    by_group = windows.int().view(shape[0], -1, weight.shape[1], windows.shape[2]).transpose(2, 3)
    numbers = by_group.repeat_interleave(len(weight) // by_group.shape[1], dim=1).numpy()
    values = np.broadcast_to(weight[:, None], numbers.shape)
    return _sparse(numbers.reshape(-1, weight.shape[1]), values.reshape(-1, weight.shape[1]), shape.numel())


def _probed(apply: Any, shape: torch.Size, output: torch.Size) -> sparse.csr_array:
    """The Jacobian of a linear function, some rows at a time."""
    with torch.enable_grad():
        values = apply(leaf := torch.zeros(shape, dtype=torch.float64, requires_grad=True)).flatten()
    blocks = []
    for rows in torch.arange(output.numel()).split(max(PROBED_VALUES // max(shape.numel(), len(values)), 1)):
        picks = F.one_hot(rows, len(values)).double()
        (block,) = torch.autograd.grad(values, leaf, picks, retain_graph=True, is_grads_batched=True)
        blocks.append(sparse.csr_array(block.flatten(1).numpy()))
    return sparse.vstack(blocks, format="csr")


def _window_members(node: MaxPool) -> list[sparse.csr_array]:
    """For each place in the window, the map that picks it. Padding repeats a real member."""
    shape, (down, across) = node.inputs[0].shape, node.shape[-2:]
    kernel, stride, padding, dilation = (
        tuple(each) * (2 // len(each)) for each in (node.kernel, node.stride, node.padding, node.dilation)
    )
    planes = _numbered(shape).view(-1, 1, *shape[-2:])
    padded = F.pad(planes, (padding[1], padding[1] + stride[1], padding[0], padding[0] + stride[0]))
    fitted = (padded.shape[2] - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1
    windows = F.unfold(padded, kernel, dilation, 0, stride).unflatten(2, (fitted, -1))[..., :down, :across]
    windows = windows.where(windows > 0, windows.amax(dim=1, keepdim=True))
    return [_sparse(each.reshape(-1, 1).numpy(), 1, shape.numel()) for each in windows.unbind(1)]
