"""One tracker on one sequence: the clean pass, each attack, and the frames handed on to others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint.core.advice import assumed, doubtful, sound
from feint.core.attacks.problem import AttackLog
from feint.core.attacks.transform import Transform
from feint.core.attacks.verdict import NAN, no_clean_answer, too_many, unknown_summary, why_unknown
from feint.core.engine import FRESH_PASSES, Engine
from feint.core.engine.admission import Sample
from feint.core.engine.precision import Network
from feint.core.io.files import safe_name
from feint.core.io.images import write_png
from feint.core.task import Outcome, Record, Shard, ShardEvaluation, VideoFrame
from feint.core.threats import Threat
from feint.core.vision.boxes import EMPTY, Box
from feint.tracking import protocol
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.hooks import Attacking, Transforming
from feint.tracking.attacks.view import Attacker
from feint.tracking.charts.filmstrip import Filmstrip, with_boxes
from feint.tracking.data import layouts
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Frame
from feint.tracking.frame_cache import FrameCache
from feint.tracking.metrics import records
from feint.tracking.models.tracker import CropTracker, Tracker
from feint.tracking.protocol import FrameHook, Track, follow

BOXES_ONLY = (
    "The tracker gave no gradient, so auto searched by its boxes alone. That is a far weaker attack, and "
    "the tracker may be much less robust."
)
ON_CROP = "where=crop changes the tracker's own crop and not the video, so it leaves no frames"


def sample_of(tracker: Tracker, clip: Clip, device: torch.device) -> Sample:
    """The second frame or, where the tracker has one, its search crop."""
    first, second = islice(clip.frames(device), 2)
    tracker, box = tracker.suited(clip.benchmark), clip.box(0)
    assert box is not None
    if not isinstance(tracker, CropTracker):

        def locate(_: Network, pixels: Tensor) -> Tensor:
            frame = second.edited(second.box, pixels[0] - second.image())
            return torch.tensor([protocol.step(tracker, protocol.start(tracker, first, box), frame)[0]])

        return Sample(second.image()[None], locate)

    def detect(network: Network, crop: Tensor) -> Any:
        found = network(crop, state := protocol.start(tracker, first, box))
        return found, tracker.weigh(state, window, found)[0]

    window = tracker.search_window(protocol.start(tracker, first, box), second)
    return Sample(second.crop(window, tracker.search_size), detect)


@dataclass
class Crafted:
    """What `receive` and `save` need of an attack."""

    attack: TrackerAttack
    threat: Threat
    tracker: Tracker
    engine: Engine
    cache: FrameCache | None
    noise: dict[str, float]


class SequenceEvaluation(ShardEvaluation):
    """A random tracker is followed, and attacked anew, in each of several passes."""

    def __init__(self, shard: Shard) -> None:
        (position,) = shard.positions
        assert isinstance(shard.model, Tracker)
        self.shard = shard
        self.clip: Clip = shard.data.clip(position)
        self.tracker = shard.model.suited(self.clip.benchmark)
        self.clean = [Track() for _ in range(FRESH_PASSES if shard.engine.random else 1)]
        for draw, track in enumerate(self.clean):
            hook = FrameHook()
            for index, _ in enumerate(follow(self.tracker, self.clip, shard, hook, track, draw)):
                if hook.unknown:
                    raise no_clean_answer(f"{self.clip.name}, frame {index + 1}")
        self.references = [self._reference(track) for track in self.clean]
        self.clean_scores = records.mean_scores(list(map(records.scores, self.references, self.clean)))

    def _reference(self, clean: Track) -> Clip:
        """Without ground truth, the clean track stands in for it."""
        boxes = [list(entry) for entry in clean.entries if isinstance(entry, Box)]
        return self.clip if self.clip.labelled else replace(self.clip, regions=boxes)

    def attack(self, attack: TrackerAttack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        if attack.name == "none":
            return Outcome([self._record(self.clean[0], self.clean_scores) | {"linf": 0.0}])
        cache = (
            FrameCache(threat.quantize)
            if keep_inputs and getattr(attack, "where", "frame") == "frame"
            else None
        )
        crafted = Crafted(attack, threat, self.tracker, self.shard.engine, cache, {})
        return self._transform(attack, crafted) if isinstance(attack, Transform) else self._attack(crafted)

    def _transform(self, transform: Transform, crafted: Crafted) -> Outcome:
        hooks = [Transforming(transform, crafted.threat, self.shard.dice, clip) for clip in self.references]
        outcome = self._passes(hooks.__getitem__, crafted.cache)
        crafted.noise = {"linf": hooks[0].linf, "rms": (hooks[0].squares / len(self.clean[0].entries)) ** 0.5}
        outcome.records[0] |= crafted.noise
        return replace(outcome, inputs=crafted)

    def _attack(self, crafted: Crafted) -> Outcome:
        hooks: list[Attacking] = []
        attack, log = crafted.attack, AttackLog()

        def hook(draw: int) -> Attacking:
            given = crafted.tracker, crafted.engine, crafted.threat, self.shard.dice, attack.where == "crop"
            clean = None if self.clip.resets else self.clean[draw].entries
            hooks.append(Attacking(attack, Attacker(*given, log=log), clean))
            return hooks[-1]

        outcome = self._passes(hook, crafted.cache)
        tracked = (len(self.clean[0].entries) - 1) * len(hooks)
        crafted.noise = {
            "linf": max(each.linf for each in hooks),
            "rms": (sum(each.squares for each in hooks) / tracked) ** 0.5,
        }
        if queries := sum(each.attacker.queries for each in hooks):
            crafted.noise["queries"] = queries / tracked
        if (
            attack.built_in
            and attack.access == "gradients"
            and too_many(sum(h.queried for h in hooks), tracked)
        ):
            reason = hooks[0].attacker.notes.get("untraceable")
            fact = f"{BOXES_ONLY} There was {reason}." if reason else BOXES_ONLY
            log.notes.append(doubtful(fact, "give its PyTorch form, or transfer from a tracker like it"))
            log.access = "boxes"
        outcome.records[0] |= crafted.noise
        return replace(outcome, inputs=crafted, warnings=log.notes + outcome.warnings, access=log.access)

    def receive(self, outcome: Outcome) -> Outcome:
        crafted: Crafted = outcome.inputs
        if (
            crafted.tracker._modules is self.tracker._modules
            and self.tracker.defence
            and not isinstance(crafted.attack, Transform)
        ):
            # The same tracker behind a defence. An attacker who ignores that still sees where it looks.
            attack = crafted.attack.model_copy(update={"stay": False})
            return self._attack(replace(crafted, attack=attack, cache=None))
        if (cache := crafted.cache) is None:
            return Outcome([], inconclusive=f"{ON_CROP} to transfer; use where=frame")
        received = self._passes(lambda _: cache)
        received.records[0] |= crafted.noise
        return received

    def _attacked_frames(self, outcome: Outcome) -> Iterator[tuple[int, Frame]]:
        for index, frame in enumerate(self.clip.frames(self.shard.device)):
            yield index, outcome.inputs.cache.skipped(index, frame) if outcome.inputs.cache else frame

    def _has_frames(self, outcome: Outcome) -> bool:
        if outcome.inputs.cache is None:
            outcome.warnings.append(assumed(f"No images were saved: {ON_CROP}.", "give where=frame"))
        return outcome.inputs.cache is not None

    def save(self, outcome: Outcome, folder: Path) -> None:
        if self._has_frames(outcome):
            folder = folder / safe_name(self.clip.name)
            for index, frame in self._attacked_frames(outcome):
                write_png(layouts.frame_path(self.clip, folder, index), frame.image())
            layouts.write_annotations(self.references[0], folder)

    def inputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        for index, frame in self._attacked_frames(outcome) if self._has_frames(outcome) else ():
            yield f"{self.clip.name}/{index + 1:08d}", frame.image()

    def frames(self, outcome: Outcome) -> Iterator[VideoFrame]:
        track, has_frames = outcome.records[0]["track"], self._has_frames(outcome)
        for index, frame in self._attacked_frames(outcome):
            attacked = Box(*track[index]) if len(track[index]) == 4 else None
            boxes = self.references[0].box(index), self.clean[0].entries[index], attacked
            yield VideoFrame(
                self.clip.name, index, frame.image() if has_frames else None, with_boxes(frame, boxes)
            )

    def _passes(self, hook_for: Callable[[int], FrameHook], cache: FrameCache | None = None) -> Outcome:
        """Follow the sequence once for each draw. Pictures, boxes and cached frames are the first one's."""
        tracks, count = [Track() for _ in self.clean], len(self.clean[0].entries)
        strip = Filmstrip(self.references[0], self.clean[0], tracks[0]) if self.shard.illustrate else None
        unknown: list[dict[int, str]] = []
        for draw, track in enumerate(tracks):
            hook = hook_for(draw)
            hook.unknown = {}
            for index, frame in enumerate(follow(self.tracker, self.clip, self.shard, hook, track, draw)):
                if not draw and (cache or (strip and index in strip.moments)):
                    with self.shard.aside():
                        if cache:
                            cache.add(index, frame)
                        if strip:
                            strip.add(index, frame)
                self.shard.tick((draw + (index + 1) / count) / len(tracks))
            unknown.append(_undecided(self.references[draw], track, hook.unknown))
        outcome = self._judged(tracks, unknown)
        outcome.strips = [strip.finished()] if strip else []
        return outcome

    def _judged(self, tracks: list[Track], unknown: list[dict[int, str]]) -> Outcome:
        """An unknown frame counts as a miss, and too many of them make the whole sequence unknown."""
        reasons = [reason for frames in unknown for reason in frames.values()]
        tracked = (len(tracks[0].entries) - 1) * len(tracks)
        whole = too_many(len(reasons), tracked)
        scores = []
        for reference, track, frames in zip(self.references, tracks, unknown, strict=True):
            entries = [
                EMPTY if isinstance(entry, Box) and index and (whole or index in frames) else entry
                for index, entry in enumerate(track.entries)
            ]
            scores.append(records.scores(reference, replace(track, entries=entries)))
        outcome = Outcome([self._record(tracks[0], records.mean_scores(scores))])
        if whole:
            outcome.records[0]["unknown"] = NAN if NAN in reasons else reasons[0]
        elif reasons:
            summary = unknown_summary(reasons, tracked, "frames")
            outcome.warnings.append(sound(f"In {self.clip.name}, {summary}; they count as misses."))
        return outcome

    def _record(self, track: Track, scores: dict[str, Any]) -> Record:
        clean = {f"clean_{name}": value for name, value in self.clean_scores.items()}
        return records.describe(self.clip, track) | scores | clean


def _undecided(reference: Clip, track: Track, frames: dict[int, str]) -> dict[int, str]:
    """Of the frames on which the search failed, those on which the tracker had not lost its target anyway."""

    def lost(index: int) -> bool:
        entry, truth = track.entries[index], reference.box(index)
        return not (isinstance(entry, Box) and truth and entry.meets(truth))

    return {index: why for index, why in frames.items() if why_unknown(why == NAN, True, lost(index))}
