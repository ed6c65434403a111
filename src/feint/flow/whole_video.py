"""Attacking consecutive pairs as one video, in which each frame is changed once."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from feint.core.summary import least_access
from feint.core.task import Outcome, Record, Shard, ShardEvaluation, VideoFrame
from feint.core.threats import Threat
from feint.flow.attacks.base import FlowAttack
from feint.flow.evaluation import Attacked, PairEvaluation

PICTURED = 4


@dataclass
class _Video:
    """An attack's frames and flows, on disk for as long as this object lives."""

    attack: FlowAttack
    threat: Threat
    spent: dict[int, Record] = field(default_factory=dict)
    folder: tempfile.TemporaryDirectory[str] = field(default_factory=tempfile.TemporaryDirectory)

    def file(self, row: int) -> Path:
        return Path(self.folder.name, f"{row}.safetensors")


class VideoEvaluation(ShardEvaluation):
    """From the last pair to the first. Each changes its first frame, and finds its second one changed."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def _pair(self, row: int) -> PairEvaluation:
        shard, count = self.shard, len(self.shard.positions)
        return PairEvaluation(
            replace(
                shard,
                positions=[shard.positions[row]],
                illustrate=row < PICTURED,
                tick=lambda share: shard.tick((count - 1 - row + share) / count),
            )
        )

    def attack(self, attack: FlowAttack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        video, outcomes, second = _Video(attack, threat), [], None
        for row in reversed(range(len(self.shard.positions))):
            outcome = self._pair(row).attack(attack, threat, keep_inputs=True, second=second)
            attacked, outcome.inputs = outcome.inputs, None
            second = attacked and attacked.frames[:, :1]
            if attacked and keep_inputs:
                video.spent[row] = attacked.spent
                save_file({"frames": attacked.frames, "flow": attacked.flow.contiguous()}, video.file(row))
            outcomes.append(outcome)
        return _joined(outcomes[::-1], video)

    def _again(self, outcome: Outcome) -> Iterator[tuple[PairEvaluation, Outcome]]:
        video: _Video = outcome.inputs
        for row, record in enumerate(outcome.records):
            pair, attacked = self._pair(row), None
            if row in video.spent:
                stored = load_file(video.file(row), str(self.shard.device))
                problem = pair.problem(video.attack, video.threat, stored["frames"][:, 1:])
                attacked = Attacked(problem, stored["frames"], video.spent[row], stored["flow"])
            yield pair, Outcome([record], attacked)

    def receive(self, outcome: Outcome) -> Outcome:
        return _joined([pair.receive(own) for pair, own in self._again(outcome)], None)

    def save(self, outcome: Outcome, folder: Path) -> None:
        for pair, own in self._again(outcome):
            pair.save(own, folder)

    def export(self, outcome: Outcome, folder: Path) -> None:
        for pair, own in self._again(outcome):
            pair.export(own, folder)

    def inputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        return (each for pair, own in self._again(outcome) for each in pair.inputs(own))

    def frames(self, outcome: Outcome) -> Iterator[VideoFrame]:
        return (each for pair, own in self._again(outcome) for each in pair.frames(own))


def _joined(outcomes: list[Outcome], video: _Video | None) -> Outcome:
    return Outcome(
        [record for each in outcomes for record in each.records],
        video,
        [warning for each in outcomes for warning in each.warnings],
        [strip for each in outcomes for strip in each.strips],
        access=least_access(each.access for each in outcomes),
    )
