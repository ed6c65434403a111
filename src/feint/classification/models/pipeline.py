"""A library's own preprocessing, split into what comes before the attack and what belongs to the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.classification.models.classifier import Classifier, Statistics
from feint.core.errors import InputError
from feint.core.io.images import to_image, to_tensor
from feint.core.threats import LEVELS
from feint.core.vision.preprocessing import Preprocessing, probe_photo

Transform = Callable[[Image.Image], Tensor]
"""From a photo to the network's input, (C, H, W)."""


@dataclass(frozen=True)
class Pipeline:
    """A transform that resizes and crops, then normalises each channel and perhaps reverses their order."""

    transform: Transform
    statistics: Statistics
    bgr: bool = False

    def __call__(self, image: Image.Image) -> Image.Image:
        return to_image(self.pixels(image))

    def pixels(self, image: Image.Image) -> Tensor:
        """The transform's output with its normalisation undone."""
        mean, std = (torch.tensor(values)[:, None, None] for values in self.statistics)
        values = self.transform(image.convert("L" if len(mean) == 1 else "RGB"))
        return (values.flip(0) if self.bgr else values) * std + mean

    def classifier(
        self, network: torch.nn.Module, geometry: Preprocessing | None, name: object
    ) -> Classifier:
        """The network behind this pipeline, if feint's form of it gives the same on probe photos."""
        plain = all(mean == 0 and std == 1 for mean, std in zip(*self.statistics, strict=True))
        preprocessing = geometry and replace(geometry, library=self)
        model = Classifier(network, None if plain else self.statistics, preprocessing, bgr=self.bgr)
        side = max(geometry.size) if geometry else 32
        for shape in ((side * 3 // 2, side * 2 + 1), (side * 2 + 3, side * 5 // 4)):
            photo = to_image(probe_photo(*shape)[: len(self.statistics[0])])
            theirs, ours = self.pixels(photo), to_tensor(photo)
            ours = geometry.batch(ours[None])[0] if geometry else ours
            if ours.shape != theirs.shape:
                raise _differs(name, "the size of its output depends on the photo's")
            # Libraries round the crop's position differently, so tensors may be a pixel off.
            pixel = sum(theirs.diff(dim=axis).abs().mean() for axis in (1, 2))
            if (ours - theirs).abs().mean() > pixel + 1 / LEVELS:
                raise _differs(name, "it does more than resize, crop the centre and normalise")
            if (to_tensor(self(photo)) - theirs).abs().max() > 1 / LEVELS:
                raise _differs(name, "it gives values that no image in [0, 1] has")
        return model


def measured(transform: Transform, declared: Statistics | None, name: object) -> Pipeline:
    """The pipeline whose normalisation `transform` shows on plain colours, whatever its settings say."""
    colours = ("black", "red", "lime", "blue")
    outputs = [transform(Image.new("RGB", (64, 64), colour)).double() for colour in colours]
    if outputs[0].ndim != 3 or len(outputs[0]) != 3:
        raise _differs(name, f"it gives a tensor shaped {tuple(outputs[0].shape)}, not a colour image")
    black, *primaries = (output[:, output.shape[1] // 2, output.shape[2] // 2] for output in outputs)
    gains = torch.stack(primaries) - black
    if bgr := bool(gains[0, 0].abs() < gains[0, 2].abs()):
        black, gains = black.flip(0), gains.flip(1)
    if not gains.diag().all() or not torch.allclose(gains, gains.diag().diag()):
        raise _differs(name, "it mixes the colour channels")
    found = torch.stack([-black / gains.diag(), 1 / gains.diag()])
    # Stated values are free of the measurement's rounding.
    for stated in (declared, ((0.0,) * 3, (1.0,) * 3)):
        if stated and np.shape(stated) == (2, 3) and np.allclose(stated, found, atol=1e-6):
            return Pipeline(transform, stated, bgr)
    return Pipeline(transform, (found[0].tolist(), found[1].tolist()), bgr)


def measured_geometry(pipeline: Pipeline, interpolation: str) -> Preprocessing | None:
    """How the pipeline resizes and crops, read off two ramps. None if it does neither."""
    height, width = 600, 900
    axes = ((torch.arange(side) + 0.5) / side for side in (height, width))
    down, across = torch.meshgrid(*axes, indexing="ij")
    ramps = pipeline.pixels(to_image(torch.stack([down, across, down])))
    rows, columns = ramps.shape[1:]
    if (rows, columns) == (height, width):
        return None
    shown = _span(ramps[0, :, columns // 2]), _span(ramps[1, rows // 2])
    squash = (
        abs(shown[0] - shown[1]) < abs(shown[0] * height / rows - shown[1] * width / columns) * rows / height
    )
    return Preprocessing((rows, columns), rows / round(rows / shown[0]), interpolation, squash)


def _span(ramp: Tensor) -> float:
    """The share of the photo that an axis covers, from the slope of its middle half."""
    middle = ramp[len(ramp) // 4 : len(ramp) - len(ramp) // 4]
    return max(float(np.polyfit(range(len(middle)), middle.numpy(), 1)[0]) * len(ramp), 1e-3)


def _differs(name: object, reason: str) -> InputError:
    return InputError(
        f"feint cannot reproduce the preprocessing of '{name}': {reason}; "
        "put the network and its preprocessing in a module of your own, and give it as file.py:function"
    )
