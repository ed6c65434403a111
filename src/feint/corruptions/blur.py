"""Blurs. Their radii are in pixels, so they are milder on large images."""

import torch
from torch import Tensor

from feint.core.attacks.transform import Scene
from feint.core.randomness import Dice
from feint.core.threats import LEVELS
from feint.corruptions.base import CORRUPTIONS, Corruption, truncated
from feint.corruptions.filters import bell, convolved, enlarged, gaussian, streaked, uniform


@CORRUPTIONS.add
class DefocusBlur(Corruption):
    """A lens out of focus."""

    name, by_severity = "defocus-blur", ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        radius, deviation = self.strength
        half = radius + 2 * (radius < 8)  # ImageNet-C's grid ends with the larger discs
        squares = torch.arange(-half, half + 1) ** 2
        disc, soft = (squares[:, None] + squares <= radius**2).float(), bell(deviation, 1 + (radius > 8))
        return convolved(images, convolved(disc / disc.sum(), soft.outer(soft), "reflect"), "reflect")


@CORRUPTIONS.add
class GlassBlur(Corruption):
    """Frosted glass: pixels are replaced by their neighbours."""

    name, by_severity = "glass-blur", ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))
    cached_values = 200_000

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        deviation, reach, passes = self.strength
        blurred, sources = truncated(gaussian(images, deviation)), None
        for turn in range(passes):
            moves = _sources(scene.dice.child(turn), images.shape[2], images.shape[3], reach)
            sources = moves if sources is None else sources.index_select(0, moves)
        assert sources is not None
        for plane, moved in zip(blurred.unbind(1), images.unbind(1), strict=True):
            moved.copy_(plane.flatten().index_select(0, sources).view_as(plane))
        return gaussian(images, deviation)


def _sources(dice: Dice, height: int, width: int, reach: int) -> Tensor:
    """Where each pixel comes from, (B * H * W,), if from the last to the first each copies a near one."""
    offsets = uniform(dice, 2, height, width).mul_(reach).floor_()
    moves = torch.zeros_like(offsets[:, 0])
    inner = ..., slice(reach + 1, height - reach + 1), slice(reach + 1, width - reach + 1)
    moves[inner] = offsets[:, 1].add_(offsets[:, 0], alpha=width)[inner]
    moves = moves.flatten().int()
    own = torch.arange(len(moves), dtype=moves.dtype, device=moves.device)
    # A later pixel is replaced already, so copying it leads on to its source. Doubling follows the chains.
    chain = own + moves.clamp_min(0)
    while not torch.equal(further := chain.index_select(0, chain), chain):
        chain = further
    return moves.add_(own).index_select(0, chain)


@CORRUPTIONS.add
class MotionBlur(Corruption):
    """A camera that moves during the exposure."""

    name, by_severity = "motion-blur", ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        radius, deviation = self.strength
        return streaked(images, radius, deviation, scene.dice.uniform() * 90 - 45)


@CORRUPTIONS.add
class ZoomBlur(Corruption):
    """A camera that moves towards the scene."""

    name, by_severity = "zoom-blur", ((11, 0.01), (15, 0.01), (10, 0.02), (12, 0.02), (10, 0.03))

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        count, step = self.strength
        # A CPU interpolates bytes six times sooner than floats, and their rounding averages out.
        kind, layout = torch.uint8 if images.is_cpu else images.dtype, torch.channels_last
        levels = images.mul_(LEVELS).round_().to(kind, memory_format=layout, copy=True)
        total = levels.to(torch.promote_types(kind, torch.int16)) * 2
        for number in range(1, count + 1):
            total += enlarged(levels, 1 + number * ((1 + step) - 1))  # as NumPy's arange rounds
        return images.copy_(total).div_(LEVELS * (count + 2))
