"""One frame as an attack sees it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.objective import Objective
from feint.core.attacks.problem import AttackLog, Problem
from feint.core.attacks.search import SearchResult
from feint.core.engine import Engine
from feint.core.engine.admission import Sample
from feint.core.engine.precision import Network
from feint.core.errors import Inconclusive
from feint.core.randomness import Dice
from feint.core.steps import StepRule
from feint.core.threats import LEVELS, Threat
from feint.core.threats.patch import Patch
from feint.core.vision.boxes import NAN_BOX, Box
from feint.core.vision.insets import Inset
from feint.tracking.attacks.objectives import Escape, Inflate
from feint.tracking.data.frames import Frame, Window
from feint.tracking.models.stateful import Stateful
from feint.tracking.models.tracker import Candidates, CropTracker, Tracker

CPU_QUERIES = 10  # larger batches fall out of the cache


@dataclass
class Attacker:
    """What lasts for a whole sequence."""

    tracker: Tracker
    engine: Engine
    threat: Threat
    dice: Dice
    on_crop: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    previous: Tensor | None = None
    log: AttackLog = field(default_factory=AttackLog)
    queries: int = 0


@dataclass
class FrameProblem(Problem):
    """One frame's pixels, for the standard attacks."""

    view: "View"

    def objective(self) -> Escape:
        assert self.view.unattacked is not None
        return Escape(self.view, self.view.unattacked)

    def shared_objective(self, inputs: Tensor, copies: int) -> Inflate:
        """One patch cannot know which way to lead the box, but it can make it grow in every frame."""
        assert self.view.unattacked is not None
        return Inflate(self.view, self.view.unattacked)

    @property
    def objects(self) -> Tensor:
        assert self.view.unattacked is not None
        return corners(self.view.unattacked)

    def restored(self, output: Candidates, inset: Inset) -> Candidates:
        return output._replace(
            boxes=(output.boxes - output.boxes.new_tensor([inset.left, inset.top, 0, 0])) / inset.scale
        )

    def search(self, objective: Objective, rule: StepRule, **options: Any) -> SearchResult:
        found = super().search(objective, rule, **options)
        self.view.searches.append(bool(found.zero_gradient))
        return found


@dataclass
class View:
    """The pixels that may change in one frame, and the ways to try them on the tracker.

    They are the tracker's window or, if it has none, the whole frame. Nothing here knows the ground truth.
    """

    attacker: Attacker
    frame: Frame
    index: int
    """The frame's number in the sequence, from 0."""
    state: Any = None
    """The tracker's state before this frame; None when it is about to start."""
    unattacked: Box | None = None
    """Where the tracker puts the target in this frame when nothing is attacked."""
    searches: list[bool] = field(default_factory=list)
    """For each gradient search on this frame, whether it had no usable gradient."""
    nan: bool = False
    """Whether a query made the tracker answer NaN."""

    @property
    def tracker(self) -> CropTracker:
        """The tracker, for attacks that need more than its boxes."""
        if not isinstance(self.attacker.tracker, CropTracker):
            raise Inconclusive("no usable gradient: the tracker gives only boxes")
        return self.attacker.tracker

    @property
    def notes(self) -> dict[str, Any]:
        """For the attack to keep things in from frame to frame."""
        return self.attacker.notes

    @cached_property
    def dice(self) -> Dice:
        return self.attacker.dice.child(self.index)

    @cached_property
    def window(self) -> Window:
        if self.state is None:
            assert self.unattacked is not None
            return self.tracker.template_window(self.frame, self.unattacked)
        return self.tracker.search_window(self.state, self.frame)

    @property
    def whole(self) -> bool:
        """Whether the pixels are the whole frame, because the tracker does not say where it looks."""
        return not isinstance(self.attacker.tracker, CropTracker)

    @property
    def size(self) -> int:
        """The side of the crop that the network takes."""
        return self.tracker.template_size if self.state is None else self.tracker.search_size

    @cached_property
    def clean(self) -> Tensor:
        """(1, 3, h, w) in [0, 1]."""
        if self.whole:
            if self.attacker.on_crop:
                raise Inconclusive("where=crop needs a CropTracker; this tracker keeps its crops to itself")
            return self.frame.image()[None]
        # From twice the crop's size on, no pixel feeds two of the crop's, so its grid loses nothing.
        # Under a mask or another norm, each of the frame's own pixels counts.
        alike = self.attacker.threat.box and self.attacker.threat.mask is None
        if self.attacker.on_crop or (alike and self.window.side >= 2 * self.size):
            return self.frame.crop(self.window, self.size)
        return self.frame.region(self.window)

    @cached_property
    def threat(self) -> Threat:
        """The budget. The padding outside the frame is not the attacker's to change."""
        threat = self.attacker.threat
        if self.whole:  # an unmodified tracker is given bytes, and rounding must not overspend
            return replace(
                threat.fitted(self.clean),
                quantize=threat.quantize or isinstance(self.attacker.tracker, Stateful),
            )
        side, (width, height) = self.clean.shape[-1], self.frame.size
        if isinstance(threat, Patch):
            threat = replace(threat, eps=min(threat.eps * width * height / side**2, 1))
        if (region := threat.fitted(torch.empty(1, 0, height, width)).mask) is not None:
            picture = Frame(
                np.repeat(region[0, 0, ..., None].numpy() * np.uint8(LEVELS), 3, 2), self.frame.device
            )
            return replace(threat, mask=picture.crop(Window(*self.window[:3]), side).round_())
        return threat if self.attacker.on_crop else replace(threat, mask=self.frame.covers(self.window, side))

    @property
    def previous(self) -> Tensor | None:
        """The last change that the attack made."""
        return self.attacker.previous

    def grid(self, grain: int) -> tuple[int, int, int]:
        """The shape of a coarse change that has `grain` cells along the pixels' shorter side."""
        height, width = self.clean.shape[2:]
        return 3, round(grain * height / min(height, width)), round(grain * width / min(height, width))

    def plus(self, changes: Tensor) -> Tensor:
        """`clean` with each of a batch of changes, stretched to fit but not cut to the budget."""
        return _added(self.clean, changes, self.threat.mask)

    def carried(self, change: Tensor | None) -> Tensor:
        """Where to start from, given an earlier frame's change if there is one."""
        return self.clean if change is None else self.plus(change)

    def crop(self, pixels: Tensor) -> Tensor:
        """The network's input for some pixels: the tracker's own crop, less its rounding, with a gradient."""
        return _resized(pixels, self.size)

    @property
    def engine(self) -> Engine:
        """Maps pixels to the tracker's `Candidates`."""
        state, size = self.state, self.size
        sample = Sample(self.clean, lambda network, pixels: network(_resized(pixels, size), state))
        self.attacker.engine.admit(sample)
        return self.attacker.engine.calling(sample.call)

    @property
    def problem(self) -> FrameProblem:
        return FrameProblem(self.engine, self.clean, self.threat, self.dice, self, log=self.attacker.log)

    def search(self, objective: Objective, rule: StepRule, steps: int, **options: Any) -> SearchResult:
        """Run the gradient loop on these pixels."""
        return self.problem.search(objective, rule, steps=steps, **options)

    def locate(self, pixels: Tensor) -> list[Box]:
        """The box that a `CropTracker` would keep for each of a batch of pixels."""
        return self.tracker.locate(self.state, self.window, self.engine.fast(pixels))

    def peek(self, changes: Tensor) -> Tensor:
        """The box that each of a batch of changes would give, (B, 4) on the CPU. Nothing advances.

        The answers come from the unmodified tracker: low precision would drown a small change's effect.
        """
        attacker = self.attacker
        attacker.queries += len(changes)
        if self.whole:
            frames = (attacker.tracker.shown(self.applied(self.plus(change[None]))) for change in changes)
            boxes = [attacker.tracker.peek(self.state, frame) for frame in frames]
            attacker.engine.cost.forward += len(changes)
        else:
            # A change no finer than the crop can be added after the resizing, which is then done once.
            # A user's mask may be finer.
            coarse = attacker.threat.mask is None and changes.shape[-1] < min(self.size, self.clean.shape[-1])
            crop, mask = self._cropped

            def call(network: Network, batch: Tensor) -> Candidates:
                return network(
                    _added(crop, batch, mask) if coarse else self.crop(self.plus(batch)), self.state
                )

            engine = attacker.engine.calling(call)
            batches = changes.split(CPU_QUERIES if changes.is_cpu else len(changes))
            found = (self.tracker.best(self.state, self.window, engine.exact(batch)) for batch in batches)
            boxes = [box or NAN_BOX for some in found for box in some]
        self.nan |= not all(box.finite for box in boxes)
        return torch.tensor(boxes, dtype=torch.float32).nan_to_num_(0, 0, 0)

    @cached_property
    def _cropped(self) -> tuple[Tensor, Tensor | None]:
        mask = None if self.attacker.on_crop else self.frame.covers(self.window, self.size)
        return self.frame.crop(self.window, self.size), mask

    def applied(self, pixels: Tensor, frame: Frame | None = None) -> Frame:
        """The frame with these pixels in it."""
        frame = frame or self.frame
        if self.attacker.on_crop:
            return replace(frame, crops={self.window: pixels})
        return frame.edited(frame.box if self.whole else self.window.box, (pixels - self.clean)[0])


def corners(box: Box) -> Tensor:
    return torch.tensor([[box.left, box.top, box.left + box.width, box.top + box.height]])


def _resized(pixels: Tensor, size: int) -> Tensor:
    pixels = pixels if pixels.shape[-1] == size else F.interpolate(pixels, size, mode="bilinear")
    return pixels.contiguous(memory_format=torch.channels_last)


def _added(clean: Tensor, changes: Tensor, mask: Tensor | None) -> Tensor:
    height, width = clean.shape[2:]
    if changes.shape[2:] != (height, width):
        # Across first, on the few coarse rows; repeating whole rows is then a plain copy.
        wide = F.interpolate(changes, (changes.shape[2], width), mode="nearest-exact").permute(0, 2, 3, 1)
        rows = (2 * torch.arange(height, device=clean.device) + 1) * changes.shape[2] // (2 * height)
        changes = wide.contiguous().index_select(1, rows).permute(0, 3, 1, 2)
    return (clean + changes if mask is None else clean.addcmul(changes, mask)).clamp_(0, 1)
