"""The bounds of one model on images of one size, checked against the model itself."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from feint.certify import intervals
from feint.certify.crown import Bounds, Crown
from feint.certify.graph import Node
from feint.certify.network import layers_of
from feint.certify.regions import region_of
from feint.certify.tracing import Unsupported, trace
from feint.core.engine.admission import agree
from feint.core.engine.precision import full_float32
from feint.core.randomness import Dice
from feint.core.threats import Linf, Threat

INTERVAL_VALUES = 400_000  # of the images that are traced together
CROWN_NEURONS = 1_000_000  # of the images that are bounded together
ROUNDING = 2e-5  # as a share of the largest score: more than float32 was seen to move a margin


class Verifier:
    """Refuses a model that it cannot bound. `images` are real ones, to check the graph on."""

    def __init__(self, model: Callable[[Tensor], Tensor], images: Tensor) -> None:
        self.model, self.images = model, images
        self._graphs: dict[int, Node] = {}
        ours = self.scores(images)
        with torch.no_grad(), full_float32():
            theirs = model(images.clone())
        if not any(agree(theirs, form) for form in (ours, ours.softmax(dim=1), ours.log_softmax(dim=1))):
            raise Unsupported("this model: a trace of it on one input does not give its output on another")

    def _graph(self, count: int) -> Node:
        """Traced on noise, so that a value which escaped the trace shows as a difference."""
        if count not in self._graphs:
            noise = Dice.of(0, ["trace"], self.images.device).uniform(count, *self.images.shape[1:])[0]
            with torch.no_grad():
                self._graphs[count], _ = trace(self.model, noise)
        return self._graphs[count]

    def _chunks(self, *tensors: Tensor) -> zip:
        size = max(INTERVAL_VALUES // self.images[0].numel(), 1)
        return zip(*(each.split(size) for each in tensors), strict=True)

    @torch.no_grad()
    @full_float32()
    def scores(self, images: Tensor) -> Tensor:
        """The graph's own, before any softmax, in the type of `images`."""
        return torch.cat(
            [intervals.evaluated(self._graph(len(some)), some) for (some,) in self._chunks(images)]
        )

    def least_margins(self, images: Tensor) -> Tensor:
        """What each image's bound must exceed."""
        return ROUNDING * self.scores(images).abs().amax(dim=1) + 1e-7

    @torch.no_grad()
    def intervals(self, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        """Lower bounds on the label's score less each other class's; infinite for the label."""
        margins = [
            intervals.margins(self._graph(len(some)), region_of(threat, some.double()), own)
            for some, own in self._chunks(images, labels)
        ]
        return _of_rivals(torch.cat(margins), labels)

    @cached_property
    def crown(self) -> Crown:
        first = self.images[:1]
        crown = Crown(layers_of(self._graph(1)), first.shape[1:], first.device)
        _, margins = crown.bounds(
            region_of(Linf(0), first.double()), torch.zeros(1, dtype=torch.long, device=first.device)
        )
        scores = self.scores(first.double())
        if not torch.allclose(margins, scores[:, :1] - scores, rtol=0, atol=float(self.least_margins(first))):
            raise Unsupported("this model: its layers as matrices do not give its output")
        return crown

    @torch.no_grad()
    def linear(self, images: Tensor, labels: Tensor, threat: Threat) -> tuple[list[Bounds], Tensor]:
        """The same by CROWN, with each image's bounds on the hidden layers."""
        size = max(CROWN_NEURONS // sum(len(layer.bias) for layer in self.crown.layers), 1)
        hidden, margins = list[Bounds](), []
        for some, own in zip(images.split(size), labels.split(size), strict=True):
            bounds, found = self.crown.bounds(region_of(threat, some.double()), own)
            hidden += map(bounds.of, range(len(some)))
            margins.append(found)
        return hidden, _of_rivals(torch.cat(margins), labels)


def _of_rivals(margins: Tensor, labels: Tensor) -> Tensor:
    return margins.nan_to_num(-1e30, -1e30, -1e30).scatter(1, labels[:, None], torch.inf)
