"""Trackers that hide their state behind ``init`` and ``update``: OpenCV's, got10k's and users' own."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from feint.core.errors import Inconclusive, InputError
from feint.core.io.images import to_image
from feint.core.parts import Settings
from feint.core.vision.boxes import Box
from feint.tracking.data.frames import Frame
from feint.tracking.models.tracker import Tracker


class Options(Settings):
    frames: Literal["rgb", "bgr", "pil"] | None = None
    """What the tracker takes. Default: BGR arrays for OpenCV's, PIL images for got10k's, else RGB arrays."""


class Running(NamedTuple):
    tracker: Any
    box: Box


def has_init_and_update(model: Any) -> bool:
    return all(callable(getattr(model, method, None)) for method in ("init", "update"))


class Stateful(Tracker):
    """The state is a copy of the tracker, or itself if it cannot be copied. `step` advances it in place."""

    def __init__(self, tracker: Any, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.tracker = tracker
        self.opencv = type(tracker).__module__.partition(".")[0] == "cv2"
        usual = "bgr" if self.opencv else "pil" if hasattr(tracker, "is_deterministic") else "rgb"
        self.frames = Options.parse(options, "tracker").frames or usual

    def start(self, frame: Frame, box: Box) -> Running:
        tracker = _copied(self.tracker) or self.tracker
        try:
            with torch.enable_grad():  # some learn as they track
                tracker.init(
                    self._image(frame), tuple(map(int, box)) if self.opencv else np.array(box, float)
                )
        except Exception as error:
            if not self.opencv:
                raise
            raise InputError(
                f"OpenCV's tracker cannot start from the box {','.join(f'{value:g}' for value in box)} "
                f"({str(error).strip()}); some need one that is clear of the frame's edge"
            ) from error
        return Running(tracker, box)

    def step(self, state: Running, frame: Frame) -> tuple[Box, Running]:
        with torch.enable_grad():
            answer = state.tracker.update(self._image(frame))
        try:
            seen, values = answer if len(answer) == 2 else (True, answer)
            box = Box(*map(float, values)) if seen else state.box
        except (TypeError, ValueError) as error:
            raise InputError(
                f"update() must return (left, top, width, height) or (found, box), not {answer!r:.80}"
            ) from error
        return box, Running(state.tracker, box if box.finite else state.box)

    def peek(self, state: Running, frame: Frame) -> Box:
        if (tracker := _copied(state.tracker)) is None:
            raise Inconclusive(
                "the tracker's state cannot be copied, so no frame can be tried on it; "
                "transfer an attack from another tracker instead"
            )
        return self.step(Running(tracker, state.box), frame)[0]

    def _image(self, frame: Frame) -> Any:
        pixels = np.asarray(to_image(frame.image())) if frame.edits else frame.pixels
        if self.frames == "pil":
            return Image.fromarray(pixels)
        return (pixels[..., ::-1] if self.frames == "bgr" else pixels).copy()


def _copied(tracker: Any) -> Any:
    try:
        return copy.deepcopy(tracker)
    except (TypeError, RuntimeError, copy.Error):  # native objects, and tensors inside an autograd graph
        return None
