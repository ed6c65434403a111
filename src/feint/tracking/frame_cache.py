"""Keeping attacked frames on disk, to show them again."""

import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from feint.core.threats import LEVELS
from feint.core.vision.boxes import Box
from feint.tracking.data.frames import Edit, Frame
from feint.tracking.protocol import FrameHook


class FrameCache(FrameHook):
    """Edits in a temporary folder, which goes when this object does. As a hook, it makes them again."""

    def __init__(self, on_grid: bool) -> None:
        super().__init__()
        self.folder, self.on_grid = Path(tempfile.mkdtemp(prefix="feint-frames-")), on_grid
        self.areas: dict[int, list[Box]] = {}
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def add(self, index: int, frame: Frame) -> None:
        self.areas[index] = [edit.area for edit in frame.edits]
        for number, edit in enumerate(frame.edits):
            # Half precision holds whole levels exactly.
            change = edit.change.round().clamp_(-LEVELS, LEVELS).half() if self.on_grid else edit.change
            np.save(self.folder / f"{index}-{number}.npy", change.cpu().numpy())

    def skipped(self, index: int, frame: Frame) -> Frame:
        edits = (
            Edit(
                area,
                torch.from_numpy(np.load(self.folder / f"{index}-{number}.npy")).to(frame.device).float(),
            )
            for number, area in enumerate(self.areas[index])
        )
        return replace(frame, edits=tuple(edits))
