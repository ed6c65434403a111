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
    change: np.ndarray
    """(h, w, 3) in grey levels, stretched over the area without smoothing."""

    def over(self, below: np.ndarray | None, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The change at all pairs of rows and columns: this one inside its area, `below` elsewhere."""
        left, top, width, height = map(int, self.area)
        rows = (2 * (rows - top) + 1) * self.change.shape[0] // (2 * height)
        columns = (2 * (columns - left) + 1) * self.change.shape[1] // (2 * width)
        change = _gather(self.change, rows, columns)
        if below is None:
            return _painted(change, rows, columns, self.change.shape, 0)
        inside = np.outer(_within(rows, self.change.shape[0]), _within(columns, self.change.shape[1]))
        return np.where(inside[..., None], change, below)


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
        return self._tensor(self._levels(np.arange(height), np.arange(width)))[0]

    def edited(self, area: Box, change: Tensor) -> "Frame":
        """This frame plus `change`, (3, h, w) on the scale of [0, 1], stretched over `area`."""
        levels = change.permute(1, 2, 0).cpu().numpy() * np.float32(LEVELS)
        return replace(self, edits=(*self.edits, Edit(area, np.ascontiguousarray(levels))))

    def mean(self) -> np.ndarray:
        """The mean colour, in grey levels."""
        width, height = self.size
        total = _channel_sums(self.pixels, np.uint32)
        if self.edits:
            areas = np.array([edit.area for edit in self.edits], int)
            first, last = (
                areas[:, :2].min(0).clip(0, self.size),
                (areas[:, :2] + areas[:, 2:]).max(0).clip(0, self.size),
            )
            columns, rows = map(np.arange, first, last)
            if len(rows) and len(columns):
                change = self._levels(rows, columns) - _gather(self.pixels, rows, columns)
                total += _channel_sums(change, np.float32)
        return total / (width * height)

    def region(self, window: Window) -> Tensor:
        """The window's own pixels, (1, 3, side, side) in [0, 1]."""
        steps = np.arange(window.side)
        return self._tensor(self._windowed(window, steps, steps))

    def covers(self, window: Window, size: int) -> Tensor | None:
        """Ones where a `size` by `size` grid over the window lies in the frame; None if all of it does."""
        steps = (2 * np.arange(size) + 1) * window.side // (2 * size)
        width, height = self.size
        inside = np.outer(_within(steps + window.top, height), _within(steps + window.left, width))
        return (
            None
            if inside.all()
            else self._tensor(np.repeat(inside * np.uint8(LEVELS), 3).reshape(size, size, 3))
        )

    def crop(self, window: Window, size: int) -> Tensor:
        """The window as (1, 3, size, size) on the 8-bit grid, bit for bit as `cv2.resize` makes it.

        Tracking is chaotic: rounding one pixel in eight the other way sends a tracker down another path.
        """
        if window in self.crops and self.crops[window].shape[-1] == size:
            return self.crops[window].clone()
        taps, weights, lines, places = _bilinear(window.side, size)
        pairs = self._windowed(window, lines, taps).reshape(len(lines), 2, -1)
        across = weights.repeat(3, axis=1).astype(np.float32 if self.edits else np.int32)
        rows = pairs[:, 0] * across[0]
        rows += pairs[:, 1] * across[1]
        rows = (np.rint(rows).astype(np.int32) if self.edits else rows) >> 4
        above, below = (rows[places[tap]] * weights[tap, :, None] >> 16 for tap in (0, 1))
        return self._tensor(((above + below + 2) >> 2).reshape(size, size, 3))

    def _windowed(self, window: Window, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows, columns = rows + window.top, columns + window.left
        visible = [side - window.trim for side in self.pixels.shape[:2]]
        return _painted(self._levels(rows, columns), rows, columns, visible, window.fill)

    def _levels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        levels, changed = _gather(self.pixels, rows, columns), None
        for edit in self.edits:
            changed = edit.over(changed, rows, columns)
        if changed is None:
            return levels
        changed += levels
        return changed.clip(0, LEVELS, out=changed)

    def _tensor(self, levels: np.ndarray) -> Tensor:
        return torch.from_numpy(levels).to(self.device).float().div_(LEVELS)[None].permute(0, 3, 1, 2)


@lru_cache(maxsize=256)
def _bilinear(side: int, size: int) -> tuple[np.ndarray, ...]:
    """Each output's two source positions and 11-bit weights; the positions in use; the taps among those."""
    positions = ((np.arange(size) + 0.5) * (side / size) - 0.5).astype(np.float32)
    before = np.floor(positions)
    weights = np.rint(np.stack([1 - (positions - before), positions - before]) * 2048).astype(np.int32)
    taps = np.concatenate([before, before + 1]).astype(np.int64).clip(0, side - 1)
    lines, places = np.unique(taps, return_inverse=True)
    return taps, weights, lines, places.reshape(2, size)


def _gather(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Pixels at all pairs of rows and columns, the nearest edge standing in for those outside."""
    columns = columns.clip(0, image.shape[1] - 1)
    first = columns.min()
    lines = image[rows.clip(0, len(image) - 1), first : columns.max() + 1].reshape(len(rows), -1)
    values = ((columns - first) * 3)[:, None] + np.arange(3)
    return lines.take(values.ravel(), axis=1, mode="wrap").reshape(len(rows), len(columns), 3)


def _painted(
    values: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, ...] | list[int],
    fill: Colour | int,
) -> np.ndarray:
    values[~_within(rows, shape[0])] = fill
    values[:, ~_within(columns, shape[1])] = fill
    return values


def _within(positions: np.ndarray, length: int) -> np.ndarray:
    return (positions >= 0) & (positions < length)


def _channel_sums(image: np.ndarray, dtype: type) -> np.ndarray:
    return image.reshape(len(image), -1).sum(0, dtype).reshape(-1, 3).sum(0, np.float64)
