"""NanoTrack v2 and v3 (Honglin Chu), tracking by their author's rules or by those of ``cv2.TrackerNano``."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.files import child
from feint.core.onnx.graph import load_onnx
from feint.core.parts import Settings
from feint.core.specs import ModelSpec
from feint.core.threats import LEVELS
from feint.core.vision.boxes import Box, from_centres
from feint.tracking.data.frames import Colour, Frame, Window
from feint.tracking.models.layers import tokens_of
from feint.tracking.models.loading import GraphTracker, from_graph, required_weights
from feint.tracking.models.tracker import Candidates, State, centred_window, hann, truncated_mean

STRIDE = 16
HEAD, BACKBONE = "nanotrack_head.onnx", "nanotrack_backbone.onnx"
# The penalty on changes of shape, the window's weight and the rate at which the size follows.
CONSTANTS = {
    ("opencv", 2): (0.055, 0.455, 0.37),
    ("authors", 2): (0.15, 0.49, 0.385),
    ("authors", 3): (0.138, 0.455, 0.348),
}


class Options(Settings):
    rules: Literal["opencv", "authors"] | None = None
    """Whose colour order, constants and rounding to follow. Default: OpenCV's for v2, the author's for v3."""


class NanoTrack(GraphTracker):
    template_size, search_size = 127, 255
    template_factor, search_factor = 1, 255 / 127

    def __init__(self, head: Path, rules: str | None = None) -> None:
        super().__init__()
        self.head = load_onnx(head)
        if [shape[2:] for shape in self.head.input_shapes] != [(8, 8), (16, 16)]:
            raise InputError(f"{head} is not a NanoTrack head; --weights names the head, not the backbone")
        backbone = child(head.parent, re.sub("head(?!.*head)", "backbone", head.name.lower()))
        if backbone is None or backbone == head:
            raise InputError(f"no backbone beside {head}: name it alike, with 'backbone' for 'head'")
        self.backbone, self.sources = load_onnx(backbone), {HEAD: head, BACKBONE: backbone}
        version, grid = (2, 16) if self.head.input_shapes[0][1] == 48 else (3, 15)
        rules = rules or ("opencv" if version == 2 else "authors")
        if (rules, version) not in CONSTANTS:
            raise InputError("OpenCV has no rules for NanoTrack v3; use rules=authors")
        self.opencv = rules == "opencv"
        if not self.opencv:
            self.backbone.reverse_channels()
        self.penalty, self.window_weight, self.rate = CONSTANTS[rules, version]
        self.points: Tensor = torch.nn.Buffer(self.cells(grid**2), persistent=False)

    def cells(self, count: int) -> Tensor:
        grid = math.isqrt(count)
        return (super().cells(count) * grid - 0.5 - grid // 2) * STRIDE / self.search_size + 0.5

    def encode(self, template: Tensor, boxes: Tensor | None = None) -> Tensor:
        return self.backbone(template * LEVELS)

    def detect(self, search: Tensor, memory: Tensor) -> Candidates:
        logits, distances = (tokens_of(t.float()) for t in self.head(memory, self.encode(search)))
        before, after = (distances / self.search_size).chunk(2, dim=2)
        boxes = torch.cat([self.points + (after - before) / 2, before + after], dim=2)
        return Candidates(logits[..., 1] - logits[..., 0], boxes)

    def padding(self, first: Frame) -> Colour:
        if not self.opencv:
            return truncated_mean(first)
        red, green, blue = map(round, first.mean())
        return red, green, blue

    def window(self, box: Box, factor: float, fill: Colour) -> Window:
        (x, y), side = box.centre, factor * _with_context(box.width, box.height)
        if self.opencv:
            side = max(int(side), 1)
            return Window(int(x) - (side + 1) // 2, int(y) - (side + 1) // 2, side, fill)
        return centred_window(x, y, max(round(side), 1), fill)

    def template_window(self, frame: Frame, box: Box) -> Window:
        return super().template_window(frame, self._first(box))

    def search_window(self, state: State, frame: Frame) -> Window:
        window = super().search_window(state, frame)
        width, height = frame.size
        inside = 0 <= window.left <= width - window.side and 0 <= window.top <= height - window.side
        return window._replace(fill=self.padding(frame)) if self.opencv and not inside else window

    def start(self, frame: Frame, box: Box) -> State:
        return replace(super().start(frame, box), box=self._first(box))

    def _first(self, box: Box) -> Box:
        return box if self.opencv else box._replace(left=box.left - 0.5, top=box.top - 0.5)

    def weigh(self, state: State, window: Window, found: Candidates) -> tuple[Tensor, Tensor]:
        old, context = state.box, _with_context(*state.box[2:])
        boxes = found.boxes * (context * self.search_factor)
        width, height = boxes[..., 2], boxes[..., 3]
        change = _unsigned(_with_context(width, height) / context) * _unsigned(
            height / width * (old[2] / old[3])
        )
        trust = (self.penalty * (1 - change)).exp() * found.scores.sigmoid()
        prior = hann(trust.shape[1], trust.device)
        merit = torch.lerp(trust, prior.sqrt() if self.opencv else prior, self.window_weight)
        centres = boxes[..., :2] + (boxes.new_tensor(old.centre) - context * self.search_factor / 2)
        sizes = torch.lerp(boxes.new_tensor(old[2:]), boxes[..., 2:], self.rate * trust[..., None])
        return merit, from_centres(torch.cat([centres, sizes], dim=2))

    def reported(self, box: Box) -> Box:
        return Box(*map(int, box)) if self.opencv else box


def _with_context(width: Any, height: Any) -> Any:
    margin = (width + height) / 2
    return ((width + margin) * (height + margin)) ** 0.5


def _unsigned(ratio: Tensor) -> Tensor:
    return torch.maximum(ratio, 1 / ratio)


def load(spec: ModelSpec) -> NanoTrack:
    rules = Options.parse(spec.options, "nanotrack").rules
    path = required_weights(spec, "the head's .onnx file, with the backbone's beside it")
    return from_graph(path, HEAD, lambda head: NanoTrack(head, rules))
