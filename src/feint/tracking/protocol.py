"""Running a tracker through a clip, in one pass or with VOT's resets, on frames that a hook may change."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from feint.core.attacks.verdict import NAN
from feint.core.engine.precision import full_float32
from feint.core.randomness import seeded
from feint.core.task import Shard
from feint.core.vision.boxes import EMPTY, Box
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Frame
from feint.tracking.metrics import vot
from feint.tracking.metrics.vot import Entry, Mark
from feint.tracking.models.tracker import Tracker


class FrameHook:
    """Says what the tracker is shown for each frame. This one changes nothing."""

    def __init__(self) -> None:
        self.unknown: dict[int, str] = {}
        """The frames of which nothing can be said, and why."""

    def starting(self, index: int, frame: Frame, box: Box) -> Frame:
        return self.skipped(index, frame)

    def tracking(self, index: int, frame: Frame, state: Any) -> Frame:
        return self.skipped(index, frame)

    def skipped(self, index: int, frame: Frame) -> Frame:
        return frame


@dataclass
class Track:
    entries: list[Entry] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """The tracker's own time for each frame."""
    frame_size: tuple[int, int] = (0, 0)


@torch.no_grad()
def start(tracker: Tracker, frame: Frame, box: Box) -> Any:
    with full_float32():
        return tracker.start(tracker.shown(frame), box)


@torch.no_grad()
def step(tracker: Tracker, state: Any, frame: Frame) -> tuple[Box, Any]:
    with full_float32():
        box, state = tracker.step(state, tracker.shown(frame))
    return Box(*map(float, box)), state


def follow(
    tracker: Tracker, clip: Clip, shard: Shard, hook: FrameHook, track: Track, draw: int = 0
) -> Iterator[Frame]:
    """Fill `track` from the unmodified tracker in float32, yielding each frame as it was shown."""
    state, restart = None, 0
    for index, frame in enumerate(clip.frames(shard.device)):
        track.frame_size = frame.size
        truth = clip.box(index) if index == 0 or clip.resets else None
        entry: Entry = Mark.SKIPPED
        if state is not None:
            frame = hook.tracking(index, frame, state)
        elif index >= restart and truth is not None:
            frame, entry = hook.starting(index, frame, truth), Mark.STARTED
        else:
            frame = hook.skipped(index, frame)
        began = perf_counter()
        # A random tracker draws anew here, unseen by the attacker, and alike in every replay.
        with seeded(shard.seed, clip.name, index, draw):
            if state is not None:
                entry, state = step(tracker, state, frame)
            elif entry is Mark.STARTED and truth is not None:
                state, entry = start(tracker, frame, truth), entry if clip.resets else truth
        shard.engine.cost.forward += entry is not Mark.SKIPPED
        track.seconds.append(perf_counter() - began)
        if isinstance(entry, Box) and not entry.finite:
            entry, hook.unknown[index] = EMPTY, NAN
        if (
            clip.resets
            and truth
            and isinstance(entry, Box)
            and not vot.overlap(entry, clip.regions[index], frame.size)
        ):
            entry, state, restart = Mark.FAILED, None, index + vot.RESTART_AFTER
        track.entries.append(entry)
        yield frame
