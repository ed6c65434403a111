"""Labelled images read on demand, from files, arrays or a torch Dataset."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.files import digest
from feint.core.io.images import checked_pixels, open_image
from feint.core.randomness import seeded

UNLABELLED = -1
Item = tuple[Image.Image | Tensor, int]


class Images(ABC):
    """A data set before it meets a model."""

    ids: Sequence[str]
    names: Sequence[str] | None = None
    """The classes that labels index. Without them, a label is a model's output already."""
    ordered: bool = False
    """Whether `names` are in an order of the data set's own, which a model trained on it would share."""
    split: str | None = None
    layout: str = "tensors"

    @abstractmethod
    def read(self, positions: Sequence[int]) -> list[Item]:
        """Photos, or (C, H, W) tensors in [0, 1], with their labels."""

    def digests(self, positions: Sequence[int]) -> list[str]:
        items = self.read(positions)
        return [
            xxhash.xxh3_64_hexdigest(np.asarray(image).tobytes(), seed=label + 1) for image, label in items
        ]


class Photos(Images):
    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        labels: Sequence[str] | None,
        layout: str,
        names: Iterable[str] = (),
    ) -> None:
        self.root, self.ids, self.layout = root, files, layout
        self.labels = [UNLABELLED] * len(files)
        if labels is not None:
            self.names = sorted({*names, *labels})
            index = {name: position for position, name in enumerate(self.names)}
            self.labels = [index[label] for label in labels]

    def read(self, positions: Sequence[int]) -> list[Item]:
        return [(open_image(self.root / self.ids[position]), self.labels[position]) for position in positions]

    def digests(self, positions: Sequence[int]) -> list[str]:
        labels = [self.names[self.labels[position]] if self.names else "" for position in positions]
        files = [digest([self.root / self.ids[position]]) for position in positions]
        return [xxhash.xxh3_64_hexdigest(ascii(pair).encode()) for pair in zip(files, labels, strict=True)]


class Arrays(Images):
    """`rows` fetches some images as one array. It should keep no file mapped, so that memory stays flat."""

    def __init__(
        self, rows: Callable[[list[int]], Any], count: int, labels: Any, layout: str = "tensors"
    ) -> None:
        self.rows, self.ids, self.layout = rows, [str(position) for position in range(count)], layout
        self.labels = [UNLABELLED] * count if labels is None else checked_labels(labels, count).tolist()

    def read(self, positions: Sequence[int]) -> list[Item]:
        images = as_batch(self.rows(list(positions)))
        return list(zip(images, [self.labels[position] for position in positions], strict=True))


class Indexed(Images):
    """A map-style torch Dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.ids = dataset, [str(position) for position in range(len(dataset))]

    def read(self, positions: Sequence[int]) -> list[Item]:
        items: list[Item] = []
        for position in positions:
            with seeded("dataset", position):  # its transform may be random
                image, label = _unpack(self.dataset[position])
            image = image.convert("RGB") if isinstance(image, Image.Image) else as_batch(image[None])[0]
            items.append((image, UNLABELLED if label is None else int(checked_labels([label], 1))))
        return items


class Buffered(Images):
    """A DataLoader or other iterable of batches, run through once and kept on disk."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.index: list[tuple[int, int]] = []
        with seeded("loader"):
            for batch in batches:
                images, labels = _unpack(batch)
                labels = [UNLABELLED] * len(images) if labels is None else checked_labels(labels, len(images))
                for image, label in zip(as_batch(images), labels, strict=True):
                    self.index.append((self.file.tell(), int(label)))
                    np.save(self.file, image.numpy())
        self.ids = [str(position) for position in range(len(self.index))]

    def read(self, positions: Sequence[int]) -> list[Item]:
        items: list[Item] = []
        for offset, label in (self.index[position] for position in positions):
            self.file.seek(offset)
            items.append((torch.from_numpy(np.load(self.file)), label))
        return items


def _unpack(item: Any) -> tuple[Any, Any]:
    if isinstance(item, dict):
        image = next((item[key] for key in ("image", "images", "img", "pixel_values") if key in item), None)
        if image is None:
            raise InputError(f"an example needs an 'image' entry, but has {list(item)}")
        return image, item.get("label", item.get("labels"))
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return image, label


def as_batch(images: Any) -> Tensor:
    """(B, C, H, W) floats from an array with its channels first, last or left out."""
    images = torch.as_tensor(images).cpu()
    if images.ndim == 3:
        images = images[:, None]
    if images.ndim != 4:
        raise InputError(f"images must be shaped (batch, channels, height, width), not {tuple(images.shape)}")
    if images.shape[1] > 4 and images.shape[3] in (1, 3):
        images = images.permute(0, 3, 1, 2).contiguous()
    return checked_pixels(images)


def checked_labels(labels: Any, count: int) -> Tensor:
    try:
        labels = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"labels must be class indices ({error})") from error
    if labels.numel() != count:
        raise InputError(
            f"{count} images need {count} class indices, but the labels are shaped {tuple(labels.shape)}"
        )
    indices = labels.flatten().long()
    if (wrong := (indices < 0) | (indices != labels.flatten())).any():
        raise InputError(
            f"labels must be class indices from 0, but one is {labels.flatten()[wrong][0].item()}"
        )
    return indices
