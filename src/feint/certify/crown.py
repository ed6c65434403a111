"""Linear bounds on every neuron (CROWN, Zhang et al. 2018, arXiv:1811.00866), in float64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.certify.activations import Function, Smooth, value_range
from feint.certify.linear import Part, Subnetwork, as_tensor
from feint.certify.network import Layer
from feint.certify.regions import Ball, Box, dot

CHUNK_VALUES = 100_000  # coefficients of one layer at once; more would fall out of a CPU's cache
TILE_COLUMNS = 600  # bounds that repay the overhead of a pass of their own


@dataclass
class Lines:
    """below v + under <= activation(v) <= above v + over, for v in a neuron's interval."""

    below: Tensor
    above: Tensor
    over: Tensor
    under: Tensor | None = None

    @classmethod
    def of(cls, function: Function, low: Tensor, high: Tensor) -> "Lines":
        if isinstance(function, Smooth):
            (below, under), (above, over) = function.lines(low, high)
            return cls(below, above, over, under)
        return cls.relu(low, high)

    @classmethod
    def relu(cls, low: Tensor, high: Tensor) -> "Lines":
        low, high = low.clamp_max(0), high.clamp_min(0)
        above = high / (high - low).clamp_min(torch.finfo(low.dtype).tiny)
        return cls((above > 0.5).to(low), above, -above * low)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Lines":
        return replace(self, **{name: change(each) for name, each in vars(self).items() if each is not None})

    def relax(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        negative = coefficients.clamp_max(0)
        positive = coefficients.sub_(negative)
        offset = dot(self.over, negative) + (0 if self.under is None else dot(self.under, positive))
        return positive.mul_(self.below).addcmul_(negative, self.above), offset


def _taken(values: Tensor, neurons: Tensor, examples: Tensor) -> Tensor:
    """(neurons, 1) if `examples`, which are in order, are all one. Otherwise (neurons, 1, examples)."""
    if examples[0] == examples[-1]:
        return values[neurons, examples[0], None]
    span = values[neurons, examples[0] : examples[-1] + 1]
    return span.gather(1, (examples - examples[0]).expand(len(neurons), -1))[:, None]


@dataclass
class Bounds:
    """Each layer's pre-activations lie between these, (neurons, examples)."""

    low: list[Tensor]
    high: list[Tensor]
    live: dict[int, list[Part]] = field(default_factory=dict)
    """For each example, the first layers without the neurons that are always off."""

    def of(self, example: int) -> "Bounds":
        low, high = ([each[:, example, None].clone() for each in side] for side in (self.low, self.high))
        return Bounds(low, high)


class Crown:
    def __init__(self, layers: Sequence[Layer], shape: torch.Size, device: torch.device) -> None:
        """`shape` is the input's, and ends with its height and width."""
        self.layers, self.like = layers, torch.empty(0, dtype=torch.float64, device=device)
        self.weights, self.magnitudes = (
            [
                {source: as_tensor(change(w), self.like) for source, w in layer.weights.items()}
                for layer in layers
            ]
            for change in (lambda matrix: matrix, abs)
        )
        grid = np.indices(shape)[-2:].reshape(2, -1).T
        self.places = [(grid + 0.5) / shape[-2:]]
        """Where in the image each neuron looks, as shares of its sides."""
        for layer in layers[1:]:
            links = [(matrix != 0, self.places[source]) for source, matrix in layer.weights.items()]
            counts = sum(linked.sum(axis=1) for linked, _ in links)
            self.places.append(
                sum(linked @ places for linked, places in links) / np.maximum(counts, 1)[:, None]
            )
        self._tiles = cache(self._tiles)  # type: ignore[method-assign]

    def bounds(self, region: Box, labels: Tensor) -> tuple[Bounds, Tensor]:
        """Bounds on the hidden layers, and on the label's score less each class's, (examples, classes)."""
        found = Bounds([region.centre - region.radius], [region.centre + region.radius])
        outputs, lines = [(region.centre, region.radius)], dict[int, Lines]()
        for index, layer in enumerate(self.layers[1:-1], 1):
            low, high = self._intervals(index, outputs, region)
            found.low.append(low)
            found.high.append(high)
            if layer.activation and (
                any(layer.weights) or isinstance(region, Ball)
            ):  # or else they are exact
                smooth = isinstance(layer.activation, Smooth)
                self._tighten(index, (low < high) if smooth else (low < 0) & (high > 0), found, lines, region)
            if layer.activation:
                lines[index] = Lines.of(layer.activation, low, high)
                low, high = value_range(layer.activation, low, high)
            outputs.append(((low + high) / 2, (high - low) / 2))
        last, classes = len(self.layers) - 1, len(self.layers[-1].bias)
        margins = []
        for example, label in enumerate(labels.tolist()):
            part = self._live(found, last, example, np.arange(classes))
            objective = -torch.eye(classes).to(self.like)
            objective[label] += 1
            margins.append(self._lowest(part, objective, labels.new_full((classes,), example), lines, region))
        return found, torch.stack(margins)

    def _intervals(
        self, index: int, outputs: list[tuple[Tensor, Tensor]], region: Box
    ) -> tuple[Tensor, Tensor]:
        bias = torch.from_numpy(self.layers[index].bias).to(self.like)[:, None]
        centre = sum((matrix @ outputs[source][0] for source, matrix in self.weights[index].items()), bias)
        radius = sum(matrix @ outputs[source][1] for source, matrix in self.magnitudes[index].items())
        return centre - radius, centre + radius

    def _tighten(
        self, index: int, open_: Tensor, found: Bounds, lines: dict[int, Lines], region: Box
    ) -> None:
        low, high = found.low[index], found.high[index]
        for part, examples in self._parts(index, open_, found):
            own = part.kept[index]
            places, neurons = open_[own][:, examples].T.nonzero().T
            size = max(CHUNK_VALUES // max(part.sizes), 64)
            for some, columns in zip(neurons.split(size), examples[places].split(size), strict=True):
                if len(some):
                    picked = F.one_hot(some, len(own)).T.to(self.like)
                    both = self._lowest(part, torch.cat([picked, -picked], dim=1), columns, lines, region)
                    at, (lower, upper) = (own[some], columns), both.chunk(2)
                    low[at], high[at] = low[at].maximum(lower), high[at].minimum(-upper)

    def _parts(self, index: int, open_: Tensor, found: Bounds) -> Iterator[tuple[Subnetwork, Tensor]]:
        """Neurons that look at one tile of all the images need few others; so do one image's live ones."""
        examples = torch.arange(open_.shape[1], device=open_.device)
        side = 2 ** round(np.log2(max(2 * int(open_.sum()) / TILE_COLUMNS, 1)) / 2)
        if side > 1 and (tiles := self._tiles(index, side)):
            yield from ((tile, examples) for tile in tiles)
            return
        for example in examples[open_.any(dim=0)].tolist():
            neurons = open_[:, example].nonzero()[:, 0].cpu().numpy()
            yield self._live(found, index, example, neurons), examples[example, None]

    def _tiles(self, index: int, side: int) -> list[Subnetwork]:
        """None if the layer's neurons each see most of the image."""
        cells, tiles = (self.places[index] * side).astype(int) @ [side, 1], []
        for cell in np.unique(cells):
            wanted = [np.zeros(len(layer.bias), bool) for layer in self.layers[:index]] + [cells == cell]
            for later in range(index, 0, -1):
                for source, matrix in self.layers[later].weights.items():
                    wanted[source][matrix[wanted[later]].indices] = True
            if wanted[0].mean() > 0.5:
                return []
            tiles.append(Subnetwork(self.layers, list(map(np.flatnonzero, wanted)), self.like))
        return tiles

    def _live(self, found: Bounds, index: int, example: int, neurons: np.ndarray) -> Subnetwork:
        kept = [
            np.flatnonzero(((high[:, example] > 0) | (not layer.is_relu)).cpu())
            for layer, high in zip(self.layers[:index], found.high, strict=False)
        ]
        part = Subnetwork(self.layers, [*kept, neurons], self.like, found.live.get(example, ()))
        found.live[example] = part.parts[:-1]
        return part

    def _lowest(
        self, part: Subnetwork, objective: Tensor, examples: Tensor, lines: dict[int, Lines], region: Box
    ) -> Tensor:
        """The columns of `objective` are of `examples` in turn, once or several times over."""
        shape = (-1,) if examples[0] == examples[-1] else (objective.shape[1] // len(examples), -1)

        def relax(index: int, coefficients: Tensor, _: object) -> tuple[Tensor, Tensor | float]:
            if index not in lines:
                return coefficients, 0
            own = lines[index].mapped(lambda values: _taken(values, part.kept[index], examples))
            relaxed, offset = own.relax(coefficients.unflatten(1, shape))
            return relaxed.flatten(1), offset.flatten()

        coefficients, constant = part.backward(objective, relax)
        own = region.mapped(lambda values: _taken(values, part.kept[0], examples))
        return constant + own.lowest(coefficients.unflatten(1, shape)).flatten()
