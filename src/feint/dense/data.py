"""A data set as one model meets it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from PIL import Image
from torch import Tensor

from feint.core.advice import assumed
from feint.core.engine.devices import device_of, frozen_eval
from feint.core.errors import InputError
from feint.core.io.images import MAX_ATTACKED_PIXELS, checked_pixels, size_of, to_tensor, write_png
from feint.core.randomness import seeded
from feint.core.task import Data
from feint.dense.listing import Listing
from feint.dense.model import DenseModel, Size

ORDERS = ("names", "index", "from-1")
NO_TRUTH = assumed(
    "There is no ground truth: the model's own clean output is the reference.", "give --labels"
)


class Truth(ABC):
    """What a photo shows, in its pixels and with the model's class numbers."""

    @abstractmethod
    def cropped(self, top: int, left: int, height: int, width: int) -> Self: ...

    @abstractmethod
    def mirrored(self, width: int) -> Self: ...

    @abstractmethod
    def to(self, device: torch.device) -> Self: ...


@dataclass
class Example:
    id: str
    pixels: Tensor
    """(1, C, H, W)."""
    truth: Any
    """None without ground truth."""
    size: Size
    """The photo's, before any shrinking."""


class DenseData(Data):
    def __init__(self, listing: Listing, model: DenseModel, order: str | None) -> None:
        if not listing.ids:
            raise InputError("there are no images in the data")
        self.listing, self.model, self.order = listing, model, order
        self.ids, self.split, self.labelled = listing.ids, listing.split, listing.annotation is not None
        self.is_video = self.holds_file = listing.is_video
        self.notes = [*listing.notes, *[NO_TRUTH] * (not self.labelled)]
        if order and not self.labelled:
            raise InputError("--label-order does not apply: the data has no annotations")
        if order not in (None, *ORDERS):
            raise InputError(
                f"--label-order {order} does not suit boxes or masks; choose from {', '.join(ORDERS)}"
            )

    def output(self, position: int) -> Any:
        """The model's, for one clean example."""
        with frozen_eval(self.model, device_of(self.model)) as model, seeded("first image"):
            assert isinstance(model, DenseModel)
            return model.probed(self._pixels(position)[0])

    def checked_outputs(self, count: int) -> int:
        """The model's number of outputs, if it has a name for each or for none."""
        if (classes := self.model.classes) and len(classes) != count:
            raise InputError(f"the model has {count} outputs, but {len(classes)} class names")
        return count

    @abstractmethod
    def truth(self, position: int, size: Size, shrunk: Size) -> Truth:
        """For a photo of `size`, in the pixels of its `shrunk` form."""

    @abstractmethod
    def annotation_digest(self, position: int) -> bytes: ...

    @abstractmethod
    def save_annotation(self, position: int, folder: Path) -> None:
        """Write one that came from Python, beside the folder ``images``."""

    def _pixels(self, position: int) -> tuple[Tensor, Size]:
        photo = self.listing.photo(position)
        size, photo = size_of(photo), self.model.shrunk(photo)
        if isinstance(photo, Image.Image):
            photo = to_tensor(photo.convert("L") if self.model.channels == 1 else photo)
        if photo[0].numel() > MAX_ATTACKED_PIXELS:
            raise InputError(
                f"image {self.ids[position]} is {size[1]} x {size[0]}, over the limit of "
                f"{MAX_ATTACKED_PIXELS:,} pixels; scale it down first"
            )
        return checked_pixels(photo).expand(max(self.model.channels, len(photo)), -1, -1)[
            None
        ].contiguous(), size

    def read(self, position: int, device: torch.device) -> Example:
        pixels, size = self._pixels(position)
        shrunk = pixels.shape[2], pixels.shape[3]
        truth = self.truth(position, size, shrunk).to(device) if self.labelled else None
        return Example(self.ids[position], pixels.to(device), truth, size)

    def digest(self, positions: Sequence[int]) -> str:
        state = xxhash.xxh3_64(repr((self.order, self.listing.names)).encode())
        for position in positions:
            state.update(self.listing.pixels_digest(position).encode())
            state.update(self.annotation_digest(position) if self.labelled else b"")
        return state.hexdigest()

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        return [[self.listing.pixels_digest(position)] for position in positions]

    def save(self, position: int, pixels: Tensor, folder: Path) -> None:
        write_png(self.listing.saved_as(position, folder), pixels[0])
        if self.labelled and not self.listing.files:
            self.save_annotation(position, folder)

    def finish_saving(self, folder: Path) -> None:
        self.listing.finish_saving(folder)
