"""Each input defence beside ART's, or beside the plain library call where ART has none."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from art.defences import preprocessor
from scipy import ndimage
from skimage import data, exposure, filters, restoration
from torchvision.transforms import v2

from benchmarks.timing import show, timed
from feint.defences import DEFENCES

Peer = Callable[[np.ndarray], object]


def each(change: Peer) -> Peer:
    return lambda images: [change(image) for image in images]


PEERS: dict[str, tuple[str, Peer]] = {
    "jpeg": ("ART", preprocessor.JpegCompression((0, 1), 75, channels_first=True)),
    "bit-depth": ("ART", preprocessor.FeatureSqueezing((0, 1), 5)),
    "median": ("ART", preprocessor.SpatialSmoothing(3, channels_first=True)),
    "gaussian": ("SciPy", partial(ndimage.gaussian_filter, sigma=1, truncate=3, axes=(2, 3))),
    "denoise": ("scikit-image", each(partial(restoration.denoise_tv_chambolle, channel_axis=0))),
    "contrast": ("scikit-image", each(lambda image: exposure.equalize_adapthist(image.transpose(1, 2, 0)))),
    "lowpass": (
        "scikit-image",
        each(partial(filters.butterworth, cutoff_frequency_ratio=0.25, high_pass=False, channel_axis=0)),
    ),
    "random-resize": (
        "torchvision",
        each(
            lambda image: v2.Resize(image.shape[1:])(
                v2.RandomResize(len(image[0]) * 9 // 10, len(image[0]))(torch.tensor(image))
            )
        ),
    ),
}


def main() -> None:
    photo = torch.tensor(data.astronaut()).permute(2, 0, 1) / 255
    rows = []
    for side in (32, 224):
        images = photo.unfold(1, side, side).unfold(2, side, side).flatten(1, 2).transpose(0, 1).contiguous()
        for kind in DEFENCES:
            name, peer = PEERS[kind.name]
            ours, theirs = (
                timed(partial(*call), 4)[0] for call in ((kind(), images), (peer, images.numpy()))
            )
            rows.append(
                {
                    "defence": kind.name,
                    "images": f"{len(images)} of {side} px",
                    "feint ms": 1000 * ours,
                    "peer": name,
                    "peer ms": 1000 * theirs,
                    "ratio": theirs / ours,
                }
            )
    show(rows)


if __name__ == "__main__":
    main()
