"""Blurs. Their radii are in pixels, so they are milder on large images."""

import torch
from torch import Tensor

from feint.core.attacks.transform import Scene
from feint.core.randomness import Dice
from feint.corruptions.base import CORRUPTIONS, Corruption, truncated
from feint.corruptions.filters import bell, convolved, enlarged, gaussian, streaked


@CORRUPTIONS.add
class DefocusBlur(Corruption):
    """A lens out of focus."""

    name, by_severity = "defocus-blur", ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        radius, deviation = self.strength
        squares = torch.arange(-max(radius, 8), max(radius, 8) + 1) ** 2
        disc, soft = (squares[:, None] + squares <= radius**2).float(), bell(deviation, 1 + (radius > 8))
        return convolved(images, convolved(disc / disc.sum(), soft.outer(soft), "reflect"), "reflect")


@CORRUPTIONS.add
class GlassBlur(Corruption):
    """Frosted glass: pixels are replaced by their neighbours."""

    name, by_severity = "glass-blur", ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        deviation, reach, passes = self.strength
        blurred, sources = truncated(gaussian(images, deviation)), None
        for turn in range(passes):
            moves = _sources(scene.dice.child(turn), images.shape[2], images.shape[3], reach)
            sources = moves if sources is None else sources.gather(1, moves)
        assert sources is not None
        moved = blurred.flatten(2).gather(2, sources[:, None].expand(-1, images.shape[1], -1))
        return gaussian(moved.view_as(images), deviation)


def _sources(dice: Dice, height: int, width: int, reach: int) -> Tensor:
    """Where each pixel comes from, (B, H * W), if from the last to the first each copies a near one."""
    own = torch.arange(height * width, device=dice.seeds.device)
    offsets = dice.uniform(2, height, width).mul_(2 * reach).floor_().sub_(reach)
    moves = torch.zeros_like(offsets[:, 0])
    inner = ..., slice(reach + 1, height - reach + 1), slice(reach + 1, width - reach + 1)
    moves[inner] = offsets[:, 1].add_(offsets[:, 0], alpha=width)[inner]
    moves = moves.flatten(1).long()
    # A later pixel is replaced already, so copying it leads on to its source. Doubling follows the chains.
    chain = own + moves.clamp_min(0)
    while not torch.equal(further := chain.gather(1, chain), chain):
        chain = further
    return (own + moves).gather(1, chain)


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
        # With every image's colours as the channels of one, interpolation fills the vector lanes.
        stack = images.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
        total = 2 * stack
        for number in range(1, count + 1):
            total += enlarged(stack, 1 + number * step)
        return total.div_(count + 2).reshape(images.shape)
