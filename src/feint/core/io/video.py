"""Video files, decoded one frame at a time."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.images import MAX_PIXELS

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".mts"}
USUAL_RATE = Fraction(25)
HELD_BYTES = 2**28

# FFmpeg goes by content, not by name, and its playlist formats would open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf,flv,ogg"}


def read_frames(path: Path) -> Iterator[Tensor]:
    """A video's frames in order, as a player shows them: RGB bytes shaped (3, H, W)."""
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_CONTAINERS) as container:
            if not container.streams.video:
                raise ValueError("it has no picture")
            stream = container.streams.video[0]
            stretch = stream.sample_aspect_ratio or 1  # DVDs and HDV store pixels that are not square
            if stream.codec_context.width * stream.codec_context.height * max(stretch, 1) > MAX_PIXELS:
                raise ValueError(f"its frames are over the limit of {MAX_PIXELS:,} pixels")
            for frame in container.decode(stream):
                stored = frame.to_ndarray(format="rgb24", width=max(round(frame.width * stretch), 1))
                pixels = _upright(stored, frame.side_data.get("DISPLAYMATRIX"))
                yield torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InputError(f"cannot read the video {path}: {error}; convert it to MP4") from error


def _upright(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Phones store the sensor's picture, and a matrix that turns and mirrors it."""
    if matrix is None:
        return pixels
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def count_frames(path: Path) -> int:
    """The number of frames, by decoding them: containers' own counts are often absent or wrong."""
    return sum(1 for _ in read_frames(path))


def frame_rate(source: object) -> Fraction:
    """That of a video file; for anything else, a usual one."""
    import av

    if not (
        isinstance(source, str | Path) and Path(source).is_file() and Path(source).suffix.lower() in SUFFIXES
    ):
        return USUAL_RATE
    with Path(source).open("rb") as file, av.open(file, "r", container_options=_CONTAINERS) as container:
        rate = container.streams.video[0].average_rate
        return Fraction(rate.numerator, rate.denominator) if rate else USUAL_RATE


def write(path: Path, frames: Iterable[np.ndarray], rate: Fraction) -> None:
    """(H, W, 3) bytes: losslessly as ``.mkv``, or as an ``.mp4`` that any player shows."""
    import av

    lossless, stream = path.suffix == ".mkv", None
    with av.open(str(path), "w") as container:
        for pixels in frames:
            if not lossless:  # its colours have half the resolution
                pixels = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
            if stream is None:
                stream = container.add_stream("ffv1" if lossless else "h264", rate=rate)
                assert isinstance(stream, av.VideoStream)
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
                stream.codec_context.pix_fmt = "bgr0" if lossless else "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode() if stream else [])


class Frames:
    """A video's frames by number. Reading them in order decodes it once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._frames: Iterator[tuple[int, Tensor]] = iter(())
        self._held: dict[int, Tensor] = {}
        self._kept = 2

    def __call__(self, wanted: int) -> Tensor:
        if not self._held or wanted < min(self._held):
            # Whoever goes back will go back further, so more frames are then held.
            self._kept = (
                max(HELD_BYTES // self._held[min(self._held)].numel(), 2) if self._held and wanted else 2
            )
            self._frames, self._held = enumerate(read_frames(self.path)), {}
        while wanted not in self._held:
            number, self._held[number] = next(self._frames)
            self._held.pop(number - self._kept, None)
        return self._held[wanted]
