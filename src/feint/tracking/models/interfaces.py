"""The ways in which trackers are called: OpenCV's and got10k's, pysot's and pytracking's."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from torch import Tensor

from feint.core.errors import InputError
from feint.core.parts import Settings
from feint.core.vision.boxes import Box

Frames = Literal["rgb", "bgr", "pil"]
BOX_KEYS = ("target_bbox", "bbox", "box")
BOX_WORDS = ("box", "rect", "roi", "region", "xywh")


class Options(Settings):
    frames: Frames | None = None
    """What the tracker takes. Default: BGR arrays for OpenCV's and pysot's, PIL for got10k's, else RGB."""
    method: Literal["update", "track"] | None = None
    """The method that follows the target into a frame, if both could."""


def has_tracker_methods(model: Any) -> bool:
    return bool(_methods(model, "init", "initialize") and _methods(model, "update", "track"))


@dataclass(frozen=True)
class Interface:
    starter: str
    stepper: str
    frames: Frames
    opencv: bool
    starts_with_info: bool
    steps_with_info: bool

    @classmethod
    def of(cls, tracker: Any, options: Mapping[str, Any]) -> Self:
        chosen = Options.parse(options, "tracker")
        opencv = type(tracker).__module__.partition(".")[0] == "cv2"
        got10k = hasattr(tracker, "is_deterministic")
        starters = _methods(tracker, "init", "initialize")
        starter = next((name for name in starters if _takes(tracker, name, 2)), starters[0])
        stepper = chosen.method or _stepper(tracker, got10k)
        if not _methods(tracker, stepper):
            raise InputError(f"method={stepper}, but the tracker has no {stepper}()")
        usual: Frames = "pil" if got10k and stepper == "update" else "rgb"
        if opencv or (starter, stepper) == ("init", "track"):
            usual = "bgr"
        given = _second_parameter(tracker, starter)
        info = "info" in given or (starter == "initialize" and not any(word in given for word in BOX_WORDS))
        return cls(starter, stepper, chosen.frames or usual, opencv, info, not _takes(tracker, stepper, 1))

    def start(self, tracker: Any, pixels: np.ndarray, box: Box) -> None:
        given: Any = list(map(float, box))
        if self.starts_with_info:
            given = {"init_bbox": given}
        elif self.stepper == "update":
            given = tuple(map(int, box)) if self.opencv else np.array(given)
        try:
            getattr(tracker, self.starter)(self._image(pixels), given)
        except Exception as error:
            if not self.opencv:
                raise
            raise InputError(
                f"OpenCV's tracker cannot start from the box {','.join(f'{value:g}' for value in box)} "
                f"({str(error).strip()}); some need one that is clear of the frame's edge"
            ) from error

    def step(self, tracker: Any, pixels: np.ndarray) -> Box | None:
        """The box, or None if the tracker says that it did not find the target."""
        info: list[dict[str, Any]] = [{}] if self.steps_with_info else []
        answer = getattr(tracker, self.stepper)(self._image(pixels), *info)
        try:
            return _box_in(answer)
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(
                f"{self.stepper}() must return (left, top, width, height), (found, box), or a dict with the "
                f"box as 'bbox' or 'target_bbox', not {answer!r:.80}"
            ) from error

    def _image(self, pixels: np.ndarray) -> Any:
        if self.frames == "pil":
            return Image.fromarray(pixels)
        # Channel by channel: NumPy copies a reversed last axis several times more slowly.
        return np.dstack([pixels[..., c] for c in (2, 1, 0)]) if self.frames == "bgr" else pixels.copy()


def _stepper(tracker: Any, got10k: bool) -> str:
    """got10k's `track(img_files, box)` runs a whole sequence, and an `update` may renew a template."""
    fitting = [
        name
        for name in _methods(tracker, "update", "track")
        if _takes(tracker, name, 1)
        or ("info" in _second_parameter(tracker, name) and _takes(tracker, name, 2))
    ]
    if not fitting:
        raise InputError("the tracker's update() or track() must take one image, and at most an `info` dict")
    if len(fitting) > 1 and not got10k:
        raise InputError(
            "the tracker has both update(image) and track(image); "
            "say which gives the box with --model-option method=update or method=track"
        )
    return fitting[0]


def _box_in(answer: Any) -> Box | None:
    if isinstance(answer, Mapping):
        answer = [answer[key] for key in BOX_KEYS if key in answer][0]  # noqa: RUF015
    elif len(answer) == 2 and hasattr(answer[0], "__len__") and len(answer[0]) == 4:
        answer = answer[0]  # a box and its score
    elif len(answer) == 2:
        if not answer[0]:
            return None
        answer = answer[1]
    values = answer.tolist() if isinstance(answer, Tensor) else answer
    return Box(*map(float, values[0] if len(values) == 1 else values))


def _methods(tracker: Any, *names: str) -> list[str]:
    return [name for name in names if callable(getattr(tracker, name, None))]


def _signature(tracker: Any, method: str) -> inspect.Signature | None:
    try:
        return inspect.signature(getattr(tracker, method))
    except ValueError:  # native code
        return None


def _takes(tracker: Any, method: str, count: int) -> bool:
    try:
        if signature := _signature(tracker, method):
            signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _second_parameter(tracker: Any, method: str) -> str:
    signature = _signature(tracker, method)
    return "".join(list(signature.parameters)[1:2]).lower() if signature else ""
