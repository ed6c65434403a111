"""Video files, decoded one frame at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.images import MAX_PIXELS

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".mts"}

# FFmpeg goes by content, not by name, and its playlist formats would open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf,flv,ogg"}


def read_frames(path: Path) -> Iterator[Tensor]:
    """A video's frames in order, upright, as RGB bytes shaped (3, H, W). Divide by 255 for [0, 1]."""
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_CONTAINERS) as container:
            if not container.streams.video:
                raise ValueError("it has no picture")
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_PIXELS:
                raise ValueError(f"its frames are over the limit of {MAX_PIXELS:,} pixels")
            for frame in container.decode(stream):
                # Phones store the sensor's picture and the angle by which to turn it.
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InputError(f"cannot read the video {path}: {error}; convert it to MP4") from error


def count_frames(path: Path) -> int:
    """The number of frames, by decoding them: containers' own counts are often absent or wrong."""
    return sum(1 for _ in read_frames(path))
