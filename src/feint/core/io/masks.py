"""The mask that confines an attack to a region, as a user gives it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.images import as_rgb, opened, to_tensor

GREY_SHARE = 0.2  # of the region: soft edges and JPEG leave some pixels between black and white


def read_mask(mask: Any) -> Tensor:
    """An image file, or an array of two dimensions, as (1, 1, H, W): true where a pixel may change."""
    name = f"the mask {mask}" if isinstance(mask, Path | str) else "the mask"
    if isinstance(mask, Path | str):
        mask = _picture(Path(mask))
    values = torch.as_tensor(np.array(mask) if not isinstance(mask, Tensor) else mask).cpu().float()
    if values.ndim < 2 or values.shape[:-2].numel() != 1:
        raise InputError(f"{name} must be shaped (height, width), not {tuple(values.shape)}")
    if not values.max() > 0:
        raise InputError(f"{name} is all black, so nothing may change; paint the region white")
    values = values / values.max()
    if ((values - 0.5).abs() < 0.3).sum() > GREY_SHARE * (values > 0.5).sum():
        raise InputError(f"{name} has several shades; paint the region white and the rest black")
    return (values > 0.5).view(1, 1, *values.shape[-2:])


def _picture(path: Path) -> Tensor:
    with opened(path, path) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.has_transparency_data and np.asarray(picture.convert("RGBA"))[..., 3].min() < 128:
            raise InputError(
                f"the mask {path} has transparent parts, which may be the region or the rest; "
                "save it as white on black"
            )
        return to_tensor(as_rgb(picture)).amax(dim=0)
