"""Image files, and the one pixel convention: float (C, H, W) in [0, 1]."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.files import entries
from feint.core.threats import LEVELS

SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".jpe",
    ".mpo",
    ".jp2",
    ".pnm",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".gif",
    ".avif",
}
UNREADABLE = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr", ".dcm"}
MAX_PIXELS = 64_000_000
MAX_ATTACKED_PIXELS = 9_000_000  # a 4K frame; an attack holds a network's activations for all of them
RANGE_SLACK = 1e-3


def is_photo(path: Path) -> bool:
    """By its suffix. A photo in a format that cannot be read is refused, so that none is passed over."""
    if path.suffix.lower() in UNREADABLE:
        raise InputError(f"cannot read the image {path}; convert it to PNG or JPEG")
    return path.suffix.lower() in SUFFIXES


def image_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in SUFFIXES]


@contextmanager
def opened(source: Path | io.BytesIO, name: object) -> Iterator[Image.Image]:
    try:
        with Image.open(source) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"{file.width} x {file.height} is over the limit of {MAX_PIXELS:,} pixels")
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {name}: {error}; replace or remove it") from error


def image_size(path: Path) -> tuple[int, int]:
    """The stored height and width, from the header alone."""
    with opened(path, path) as file:
        return file.height, file.width


def size_of(image: Image.Image | Tensor) -> tuple[int, int]:
    return (image.shape[1], image.shape[2]) if isinstance(image, Tensor) else (image.height, image.width)


def open_image(source: Path | io.BytesIO, name: str = "", *, upright: bool = True) -> Image.Image:
    """A photo as upright 8-bit RGB. Alpha is dropped, as the usual training loaders drop it."""
    with opened(source, name or source) as file:
        return as_rgb(ImageOps.exif_transpose(file) if upright else file.copy())


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip such grey instead of scaling it
        values = np.asarray(image, np.float32)
        low, high, floats = values.min(), values.max(), image.mode == "F"
        # Floats that are all whole numbers were bytes once.
        white = LEVELS if floats and high > 1 and (values % 1 == 0).all() else 1 if floats else 2**16 - 1
        if not (low >= -RANGE_SLACK and high <= white + RANGE_SLACK):
            kind = "floats" if floats else "integers"
            raise InputError(f"its {kind} run from {low:.3g} to {high:.3g}, not from 0 to {white}")
        image = Image.fromarray((values / (white / LEVELS)).round().astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_tensor(image: Image.Image) -> Tensor:
    pixels = torch.from_numpy(np.atleast_3d(np.array(image)))
    return pixels.permute(2, 0, 1).contiguous().float().div_(LEVELS)


def read_image(path: Path) -> Tensor:
    return to_tensor(open_image(path))


def to_image(pixels: Tensor) -> Image.Image:
    levels = (pixels.detach().float().clamp(0, 1) * LEVELS).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer, formats=["JPEG"])


def write_png(path: Path, pixels: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may be a link
    to_image(pixels).save(path, "PNG", compress_level=1)


def on_grid(pixels: Tensor) -> Tensor:
    return (pixels * LEVELS).round_().div_(LEVELS)


def checked_pixels(images: Tensor, what: str = "images") -> Tensor:
    """Users' tensors as float32 in [0, 1]. Bytes are scaled; floats in another range are refused."""
    if images.dtype == torch.uint8:
        return images.float() / LEVELS
    images = images.detach().float()
    low, high = (float(value) for value in images.aminmax())
    if low >= -RANGE_SLACK and high <= 1 + RANGE_SLACK:
        return images if low >= 0 and high <= 1 else images.clamp(0, 1)
    if not images.isfinite().all():
        fix = "they hold NaN or infinity"
    elif low < 0:
        fix = "they look normalised already: pass the raw pixels and leave normalising to the model"
    else:
        fix = "if they run from 0 to 255, divide them by 255"
    raise InputError(f"{what} must lie in [0, 1] but run from {low:.3g} to {high:.3g}; {fix}")


def magnified(change: Tensor) -> tuple[Tensor, float]:
    """A change stretched around mid-grey until it shows, and the factor used."""
    factor = 0.5 / max(float(change.abs().max()), 1e-4)
    return 0.5 + factor * change, factor


def thumbnail(pixels: Tensor | Image.Image, side: int = 224) -> str:
    """A picture for the report, at most `side` pixels across, as a data URI."""
    image = to_image(pixels) if isinstance(pixels, Tensor) else pixels.copy()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 64 else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def require_batch(images: object) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4 or not len(images):
        raise InputError(
            "images must be a tensor shaped (batch, channels, height, width) with at least one image"
        )
