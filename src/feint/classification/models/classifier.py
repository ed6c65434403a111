"""A classifier with its preprocessing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from feint.classification.models.answers import as_scores
from feint.classification.models.outputs import Outputs
from feint.core.advice import assumed
from feint.core.engine.devices import device_of
from feint.core.errors import InputError
from feint.core.io.images import to_tensor
from feint.core.notes import add_note
from feint.core.onnx.images import ImageGraph
from feint.core.vision.preprocessing import Preprocessing

Statistics = tuple[Sequence[float], Sequence[float]]


class Classifier(nn.Module):
    """Takes (B, C, H, W) images in [0, 1] and returns (B, classes) scores."""

    mean: Tensor | None
    std: Tensor | None
    data_classes: Sequence[str] | None = None
    """For a model that answers with labels and has no `classes`: those of the data."""

    def __init__(
        self,
        network: Callable[[Tensor], Any],
        statistics: Statistics | None = None,
        preprocessing: Preprocessing | None = None,
        classes: Sequence[str] | None = None,
        *,
        bgr: bool = False,
        outputs: Outputs | None = None,
    ) -> None:
        super().__init__()
        self.network, self.preprocessing, self.classes = network, preprocessing, classes
        self.bgr, self.outputs = bgr, outputs or Outputs()
        self.defence: Callable[[Tensor], Tensor] | None = None
        device = device_of(self)
        for name, values in zip(("mean", "std"), statistics or (None, None), strict=True):
            tensor = None if values is None else torch.tensor(values, device=device).view(1, -1, 1, 1)
            self.register_buffer(name, tensor)

    def forward(self, images: Tensor) -> Tensor:
        if self.defence is not None:
            images = self.defence(images)
        if self.preprocessing is not None and images.shape[2:] != self.preprocessing.size:
            images = self.preprocessing.batch(images)
        scores = self._scores(images)
        if scores.shape[1] > 1:
            return scores
        if len(self.classes or ()) > 2:
            raise InputError(
                f"the model returns one float for an image, but has {len(self.classes or ())} classes; "
                "return a score for each, or the label as a whole number"
            )
        if self.outputs.kind is None:
            self.outputs = self.outputs.settled(self._scores, images)
            fact = f"The model's one output is read as the {self.outputs.kind} of the second class."
            add_note(self, assumed(fact, "give --model-option score=logit or probability"))
        return self.outputs.two_classes(scores)

    def network_input(self, images: Tensor) -> Tensor:
        if self.mean is not None and self.std is not None:
            images = (images - self.mean) / self.std
        return images.flip(1) if self.bgr else images

    def _scores(self, images: Tensor) -> Tensor:
        output = self.network(self.network_input(images))
        if (
            self.outputs.key is None
            and (scores := as_scores(output, images, self.classes or self.data_classes)) is not None
        ):
            return scores
        scores = self.outputs.scores(output, images)
        if isinstance(output, tuple | list) and (doubt := self.outputs.doubt(output)):
            add_note(self, doubt)
        return scores

    @property
    def copies_inputs(self) -> bool:
        return self.mean is not None and self.defence is None

    @property
    def channels(self) -> int | None:
        """What the ONNX file declares or the first convolution takes, if there is one."""
        first = (m.in_channels for m in self.modules() if isinstance(m, nn.Conv2d | ImageGraph))
        return next(first, None)

    def pixels(self, image: Image.Image | Tensor, channels: int | None) -> Tensor:
        """One image as the attack meets it: larger ones resized and cropped, others untouched."""
        if isinstance(image, Tensor):
            if self.preprocessing is not None and self.preprocessing.is_larger(*image.shape[1:]):
                return self.preprocessing.batch(image[None])[0]
            return image
        if self.preprocessing is not None and self.preprocessing.is_larger(image.height, image.width):
            image = self.preprocessing.photo(image)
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
