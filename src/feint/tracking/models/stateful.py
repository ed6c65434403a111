"""Trackers as their authors wrote them, which keep their state to themselves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feint.core.errors import Inconclusive
from feint.core.io.images import to_image
from feint.core.vision.boxes import EMPTY, Box
from feint.tracking.data.frames import Frame
from feint.tracking.models.interfaces import Interface
from feint.tracking.models.replicas import Replica
from feint.tracking.models.tracker import Tracker

USE_TRANSFER = (
    "the tracker's state cannot be copied, so no frame can be tried on it. Transfer an attack from another "
    'tracker instead: list both under `models` in a study, name the other in `transfer = ["NAME"]`, and give '
    "the study to `feint run`. For OpenCV's TrackerVit and TrackerNano, the best sources are vittrack and "
    "nanotrack with the same weights"
)


@dataclass
class Running:
    replica: Replica
    box: Box

    @cached_property
    def _copier(self) -> Callable[[], Replica] | None:
        return self.replica.copier()

    def copied(self) -> "Running":
        if self._copier is None:
            raise Inconclusive(USE_TRANSFER)
        return Running(self._copier(), self.box)


class Stateful(Tracker):
    """The state is a copy of the tracker, or itself if it cannot be copied. `step` advances it in place."""

    def __init__(self, tracker: Any, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.tracker, self.interface = tracker, Interface.of(tracker, options)

    def start(self, frame: Frame, box: Box) -> Running:
        own = Replica(self.tracker)
        replica = copier() if (copier := own.copier()) else own
        with replica.running() as tracker:
            self.interface.start(tracker, eight_bit(frame), box)
        return Running(replica, box)

    def step(self, state: Running, frame: Frame) -> tuple[Box, Running]:
        with state.replica.running() as tracker:
            box = self.interface.step(tracker, eight_bit(frame))
        return box or EMPTY, Running(state.replica, box if box and box.finite else state.box)

    def peek(self, state: Running, frame: Frame) -> Box:
        return self.step(state.copied(), frame)[0]


def eight_bit(frame: Frame) -> np.ndarray:
    """(H, W, 3) RGB bytes, with the edits."""
    return np.asarray(to_image(frame.image())) if frame.edits else frame.pixels
