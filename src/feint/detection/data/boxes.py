"""Annotations whose classes are one model's outputs."""

from collections import Counter
from pathlib import Path

import torch

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io.files import safe_name, write_text
from feint.dense.classes import has_gaps, outputs_by_name
from feint.dense.data import DenseData
from feint.dense.listing import Listing
from feint.dense.model import Size
from feint.detection.data.annotations import Annotation, Objects
from feint.detection.models import Detector

ASPECT_SLACK = 0.02


class Boxes(DenseData):
    def __init__(self, listing: Listing, model: Detector, order: str | None) -> None:
        super().__init__(listing, model, order)
        self.outputs = self.checked_outputs(self.output(0).logits.shape[2])
        self.to_output = self._mapping(order)
        self.names = dict(enumerate(model.classes or map(str, range(self.outputs))))
        """The outputs that are scored. A class that the data does not annotate cannot be right or wrong."""
        self.class_ids = {output: output for output in self.names}
        if listing.names:
            pairs = [(label, output) for label, output in enumerate(self.to_output) if output is not None]
            self.names = {output: listing.names[label] for label, output in pairs}
            self.class_ids = {
                output: listing.class_ids[label] if listing.class_ids else label for label, output in pairs
            }
        self.scored = torch.tensor([[output in self.names for output in range(self.outputs)]])
        if self.labelled:
            self._check_annotations()

    def _mapping(self, order: str | None) -> list[int | None]:
        names, known = self.listing.names, self.model.classes
        ids = self.listing.class_ids or range(len(names or range(self.outputs)))
        if order in ("index", "from-1"):
            numbers = range(self.outputs + 1) if not names else ids
            outputs = [int(number) - (order == "from-1") for number in numbers]
            return [each if 0 <= each < self.outputs else None for each in outputs]
        if names and known:
            return outputs_by_name(names, known)
        if (
            not names
            and not order
            and not (self.listing.files and self.labelled and known and has_gaps(known))
        ):
            return list(range(self.outputs))
        if names and not order and len(names) == self.outputs and self.listing.ordered:
            fact = "The model has no class names, so its outputs are the data's classes in order."
            self.notes = [*self.notes, assumed(fact, "give --classes")]
            return list(range(self.outputs))
        raise InputError(
            f"cannot match the data's {len(names) if names else 'unnamed'} classes to the model's "
            f"{self.outputs} outputs; name them on both sides (--classes), or give --label-order index or "
            "from-1"
        )

    def _check_annotations(self) -> None:
        counts = Counter(
            label
            for at in range(len(self.ids) if self.listing.files else 1)
            for label in self._annotation(at).classes
        )
        names = self.listing.names or ()
        missing = [label for label in counts if label < len(names) and self.to_output[label] is None]
        if missing and len(missing) == len(counts):
            raise InputError(
                f"the model has none of the data's classes, such as '{names[missing[0]]}'; give its own as "
                "--classes, or --label-order index if the numbers agree"
            )
        if missing:
            some = ", ".join(names[label] for label in missing[:5])
            objects = sum(counts[label] for label in missing)
            fact = (
                f"{objects:,} objects of {len(missing)} classes that the model lacks ({some}) are left out."
            )
            self.notes = [*self.notes, assumed(fact, "give --classes with the data's names")]

    def _annotation(self, position: int) -> Annotation:
        assert self.listing.annotation is not None
        return self.listing.annotation(position)

    def truth(self, position: int, size: Size, shrunk: Size) -> Objects:
        given, name = self._annotation(position), self.ids[position]
        height, width = given.size or size
        if abs(height * size[1] / (width * size[0]) - 1) > ASPECT_SLACK:
            raise InputError(f"{name} is {size[1]} x {size[0]}, but its annotation is for {width} x {height}")
        boxes = torch.tensor(given.boxes, dtype=torch.float64).view(-1, 4)
        boxes = boxes * torch.tensor([width, height] * 2) if given.fractions else boxes
        if not (boxes[:, 2:] >= boxes[:, :2]).all() or (
            len(boxes) and not given.fractions and boxes.max() <= 1
        ):
            raise InputError(
                f"the boxes of {name} must be in pixels, with right and bottom beyond left and top"
            )
        for label in (label for label in given.classes if not 0 <= label < len(self.to_output)):
            raise InputError(
                f"{name} has class {label}, beyond the model's {self.outputs}; check --label-order"
            )
        outputs = torch.tensor(
            [-1 if (each := self.to_output[label]) is None else each for label in given.classes]
        )
        scale = width / shrunk[1], height / shrunk[0]
        found = Objects.plain(boxes / boxes.new_tensor(scale * 2), outputs, scale)
        found.crowds = torch.tensor(given.crowds or found.crowds.tolist(), dtype=torch.bool)
        found.ignored = found.crowds | torch.tensor(
            given.difficult or found.ignored.tolist(), dtype=torch.bool
        )
        found.areas, found.image_id = (
            boxes.new_tensor(given.areas) if given.areas else found.areas,
            given.image_id,
        )
        return found.where(outputs >= 0)

    def annotation_digest(self, position: int) -> bytes:
        return repr(self._annotation(position)).encode()

    def save_annotation(self, position: int, folder: Path) -> None:
        example = self.read(position, torch.device("cpu"))
        found, sides = (
            example.truth.where(~example.truth.ignored),
            torch.tensor(example.pixels.shape[:1:-1] * 2),
        )
        boxes = (found.boxes / sides).clamp(0, 1)
        rows = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], dim=1).tolist()
        lines = (
            " ".join(map(repr, [label, *row])) + "\n"
            for label, row in zip(found.classes.tolist(), rows, strict=True)
        )
        write_text(folder / "labels" / f"{safe_name(self.ids[position])}.txt", "".join(lines))
