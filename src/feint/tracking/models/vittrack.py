"""VitTrack from OpenCV's model zoo, tracking by the rules of ``cv2.TrackerVit`` in OpenCV 5.1."""

import math
from pathlib import Path

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.onnx.graph import load_onnx
from feint.core.parts import Settings
from feint.core.specs import IMAGENET, ModelSpec
from feint.core.vision.boxes import Box, from_centres
from feint.tracking.data.frames import Colour, Frame, Window
from feint.tracking.models.layers import Normalise, tokens_of
from feint.tracking.models.loading import GraphTracker, from_graph, required_weights
from feint.tracking.models.tracker import Candidates, State, hann, kept_inside

GRID = 16
LOST_BELOW = 0.2
MIN_SIDE = 2  # OpenCV has none, and fails on the empty crop that follows a box of no size
FILE = "vittrack.onnx"


class VitTrack(GraphTracker):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.graph, self.sources = load_onnx(path), {FILE: path}
        if [shape[1:] for shape in self.graph.input_shapes] != [(3, 128, 128), (3, 256, 256)]:
            raise InputError(
                f"{path} is not VitTrack: it must take a 128-pixel template and a 256-pixel search"
            )
        self.graph.peel("Clip", "Sigmoid")  # the clip would zero the gradient of a confident cell
        # OpenCV hands the network BGR, normalised as if it were RGB.
        self.graph.reverse_channels()
        self.normalise = Normalise(*(values[::-1] for values in IMAGENET))
        self.corners: Tensor = torch.nn.Buffer(self.cells(GRID**2) * GRID - 0.5, persistent=False)

    def encode(self, template: Tensor, boxes: Tensor) -> Tensor:
        return self.normalise(template)

    def detect(self, search: Tensor, memory: Tensor) -> Candidates:
        scores, sizes, offsets = (tokens_of(t.float()) for t in self.graph(memory, self.normalise(search)))
        return Candidates(
            scores[..., 0], torch.cat([(self.corners + offsets) / GRID, sizes.sigmoid()], dim=2)
        )

    def window(self, box: Box, factor: float, fill: Colour) -> Window:
        side = math.ceil(factor * box.scale)
        left, top, width, height = map(int, box)
        return Window(left + int((width - side) / 2), top + int((height - side) / 2), side, fill)

    def template_window(self, frame: Frame, box: Box) -> Window:
        return super().template_window(frame, _whole(box))

    def start(self, frame: Frame, box: Box) -> State:
        return super().start(frame, _whole(box))

    def weigh(self, state: State, window: Window, found: Candidates) -> tuple[Tensor, Tensor]:
        boxes = from_centres(found.boxes) * window.side + found.boxes.new_tensor(
            [window.left, window.top, 0, 0]
        )
        return found.scores.sigmoid() * hann(GRID**2, boxes.device, margin=1), boxes

    def settle(self, state: State, box: Box, merit: float) -> Box:
        if merit < LOST_BELOW:
            return state.box
        return kept_inside(Box(*map(math.floor, box)), state.frame_size, MIN_SIDE)


def _whole(box: Box) -> Box:
    return Box(int(box.left), int(box.top), max(int(box.width), MIN_SIDE), max(int(box.height), MIN_SIDE))


def load(spec: ModelSpec) -> VitTrack:
    Settings.parse(spec.options, "vittrack")
    path = required_weights(spec, "object_tracking_vittrack_2023sep.onnx from OpenCV's model zoo")
    return from_graph(path, FILE, VitTrack)
