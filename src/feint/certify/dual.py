"""One image's linear bounds with free parameters, raised by gradient ascent.

An unstable ReLU has a lower slope in [0, 1] (alpha-CROWN, Xu et al. 2021, arXiv:2011.13824), and a share
of its upper line that goes to its plane in `cuts`. Once it is split, the slope's place holds the split's
multiplier (beta-CROWN, Wang et al. 2021, arXiv:2103.06624). Any values in range give a sound bound, so they
are searched in float32, and the bound is then computed in float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor
from torch.nn import functional as F

from feint.certify.activations import value_range
from feint.certify.crown import Bounds, Lines
from feint.certify.cuts import MOST_EDGES, Planes
from feint.certify.linear import Subnetwork
from feint.certify.network import Layer
from feint.certify.regions import Ball, Box

MOST_MULTIPLIER = 1e4
MULTIPLIER_SCALE = 2  # times a layer's typical coefficient, so that one rate suits slopes and multipliers


@dataclass
class _Splits:
    """What the `sides` of some subdomains make of each unstable ReLU, (neurons, columns)."""

    unsplit: Tensor
    slope: Tensor
    intercept: Tensor
    side: Tensor


@dataclass
class Pass:
    """A bound, with what its gradient and the choice of a split need."""

    value: Tensor
    coefficients: Tensor
    point: Tensor
    """The input at which the linear bound is lowest."""
    positive: dict[int, Tensor] = field(default_factory=dict)
    """By layer, the coefficients on unsplit ReLUs' outputs that are above zero."""
    negative: dict[int, Tensor] = field(default_factory=dict)
    """And those below, with all of the split ones'."""


class Dual:
    """Bounds functions of the neurons `outputs` of the last of `layers`.

    A column is a subdomain. Its `sides` are 1 for a ReLU that is split on, -1 for off, and otherwise 0.
    """

    def __init__(
        self, layers: Sequence[Layer], bounds: Bounds, region: Box, outputs: np.ndarray, *, cuts: bool = False
    ) -> None:
        kept, self.unstable, self.count = [np.arange(len(bounds.low[0]))], dict[int, slice](), 0
        for index, layer in enumerate(layers[1:-1], 1):
            low, high = (side[index][:, 0].cpu().numpy() for side in (bounds.low, bounds.high))
            if not layer.is_relu:
                kept.append(np.arange(len(low)))
                continue
            unstable = np.flatnonzero((low < 0) & (high > 0))
            kept.append(np.concatenate([unstable, np.flatnonzero((low >= 0) & (high > 0))]))
            if len(unstable):
                self.unstable[index] = slice(self.count, self.count + len(unstable))
                self.count += len(unstable)
        exact = Subnetwork(layers, [*kept, outputs], bounds.low[0])
        ranges = [
            (low[own], high[own])
            for low, high, own in zip(bounds.low, bounds.high, exact.kept[:-1], strict=False)
        ]
        self.low, self.high = (
            torch.cat(
                [exact.like[:0], *(ranges[k][end][: _length(rows)] for k, rows in self.unstable.items())]
            )
            for end in (0, 1)
        )
        self.chord = Lines.relu(self.low, self.high)
        self.scale = torch.ones_like(self.low)
        smooth = {
            index: Lines.of(layer.activation, *ranges[index])
            for index, layer in enumerate(layers[:-1])
            if layer.activation and not layer.is_relu
        }
        self._by_type = {
            torch.float64: (exact, region, smooth),
            torch.float32: (
                exact.in_float32(),
                region.mapped(Tensor.float),
                {k: each.mapped(Tensor.float) for k, each in smooth.items()},
            ),
        }
        self.planes: dict[int, tuple[Planes, slice]] = {}
        self.size = self.count
        if cuts:
            self._add_planes(layers, exact, ranges, isinstance(region, Ball))

    def _add_planes(
        self, layers: Sequence[Layer], exact: Subnetwork, ranges: list[tuple[Tensor, Tensor]], ball: bool
    ) -> None:
        outputs = {}
        for index, (low, high) in enumerate(ranges):
            ends, activation = (low[:, 0], high[:, 0]), layers[index].activation
            outputs[index] = value_range(activation, *ends) if activation else ends
        for index, rows in self.unstable.items():
            weights = {
                source: matrix[: _length(rows)] for source, matrix in exact.parts[index].weights.items()
            }
            width = np.sum([np.diff(matrix.indptr) for matrix in weights.values()], axis=0).max()
            if 2 < width <= MOST_EDGES / _length(rows) and not (
                ball and 0 in weights
            ):  # a ball's box is far too wide
                planes = Planes(weights, exact.parts[index].bias[: _length(rows)], outputs)
                self.planes[index] = planes, slice(self.size, self.size + _length(rows))
                self.size += _length(rows)

    def start(self, columns: int) -> tuple[Tensor, Tensor]:
        """The sides and parameters of subdomains without splits."""
        slopes = self.chord.above.float().expand(-1, columns)
        return torch.zeros_like(slopes), torch.cat(
            [slopes, slopes.new_zeros(self.size - self.count, columns)]
        )

    def fit_scales(self, found: Pass) -> None:
        for index, rows in self.unstable.items():
            typical = (found.positive[index] + found.negative[index]).square().mean().sqrt()
            self.scale[rows] = MULTIPLIER_SCALE * typical.clamp_min(1e-6)

    def bound(self, objective: Tensor, sides: Tensor, parameters: Tensor) -> Pass:
        """In the type of `parameters`."""
        return self._backward(objective.to(parameters), self._splits(sides.to(parameters)), parameters)

    def _splits(self, sides: Tensor) -> _Splits:
        unsplit = 1 - sides.abs()
        slope = sides.clamp_min(0).addcmul_(unsplit, self.chord.above.to(sides))
        return _Splits(unsplit, slope, unsplit * self.chord.over.to(sides), sides * self.scale.to(sides))

    def _backward(self, objective: Tensor, splits: _Splits, parameters: Tensor) -> Pass:
        network, region, smooth = self._by_type[parameters.dtype]
        found = Pass(objective, objective, objective)

        def relax(
            index: int, coefficients: Tensor, waiting: dict[int, Tensor]
        ) -> tuple[Tensor, Tensor | float]:
            if index in smooth:
                found.positive[index] = coefficients.clamp_min(0)
                return smooth[index].relax(coefficients)
            if not (rows := self.unstable.get(index)):
                return coefficients, 0
            # a ReLU(v) >= (a+ alpha + a- slope - side beta) v + a- intercept
            own, offset = coefficients[: _length(rows)], parameters.new_zeros(())
            positive = found.positive[index] = own.clamp_min(0).mul_(splits.unsplit[rows])
            negative = found.negative[index] = own - positive
            if index in self.planes:
                planes, shares = self.planes[index]
                given = (negative * splits.unsplit[rows]).mul_(parameters[shares])
                negative, offset = negative - given, planes.backward(given, waiting)
            torch.mul(negative, splits.slope[rows], out=own).addcmul_(
                positive - splits.side[rows], parameters[rows]
            )
            return coefficients, offset + (negative * splits.intercept[rows]).sum(dim=0)

        coefficients, constant = network.backward(objective, relax)
        found.coefficients, found.point = coefficients, region.minimiser(coefficients)
        found.value = constant + (coefficients * found.point).sum(dim=0)
        return found

    def _gradient(self, found: Pass, splits: _Splits, parameters: Tensor) -> tuple[Tensor, list[Tensor]]:
        """By running the lowest point forward along the lines that were chosen. Also gives its outputs."""
        network, _, smooth = self._by_type[parameters.dtype]
        gradient = torch.empty_like(parameters)

        def activate(index: int, values: Tensor, outputs: list[Tensor]) -> None:
            if lines := smooth.get(index):
                below, above = (
                    lines.below * values + cast(Tensor, lines.under),
                    lines.above * values + lines.over,
                )
                torch.lerp(above, below, found.positive[index].sign(), out=values)
            elif rows := self.unstable.get(index):
                own, positive = values[: _length(rows)], found.positive[index]
                torch.sub(positive, splits.side[rows], out=gradient[rows]).mul_(own)
                above = torch.addcmul(splits.intercept[rows], splits.slope[rows], own)
                if index in self.planes:
                    planes, shares = self.planes[index]
                    excess = planes.forward(outputs).sub_(above).mul_(splits.unsplit[rows])
                    torch.mul(found.negative[index], excess, out=gradient[shares])
                    above.addcmul_(excess, parameters[shares])
                torch.lerp(above, own.mul_(parameters[rows]), positive.sign(), out=own)

        return gradient, network.forward(found.point, activate)

    def ascend(
        self,
        objective: Tensor,
        sides: Tensor,
        parameters: Tensor,
        steps: int,
        rate: float,
        enough: float = torch.inf,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each column's best float32 bound and parameters, and the mean of each layer's lowest points.

        That mean approaches the solution of the linear programme, of which this is the dual.
        """
        splits, parameters = self._splits(sides), parameters.clone()
        highest = torch.ones_like(parameters)
        highest[: self.count] += sides.abs() * MOST_MULTIPLIER
        best, kept = parameters.new_full(parameters.shape[1:], -torch.inf), parameters.clone()
        optimizer = torch.optim.Adam([parameters], betas=(0.5, 0.99), eps=1e-12, maximize=True, fused=True)
        means: list[Tensor] = []
        for step in range(steps):
            found = self._backward(objective, splits, parameters)
            gradient, outputs = self._gradient(found, splits, parameters)
            kept.lerp_(parameters, (found.value > best).float())
            best = best.fmax(found.value)
            outputs[1:] = [each.mean(dim=1, keepdim=True) for each in outputs[1:]]
            means = [
                old.lerp_(new, 2 / (step + 2)) for old, new in zip(means, outputs, strict=False)
            ] or outputs
            if step == steps - 1 or best.min() > enough:
                break
            optimizer.param_groups[0]["lr"], parameters.grad = rate * (2 / steps) ** (step / steps), gradient
            optimizer.step()
            torch.minimum(parameters.clamp_min_(0), highest, out=parameters)
        return best, kept.clamp_min_(0).clamp_max_(highest), means

    def solved(self, objective: Tensor, sides: Tensor) -> Tensor:
        """The best parameters for one subdomain of a box in which every ReLU is split.

        The network is affine there, so they are the duals of a linear programme. Its constraints may be
        violated at a price, which leaves an empty subdomain a solution too.
        """
        region, parameters = self._by_type[torch.float64][1], self.low.new_zeros(self.size, self.count + 1)
        parameters[: self.count, 1:].fill_diagonal_(1)
        found = self.bound(F.pad(objective, (0, self.count)), sides.expand(-1, self.count + 1), parameters)
        constants = (found.value - (found.coefficients * found.point).sum(dim=0)).cpu().numpy()
        goal, *rows = found.coefficients.T.cpu().numpy()
        ends = torch.cat([region.centre - region.radius, region.centre + region.radius], dim=1).tolist()
        costs, limits = np.append(goal, [MOST_MULTIPLIER] * self.count), ends + [(0, None)] * self.count
        answer = linprog(costs, np.hstack([rows, -np.eye(self.count)]), -constants[1:], bounds=limits)
        multipliers = torch.from_numpy(-answer.ineqlin.marginals if answer.success else np.zeros(self.count))
        return F.pad(multipliers.clamp_min(0), (0, self.size - self.count)).to(sides)

    def move_planes(self, means: list[Tensor]) -> None:
        point = [each.mean(dim=1).double() for each in means]
        for planes, _ in self.planes.values():
            planes.approach(point)


def _length(rows: slice) -> int:
    return rows.stop - rows.start
