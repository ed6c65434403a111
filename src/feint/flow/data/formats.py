"""Flow files. In memory a flow is float32 (2, H, W) in pixels, and NaN where it is unknown."""

import re
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.images import MAX_PIXELS

_HEADER = struct.Struct("<4sii")
_TAG = b"PIEH"
_UNKNOWN = 1e9


def read_flow(path: Path) -> Tensor:
    """A Middlebury ``.flo`` file, a ``.pfm`` file or KITTI's 16-bit PNG."""
    try:
        flow, known = {".flo": _flo, ".pfm": _pfm}.get(path.suffix.lower(), _kitti_png)(path.read_bytes())
    except (OSError, ValueError, struct.error) as error:
        raise InputError(f"cannot read the flow in {path}: {error}; replace or remove it") from error
    return torch.from_numpy(np.where(known[..., None], flow, np.float32("nan"))).permute(2, 0, 1)


def write_flo(path: Path, flow: Tensor) -> None:
    values = flow.permute(1, 2, 0).nan_to_num(10 * _UNKNOWN).cpu().numpy().astype("<f4")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_HEADER.pack(_TAG, flow.shape[2], flow.shape[1]) + values.tobytes())


def _known(flow: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(flow) <= _UNKNOWN).all(axis=2))


def _flo(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    tag, width, height = _HEADER.unpack_from(content)
    if tag != _TAG:
        raise ValueError("it does not begin with PIEH, as a .flo file does")
    if min(width, height) < 1 or len(content) != _HEADER.size + 8 * width * height:
        raise ValueError(f"{len(content)} bytes cannot hold the {width} x {height} pixels that it declares")
    flow = np.frombuffer(content, "<f4", offset=_HEADER.size).reshape(height, width, 2)
    return flow, _known(flow)


def _pfm(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Rows run upwards, the third channel is unused, and a negative scale means little-endian."""
    if not (header := re.match(rb"PF\s+(\d+)\s+(\d+)\s+(-?)[\d.]+[ \r]*\n", content)):
        raise ValueError(
            "it does not begin as a three-channel PFM does; one channel is a disparity, not a flow"
        )
    width, height = int(header[1]), int(header[2])
    if min(width, height) < 1 or len(content) != header.end() + 12 * width * height:
        raise ValueError(f"{len(content)} bytes cannot hold the {width} x {height} pixels that it declares")
    values = np.frombuffer(content, "<f4" if header[3] else ">f4", offset=header.end())
    flow = values.reshape(height, width, 3)[::-1, :, :2].astype(np.float32)
    return flow, _known(flow)


def _kitti_png(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    import av  # Pillow would silently keep 8 of the 16 bits

    decoder = av.CodecContext.create("png", "r")
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    try:
        (frame,) = decoder.decode(av.Packet(content))
    except av.FFmpegError as error:
        raise ValueError("it is a damaged or oversized PNG") from error
    if frame.format.name != "rgb48be":
        raise ValueError("KITTI's flow has three 16-bit channels, and this looks like a picture of one")
    values = frame.to_ndarray().astype(np.float32)
    return (values[..., :2] - 2**15) / 64, values[..., 2] > 0
