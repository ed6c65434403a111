"""Masks whose numbers are one model's outputs."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io.files import safe_name
from feint.core.vision.label_maps import fitted
from feint.dense.classes import outputs_by_name, spelt
from feint.dense.data import DenseData, Truth
from feint.dense.listing import Listing
from feint.dense.model import Size
from feint.segmentation.data.layouts import IGNORED
from feint.segmentation.models import Segmenter

UNSCORED, INVALID = -1, -2
NEGATIVE = 2**16 - 1
"""The last entry of a table of stored numbers. It stands for all below 0, since 255 may be a class."""
SAMPLE, ORDER_SAMPLE = 64, 2
MAX_LOGITS = 400_000_000
_VOID = ("void", "unlabelled", "unlabeled", "ignore", "ignored")


@dataclass
class Mask(Truth):
    labels: Tensor
    """(1, H, W), `UNSCORED` where a pixel does not count."""

    def cropped(self, top: int, left: int, height: int, width: int) -> Self:
        return type(self)(self.labels[:, top : top + height, left : left + width].contiguous())

    def mirrored(self, width: int) -> Self:
        return type(self)(self.labels.flip(-1))

    def to(self, device: torch.device) -> Self:
        return type(self)(self.labels.to(device))


class Masks(DenseData):
    def __init__(
        self, listing: Listing, model: Segmenter, order: str | None, *, training: bool = False
    ) -> None:
        super().__init__(listing, model, order)
        first = self.output(0)
        self.outputs = self.checked_outputs(first.shape[1])
        self.names = list(model.classes or map(str, range(self.outputs)))
        if self.labelled:
            self.to_output = self._mapping(
                order or ("from-1" if listing.counts_from_1 and self.outputs < 151 else None)
            )
            if not (order or training or listing.counts_from_1):
                self._check_order(first)
        namesakes = Counter(self.names)  # records are pooled by name
        self.names = [f"{name} ({at})" if namesakes[name] > 1 else name for at, name in enumerate(self.names)]

    def _stored(self, position: int) -> np.ndarray:
        assert self.listing.annotation is not None
        values = np.asarray(
            given.cpu() if isinstance(given := self.listing.annotation(position), Tensor) else given
        )
        values = values[0] if values.ndim == 3 and len(values) == 1 else values
        if values.ndim != 2 or (values != values.round()).any():
            raise InputError(
                f"the mask of {self.ids[position]} must hold a class number for each pixel, (H, W)"
            )
        return np.where(values < 0, NEGATIVE, values).astype(np.int64)  # PyTorch ignores -100 or -1

    @cached_property
    def _counts(self) -> np.ndarray:
        """The pixels with each stored number, in a sample of the masks."""
        positions = np.unique(np.linspace(0, len(self.ids) - 1, SAMPLE).astype(int)).tolist()
        values = (_entries(self._stored(position)).ravel() for position in positions)
        return np.sum([np.bincount(each, minlength=NEGATIVE + 1) for each in values], axis=0)

    @cached_property
    def frequencies(self) -> Tensor:
        """Each output's share of the scored pixels."""
        if not self.labelled:
            return torch.full((self.outputs,), 1 / self.outputs)
        scored = self.to_output >= 0
        counts = np.bincount(self.to_output[scored], self._counts[scored], self.outputs)
        return torch.from_numpy(counts / max(counts.sum(), 1)).float()

    def _mapping(self, order: str | None) -> np.ndarray:
        """From a stored number to an output."""
        table, names, known = np.full(NEGATIVE + 1, INVALID), self.listing.names, self.model.classes
        table[[IGNORED, NEGATIVE]] = UNSCORED
        if order == "names" or (names and known and not order):
            if not (names and known):
                raise InputError(
                    "--label-order names needs names on both sides: --classes, and a classes.txt"
                )
            outputs = outputs_by_name(names, known)
            for name in (
                n for n, at in zip(names, outputs, strict=True) if at is None and spelt(n) not in _VOID
            ):
                raise InputError(
                    f"the model has no class called '{name}'; if the masks hold its outputs' numbers all the "
                    "same, give --label-order index"
                )
            table[: len(names)] = [UNSCORED if at is None else at for at in outputs]
            count = len(names)
        else:
            start, count = int(order == "from-1"), self.outputs + (order == "from-1")
            if names and not order and len(names) - (spelt(names[-1]) in _VOID) != self.outputs:
                raise InputError(
                    f"the data has {len(names)} classes and the model {self.outputs} outputs; name those "
                    "with --classes, or give --label-order index"
                )
            table[:count] = [UNSCORED] * start + list(range(self.outputs))
            if names and not known and len(own := names[start:count]) == self.outputs:
                self.names = list(own)
        if self.outputs == 2 and set(np.flatnonzero(self._counts[:NEGATIVE])) == {0, IGNORED}:
            table[IGNORED] = 1
            fact = "The masks are black and white; white is read as class 1."
            self.notes = [*self.notes, assumed(fact, "save them with class numbers")]
        elif self.outputs == 2 and not order and self._counts[IGNORED] > 3 * self._counts[1] > 0:
            raise InputError(
                f"the masks hold some 1 and far more {IGNORED}; keep one of them for the second class, or "
                f"give --label-order index if {IGNORED} marks unscored pixels"
            )
        elif table[count] == INVALID and self._counts[count]:
            table[count] = UNSCORED
            fact = f"Pixels marked {count}, one past the last class, are not scored."
            self.notes = [*self.notes, assumed(fact, "give --label-order from-1")]
        return table

    def _check_order(self, first: Tensor) -> None:
        """Refuse masks that plainly count from 1."""
        hits = np.zeros(2)
        for position in range(min(len(self.ids), ORDER_SAMPLE)):
            answer = (self.output(position) if position else first).argmax(dim=1)[0].cpu().numpy()
            stored = fitted(self._stored(position), answer.shape, f"the mask of {self.ids[position]}")[
                0
            ].numpy()
            hits += [
                (self.to_output[_entries(stored)] == answer).mean(),
                (stored - 1 == answer).mean(),
            ]
        if hits[1] > 3 * hits[0] and hits[1] > 0.3 * ORDER_SAMPLE:
            raise InputError(
                "the model's answers fit the masks far better if 1 is output 0, and 0 is not scored; give "
                "--label-order from-1, or --label-order index to keep 0 as output 0"
            )

    def truth(self, position: int, size: Size, shrunk: Size) -> Mask:
        name = self.ids[position]
        if shrunk[0] * shrunk[1] * self.outputs > MAX_LOGITS:
            raise InputError(f"image {name} has over {MAX_LOGITS:,} scores; scale it and its mask down first")
        labels = self.to_output[_entries(stored := self._stored(position))]
        if (labels == INVALID).any():
            raise InputError(
                f"the mask of {name} holds {stored[labels == INVALID][0]}, but the model has "
                f"{self.outputs} classes; number them from 0, and mark unscored pixels with {IGNORED}"
            )
        return Mask(fitted(labels, shrunk, f"the mask of {name}"))

    def annotation_digest(self, position: int) -> bytes:
        stored = self._stored(position)
        return np.where(stored == NEGATIVE, IGNORED, stored).tobytes()  # as in stored runs

    def save_annotation(self, position: int, folder: Path) -> None:
        (folder / "masks").mkdir(exist_ok=True)
        (path := folder / "masks" / f"{safe_name(self.ids[position])}.png").unlink(missing_ok=True)
        stored = self._stored(position)
        if self.to_output[IGNORED] == UNSCORED and self.outputs > 2:
            stored = np.where(stored == NEGATIVE, IGNORED, stored)
        Image.fromarray(stored.astype(np.uint16)).save(path)


def _entries(stored: np.ndarray) -> np.ndarray:
    """Places in a table. A number beyond it takes one that no class has."""
    return np.where(stored > NEGATIVE, NEGATIVE - 1, stored)
