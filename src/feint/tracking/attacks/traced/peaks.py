"""A second loss, for score maps: raise whichever cell off the target is nearest to winning."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.tracking.attacks.traced.frame import Output
from feint.tracking.attacks.traced.imitation import Imitate, scores_of

SHARPNESS = 8  # of the soft maximum, for each deviation of the clean map
CLEAR, REACH = 0.6, 1.3  # a rival's distance from the peak, and from the map's centre, in strides
SMALLEST_SIDE = 5


@dataclass
class _Map:
    place: int
    near: Tensor
    rivals: Tensor


class Displace(Imitate):
    """Imitation asks for one new peak, which a strong one may not yield to. This takes any."""

    def __init__(self, imitation: Imitate) -> None:
        vars(self).update(vars(imitation))
        self.maps = list(self._score_maps())

    def _score_maps(self) -> Iterator[_Map]:
        """The outputs that end in a square grid whose peak moves with the target."""
        for place, (_, shape) in enumerate(self.traced.outputs):
            clean, decoy = self.clean.maps[place][0], self.decoy.maps[place][0]
            sizes = (shape[-count:].numel() for count in (2, 1))
            side = next((math.isqrt(size) for size in sizes if math.isqrt(size) ** 2 == size), 0)
            if side < SMALLEST_SIDE:
                continue
            order = torch.arange(len(clean), device=clean.device)
            cells = torch.stack([order // side % side, order % side], dim=1) - (side - 1) / 2
            peak, stride = cells[clean.argmax()], cells[decoy.argmax()].norm()
            near = (cells - peak).norm(dim=1) < CLEAR * stride
            if not near[decoy.argmax()] and stride > 1:
                yield _Map(place, near, ~near & (cells.norm(dim=1) <= REACH * stride))

    def likeness(self, output: Output) -> Tensor:
        margins = []
        for each in self.maps:
            clean = self.clean.maps[each.place]
            values, clean = scores_of(clean, output.maps[each.place], clean)
            values = values[0] * (SHARPNESS / clean.std())
            margins.append(values[each.rivals].logsumexp(0) - values[each.near].logsumexp(0))
        return torch.stack(margins).mean()[None] / SHARPNESS
