"""A model as a graph of the few kinds of step that can be bounded. Shapes are those that were traced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.certify.activations import Function

Sizes = Any
"""One for each axis of an image, or one for both."""


@dataclass(eq=False)
class Node:
    """On its own, the input."""

    inputs: Sequence["Node"]
    shape: torch.Size


@dataclass(eq=False)
class Affine(Node):
    """shift + sum of scale * input, element by element."""

    scales: Sequence[Tensor]
    shift: Tensor


@dataclass(eq=False)
class Product(Node):
    """A convolution or a matrix product, without its bias."""

    multiply: Callable[[Tensor, Tensor], Tensor]
    """Takes the input and the weight."""
    weight: Tensor


@dataclass(eq=False)
class Convolution(Product):
    """A plain one in two dimensions."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes


@dataclass(eq=False)
class Average(Node):
    """An affine map with no negative coefficient, such as average pooling."""

    apply: Callable[..., Tensor]


@dataclass(eq=False)
class Selection(Average):
    """Each output is one of the inputs' values, or a constant."""

    repeats: bool
    """Whether a value may be taken more than once."""

    @property
    def reshapes(self) -> bool:
        """Whether it keeps every value, in order."""
        places = torch.arange(self.shape.numel(), dtype=torch.float64)
        if self.repeats or self.inputs[0].shape.numel() != len(places):
            return False
        return torch.equal(self.apply(places.view(self.inputs[0].shape)).flatten(), places)


@dataclass(eq=False)
class Activation(Node):
    function: Function


@dataclass(eq=False)
class MaxPool(Node):
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    ceil_mode: bool


@dataclass(eq=False)
class Softmax(Node):
    """Or its logarithm. Neither changes the top class, so a model may end with one."""


def in_order(output: Node) -> list[Node]:
    """The nodes that `output` depends on, each after its inputs. The first is the model's input."""
    ordered: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        if missing := [node for node in waiting[-1].inputs if node not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
