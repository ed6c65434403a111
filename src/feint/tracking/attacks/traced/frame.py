"""One frame of an unmodified tracker as a differentiable function of its pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from feint.core.io.images import to_image
from feint.core.randomness import seeded
from feint.core.vision.boxes import NAN_BOX, Box
from feint.tracking.attacks.traced.crops import Crop, fit, patterns
from feint.tracking.attacks.traced.tracing import Key, Trace
from feint.tracking.attacks.view import View
from feint.tracking.data.frames import Frame, Window
from feint.tracking.models.stateful import Stateful, eight_bit
from feint.tracking.models.tracker import centred_window


class Output(NamedTuple):
    box: Tensor
    """(1, 4): the tracker's answer."""
    maps: tuple[Tensor, ...]
    """What left torch on the way there, each as one row."""


class Field(NamedTuple):
    """The search region's side: in pixels, and the scale of the box that it was cut for."""

    side: float
    scale: float

    def around(self, box: Box) -> Window:
        side = self.side * _scale(box) / self.scale
        return centred_window(*box.centre, round(side), (0, 0, 0))


@dataclass
class TracedFrame:
    """Every run is the tracker's own, on a copy of its state and an 8-bit frame."""

    view: View
    crops: Mapping[Key, Crop]
    outputs: Mapping[Key, Tensor]
    """What left torch for the clean frame."""
    box: Box
    """The box for the clean frame."""

    @classmethod
    def of(cls, view: View) -> Self | None:
        """None if no network is seen to take a crop of the frame."""
        shown = view.attacker.tracker.shown(view.frame)
        alike = seeded("tracing", view.index)(_run)  # a random tracker must cut the same crops
        box = alike(view, shown, clean := Trace())
        view.attacker.engine.cost.forward += 1
        if not clean.used:
            return None
        runs, pixels, crops = [], shown.image()[None], {}
        for pattern in patterns(*shown.size):
            runs.append(trace := Trace(last=clean.used[-1][0]))
            try:
                alike(view, Frame(pattern), trace)
            except Exception:  # with no target to find, a tracker may fail between one crop and the next
                if not trace.inputs:
                    raise
        for key in clean.used:
            calibration = [trace.inputs[key] for trace in runs if key in trace.inputs]
            if len(calibration) == len(runs) and (crop := fit(clean.inputs[key], pixels, calibration)):
                crops[key] = crop
        return cls(view, crops, {key: t.detach() for key, t in clean.outputs.items()}, box) if crops else None

    @property
    def clean(self) -> Output:
        return self._output(self.box, self.outputs)

    @property
    def field(self) -> Field:
        side = max(max(crop.area[2:]) for crop in self.crops.values())
        return Field(side, _scale(self.view.state.box))

    def read(self, pixels: Tensor) -> Output:
        """For (1, 3, H, W) pixels. To the gradient, a defence is the identity."""
        crops = {key: partial(crop, pixels) for key, crop in self.crops.items() if pixels.requires_grad}
        box = self._defended(np.asarray(to_image(pixels[0])), trace := Trace(crops))
        return self._output(box, {k: t if crops else t.detach() for k, t in trace.outputs.items()})

    def given(self, output: Output) -> Box:
        """The box for the clean frame, had the network given another output."""
        maps = {key: row.view(key[1]) for key, row in zip(self.outputs, output.maps, strict=True)}
        self.view.attacker.engine.cost.forward += 1
        return self._defended(self.view.frame.pixels, Trace(replaced=maps))

    def _defended(self, pixels: np.ndarray, trace: Trace) -> Box:
        with torch.no_grad():
            frame = self.view.attacker.tracker.shown(Frame(pixels, self.view.frame.device))
        return _run(self.view, frame, trace)

    def _output(self, box: Box, outputs: Mapping[Key, Tensor]) -> Output:
        """An output that a run did not reach, having taken another branch, counts as unchanged."""
        device = self.view.clean.device
        rows = (outputs.get(key, clean).reshape(1, -1).to(device) for key, clean in self.outputs.items())
        return Output(self.view.clean.new_tensor([box]), tuple(row.nan_to_num(0, 0, 0) for row in rows))


def _run(view: View, frame: Frame, trace: Trace) -> Box:
    model, state, pixels = view.attacker.tracker, view.state.copied(), eight_bit(frame)
    assert isinstance(model, Stateful)
    with state.replica.running() as tracker, trace.recording():
        return model.interface.step(tracker, pixels) or state.box
    return NAN_BOX


def _scale(box: Box) -> float:
    return max(box.width + box.height, 1) / 2
