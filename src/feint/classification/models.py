"""A classifier with its preprocessing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.borrow import home_of
from feint.core.errors import InputError
from feint.core.images import to_tensor

Statistics = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Framing:
    """How a photo is brought to a model's input size."""

    size: tuple[int, int]
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    squash: bool = False
    """Resize both sides, instead of keeping the photo's proportions."""

    def is_larger(self, height: int, width: int) -> bool:
        return height > self.size[0] or width > self.size[1]

    def photo(self, image: Image.Image) -> Image.Image:
        (height, width), top, left = self._window(image.height, image.width, self.crop_fraction)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + self.size[1], top + self.size[0]))

    def batch(self, images: Tensor) -> Tensor:
        """The same for tensors, differentiably. Small images lose no border."""
        larger = self.is_larger(*images.shape[2:])
        scaled, top, left = self._window(
            images.shape[2], images.shape[3], self.crop_fraction if larger else 1
        )
        mode = "bicubic" if larger and self.interpolation != "bilinear" else "bilinear"
        images = F.interpolate(images, scaled, mode=mode, antialias=larger)
        images = images[..., top : top + self.size[0], left : left + self.size[1]]
        return images.clamp(0, 1) if mode == "bicubic" else images

    def _window(self, height: int, width: int, fraction: float) -> tuple[tuple[int, int], int, int]:
        rows, columns = (math.floor(side / fraction + 1e-6) for side in self.size)
        if not self.squash:
            rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
        return (rows, columns), round((rows - self.size[0]) / 2), round((columns - self.size[1]) / 2)


class Classifier(nn.Module):
    """Takes (B, C, H, W) images in [0, 1] and returns (B, classes) scores."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        network: Callable[[Tensor], Any],
        statistics: Statistics | None = None,
        framing: Framing | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.framing, self.classes = network, framing, classes
        self.defence: Callable[[Tensor], Tensor] | None = None
        device = home_of(self)
        for name, values in zip(("mean", "std"), statistics or (None, None), strict=True):
            tensor = None if values is None else torch.tensor(values, device=device).view(1, -1, 1, 1)
            self.register_buffer(name, tensor)

    def forward(self, images: Tensor) -> Tensor:
        if self.defence is not None:
            images = self.defence(images)
        if self.framing is not None and images.shape[2:] != self.framing.size:
            images = self.framing.batch(images)
        if self.mean is not None and self.std is not None:
            images = (images - self.mean) / self.std
        output = self.network(images)
        if isinstance(output, tuple | list):
            output = output[0]
        scores = torch.as_tensor(
            output["logits"] if isinstance(output, dict) else output, device=images.device
        )
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise InputError(
                "a classifier must return scores shaped (batch, classes), for two or more classes, not "
                f"{tuple(scores.shape)}; for a single logit z, return torch.cat([0 * z, z], dim=1)"
            )
        return scores

    @property
    def channels(self) -> int | None:
        """What the first convolution takes, if there is one."""
        return next((m.in_channels for m in self.modules() if isinstance(m, nn.Conv2d)), None)

    def pixels(self, image: Image.Image | Tensor, channels: int | None) -> Tensor:
        """One image as the attack meets it: larger ones resized and cropped, others untouched."""
        if isinstance(image, Tensor):
            if self.framing is not None and self.framing.is_larger(*image.shape[1:]):
                return self.framing.batch(image[None])[0]
            return image
        if self.framing is not None and self.framing.is_larger(image.height, image.width):
            image = self.framing.photo(image)
        return to_tensor(image.convert("L") if channels == 1 else image)

    def streamline(self) -> None:
        """In timm's ViT only the class token reaches the head, so the last MLP can skip the others."""
        module: Any
        for module in self.modules():
            if type(module).__module__ == "timm.models.vision_transformer" and _reads_class_token(module):
                module.blocks[-1] = _ClassTokenBlock(module.blocks[-1])


def _reads_class_token(vit: Any) -> bool:
    plain = type(vit).__name__ == "VisionTransformer" and type(vit.blocks[-1]).__name__ == "Block"
    return plain and vit.global_pool == "token" and vit.attn_pool is None


class _ClassTokenBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block
        block.attn.proj.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        token = tokens[:, :1] + block.ls1(block.attn(block.norm1(tokens)))
        return token + block.ls2(block.mlp(block.norm2(token)))
