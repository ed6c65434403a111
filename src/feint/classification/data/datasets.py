"""Labelled images from a Dataset or a DataLoader, torch's or Hugging Face's."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from feint.classification.data.columns import image_and_label, label_title, unread
from feint.classification.data.sources import UNLABELLED, Images, Item, as_batch, checked_labels
from feint.core.errors import InputError
from feint.core.io.images import as_rgb
from feint.core.randomness import seeded


class _Records(Images):
    """Examples or batches that are an image, a tuple that starts with image and label, or a mapping."""

    hidden = False
    """Whether the labels are -1, as in most test splits on Hugging Face."""

    def _unpack(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            image_key, label_key = image_and_label(item, self.column, "an example")
            self.notes = unread(item, image_key, label_key)
            return item[image_key], item[label_key] if label_key else None
        if self.column:
            raise InputError("--label-column does not apply: the examples have no named entries")
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label

    def _example(self, item: Any) -> Item:
        image, label = self._unpack(item)
        if not isinstance(image, Image.Image | Tensor | np.ndarray):
            raise InputError(
                f"an image must be a PIL image, tensor or array, not {type(image).__name__}; for a Hugging "
                "Face data set, decode its images and use the default, torch or numpy format"
            )
        image = as_rgb(image) if isinstance(image, Image.Image) else as_batch(image[None])[0]
        if label is None or self.hidden:
            return image, UNLABELLED
        return image, int(
            checked_labels(label[None] if isinstance(label, Tensor | np.ndarray) else [label], 1)
        )


class Indexed(_Records):
    """A map-style Dataset."""

    def __init__(self, dataset: Any, column: str | None = None) -> None:
        self.dataset, self.column = dataset, column
        self.ids = [str(position) for position in range(len(dataset))]
        features = getattr(dataset, "features", None)
        if isinstance(features, Mapping) and (title := label_title(features, column, "the data")):
            self.hidden = (
                hasattr(dataset, "unique")
                and hasattr(features[title], "names")
                and dataset.unique(title) == [UNLABELLED]
            )

    def read(self, positions: Sequence[int]) -> list[Item]:
        items = []
        for position in positions:
            with seeded("dataset", position):  # its transform may be random
                items.append(self._example(self.dataset[position]))
        return items


class Buffered(_Records):
    """An iterable of batches or of single examples, run through once and kept on disk."""

    labels: list[int]

    def __init__(self, source: Iterable[Any], column: str | None, *, batched: bool) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.column, self.labels, self.offsets = column, [], list[int]()
        with seeded("loader"):
            # A DataLoader draws a seed before it starts, which stored runs of random Datasets depend on.
            for item in source if batched else DataLoader(source, None, collate_fn=lambda item: item):  # type: ignore[arg-type]
                for image, label in self._batch(item) if batched else [self._example(item)]:
                    self.offsets.append(self.file.tell())
                    self.labels.append(label)
                    np.save(self.file, np.asarray(image))
        self.ids = [str(position) for position in range(len(self.labels))]

    def _batch(self, batch: Any) -> Iterable[Item]:
        images, labels = self._unpack(batch)
        count = len(images)
        indices = [UNLABELLED] * count if labels is None else checked_labels(labels, count).tolist()
        return zip(as_batch(images), indices, strict=True)

    def read(self, positions: Sequence[int]) -> list[Item]:
        items: list[Item] = []
        for position in positions:
            self.file.seek(self.offsets[position])
            pixels = np.load(self.file)
            image = Image.fromarray(pixels) if pixels.dtype == np.uint8 else torch.from_numpy(pixels)
            items.append((image, self.labels[position]))
        return items


def declared_classes(data: Any, column: str | None) -> list[str] | None:
    """The class names that a Dataset's labels index: a ClassLabel feature's, or torchvision's."""
    while isinstance(data, Subset | DataLoader):
        data = data.dataset
    if isinstance(features := getattr(data, "features", None), Mapping):
        return getattr(features.get(label_title(features, column, "the data")), "names", None)
    names, targets = getattr(data, "classes", None), getattr(data, "targets", None)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names) or targets is None:
        return None
    if getattr(data, "target_transform", None) or not len(targets) or max(targets) >= len(names):
        return None
    ends = [0, len(targets) - 1]  # a subclass may give other labels than it lists
    given = [label for _, label in Indexed(data, column).read(ends)]
    return names if given == [int(targets[position]) for position in ends] else None
