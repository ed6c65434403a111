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
CACHED_VALUES = 700_000  # larger batches fall out of a CPU's cache


class Corruption(Transform):
    """Subclass this and write `transform`."""

    access = "none"
    by_severity: ClassVar[Sequence[Any]] = tuple(SEVERITIES)
    """A value for each severity, of which `strength` is the current one."""

    severity: int = Field(3, ge=1, le=5)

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
        # A user's transform may use the global generators, which are then seeded for each image.
        size = max(CACHED_VALUES // images[0].numel(), 1) if images.is_cpu else len(images)
        size, result = size if self.built_in else 1, torch.empty_like(images)
        for rows in (slice(start, start + size) for start in range(0, len(images), size)):
            dice = scene.dice.take(rows).child(self.name, self.severity)
            with nullcontext() if self.built_in else seeded(dice.seeds.tolist(), scene.frame):
                changed = self.transform(on_grid(images[rows]), replace(scene, dice=dice))
            if not self.built_in:
                changed = self._checked(changed, images[rows])
            result[rows] = truncated(changed)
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


def truncated(images: Tensor) -> Tensor:
    """In place, to the grey level below, as ImageNet-C does. The offset keeps a whole level where it is."""
    return images.clamp_(0, 1).mul_(LEVELS).add_(1e-3).floor_().div_(LEVELS)


CORRUPTIONS = Registry("corruption", Corruption)
