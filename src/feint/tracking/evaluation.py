"""One tracker on one sequence: the clean pass, each attack, and the frames handed on to others."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feint.core.engine import Engine
from feint.core.errors import Inconclusive
from feint.core.io.files import safe_name
from feint.core.io.images import write_png
from feint.core.task import Outcome, Record, Shard, ShardEvaluation
from feint.core.threats.base import Threat
from feint.core.vision.boxes import Box
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.hooks import Attacking, FrameCache
from feint.tracking.attacks.view import Attacker
from feint.tracking.charts.filmstrip import Filmstrip
from feint.tracking.data import layouts
from feint.tracking.data.clips import Clip
from feint.tracking.metrics import records
from feint.tracking.models.tracker import Tracker
from feint.tracking.protocol import FrameHook, Track, follow

BOXES_ONLY = (
    "The tracker gave no gradient, so auto searched by its boxes alone. That is a far weaker attack: "
    "the tracker may be much less robust than this figure says."
)
ON_CROP = "where=crop changes the tracker's own crop and not the video, so it leaves no frames"


@dataclass
class Made:
    """What `receive` and `save` need of an attack."""

    attack: TrackerAttack
    threat: Threat
    tracker: Tracker
    engine: Engine
    cache: FrameCache | None
    noise: dict[str, float]


class SequenceEvaluation(ShardEvaluation):
    def __init__(self, shard: Shard) -> None:
        (position,) = shard.positions
        assert isinstance(shard.model, Tracker)
        self.shard = shard
        self.clip: Clip = shard.data.clip(position)
        self.tracker = shard.model.suited(self.clip.benchmark)
        self.clean = Track()
        for _ in follow(self.tracker, self.clip, shard, FrameHook(), self.clean):
            pass
        # Without ground truth, the clean track stands in for it.
        boxes = [list(entry) for entry in self.clean.entries if isinstance(entry, Box)]
        self.reference = self.clip if self.clip.labelled else replace(self.clip, regions=boxes)
        self.clean_scores = records.scores(self.reference, self.clean)

    def attack(self, attack: TrackerAttack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        if attack.name == "none":
            return Outcome([self._record(self.clean, self.clean_scores, {"linf": 0.0})])
        cache = FrameCache(threat.quantize) if keep_inputs and attack.where == "frame" else None
        return self._attack(Made(attack, threat, self.tracker, self.shard.engine, cache, {}))

    def _attack(self, made: Made) -> Outcome:
        attacker = Attacker(
            made.tracker, made.engine, made.threat, self.shard.dice, made.attack.where == "crop"
        )
        hook = Attacking(made.attack, attacker, None if self.clip.resets else self.clean.entries)
        track, outcome = self._run(hook, made.cache)
        if attacker.searches and attacker.zero_gradient == attacker.searches and not attacker.queries:
            raise Inconclusive("no usable gradient: it was zero or not finite in every frame")
        tracked = len(track.entries) - 1
        made.noise = {"linf": hook.linf, "rms": (hook.squares / tracked) ** 0.5}
        if attacker.queries:
            made.noise["queries"] = attacker.queries / tracked
            if made.attack.name == "auto":
                outcome.warnings.append(BOXES_ONLY)
        if attacker.zero_gradient > attacker.searches / 2:
            outcome.warnings.append(
                "Most frames gave no gradient, so the attack may be weaker than it could be."
            )
        outcome.records, outcome.inputs = [self._scored(track, made.noise)], made
        return outcome

    def receive(self, outcome: Outcome) -> Outcome:
        made: Made = outcome.inputs
        if made.tracker._modules is self.tracker._modules:
            # The same tracker behind a defence. An attacker who ignores that still sees where it looks.
            attack = made.attack.model_copy(update={"stay": False})
            return self._attack(replace(made, attack=attack, cache=None))
        if made.cache is None:
            return Outcome([], inconclusive=f"{ON_CROP} to transfer; use where=frame")
        track, received = self._run(made.cache)
        received.records = [self._scored(track, made.noise)]
        return received

    def save(self, outcome: Outcome, folder: Path) -> None:
        made: Made = outcome.inputs
        if made.cache is None:
            outcome.warnings.append(f"No images were saved: {ON_CROP}.")
            return
        folder = folder / safe_name(self.clip.name)
        for index, frame in enumerate(self.clip.frames(self.shard.device)):
            write_png(layouts.frame_path(self.clip, folder, index), made.cache.skipped(index, frame).image())
        layouts.write_annotations(self.reference, folder)

    def _run(self, hook: FrameHook, cache: FrameCache | None = None) -> tuple[Track, Outcome]:
        track, count = Track(), len(self.clean.entries)
        strip = Filmstrip(self.reference, self.clean, track) if self.shard.illustrate else None
        for index, frame in enumerate(follow(self.tracker, self.clip, self.shard, hook, track)):
            if cache or (strip and index in strip.moments):
                with self.shard.aside():
                    if cache:
                        cache.add(index, frame)
                    if strip:
                        strip.add(index, frame)
            self.shard.tick((index + 1) / count)
        return track, Outcome([], strips=[strip.finished()] if strip else [])

    def _scored(self, track: Track, noise: dict[str, float]) -> Record:
        return self._record(track, records.scores(self.reference, track), noise)

    def _record(self, track: Track, scores: dict[str, Any], noise: dict[str, float]) -> Record:
        clean = {f"clean_{name}": value for name, value in self.clean_scores.items()}
        return records.describe(self.clip, track) | scores | clean | noise
