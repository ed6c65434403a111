"""A few attacked frames with the true, clean and attacked boxes drawn in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from feint.core.figures import Picture, Strip
from feint.core.io.images import magnified, thumbnail, to_image
from feint.core.vision.boxes import Box
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Frame
from feint.tracking.protocol import Track

SIDE = 360
MOMENTS = 5
COLOURS = "#ffffff", "#2f9bff", "#ff3b30"
LEGEND = "White: the reference. Blue: the tracker without the attack. Red: under attack."


def draw_box(image: Image.Image, box: Sequence[float] | None, colour: str, width: int) -> None:
    """`box` is in shares of the image's width."""
    if box:
        left, top, across, down = (value * image.width for value in box)
        corners = left, top, left + max(across, 1), top + max(down, 1)
        ImageDraw.Draw(image).rectangle(corners, outline=colour, width=width)


def _shares(box: object, frame: Frame) -> list[float] | None:
    return [value / frame.size[0] for value in box] if isinstance(box, Box) else None


def with_boxes(frame: Frame, boxes: Sequence[object], side: int | None = None) -> Image.Image:
    """The frame with the reference, the clean box and the attacked one, or the first of those."""
    image = to_image(frame.image())
    image.thumbnail((side, side) if side else image.size)
    for box, colour, width in zip(boxes, COLOURS, (4, 2, 2), strict=False):
        draw_box(image, _shares(box, frame), colour, width * max(image.width // 640, 1))
    return image


class Filmstrip:
    def __init__(self, reference: Clip, clean: Track, attacked: Track) -> None:
        self.reference, self.clean, self.attacked = reference, clean, attacked
        # Denser early on, which is when a tracker is led away.
        moments = np.geomspace(1, len(clean.entries) - 1, MOMENTS).round().astype(int).tolist()
        self.moments, self.compared = set(moments), moments[-2]
        self.pictures: list[Picture] = []
        self.change: list[Picture] = []
        self.facts: dict[str, Any] = {}

    def add(self, index: int, frame: Frame) -> None:
        if index not in self.moments:
            return
        plain = replace(frame, edits=())
        if frame.edits and not self.change:
            stretched, factor = magnified(frame.image() - plain.image())
            caption = f"change in frame {index + 1}, x{factor:.0f}"
            self.change.append(Picture(image=thumbnail(stretched, SIDE), caption=caption))
        boxes = self.reference.box(index), self.clean.entries[index], self.attacked.entries[index]
        status = "" if isinstance(boxes[2], Box) else f", {boxes[2].name.lower()}"
        picture = thumbnail(with_boxes(frame, boxes, SIDE), SIDE)
        self.pictures.append(Picture(image=picture, caption=f"frame {index + 1}{status}"))
        if index == self.compared:
            self.facts = {
                "frame": index,
                "image": thumbnail(with_boxes(plain, boxes[:1], SIDE), SIDE),
                "clean": _shares(boxes[1], frame),
                "attacked": _shares(boxes[2], frame),
            }

    def finished(self) -> Strip:
        return Strip(title=self.reference.name, pictures=self.pictures + self.change, facts=self.facts)
