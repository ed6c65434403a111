"""A few attacked frames with the true, clean and attacked boxes drawn in."""

from dataclasses import replace

import numpy as np
from PIL import ImageDraw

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


class Filmstrip:
    def __init__(self, reference: Clip, clean: Track, attacked: Track) -> None:
        self.reference, self.clean, self.attacked = reference, clean, attacked
        # Denser early on, which is when a tracker is led away.
        self.moments = set(np.geomspace(1, len(clean.entries) - 1, MOMENTS).round().astype(int).tolist())
        self.pictures: list[Picture] = []
        self.change: list[Picture] = []

    def add(self, index: int, frame: Frame) -> None:
        if index not in self.moments:
            return
        pixels = frame.image()
        if frame.edits and not self.change:
            stretched, factor = magnified(pixels - replace(frame, edits=()).image())
            caption = f"change in frame {index + 1}, x{factor:.0f}"
            self.change.append(Picture(image=thumbnail(stretched, SIDE), caption=caption))
        image = to_image(pixels)
        image.thumbnail((SIDE, SIDE))
        boxes = self.reference.box(index), self.clean.entries[index], self.attacked.entries[index]
        for box, colour, width in zip(boxes, COLOURS, (4, 2, 2), strict=True):
            if isinstance(box, Box):
                left, top, across, down = (value * image.width / frame.size[0] for value in box)
                corners = left, top, left + max(across, 1), top + max(down, 1)
                ImageDraw.Draw(image).rectangle(corners, outline=colour, width=width)
        status = "" if isinstance(boxes[2], Box) else f", {boxes[2].name.lower()}"
        self.pictures.append(Picture(image=thumbnail(image, SIDE), caption=f"frame {index + 1}{status}"))

    def finished(self) -> Strip:
        return Strip(title=self.reference.name, pictures=self.pictures + self.change)
