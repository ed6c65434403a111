"""Matching a data set's classes to a model's by name."""

import re
from collections.abc import Sequence

VOC = [
    "aeroplane",
    "bicycle",
    "bird",
    "boat",
    "bottle",
    "bus",
    "car",
    "cat",
    "chair",
    "cow",
    "diningtable",
    "dog",
    "horse",
    "motorbike",
    "person",
    "pottedplant",
    "sheep",
    "sofa",
    "train",
    "tvmonitor",
]
_SPELLINGS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_GAPS = ("na", "")  # COCO's unused ids


def spelt(name: str) -> str:
    plain = re.sub(r"[\W_]", "", name.casefold())
    return _SPELLINGS.get(plain, plain)


def has_gaps(classes: Sequence[str]) -> bool:
    return any(spelt(name) in _GAPS for name in classes)


def outputs_by_name(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """For each of the data's `names`, the output among the model's `classes`, if it has one."""
    places = {spelt(name): place for place, name in reversed(list(enumerate(classes)))}
    return [None if spelt(name) in _GAPS else places.get(spelt(name)) for name in names]
