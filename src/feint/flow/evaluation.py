"""Attacking one pair and judging the result on the unmodified model."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import with_float32_finish
from feint.core.attacks.search import SearchResult
from feint.core.attacks.verdict import attempt, judge
from feint.core.batches import max_abs, mean_abs
from feint.core.engine import Engine
from feint.core.engine.admission import Sample
from feint.core.io.files import safe_name
from feint.core.io.images import on_grid, to_image
from feint.core.randomness import Dice, seeded
from feint.core.task import Outcome, Record, Shard, ShardEvaluation, VideoFrame
from feint.core.threats import Threat
from feint.core.vision.label_maps import CATEGORIES
from feint.flow.attacks.base import FlowAttack
from feint.flow.attacks.objectives import EndPointError
from feint.flow.attacks.problem import FlowProblem, LeftOut, PairFlows, estimate, on_pair
from feint.flow.charts.pictures import colour_wheel, strip, wheel_radius
from feint.flow.data.formats import write_flo
from feint.flow.data.pairs import Pair
from feint.flow.fields import length
from feint.flow.metrics.detectors import detector_scores
from feint.flow.metrics.measures import accuracy, collision_errors
from feint.flow.models.base import FAITHFUL, FlowModel


@dataclass
class Attacked:
    problem: FlowProblem
    frames: Tensor
    """Both frames, changed or not."""
    spent: Record
    """What the attack used of its budget and steps."""
    flow: Tensor


def sample_of(model: FlowModel, pair: Pair) -> Sample:
    """As small a crop of `pair` as the model allows."""
    frames = pair.frames
    for axis, side in zip((3, 4), model.sample_size, strict=True):
        if side is not None and side < frames.shape[axis] and model.size is None:
            frames = frames.narrow(axis, (frames.shape[axis] - side) // 2, side)
    if frames.std(dim=(3, 4)).min() < 0.01:  # a blank frame, as in a fade, has no gradient on any model
        frames = Dice.of(0, ["texture"], frames.device).uniform(*frames.shape[1:])
    far = frames.new_full((1, 2, *frames.shape[3:]), 1000)
    call = partial(estimate, frames=frames, how=FAITHFUL)
    return Sample(frames.contiguous(), call, EndPointError(far, far[:, 0] > 0))


class PairEvaluation(ShardEvaluation):
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        (self.position,) = shard.positions
        self.pair: Pair = shard.data.read(self.position, shard.device)
        if shard.quantize:
            self.pair.frames = on_grid(self.pair.frames)
        self.flows = PairFlows(shard.engine, self.pair, shard.dice, shard.aside)

    def problem(self, options: FlowAttack, threat: Threat, second: Tensor | None = None) -> FlowProblem:
        """`second` stands in for the second frame, where that has been attacked already."""
        problem = options.problem(self.flows, threat).but(tick=self.shard.tick)
        if second is None:
            return problem
        frames = torch.cat([self.pair.frames[:, :1], second], dim=1)
        return problem.but(pair=replace(self.pair, frames=frames), engine=on_pair(self.shard.engine, frames))

    def attack(
        self, attack: Attack, threat: Threat, *, keep_inputs: bool, second: Tensor | None = None
    ) -> Outcome:
        options = attack if isinstance(attack, FlowAttack) else FlowAttack(detect=False)
        try:
            problem = self.problem(options, threat, second)
            run = partial(attempt, attack)
            found = with_float32_finish(problem, run) if attack.access == "gradients" else run(problem)
        except LeftOut as reason:
            return Outcome([{"example": self.pair.id, "left_out": str(reason)}])
        change, steps = found.inputs - problem.clean, problem.log.steps
        spent = {"mean_l1": mean_abs(change).item(), "linf": max_abs(change).item(), "steps": steps}
        if threat.eps and steps:
            spent["budget_used"] = threat.size(change).item() / threat.eps
        if problem.threat.cap:
            spent["cap"] = problem.threat.cap
        record, flow = self._judged(problem, found, spent)
        attacked = Attacked(problem, problem.completed(found.inputs), spent, flow)
        log = problem.log
        outcome = Outcome([record], attacked if keep_inputs else None, log.notes, access=log.access)
        with self.shard.aside():
            if options.detect and "unknown" not in record:
                record |= self._detect(attacked.frames, flow)
            if self.shard.illustrate:
                outcome.strips.append(
                    strip(self.pair, attacked.frames, problem.target, self.flows.clean[0], flow)
                )
        return outcome

    def receive(self, outcome: Outcome) -> Outcome:
        if (attacked := outcome.inputs) is None:
            return Outcome([dict(outcome.records[0])])
        problem = attacked.problem.but(flows=self.flows)
        found = SearchResult.at(attacked.frames[:, : problem.clean.shape[1]])
        return Outcome([self._judged(problem, found, attacked.spent)[0]])

    def save(self, outcome: Outcome, folder: Path) -> None:
        if outcome.inputs is not None:
            self.shard.data.save(self.position, replace(self.pair, frames=outcome.inputs.frames), folder)

    def export(self, outcome: Outcome, folder: Path) -> None:
        if outcome.inputs is not None and "unknown" not in outcome.records[0]:
            write_flo(folder / f"{safe_name(self.pair.id)}.flo", outcome.inputs.flow[0])

    def inputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        yield self.pair.id, (outcome.inputs or self.pair).frames[0]

    def frames(self, outcome: Outcome) -> Iterator[VideoFrame]:
        frames, clean = (outcome.inputs or self.pair).frames[0], self.flows.clean[0]
        whole = not outcome.inputs or outcome.inputs.problem.clean.shape[1] == 1  # a corruption changes both
        flows = clean, outcome.inputs.flow if outcome.inputs else clean
        colours = [colour_wheel(flow[0], wheel_radius(clean)) for flow in flows]
        for offset in range(1 + (self.position == len(self.shard.data.ids) - 1)):
            drawn = to_image(torch.cat([frames[offset].cpu(), *colours], dim=1))
            yield VideoFrame("attacked", self.position + offset, frames[offset] if whole else None, drawn)

    @cached_property
    def _cost_of_defence(self) -> Record:
        """How far the defence alone moves the flow, which needs no ground truth."""
        if not self.shard.model.defences:
            return {}
        bare: Any = copy.copy(self.shard.model)
        bare.defences = ()
        plain = PairFlows(Engine(bare), self.pair, self.flows.dice).clean[0]
        return {"clean_shift": fmean(length(flow - plain).mean().item() for flow in self.flows.clean)}

    def _judged(self, problem: FlowProblem, found: SearchResult, spent: Record) -> tuple[Record, Tensor]:
        """The record, and the first pass's flow."""
        verdict, clean = judge(problem, found), self.flows.clean
        self.flows.recent.clear()
        (unknown,) = verdict.unknown([False])
        # An unknown flow counts as pointing right out of the frame.
        flows = [flow + max(self.pair.size) for flow in clean] if unknown else verdict.outputs
        with self.shard.aside():
            visible = ~problem.covered(verdict.inputs)
            draws = [self._compare(*each, problem.target, visible) for each in zip(flows, clean, strict=True)]
        record = {"example": self.pair.id} | {name: fmean(draw[name] for draw in draws) for name in draws[0]}
        return record | self._cost_of_defence | spent | ({"unknown": unknown} if unknown else {}), flows[0]

    def _estimate(self, frames: Tensor) -> Tensor:
        with seeded("verdict", self.flows.dice.seeds.tolist(), 0):
            return on_pair(self.shard.engine, frames).exact(frames).nan_to_num(*[max(self.pair.size)] * 3)

    @cached_property
    def _clean_scores(self) -> dict[str, float]:
        return detector_scores(self.pair.frames, self.flows.clean[0], self._estimate)

    def _detect(self, frames: Tensor, flow: Tensor) -> dict[str, float]:
        clean = self._clean_scores
        scores = clean if flow is self.flows.clean[0] else detector_scores(frames, flow, self._estimate)
        return scores | {f"clean_{name}": score for name, score in clean.items()}

    def _compare(self, flow: Tensor, reference: Tensor, target: Tensor, visible: Tensor) -> dict[str, float]:
        shift, target, rest = length(flow - reference), target & visible, ~target & visible
        ttc_error, depth_error = collision_errors(flow, reference)
        means = {
            "target_shift": shift[target],
            "off_target_shift": shift[rest],
            "ttc_error": ttc_error[target],
            "off_target_ttc_error": ttc_error[rest],
            "depth_error": depth_error[target],
        }
        if self.pair.labels is not None:
            means |= {
                f"{name}_shift": shift[self.pair.showing(ids) & visible] for name, ids in CATEGORIES.items()
            }
        figures = {name: values.mean().item() for name, values in means.items() if len(values)}
        if (truth := self.pair.truth) is not None:
            truth = truth.where(visible[:, None], torch.nan)
            figures["epe"], figures["fl_all"] = accuracy(flow, truth)
            figures["clean_epe"], figures["clean_fl_all"] = accuracy(reference, truth)
            figures["true_motion"] = accuracy(0 * reference, truth)[0]
            figures["valid_pixels"] = int(truth.isfinite().all(dim=1).sum())
        return figures
