"""What every corruption is."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from feint.core.attacks.transform import Scene, Transform
from feint.core.errors import InputError
from feint.core.io.images import on_grid
from feint.core.keys import PartKey
from feint.core.parts import Registry
from feint.core.randomness import seeded
from feint.core.threats import LEVELS

SEVERITIES = range(1, 6)


class Corruption(Transform):
    """Subclass this and write `transform`."""

    access = "none"
    by_severity: ClassVar[Sequence[Any]] = tuple(SEVERITIES)
    """A value for each severity, of which `strength` is the current one."""
    cached_values: ClassVar[int] = 500_000
    """On a CPU, the most values in one call: more would fall out of its cache."""

    severity: int = Field(3, ge=1, le=5)
    """From 1, mild, to 5."""

    @property
    def strength(self) -> Any:
        return self.by_severity[self.severity - 1]

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        """(B, C, H, W) in [0, 1], to the same shape. The result is clipped and cut to 8 bits."""
        raise NotImplementedError

    def for_positions(self) -> Self:
        """The variant for tasks whose ground truth has positions, which must stay true."""
        return self

    @property
    def key(self) -> PartKey:
        return super().key.model_copy(update={"name": f"corruption {self.name}"})

    @property
    def title(self) -> str:
        """Its label without the severity."""
        return self.model_copy(update={"severity": type(self).model_fields["severity"].default}).label

    def apply(self, images: Tensor, scene: Scene) -> Tensor:
        """Also takes bytes, and then gives bytes."""
        size = max(self.cached_values // images[0].numel(), 1) if images.is_cpu else len(images)
        size, result = size if self.built_in else 1, torch.empty_like(images)
        for rows in (slice(start, start + size) for start in range(0, len(images), size)):
            dice, some = scene.dice.take(rows).child(self.name, self.severity), images[rows]
            # A user's transform may use the global generators, which are then seeded for each image.
            with nullcontext() if self.built_in else seeded(dice.seeds.tolist(), scene.frame):
                pixels = on_grid(some) if some.is_floating_point() else some.float().div_(LEVELS)
                changed = self.transform(pixels, replace(scene, dice=dice))
            levels = _levels(changed if self.built_in else self._checked(changed, pixels))
            # Casting cuts off the fraction, and is vectorised from whole numbers of 32 bits.
            result[rows] = levels.floor_().div_(LEVELS) if some.is_floating_point() else levels.int()
        return result

    def _checked(self, changed: object, images: Tensor) -> Tensor:
        if not isinstance(changed, Tensor) or changed.shape != images.shape:
            given = tuple(changed.shape) if isinstance(changed, Tensor) else f"a {type(changed).__name__}"
            raise InputError(
                f"corruption '{self.name}' must return a tensor shaped {tuple(images.shape)}, not {given}"
            )
        if not changed.isfinite().all() or changed.float().median() > 2:
            raise InputError(f"corruption '{self.name}' must return finite pixels from 0 to 1")
        return changed.detach().to(images, copy=True)


def _levels(images: Tensor) -> Tensor:
    """In place. The offset keeps a whole level where it is when the fraction is cut off."""
    return images.mul_(LEVELS).add_(1e-3).clamp_(0, LEVELS)


def truncated(images: Tensor) -> Tensor:
    """In place, to the grey level below, as ImageNet-C does."""
    return _levels(images).floor_().div_(LEVELS)


CORRUPTIONS = Registry("corruption", Corruption)
