"""Labelled images read on demand, from files or arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.files import digest
from feint.core.io.images import checked_pixels, image_size, open_image, size_of
from feint.core.io.splits import TEST, TRAINING, VALIDATION, WHOLE, choose

UNLABELLED = -1
READ_PIXELS = 4_000_000  # of an array, at once
Item = tuple[Image.Image | Tensor, int]


class Request(NamedTuple):
    """What is wanted of a data set."""

    split: str | None = None
    training: bool = False
    column: str | None = None
    found: bool = False
    """Whether the split's own folder has been found, so that its list need not have that split."""

    @property
    def whole(self) -> bool:
        return (self.split or WHOLE).lower() == WHOLE

    def splits(self, available: Iterable[str], where: object = "the data") -> list[str]:
        """Those of the `available` splits that would do, best first."""
        return choose(available, self.split, TRAINING if self.training else TEST + VALIDATION, where)


class Images(ABC):
    """A data set before it meets a model."""

    ids: Sequence[str]
    names: Sequence[str] | None = None
    """The classes that labels index. Without them, a label is a model's output already."""
    ordered: bool = False
    """Whether `names` are in an order of the data set's own, which a model trained on it would share."""
    from_dataset: bool = False
    """Whether `names` are a Dataset's, whose labels count as outputs unless the model knows those names."""
    labels: Sequence[int] | None = None
    """Every example's, if they are known without reading the images."""
    counts_from_1: bool = False
    split: str | None = None
    column: str | None = None
    """The title under which the labels were found."""
    layout: str = "tensors"
    notes: Sequence[str] = ()

    @property
    def labelled(self) -> bool:
        return (self.labels or [self.read([0])[0][1]])[0] != UNLABELLED

    def set_labels(self, labels: Any, names: Iterable[str] = ()) -> None:
        """Take class names, class indices, one-hot rows or None. `names` are classes that may not occur."""
        if labels is None:
            self.labels = [UNLABELLED] * len(self.ids)
        elif np.iterable(labels) and isinstance(next(iter(labels), None), str):
            labels = list(labels)
            if len(labels) != len(self.ids) or not all(isinstance(label, str) for label in labels):
                raise InputError(f"each of the {len(self.ids)} images needs one class name")
            self.names = sorted({*names, *map(str, labels)})
            index = {name: position for position, name in enumerate(self.names)}
            self.labels = [index[label] for label in labels]
        else:
            self.labels = checked_labels(labels, len(self.ids)).tolist()

    def set_names(self, names: Sequence[str], where: object) -> None:
        """Name the classes that the labels number."""
        if (highest := max(self.labels or [0])) >= len(names):
            raise InputError(f"{where} has label {highest}, but names {len(names)} classes")
        self.names, self.ordered = names, True

    def spread(self, count: int) -> list[int]:
        """At most `count` positions, evenly spaced, so that sorted classes all get their share."""
        return np.linspace(0, len(self.ids) - 1, min(count, len(self.ids))).round().astype(int).tolist()

    def sizes(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """Positions with their height and width, for as many images as can be measured quickly."""
        for position in self.spread(8):
            yield position, size_of(self.read([position])[0][0])

    @abstractmethod
    def read(self, positions: Sequence[int]) -> list[Item]:
        """Photos, or (C, H, W) tensors in [0, 1], with their labels."""

    def each(self, positions: Sequence[int]) -> Iterator[Item]:
        """The same, holding only a few at a time."""
        return (self.read([position])[0] for position in positions)

    def digests(self, positions: Sequence[int]) -> list[str]:
        items = self.each(positions)
        return [
            xxhash.xxh3_64_hexdigest(np.asarray(image).tobytes(), seed=label + 1) for image, label in items
        ]


class Photos(Images):
    labels: list[int]

    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        labels: Sequence[str] | None,
        layout: str,
        names: Iterable[str] = (),
    ) -> None:
        self.root, self.ids, self.layout = root, files, layout
        self.set_labels(labels, names)

    def sizes(self) -> Iterator[tuple[int, tuple[int, int]]]:
        for position in self.spread(5000):
            with suppress(InputError):  # it is named if the run comes to it
                yield position, image_size(self.root / self.ids[position])

    def read(self, positions: Sequence[int]) -> list[Item]:
        return [(open_image(self.root / self.ids[position]), self.labels[position]) for position in positions]

    def digests(self, positions: Sequence[int]) -> list[str]:
        labels = [self.names[self.labels[position]] if self.names else "" for position in positions]
        files = [digest([self.root / self.ids[position]]) for position in positions]
        return [xxhash.xxh3_64_hexdigest(ascii(pair).encode()) for pair in zip(files, labels, strict=True)]


class Arrays(Images):
    """`rows` fetches some images as one array. It should keep no file mapped, so that memory stays flat."""

    labels: list[int]
    keyed = False
    """Whether the labels were picked from among named entries."""

    def __init__(
        self, rows: Callable[[list[int]], Any], count: int, labels: Any, layout: str = "tensors"
    ) -> None:
        self.rows, self.ids, self.layout = rows, [str(position) for position in range(count)], layout
        self.set_labels(labels)

    def read(self, positions: Sequence[int]) -> list[Item]:
        images = as_batch(self.rows(list(positions)))
        return list(zip(images, [self.labels[position] for position in positions], strict=True))

    def each(self, positions: Sequence[int]) -> Iterator[Item]:
        step = max(READ_PIXELS // math.prod(self.size), 1)
        return (
            item for at in range(0, len(positions), step) for item in self.read(positions[at : at + step])
        )

    @cached_property
    def size(self) -> tuple[int, int]:
        return size_of(self.read([0])[0][0])

    def sizes(self) -> Iterator[tuple[int, tuple[int, int]]]:
        yield 0, self.size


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
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(dim=1) == 1).all()):
            raise InputError(
                f"labels shaped {tuple(labels.shape)} must be one-hot; for soft labels, give their argmax"
            )
        return labels.byte().argmax(dim=1)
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
