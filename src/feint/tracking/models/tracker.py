"""The tracker protocol. State is explicit, so an attack can try a frame without advancing the tracker."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from feint.core.errors import InputError
from feint.core.task import Defence
from feint.core.vision.boxes import NAN_BOX, Box, from_centres
from feint.tracking.data.frames import Colour, Frame, Window

MIN_SIDE = 10


class Tracker(nn.Module, ABC):
    """Anything that follows a box. Boxes are all that an attack can get from it."""

    defence: Defence | None = None

    @abstractmethod
    def start(self, frame: Frame, box: Box) -> Any:
        """The state after seeing the target. `frame.image()` gives the pixels."""

    @abstractmethod
    def step(self, state: Any, frame: Frame) -> tuple[Box, Any]:
        """The box in this frame and the next state. The given state is left as it is."""

    def peek(self, state: Any, frame: Frame) -> Box:
        return self.step(state, frame)[0]

    def suited(self, benchmark: str) -> Self:
        """The tracker with the settings that its authors use on a benchmark."""
        return self

    def defended(self, defence: Defence) -> Self:
        if isinstance(defence, SearchDefence) and not isinstance(self, CropTracker):
            raise InputError(f"the {defence.name} defence needs gradients, which only a CropTracker has")
        tracker = copy.copy(self)
        tracker.defence = defence
        return tracker

    def shown(self, frame: Frame) -> Frame:
        """What this tracker is given for a frame: the frame after the defence."""
        if self.defence is None:
            return frame
        defended = self.defence(frame.image()[None])[0]
        plain = Frame(frame.pixels, frame.device)
        return plain.edited(frame.box, defended - plain.image())


class Candidates(NamedTuple):
    """A head's output in a form that is the same for anchors, tokens, centres and corners."""

    scores: Tensor
    """(B, N) logits of being the target. For a window to apply, N is a square grid in row order."""
    boxes: Tensor
    """(B, N, 4) as (cx, cy, w, h) in fractions of the search crop."""
    extra: tuple[Tensor, ...] = ()
    """Whatever else the tracker needs to advance, with a row per crop."""


@dataclass(frozen=True)
class State:
    box: Box
    memory: Any
    """What `encode` made of the template."""
    frame_size: tuple[int, int]
    fill: Colour
    age: int = 0
    """Frames tracked since the start."""


class SearchDefence(Defence):
    """A defence that consults the tracker itself."""

    def purify(self, tracker: "CropTracker", search: Tensor, state: State) -> Tensor:
        raise NotImplementedError


class CropTracker(Tracker):
    """Compares a template with a search crop around the last box. Every attack works on it.

    A subclass writes `encode` and `detect`; the other methods are where published trackers differ.
    """

    template_size = 128
    search_size = 256
    template_factor = 2.0
    """The template window's side over the target's."""
    search_factor = 4.0
    window_weight = 0.49
    """How far candidates near the last position are preferred."""

    @abstractmethod
    def encode(self, template: Tensor, boxes: Tensor) -> Any:
        """Remember a batch of RGB crops in [0, 1], given their targets' (B, 4) boxes as fractions."""

    @abstractmethod
    def detect(self, search: Tensor, memory: Any) -> Candidates:
        """Score (B, 3, search_size, search_size) crops. `memory` is of B templates, or of one for all."""

    def window(self, box: Box, factor: float, fill: Colour) -> Window:
        side = math.ceil(factor * box.scale)
        left, top = (round(centre - side / 2) for centre in box.centre)
        return Window(left, top, side, fill)

    def template_window(self, frame: Frame, box: Box) -> Window:
        return self.window(box, self.template_factor, self.padding(frame))

    def search_window(self, state: State, frame: Frame) -> Window:
        return self.window(state.box, self.search_factor, state.fill)

    def padding(self, first: Frame) -> Colour:
        return 0, 0, 0

    def weigh(self, state: State, window: Window, found: Candidates) -> tuple[Tensor, Tensor]:
        """Each candidate's merit, (B, N), and the box in the frame that choosing it leads to, (B, N, 4)."""
        prior = hann(found.scores.shape[1], found.scores.device)
        merit = torch.lerp(found.scores.sigmoid(), prior, self.window_weight)
        moved = torch.cat([found.boxes[..., :2] - 0.5, found.boxes[..., 2:]], dim=-1) * window.side
        return merit, from_centres(moved + moved.new_tensor([*state.box.centre, 0, 0]))

    def settle(self, state: State, box: Box, merit: float) -> Box:
        """The best candidate's box, as the tracker keeps it."""
        (x, y), (width, height) = box.centre, state.frame_size
        sides = max(MIN_SIDE, min(box.width, width)), max(MIN_SIDE, min(box.height, height))
        return Box.around(min(max(x, 0), width), min(max(y, 0), height), *sides)

    def reported(self, box: Box) -> Box:
        return box

    def advance(self, state: State, frame: Frame, found: Candidates) -> State:
        """Update the memory after a frame. `state` holds the new box and age already."""
        return state

    def margins(self, found: Candidates, reference: Tensor) -> Tensor:
        """The logits that an attack should lower for a target at `reference`, a (B, 4) box of the crop."""
        return found.scores

    def cells(self, count: int) -> Tensor:
        """Where in the crop each candidate looks, (N, 2), as fractions."""
        steps = (torch.arange(math.isqrt(count)) + 0.5) / math.isqrt(count)
        return torch.cartesian_prod(steps, steps).flip(1)

    def forward(self, search: Tensor, state: State) -> Candidates:
        if isinstance(self.defence, SearchDefence):
            return candidates(self, self.defence.purify(self, search, state), state.memory)
        return candidates(self, self.filtered(search), state.memory)

    def filtered(self, crops: Tensor) -> Tensor:
        """Crops after the input defence, if there is one."""
        return (
            crops if self.defence is None or isinstance(self.defence, SearchDefence) else self.defence(crops)
        )

    def shown(self, frame: Frame) -> Frame:
        return frame  # the defence acts on the crops

    def start(self, frame: Frame, box: Box) -> State:
        window = self.template_window(frame, box)
        template = self.filtered(frame.crop(window, self.template_size))
        memory = self.encode(template, template.new_tensor([window.fractions(box)]))
        return State(box, memory, frame.size, self.padding(frame))

    def locate(self, state: State, window: Window, found: Candidates) -> list[Box]:
        """The box that the tracker would keep for each crop."""
        return [box or state.box for box in self.best(state, window, found)]

    def best(self, state: State, window: Window, found: Candidates) -> list[Box | None]:
        """The same, with None where the network's answer is not finite."""
        merit, boxes = self.weigh(state, window, found)
        best, chosen = merit.max(dim=1)
        picked = torch.cat([boxes[torch.arange(len(boxes)), chosen], best[:, None]], dim=1).tolist()
        return [
            self.settle(state, Box(*row[:4]), row[4]) if math.isfinite(sum(row)) else None for row in picked
        ]

    def step(self, state: State, frame: Frame) -> tuple[Box, State]:
        window = self.search_window(state, frame)
        found = self(frame.crop(window, self.search_size), state)
        (box,) = self.best(state, window, found)
        if box is None:
            return NAN_BOX, replace(state, age=state.age + 1)
        return self.reported(box), self.advance(replace(state, box=box, age=state.age + 1), frame, found)


def candidates(tracker: CropTracker, search: Tensor, memory: Any) -> Candidates:
    """`detect` with its scores and boxes in float32: half precision cannot hold a place in a frame."""
    found = tracker.detect(search, memory)
    return found._replace(scores=found.scores.float(), boxes=found.boxes.float())


@lru_cache
def hann(count: int, device: torch.device, margin: int = 0) -> Tensor:
    """A flattened square Hann window with `margin` cells cut from each side; ones if `count` is no square."""
    side = math.isqrt(count)
    if side * side != count:
        return torch.ones(count, device=device)
    line = torch.hann_window(side + 2 * margin, periodic=False, device=device)[margin : margin + side]
    return torch.outer(line, line).flatten()


def truncated_mean(frame: Frame) -> Colour:
    red, green, blue = map(int, frame.mean())
    return red, green, blue


def kept_inside(box: Box, frame_size: tuple[int, int], min_side: int) -> Box:
    """The part of `box` that is in the frame, with sides of at least `min_side`."""

    def span(first: float, length: float, limit: int) -> tuple[float, float]:
        start = min(max(first, 0), limit - min_side)
        return start, max(min(first + length, limit) - start, min_side)

    (left, width), (top, height) = map(span, box[:2], box[2:], frame_size)
    return Box(left, top, width, height)


def centred_window(x: float, y: float, side: int, fill: Colour) -> Window:
    """The window as the Siamese trackers place it."""
    return Window(math.floor(x - side / 2), math.floor(y - side / 2), side, fill)
