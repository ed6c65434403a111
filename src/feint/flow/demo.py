"""A study that needs no weights, no extra and no download."""

from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from feint.core.io.images import checked_pixels, write_png
from feint.flow.data.formats import write_flo

SHRINK = 3
FRONT_WHEEL = "168,78,60,72"


def sample(folder: Path) -> dict[str, Any]:
    """Write scikit-image's stereo pair of a motorcycle (Middlebury 2014) as flow, and return its study."""
    from skimage.data import stereo_motorcycle

    *views, disparity = map(torch.from_numpy, stereo_motorcycle())
    scene = folder / "motorcycle"
    for name, view in zip(("frame10", "frame11"), views, strict=True):
        write_png(scene / f"{name}.png", F.avg_pool2d(checked_pixels(view.permute(2, 0, 1)), SHRINK))
    # What the left view shows at x, the right one shows at x - disparity.
    u = -F.avg_pool2d(disparity[None].float(), SHRINK) / SHRINK
    write_flo(scene / "flow10.flo", torch.cat([u, 0 * u]).where(u.isfinite(), torch.nan))
    return {
        "models": ["lucas_kanade"],
        "data": [scene],
        "attacks": [
            {"name": "consistent", "alpha": [0, 10], "target": FRONT_WHEEL, "label": "consistent"},
            {"name": "auto", "target": FRONT_WHEEL, "label": "auto"},
            {"name": "noise", "target": FRONT_WHEEL, "label": "noise"},
        ],
        "norm": "mean-l1",
        "eps": [4e-3],
    }
