"""One target in one video."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from feint.core.errors import InputError
from feint.core.io import video
from feint.core.io.images import image_files, open_image
from feint.core.vision.boxes import Box
from feint.tracking.data.frames import Frame

Benchmark = Literal["otb", "vot", "got10k", "lasot", "own"]
MAX_BOX_SCALE = 4  # times the frame's side; a larger box is in other units or from another video


@dataclass
class Clip:
    name: str
    benchmark: Benchmark
    source: Path | Sequence[Path] | np.ndarray
    """A video file, the frames' files, or their (T, H, W, 3) bytes."""
    regions: list[list[float]]
    """Each frame's true box or polygon; only the first frame's when there is no ground truth."""
    flags: dict[str, np.ndarray] = field(default_factory=dict)
    """The benchmark's labels per frame, by the name of their file."""
    attributes: Sequence[str] = ()
    eao_lengths: tuple[int, int] | None = None
    """The sequence lengths that EAO is averaged over, where they are not VOT2018's."""
    last: int | None = None
    """The number of frames to read, if not all."""

    @property
    def labelled(self) -> bool:
        return len(self.regions) > 1

    @property
    def resets(self) -> bool:
        return self.benchmark == "vot"

    @property
    def length(self) -> int:
        return video.count_frames(self.source) if isinstance(self.source, Path) else len(self.source)

    def beginning(self, frames: int) -> "Clip":
        flags = {name: values[:frames] for name, values in self.flags.items()}
        return replace(self, regions=self.regions[:frames], flags=flags, last=frames)

    def box(self, index: int) -> Box | None:
        """The true box in a frame, or None where the target is absent."""
        region = self.regions[index]
        box = Box(*region) if len(region) == 4 else polygon_box(region)
        return box if box.width > 0 and box.height > 0 and not self._hidden(index) else None

    def sightings(self) -> list[tuple[int, Box]]:
        """The frames that show the target, and its box in each."""
        return [(index, box) for index in range(len(self.regions)) if (box := self.box(index))]

    def _hidden(self, index: int) -> bool:
        if index == 0:
            return False
        if "cover.label" in self.flags:
            return not self.flags["cover.label"][index]
        absences = ("absence.label", "full_occlusion.txt", "out_of_view.txt")
        return any(self.flags[name][index] for name in absences if name in self.flags)

    def frames(self, device: torch.device) -> Iterator[Frame]:
        """Decode the frames one at a time."""
        if isinstance(self.source, Path):
            pictures = (frame.permute(1, 2, 0).numpy() for frame in video.read_frames(self.source))
        else:
            pictures = (_pixels(each) for each in self.source)
        index, first = 0, None
        for index, pixels in enumerate(islice(pictures, self.last)):
            frame = Frame(pixels, device)
            first = first or self._checked(frame)
            if frame.size != first:
                raise InputError(
                    f"sequence {self.name}: frame {index + 1} is {frame.size[0]} x {frame.size[1]} "
                    f"but the first is {first[0]} x {first[1]}; give all frames one size"
                )
            yield frame
        if index == 0:
            raise InputError(f"sequence {self.name} needs at least two frames")

    def frame(self, index: int, device: torch.device) -> Frame:
        assert not isinstance(self.source, Path)
        return Frame(_pixels(self.source[index]), device)

    def _checked(self, frame: Frame) -> tuple[int, int]:
        box, (width, height) = self.box(0), frame.size
        assert box is not None
        if not box.meets(frame.box) or not 1 <= max(box[2:]) <= MAX_BOX_SCALE * max(frame.size):
            raise InputError(
                f"sequence {self.name}: the box {','.join(f'{value:g}' for value in box)} does not fit "
                f"the {width} x {height} frame; give left, top, width and height in pixels"
            )
        return frame.size


def _pixels(frame: Path | np.ndarray) -> np.ndarray:
    return np.asarray(open_image(frame)) if isinstance(frame, Path) else frame


def polygon_box(polygon: Sequence[float]) -> Box:
    """VOT's upright box for four corners: the same centre and about the same area."""
    corners = np.reshape(polygon, (4, 2))
    extent = np.ptp(corners, axis=0)
    if not extent.all():
        return Box(0, 0, 0, 0)
    area = np.linalg.norm(corners[1] - corners[0]) * np.linalg.norm(corners[2] - corners[1])
    return Box.around(*corners.mean(axis=0).tolist(), *(np.sqrt(area / extent.prod()) * extent + 1).tolist())


def numbered_images(folder: Path) -> list[Path]:
    """A folder's frames in order, without stray pictures such as a thumbnail."""
    images = image_files(folder)
    return [path for path in images if re.search(r"\d$", path.stem)] or images
