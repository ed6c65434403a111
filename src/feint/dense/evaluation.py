"""One photo under attack, judged on the unmodified model."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.objective import answered
from feint.core.attacks.problem import Problem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.transform import Transform
from feint.core.attacks.verdict import attempt, judge, require_answers
from feint.core.batches import l2_norm, max_abs
from feint.core.figures import Picture, Strip
from feint.core.io.images import on_grid, thumbnail, to_image
from feint.core.task import Outcome, Record, Shard, ShardEvaluation, VideoFrame
from feint.core.threats import Threat
from feint.dense.data import Example

PICTURE_SIDE = 400


@dataclass
class _Crafted:
    example: Example
    pixels: Tensor
    threat: Threat
    output: Any = None


class DenseEvaluation(ShardEvaluation):
    """A record holds each of `measured`'s figures twice: under attack, and as ``clean_...``."""

    headline: ClassVar[str]

    def __init__(self, shard: Shard, example: Example | None = None) -> None:
        self.shard, (self.position,) = shard, shard.positions
        example = example or shard.data.read(self.position, shard.device)
        self.example = replace(example, pixels=on_grid(example.pixels)) if shard.quantize else example
        self.clean = shard.engine.passes(self.example.pixels, shard.dice.seeds.tolist())
        require_answers(torch.stack(list(map(answered, self.clean)), dim=1), [example.id])
        self.truth = self.own_truth(self.clean[0]) if example.truth is None else example.truth
        self.before = self.measured(self.clean)

    @abstractmethod
    def own_truth(self, output: Any) -> Any:
        """What stands in for the ground truth where there is none."""

    @abstractmethod
    def problem(self, threat: Threat) -> Problem: ...

    @abstractmethod
    def measured(self, outputs: Sequence[Any]) -> Record:
        """What the metrics need of one pass, or of several taken together. Of none: a complete failure."""

    @abstractmethod
    def drawn(self, pixels: Tensor, output: Any | None) -> Image.Image:
        """The photo with an output on it, or with the truth."""

    def about(self) -> Record:
        """What else a record holds, whatever the attack."""
        return {}

    def attack(self, attack: Attack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        if attack.name == "none":
            return Outcome([self._record()])
        problem = self.problem(threat := threat.fitted(self.example.pixels))
        found = attempt(attack, problem) if threat.eps else SearchResult.at(problem.clean)
        outcome = self._judged(problem, found)
        outcome.inputs = _Crafted(self.example, found.inputs, threat, outcome.inputs) if keep_inputs else None
        if isinstance(attack, Transform):  # every corruption is shown on the same photo
            outcome.drawable = [(0, draw) for _, draw in outcome.drawable]
        return outcome

    def receive(self, outcome: Outcome) -> Outcome:
        crafted, own = outcome.inputs, self.example.pixels
        if torch.equal(theirs := crafted.example.pixels, own):
            return self._judged(self.problem(crafted.threat), SearchResult.at(crafted.pixels))
        # This model meets the source's pixels, which its own shrinking did not produce.
        data, size = self.shard.data, self.example.size
        truth = data.truth(self.position, size, theirs.shape[2:]).to(own.device) if data.labelled else None
        received = type(self)(self.shard, replace(self.example, pixels=theirs, truth=truth)).receive(outcome)
        received.records[0]["other_input"] = True
        return received

    def save(self, outcome: Outcome, folder: Path) -> None:
        self.shard.data.save(self.position, outcome.inputs.pixels, folder)

    def inputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        yield self.example.id, outcome.inputs.pixels[0]

    def frames(self, outcome: Outcome) -> Iterator[VideoFrame]:
        pixels, output = outcome.inputs.pixels, outcome.inputs.output
        drawn = to_image(pixels[0]) if "unknown" in outcome.records[0] else self.drawn(pixels, output)
        yield VideoFrame("attacked", self.position, pixels[0], drawn)

    def _record(self) -> Record:
        return {"example": self.example.id} | self.about() | {f"clean_{k}": v for k, v in self.before.items()}

    def _judged(self, problem: Problem, found: SearchResult) -> Outcome:
        verdict = judge(problem, found)
        with self.shard.aside():
            after = None if verdict.unknown([True])[0] else self.measured(verdict.outputs)
            (unknown,) = verdict.unknown([after is not None and self.has_fallen(after)])
            change = verdict.inputs - problem.clean
            record = self._record() | (self.measured([]) if after is None or unknown else after)
            record |= {"l2": l2_norm(change).item(), "linf": max_abs(change).item()}
            outcome = Outcome([record | ({"unknown": unknown} if unknown else {})], None, problem.log.notes)
            outcome.access, outcome.inputs = problem.log.access, verdict.outputs[0]
            if not unknown:
                loss = record.get(f"clean_{self.headline}", 0) - record.get(self.headline, 0)
                outcome.drawable.append((-loss, partial(self._strip, verdict.inputs, verdict.outputs[0])))
        return outcome

    @abstractmethod
    def has_fallen(self, measured: Record) -> bool:
        """Whether nothing is left that an attack could take."""

    def _strip(self, attacked: Tensor, output: Any) -> Strip:
        clean = self.example.pixels
        shown = {"truth": (clean, None)} if self.shard.data.labelled else {}
        pairs = shown | {"clean": (clean, self.clean[0]), "attacked": (attacked, output)}
        pictures = [
            Picture(image=thumbnail(self.drawn(*each), PICTURE_SIDE), caption=name)
            for name, each in pairs.items()
        ]
        return Strip(title=self.example.id, pictures=pictures)
