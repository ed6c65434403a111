"""What detectors and segmenters have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.engine.devices import device_of
from feint.core.errors import InputError
from feint.core.io.class_files import stated_classes
from feint.core.onnx.images import ImageGraph
from feint.core.specs import ModelSpec

Size = tuple[int, int]
Statistics = tuple[Sequence[float], Sequence[float]]
STATE_NORMALISATION = (
    "state --normalize: imagenet, a mean and a deviation, or false if it takes [0, 1] images"
)


class DenseModel(nn.Module):
    """Takes (B, C, H, W) images in [0, 1], of any size."""

    classes: Sequence[str] | None = None
    """The name of each output, if they are known."""
    statistics: Statistics | None = None
    input_size: Callable[[Size], Size] | None = None
    """The size that the network is given for an image's, if that is another."""
    defence: Callable[[Tensor], Tensor] | None = None

    def __init__(self, network: Any = None) -> None:
        super().__init__()
        self.network = network
        """The plain architecture: what checkpoints hold and training updates."""

    def shrunk(self, photo: Image.Image | Tensor) -> Image.Image | Tensor:
        """A photo as the attack meets it."""
        return photo

    @property
    def channels(self) -> int:
        first = (each.in_channels for each in self.modules() if isinstance(each, nn.Conv2d | ImageGraph))
        return 1 if next(first, 3) == 1 else 3

    def defended(self, images: Tensor) -> Tensor:
        return images if self.defence is None else self.defence(images)

    def resized(self, images: Tensor) -> Tensor:
        size = (images.shape[2], images.shape[3])
        if self.input_size is None or (wanted := self.input_size(size)) == size:
            return images
        return F.interpolate(
            images, wanted, mode="bilinear", antialias=wanted[0] < size[0] or wanted[1] < size[1]
        )

    def normalised(self, images: Tensor) -> Tensor:
        if self.statistics is None:
            return images
        mean, std = (images.new_tensor(each).view(-1, 1, 1) for each in self.statistics)
        return (images - mean) / std

    def configure(self, spec: ModelSpec) -> None:
        """Take on what the user stated."""
        self.classes = stated_classes(spec.classes) or self.classes
        if spec.normalize is not None:
            self.statistics = spec.normalize or None
        if spec.size is not None:
            self.input_size = FixedSize(spec.size)

    def probed(self, images: Tensor) -> Any:
        """The output for one image, or a refusal that says what was given."""
        try:
            with torch.no_grad():
                return self(images.to(device_of(self), copy=True))
        except RuntimeError as error:
            raise InputError(
                f"the model fails on an image shaped {tuple(images.shape[1:])}: {error}; if it needs "
                "another size, give --size or, for a segmenter, --model-option multiple=N to pad the sides"
            ) from error


@dataclass(frozen=True)
class FixedSize:
    size: Size

    def __call__(self, _: Size, /) -> Size:
        return self.size
