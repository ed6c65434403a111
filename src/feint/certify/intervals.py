"""Interval bound propagation (Gowal et al. 2018, arXiv:1810.12715), differentiable in the weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.certify.activations import value_range
from feint.certify.graph import Activation, Affine, Average, MaxPool, Node, Product, Selection, in_order
from feint.certify.regions import Ball, Box


class Interval(NamedTuple):
    centre: Tensor
    radius: Tensor
    ellipsoid: bool = False
    """Whether the deviations, each divided by its radius, also have a length of at most 1."""


def margins(scores: Node, region: Box, labels: Tensor) -> Tensor:
    """Lower bounds on the label's score less each class's, (B, classes), in the region's precision."""
    found = _propagated(scores, region)
    rows, (centre, radius, _) = torch.arange(len(labels), device=labels.device), found[scores]
    spread = radius + radius[rows, labels, None]
    if last := _last_layer(scores):
        # Folding the differences into the last layer is far tighter than subtracting its bounds.
        weight, before = last[1].to(centre), found[last[0]]
        differences = weight - weight[labels, None]
        spread = _spread(
            lambda each, by: (by @ each[..., None])[..., 0], before.radius, differences, before.ellipsoid
        )
    return (centre[rows, labels, None] - centre - spread).scatter(1, labels[:, None], 0)


def evaluated(scores: Node, inputs: Tensor) -> Tensor:
    point = inputs.flatten(1).T
    return _propagated(scores, Box(point, torch.zeros_like(point)))[scores].centre


def _propagated(scores: Node, region: Box) -> dict[Node, Interval]:
    first, *nodes = in_order(scores)
    centre, radius = (each.T.reshape(first.shape) for each in (region.centre, region.radius))
    found = {first: Interval(centre, radius, isinstance(region, Ball))}
    for node in nodes:
        found[node] = _through(node, [found[each] for each in node.inputs])
    return found


def _last_layer(node: Node) -> tuple[Node, Tensor] | None:
    """The input and the weight of a linear layer that gives the scores."""
    shape, scale = node.shape, torch.ones(())
    while node.shape == shape and len(node.inputs) == 1:
        if isinstance(node, Product) and node.multiply is F.linear:
            return node.inputs[0], node.weight * scale.to(node.weight.device).view(-1, 1)
        if isinstance(node, Affine) and node.scales[0].shape[:-1].numel() == 1:
            scale = scale * node.scales[0].flatten()
        elif not (isinstance(node, Selection) and node.reshapes):
            break
        node = node.inputs[0]
    return None


def _spread(multiply: Any, radius: Tensor, weight: Tensor, ellipsoid: bool) -> Tensor:
    if ellipsoid:  # Cauchy-Schwarz
        return multiply(radius.square(), weight.square()).clamp_min(1e-30).sqrt()
    return multiply(radius, weight.abs())


def _through(node: Node, given: list[Interval]) -> Interval:
    centre, radius, ellipsoid = given[0]
    match node:
        case Affine():
            terms = [(scale.to(centre), each) for scale, each in zip(node.scales, given, strict=True)]
            moved = sum((scale * each.centre for scale, each in terms), node.shift.to(centre))
            widths = sum((scale.abs() * each.radius for scale, each in terms), centre.new_zeros(()))
            same = len(given) == 1 and centre.shape == node.shape
            return Interval(moved, widths.expand(node.shape), ellipsoid and same)
        case Product():
            weight = node.weight.to(centre)
            return Interval(node.multiply(centre, weight), _spread(node.multiply, radius, weight, ellipsoid))
        case Average():
            radii = [each.radius for each in given]
            widths = node.apply(*radii) - node.apply(*map(torch.zeros_like, radii))
            kept = ellipsoid and isinstance(node, Selection) and not node.repeats
            return Interval(node.apply(*(each.centre for each in given)), widths, kept)
        case Activation():
            low, high = value_range(node.function, centre - radius, centre + radius)
        case MaxPool():
            settings = node.kernel, node.stride, node.padding, node.dilation, node.ceil_mode
            low, high = (F.max_pool2d(centre + sign * radius, *settings) for sign in (-1, 1))
    return Interval((low + high) / 2, (high - low) / 2)
