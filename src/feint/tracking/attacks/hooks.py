"""Attacking or transforming a clip frame by frame."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from feint.core.attacks.objective import NO_ANSWER
from feint.core.attacks.search import SearchResult
from feint.core.attacks.transform import Scene, Transform
from feint.core.attacks.verdict import constrain, why_unknown
from feint.core.randomness import Dice
from feint.core.threats import LEVELS, Threat
from feint.core.vision.boxes import Box, iou
from feint.tracking import protocol
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.view import Attacker, View, corners
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Frame
from feint.tracking.metrics.vot import Entry
from feint.tracking.models.tracker import CropTracker
from feint.tracking.protocol import FrameHook

SAME_VIEW = 0.5  # windows that overlap this much need only one attack between them


def confined(attack: TrackerAttack, view: View) -> SearchResult | None:
    """An attack's pixels, held to the budget whatever it returned or overwrote."""
    if view.attacker.threat.eps == 0 or (
        view.attacker.threat.mask is not None and not view.threat.masked(torch.ones_like(view.clean)).any()
    ):
        return None
    clean = view.clean
    if not attack.built_in:
        vars(view)["clean"] = clean.clone()
    pixels = attack.perturb_template(view) if view.state is None else attack.perturb(view)
    vars(view)["clean"] = clean
    return None if pixels is None else constrain(view.threat, clean, pixels)


class Attacking(FrameHook):
    """`clean` is the track without an attack, if that was made without the help of resets."""

    def __init__(self, attack: TrackerAttack, attacker: Attacker, clean: Sequence[Entry] | None) -> None:
        super().__init__()
        self.attack, self.attacker, self.clean = attack, attacker, clean
        # A second, unattacked copy of the tracker tells the attacker where the target is.
        self.stay = attack.stay and isinstance(attacker.tracker, CropTracker) and attacker.threat.box
        self.has_twin = self.stay or (attack.guided and not clean)
        self.twin: Any = None
        self.second = replace(attacker, notes={}, dice=attacker.dice.child("target"))
        self.linf = self.squares = 0.0
        self.queried = 0
        """The frames that were searched by their boxes alone."""

    def starting(self, index: int, frame: Frame, box: Box) -> Frame:
        if self.has_twin:
            self.twin = protocol.start(self.attacker.tracker, frame, box)
        view = View(replace(self.attacker), frame, index, None, box)
        return self._changed(view, frame)

    def tracking(self, index: int, frame: Frame, state: Any) -> Frame:
        unattacked, twin, shown = self.clean[index] if self.clean else None, self.twin, frame
        if self.has_twin:
            unattacked, self.twin = protocol.step(self.attacker.tracker, twin, frame)
            self.attacker.engine.cost.forward += 1
        view = View(self.attacker, frame, index, state, unattacked if isinstance(unattacked, Box) else None)
        if self.stay:
            target = View(self.second, frame, index, twin, view.unattacked)
            if iou(torch.tensor(target.window.box), torch.tensor(view.window.box)) < SAME_VIEW:
                shown = self._changed(target, shown)
        return self._changed(view, shown)

    def _changed(self, view: View, frame: Frame) -> Frame:
        queries, found = view.attacker.queries, confined(self.attack, view)
        if found is None:
            return frame
        if view.attacker is self.attacker:
            self.queried += (queried := self.attacker.queries > queries)
            no_gradient = bool(view.searches) and all(view.searches) and not queried
            if reason := why_unknown(view.nan or bool(found.answer == NO_ANSWER), no_gradient, broken=False):
                self.unknown[view.index] = reason
        pixels = found.inputs
        change = view.attacker.previous = pixels - view.clean
        low, high = change.aminmax()
        self.linf = max(self.linf, -float(low), float(high))
        if view.attacker is self.attacker:
            changeable = 1 if view.threat.mask is None else max(float(view.threat.mask.float().mean()), 1e-9)
            self.squares += float(change.square().mean()) / changeable
        return view.applied(pixels, frame)


def transformed(transform: Transform, threat: Threat, frame: Frame, scene: Scene) -> Frame:
    image = frame.image()[None]
    pixels = constrain(transform.bound(threat.fitted(image)), image, transform.apply(image, scene)).inputs
    return frame.edited(frame.box, (pixels - image)[0])


class Transforming(FrameHook):
    """Shows every frame under a corruption or a trained change. A patch rides on the target of `clip`."""

    def __init__(self, transform: Transform, threat: Threat, dice: Dice, clip: Clip) -> None:
        super().__init__()
        self.transform, self.threat, self.dice, self.clip = transform, threat, dice, clip
        self.linf = self.squares = 0.0

    def skipped(self, index: int, frame: Frame) -> Frame:
        box = self.clip.box(index) if index or getattr(self.transform, "first_frame", True) else None
        scene = Scene(self.dice, self.threat.eps, index, corners(box) if box else torch.empty(0, 4))
        frame = transformed(self.transform, self.threat, frame, scene)
        change = frame.edits[-1].change
        self.linf = max(self.linf, float(change.abs().max()) / LEVELS)
        self.squares += float(change.square().mean()) / LEVELS**2
        return frame
