"""Frames, changes to them, and the crops that trackers cut. A crop reads only the pixels it needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.core.threats import LEVELS
from feint.core.vision.boxes import Box

Colour = tuple[int, int, int]


class Window(NamedTuple):
    """A square of the frame. It may reach past the edges."""

    left: int
    top: int
    side: int
    fill: Colour = (0, 0, 0)
    """The colour outside the frame."""
    trim: int = 0
    """How many of the frame's last rows and columns also count as outside."""

    @property
    def box(self) -> Box:
        return Box(self.left, self.top, self.side, self.side)

    def fractions(self, box: Box) -> tuple[float, float, float, float]:
        """A box of the frame as a box of this crop."""
        x, y = box.centre
        return (x - self.left) / self.side, (y - self.top) / self.side, box[2] / self.side, box[3] / self.side


class Edit(NamedTuple):
    """A change to one rectangle of a frame."""

    area: Box
    change: Tensor
    """(3, h, w) in grey levels, stretched over the area without smoothing."""

    def write(self, total: Tensor, rows: np.ndarray, columns: np.ndarray) -> None:
        """Put it into `total`, the change at all pairs of these rising rows and columns."""
        left, top, width, height = map(int, self.area)
        down, across = _between(rows, top, height), _between(columns, left, width)
        rows = (2 * (rows[down] - top) + 1) * self.change.shape[1] // (2 * height)
        columns = (2 * (columns[across] - left) + 1) * self.change.shape[2] // (2 * width)
        total[:, down, across] = _picked(self.change, rows, columns)


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: np.ndarray
    """(H, W, 3) RGB bytes, without the edits."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    edits: tuple[Edit, ...] = ()
    """Where two overlap the later one holds, so they never add up."""
    crops: Mapping[Window, Tensor] = field(default_factory=dict)
    """Resized crops that an attacker inside the tracker has replaced."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def box(self) -> Box:
        return Box(0, 0, *self.size)

    def image(self) -> Tensor:
        """The whole frame, (3, H, W) in [0, 1]."""
        width, height = self.size
        return self._levels(np.arange(height), np.arange(width)).div_(LEVELS)

    def edited(self, area: Box, change: Tensor) -> "Frame":
        """This frame plus `change`, (3, h, w) on the scale of [0, 1], stretched over `area`."""
        return replace(self, edits=(*self.edits, Edit(area, change.detach().to(self.device) * LEVELS)))

    def mean(self) -> np.ndarray:
        """The mean colour, in grey levels."""
        width, height = self.size
        total = self.pixels.reshape(height, -1).sum(0, np.uint32).reshape(-1, 3).sum(0, np.float64)
        if self.edits:
            areas = np.array([edit.area for edit in self.edits], int)
            first, last = (
                areas[:, :2].min(0).clip(0, self.size),
                (areas[:, :2] + areas[:, 2:]).max(0).clip(0, self.size),
            )
            columns, rows = map(np.arange, first, last)
            if len(rows) and len(columns):
                change = self._levels(rows, columns) - replace(self, edits=())._levels(rows, columns)
                total += change.sum(dim=1).double().sum(dim=1).tolist()
        return total / (width * height)

    def region(self, window: Window) -> Tensor:
        """The window's own pixels, (1, 3, side, side) in [0, 1]."""
        steps = np.arange(window.side)
        return self._windowed(window, steps).div_(LEVELS)[None]

    def covers(self, window: Window, size: int) -> Tensor | None:
        """Ones where a `size` by `size` grid over the window lies in the frame; None if all of it does."""
        steps = (2 * np.arange(size) + 1) * window.side // (2 * size)
        width, height = self.size
        down, across = _between(steps + window.top, 0, height), _between(steps + window.left, 0, width)
        if down == across == slice(0, size):
            return None
        inside = torch.zeros(1, 3, size, size, device=self.device)
        inside[..., down, across] = 1
        return inside

    def crop(self, window: Window, size: int) -> Tensor:
        """The window as (1, 3, size, size) on the 8-bit grid, bit for bit as `cv2.resize` makes it.

        Tracking is chaotic: rounding one pixel in eight the other way sends a tracker down another path.
        """
        if window in self.crops and self.crops[window].shape[-1] == size:
            return self.crops[window].clone()
        lines, taps, weights = _bilinear(window.side, size, self.device)
        levels = self._windowed(window, lines).flatten(0, 1)
        left, right = (levels.gather(1, each.expand(len(levels), -1)) for each in taps)
        rows = (left.mul_(weights[0]).add_(right.mul_(weights[1])).round_().int() >> 4).view(3, -1, size)
        above, below = (rows.index_select(1, taps[n]).mul_(weights[n, :, None]) >> 16 for n in (0, 1))
        levels = (above.add_(below).add_(2) >> 2)[None]
        return levels.to(torch.float32, memory_format=torch.channels_last).div_(LEVELS)

    def _windowed(self, window: Window, steps: np.ndarray) -> Tensor:
        """The levels at all pairs of rising `steps` from the window's corner."""
        rows, columns = steps + window.top, steps + window.left
        width, height = (side - window.trim for side in self.size)
        down, across = _between(rows, 0, height), _between(columns, 0, width)
        if down == across == slice(0, len(steps)):
            return self._levels(rows, columns)
        fill = _sent(np.array(window.fill, np.float32), self.device)
        levels = fill[:, None, None].repeat(1, len(steps), len(steps))
        if down.start < down.stop and across.start < across.stop:
            levels[:, down, across] = self._levels(rows[down], columns[across])
        return levels

    def _levels(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """Grey levels at all pairs of rising rows and columns of the frame. Edits never leave the device."""
        pixels = self.pixels[rows, columns[0] : columns[-1] + 1].transpose(2, 0, 1)
        pixels = pixels if pixels.shape[2] == len(columns) else pixels[..., columns - columns[0]]
        levels = _sent(np.ascontiguousarray(pixels), self.device).float()
        if not self.edits:
            return levels
        change = torch.zeros_like(levels)
        for edit in self.edits:
            edit.write(change, rows, columns)
        return levels.add_(change).clamp_(0, LEVELS)


@lru_cache(maxsize=256)
def _bilinear(side: int, size: int, device: torch.device) -> tuple[np.ndarray, Tensor, Tensor]:
    """The source positions in use, and each output's two taps among those with their 11-bit weights."""
    positions = ((np.arange(size) + 0.5) * (side / size) - 0.5).astype(np.float32)
    before = np.floor(positions)
    weights = np.rint(np.stack([1 - (positions - before), positions - before]) * 2048).astype(np.int32)
    sources = np.concatenate([before, before + 1]).astype(np.int64).clip(0, side - 1)
    lines, taps = np.unique(sources, return_inverse=True)
    return lines, _sent(taps.reshape(2, size), device), _sent(weights, device)


def _between(positions: np.ndarray, first: int, length: int) -> slice:
    """Those of some rising positions that lie in a span."""
    return slice(*positions.searchsorted([first, first + length]).tolist())


def _picked(values: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """(3, h, w) values at all pairs of rows and columns."""
    lines = values.index_select(1, _sent(rows, values.device))
    return lines.gather(2, _sent(columns, values.device).expand(3, len(rows), -1))


def _sent(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)
