"""Flow, and what follows from it, as pictures."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.figures import Picture, Strip
from feint.core.io.images import magnified, thumbnail
from feint.flow.data.pairs import Pair
from feint.flow.fields import length
from feint.flow.metrics.measures import HORIZON, time_to_collision

SIDE = 420
HEADROOM = 1.5  # the wheel's radius over the fast end of the clean flow
CLEAN = {"change": 0, "flow": 2, "collision": 4}
"""Where in a strip each clean picture is; its attacked counterpart follows it."""

_HUES = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 0, 1], [1, 0, 0]])
_RAMPS = (15, 6, 4, 11, 13, 6)


def colour_wheel(flow: Tensor, radius: float) -> Tensor:
    """Middlebury's colours for a (2, H, W) flow: white is still, and beyond `radius` they darken."""
    wheel = [
        start + (end - start) * (255 * step // count) / 255
        for (start, end), count in zip(pairwise(_HUES), _RAMPS, strict=True)
        for step in range(count)
    ]
    u, v = flow.cpu().numpy() / radius
    place, speed = (len(wheel) - 1) * (np.arctan2(-v, -u) / np.pi + 1) / 2, np.hypot(u, v)
    hue = np.stack([np.interp(place, range(len(wheel)), channel) for channel in np.transpose(wheel)])
    return torch.from_numpy(np.where(speed <= 1, 1 - speed * (1 - hue), 0.75 * hue)).float()


def wheel_radius(clean: Tensor) -> float:
    """It follows from the clean flow alone, so all attacks on a pair share one scale."""
    return max(HEADROOM * float(np.quantile(length(clean).cpu().numpy(), 0.99)), 1.0)


def collision_map(flow: Tensor) -> Tensor:
    """Time to collision on a log scale: bright is imminent, black is `HORIZON` or never."""
    from matplotlib import colormaps

    nearness = 1 - (time_to_collision(flow)[0] / 2).log() / math.log(HORIZON / 2)
    return torch.from_numpy(colormaps["inferno"](nearness.cpu().numpy())[..., :3]).permute(2, 0, 1)


def _outlined(frame: Tensor, target: Tensor) -> Tensor:
    reach = max(frame.shape[1:]) // SIDE + 1
    edge = F.max_pool2d(target.float(), 2 * reach + 1, stride=1, padding=reach).bool() & ~target
    return frame.where(~edge, frame.new_tensor([1, 0.85, 0])[:, None, None])


def strip(pair: Pair, frames: Tensor, target: Tensor, clean: Tensor, flow: Tensor) -> Strip:
    radius = wheel_radius(clean)
    change, factor = magnified(frames[0, 0] - pair.frames[0, 0])
    pictures = [
        (_outlined(pair.frames[0, 0], target), "First frame" + ("" if target.all() else ", target outlined")),
        (change, f"change x{factor:.0f}" if factor >= 10 else f"change x{factor:.2g}"),
        (colour_wheel(clean[0], radius), f"Clean; full colour is {radius:.3g} px"),
        (colour_wheel(flow[0], radius), f"{length(flow - clean)[target].mean():.2f} px"),
        (collision_map(clean), "Clean"),
        (collision_map(flow), ""),
    ]
    return Strip(title=pair.id, pictures=[Picture(image=thumbnail(p, SIDE), caption=c) for p, c in pictures])
