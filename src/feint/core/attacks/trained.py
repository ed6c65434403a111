"""Changes that `feint train` makes once, for use on new inputs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.attacks.transform import Scene, Transform
from feint.core.errors import InputError
from feint.core.io.images import SUFFIXES, read_image, write_png
from feint.core.io.weights import TRAINED_WEIGHTS, read_weights
from feint.core.parts import Number
from feint.core.threats import Norm, Threat
from feint.core.threats.l0 import highest
from feint.core.threats.patch import Patch

PRINT_SIDE = 1024  # the least, in pixels
OBJECT_JITTER = 0.1  # how far from an object's centre its patch may lie, as a share of the box
INHERITED = ("target", "rotation", "scale", "lighting", "first_frame")


class Pattern(nn.Module):
    """(C, H, W) values in [0, 1], and the budget and settings that they were trained for."""

    eps: Tensor
    settings: Tensor

    def __init__(self, values: Tensor, eps: float, settings: Mapping[str, Any] = {}) -> None:
        super().__init__()
        self.values = nn.Parameter(values)
        self.register_buffer("eps", torch.tensor(eps, dtype=torch.float64))
        stated = [settings.get(name) for name in INHERITED]
        self.register_buffer(
            "settings",
            torch.tensor(
                [each if isinstance(each, int | float) else math.nan for each in stated], dtype=torch.float64
            ),
        )

    def forward(self, images: Tensor) -> Tensor:
        """The values, with the channels of `images`."""
        values = self.values.to(images.device).clamp(0, 1)
        return (
            values if len(values) == images.shape[1] else values.mean(dim=0).expand(images.shape[1], -1, -1)
        )


class Trained(Transform):
    access = "transfer"
    usual_eps: ClassVar[float]

    weights: Path | None = None
    """The folder that `feint train` wrote."""

    _pattern: Pattern | None = PrivateAttr(None)

    def start(self, images: Tensor, eps: float) -> Tensor:
        """The values that training starts from."""
        return torch.full(images.shape[-3:], 0.5)

    def export(self, folder: Path) -> None:
        """Write the pattern as a picture."""
        write_png(folder / f"{self.name}.png", self.pattern.values)

    def using(self, pattern: Pattern) -> Self:
        (other := self.model_copy())._pattern = pattern
        return other

    def beside(self, folder: Path) -> Self:
        """It also takes on the settings that it was trained with, where no others are stated."""
        moved = super().beside(folder).model_copy(update={"weights": folder / self._path().expanduser()})
        unset = type(self).model_fields.keys() - self.model_fields_set
        trained = zip(INHERITED, moved.pattern.settings.tolist(), strict=True)
        return moved.with_options(
            {name: each for name, each in trained if name in unset and not math.isnan(each)}
        )

    def files(self) -> list[Path]:
        return [*super().files(), self._file()]

    def for_transfer(self) -> Self:
        return self

    @property
    def gradient_steps(self) -> int:
        return 0

    @property
    def default_eps(self) -> float:
        return self.usual_eps if self.weights is None else float(self.pattern.eps)

    def _path(self) -> Path:
        if self.weights is None:
            raise InputError(
                f"{self.name} is trained first, by `feint train MODEL DATA --attack {self.name} --out RUN`; "
                f"then give {self.name}:weights=RUN"
                + ". For a patch found anew on each example, give --norm patch"
                * (self.name == "patch")
            )
        return self.weights

    def _file(self) -> Path:
        return self._path() / TRAINED_WEIGHTS if self._path().is_dir() else self._path()

    @property
    def pattern(self) -> Pattern:
        if self._pattern is None:
            self._pattern = self._read(self._file()).requires_grad_(False)
        return self._pattern

    def _read(self, path: Path) -> Pattern:
        stored = read_weights(path)
        values, eps, settings = (stored.get(f"{self.name}.{key}") for key in ("values", "eps", "settings"))
        if values is None or eps is None or settings is None or settings.shape != (len(INHERITED),):
            raise InputError(f"{self._path()} was not written by `feint train --attack {self.name}`")
        return Pattern(values.float(), float(eps), dict(zip(INHERITED, settings.tolist(), strict=True)))


class Universal(Trained):
    """One trained change for all inputs (Shafahi et al. 2020, arXiv:1811.11304)."""

    norms: ClassVar[tuple[Norm, ...]] = ("linf",)
    usual_eps = 10 / 255

    def bound(self, threat: Threat) -> Threat:
        return threat

    def apply(self, images: Tensor, scene: Scene) -> Tensor:
        change = F.interpolate(self.pattern(images)[None] * 2 - 1, images.shape[2:], mode="nearest-exact")
        return images.add(change, alpha=scene.eps).clamp(0, 1)


class TrainedPatch(Trained):
    """One trained patch, at a random place, size, angle and light (Brown et al. 2017, arXiv:1712.09665)."""

    name, usual_eps = "patch", 0.05
    norms: ClassVar[tuple[Norm, ...]] = ("patch",)
    side_on_objects: ClassVar[int | None] = None
    """The side of the pattern, where patches lie on objects. Elsewhere it has the scene's pixels."""

    weights: Path | None = None
    """The folder that `feint train` wrote, or a square picture."""
    rotation: Number = Field(20, ge=0, le=180)
    """The most that it turns either way, in degrees."""
    scale: Number = Field(0.8, gt=0, le=1)
    """Its smallest side, as a share of the one that the budget allows."""
    lighting: Number = Field(0.1, ge=0, le=0.5)
    """The most that its brightness changes. Its contrast changes by twice as much."""
    grey: bool = False
    """Show plain grey in the same places: what covering alone does."""

    @property
    def scope(self) -> dict[str, str]:
        return super().scope | {"patch": "grey" if self.grey else "trained"}

    @property
    def baseline(self) -> Self | None:
        return None if self.grey else self.model_copy(update={"grey": True})

    def start(self, images: Tensor, eps: float) -> Tensor:
        side = self.side_on_objects or max(Patch(eps).side(images), 1)
        return torch.rand(images.shape[-3], side, side) / 2 + 0.25

    def export(self, folder: Path) -> None:
        values = self.pattern.values.detach()[None]
        write_png(
            folder / "patch.png", F.interpolate(values, scale_factor=-(-PRINT_SIDE // values.shape[-1]))[0]
        )

    def _read(self, path: Path) -> Pattern:
        if path.suffix.lower() not in SUFFIXES:
            return super()._read(path)
        picture = read_image(path)
        if picture.shape[1] != picture.shape[2]:
            raise InputError(f"a patch is square, and {path} is {picture.shape[2]} x {picture.shape[1]}")
        # A picture that was enlarged for printing repeats its pixels.
        cell = math.gcd(
            len(picture[0]),
            *(
                n + 1
                for axis in (1, 2)
                for n in picture.diff(dim=axis).abs().sum(dim=(0, 3 - axis)).nonzero()[:, 0].tolist()
            ),
        )
        return Pattern(picture[:, ::cell, ::cell].clone(), self.usual_eps)

    def apply(self, images: Tensor, scene: Scene) -> Tensor:
        height, width = images.shape[2:]
        boxes = [[0, 0, width, height]] if scene.objects is None else scene.objects.tolist()
        pattern = self.pattern(images)
        pattern = torch.full_like(pattern, 0.5) if self.grey else pattern
        draws = scene.dice.child("patch").uniform(len(boxes), 6).mul_(2).sub_(1).tolist()
        results = []
        for row, (image, own) in enumerate(zip(images, draws, strict=True)):
            results.append(image := image.clone())
            for (left, top, right, bottom), (x, y, size, turn, gain, light) in zip(boxes, own, strict=True):
                sides = right - left, bottom - top
                side = max(scene.eps * sides[0] * sides[1], 0) ** 0.5 * (
                    1 - (1 - self.scale) * (size + 1) / 2
                )
                angle = math.radians(self.rotation * turn)
                extent = side * (abs(math.cos(angle)) + abs(math.sin(angle)))
                room = [max(s - extent, 0) / 2 if scene.objects is None else OBJECT_JITTER * s for s in sides]
                centre = (left + right) / 2 + x * room[0], (top + bottom) / 2 + y * room[1]
                if scene.mask is not None and scene.objects is None:
                    centre = _centre_in(scene.mask[row % len(scene.mask)], extent, (x + 1) / 2)
                lit = (pattern - 0.5) * (1 + 2 * self.lighting * gain) + 0.5 + self.lighting * light
                _paste(image, lit.clamp(0, 1), centre, side, angle)
        return torch.stack(results)


def _centre_in(mask: Tensor, extent: float, draw: float) -> tuple[float, float]:
    """One of the places where the mask holds most of a square, for a `draw` in [0, 1)."""
    square = Patch(min(math.ceil(extent) ** 2 / mask.shape[-2:].numel(), 1))
    totals = square.totals(mask[None].float())[0]
    places = (totals == totals.max()).nonzero()
    top, left = (places[int(draw * len(places))] + min(square.side(mask), *mask.shape[-2:]) / 2).tolist()
    return left, top


def _paste(image: Tensor, pattern: Tensor, centre: tuple[float, float], side: float, angle: float) -> None:
    """In place. Bilinear sampling gives the pattern a gradient. No more pixels change than its area has."""
    cos, sin, reach = math.cos(angle), math.sin(angle), side * 0.71 + 1
    columns, rows = (
        slice(max(int(at - reach), 0), min(int(at + reach) + 1, most))
        for at, most in zip(centre, image.shape[:0:-1], strict=True)
    )
    if side < 1 or columns.start >= columns.stop or rows.start >= rows.stop:
        return
    pattern = F.interpolate(pattern[None], round(side), mode="bilinear", antialias=True)
    across, down = (
        (torch.arange(span.start, span.stop, device=image.device) + 0.5 - at) * 2 / side
        for span, at in zip((columns, rows), centre, strict=True)
    )
    grid = torch.stack([across * cos + down[:, None] * sin, down[:, None] * cos - across * sin], dim=-1)
    shown = F.grid_sample(pattern, grid[None], padding_mode="border", align_corners=False)[0]
    distance = grid.abs().amax(dim=-1)[None]
    inside = (distance <= 1) & highest(-distance, int(side**2 + 1e-6))
    image[:, rows, columns] = shown.where(inside, image[:, rows, columns].clone())
