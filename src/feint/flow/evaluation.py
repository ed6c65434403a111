"""Attacking one pair and judging the result on the unmodified model."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from feint.core.batches import max_abs, mean_abs
from feint.core.engine import FRESH_PASSES, Engine
from feint.core.errors import InputError
from feint.core.io.images import on_grid
from feint.core.randomness import Dice, seeded
from feint.core.task import Outcome, Record, Shard, ShardEvaluation
from feint.core.threats.base import Threat
from feint.core.vision.label_maps import CATEGORIES
from feint.flow.attacks.base import FlowAttack, LeftOut, on_pair
from feint.flow.attacks.plain import EndPointError
from feint.flow.charts.pictures import strip
from feint.flow.data.pairs import Pair
from feint.flow.data.regions import check_available
from feint.flow.fields import length
from feint.flow.metrics.detectors import detector_scores
from feint.flow.metrics.measures import accuracy, collision_errors
from feint.flow.models.base import FAITHFUL

CLEAR_OF_ROUNDING = 30  # a smaller multiple of bfloat16's error may be all that the search could see
NO_GRADIENT = "the attack got no usable gradient on them"


@dataclass
class Attacked:
    frames: Tensor
    """Both frames, changed or not."""
    target: Tensor
    spent: Record
    """What the attack used of its budget and steps."""
    notes: list[str]


def tune(engine: Engine, pair: Pair) -> None:
    """Tune the engine, unless it is tuned already, on as small a crop as the model allows."""
    if engine.plan is not None:
        return
    sample = pair.frames
    for axis, side in zip((3, 4), engine.model.trial_size, strict=True):  # type: ignore[arg-type]
        if side is not None and side < sample.shape[axis] and engine.model.size is None:
            sample = sample.narrow(axis, (sample.shape[axis] - side) // 2, side)
    if (
        sample.std(dim=(3, 4)).min() < 0.01
    ):  # a blank frame, as in a fade, would pass for a zero_gradient model
        sample = Dice.of(0, ["texture"], sample.device).uniform(*sample.shape[1:])
    far = sample.new_full((1, 2, *sample.shape[3:]), 1000)
    on_pair(engine, sample, FAITHFUL).tune(sample.contiguous(), EndPointError(far, far[:, 0] > 0))


class PairEvaluation(ShardEvaluation):
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        (self.position,) = shard.positions
        self.pair: Pair = shard.data.read(self.position, shard.device)
        if shard.quantize:
            self.pair.frames = on_grid(self.pair.frames)
        tune(shard.engine, self.pair)

    def attack(self, attack: FlowAttack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        for name in (attack.target, attack.perturb):
            check_available(name, self.shard.data)
        engine = self.shard.engine
        try:
            attacked, flows = self._attempt(attack, threat, engine)
            shift = self._shift(attacked, flows)
            if (
                engine.plan == "bf16"
                and attacked.spent["steps"]
                and shift < CLEAR_OF_ROUNDING * self._rounding
            ):
                again = self._attempt(attack, threat, engine.in_float32())
                attacked, flows = again if self._shift(*again) > shift else (attacked, flows)
                attacked.notes.append(
                    "Where the shift was near bfloat16's rounding, the attack also ran in float32."
                )
        except LeftOut as reason:
            return self._left_out(str(reason))
        with self.shard.aside():
            record = self._record(attacked, flows) | (
                self._detect(attacked, flows[0]) if attack.detect else {}
            )
            outcome = Outcome([record], attacked if keep_inputs else None, attacked.notes)
            if self.shard.illustrate:
                outcome.strips.append(
                    strip(self.pair, attacked.frames, attacked.target, self._references[0], flows[0])
                )
        return outcome

    def _attempt(self, attack: FlowAttack, threat: Threat, engine: Engine) -> tuple[Attacked, list[Tensor]]:
        problem = attack.problem(engine, self.pair, threat, self.shard.dice)
        problem.tick = self.shard.tick
        frames = problem.completed(attack.run(problem))
        if problem.zero_gradient:
            raise LeftOut(NO_GRADIENT)
        change = (frames - self.pair.frames)[:, : attack.frame_count]
        spent = {"mean_l1": mean_abs(change).item(), "linf": max_abs(change).item(), "steps": problem.steps}
        if threat.eps and problem.steps:
            spent["budget_used"] = threat.size(change).item() / threat.eps
        return Attacked(frames, problem.target, spent, problem.notes), self._flows(frames)

    def receive(self, outcome: Outcome) -> Outcome:
        if outcome.inputs is None:
            return self._left_out(outcome.records[0]["left_out"])
        return Outcome([self._record(outcome.inputs, self._flows(outcome.inputs.frames))])

    def save(self, outcome: Outcome, folder: Path) -> None:
        if outcome.inputs is not None:
            self.shard.data.save(self.position, replace(self.pair, frames=outcome.inputs.frames), folder)

    def _left_out(self, reason: str) -> Outcome:
        return Outcome([{"example": self.pair.id, "left_out": reason}])

    def _estimate(self, frames: Tensor, draw: int = 0, *, exact: bool = True) -> Tensor:
        """A random model makes the same draw on clean and changed frames, so chance is no shift."""
        view = on_pair(self.shard.engine, frames, None if exact else FAITHFUL)
        with seeded(self.shard.seed, self.pair.id, "verdict", draw):
            flow = view.exact(frames) if exact else view.fast(frames)
        if frames is self.pair.frames and exact and not flow.isfinite().all():
            raise InputError(f"the model's flow for the clean pair {self.pair.id} holds NaN or infinity")
        # Where an attack has made the flow NaN or infinite, it counts as pointing right out of the frame.
        return flow.where(flow.abs() < 1e9, max(self.pair.size))

    @cached_property
    def _references(self) -> list[Tensor]:
        """The clean flow of each draw, made when first needed: a pair without the target needs none."""
        with self.shard.aside():
            draws = FRESH_PASSES if self.shard.engine.random else 1
            return [self._estimate(self.pair.frames, draw) for draw in range(draws)]

    def _flows(self, frames: Tensor) -> list[Tensor]:
        references = self._references
        if torch.equal(frames, self.pair.frames):
            return references
        return [self._estimate(frames, draw) for draw in range(len(references))]

    @cached_property
    def _rounding(self) -> float:
        """By how many pixels the search's precision typically misses the clean flow."""
        with self.shard.aside():
            return length(self._estimate(self.pair.frames, exact=False) - self._references[0]).median().item()

    def _shift(self, attacked: Attacked, flows: list[Tensor]) -> float:
        return length(flows[0] - self._references[0])[attacked.target].mean().item()

    @cached_property
    def _clean_scores(self) -> dict[str, float]:
        return detector_scores(self.pair.frames, self._references[0], self._estimate)

    def _detect(self, attacked: Attacked, flow: Tensor) -> dict[str, float]:
        clean = self._clean_scores
        scores = (
            clean if flow is self._references[0] else detector_scores(attacked.frames, flow, self._estimate)
        )
        return scores | {f"clean_{name}": score for name, score in clean.items()}

    def _record(self, attacked: Attacked, flows: list[Tensor]) -> Record:
        draws = [self._compare(*each, attacked.target) for each in zip(flows, self._references, strict=True)]
        figures = {name: fmean(draw[name] for draw in draws) for name in draws[0]}
        return {"example": self.pair.id} | figures | attacked.spent

    def _compare(self, flow: Tensor, reference: Tensor, target: Tensor) -> dict[str, float]:
        shift = length(flow - reference)
        ttc_error, depth_error = collision_errors(flow, reference)
        means = {
            "target_shift": shift[target],
            "off_target_shift": shift[~target],
            "ttc_error": ttc_error[target],
            "off_target_ttc_error": ttc_error[~target],
            "depth_error": depth_error[target],
        }
        if self.pair.labels is not None:
            means |= {f"{name}_shift": shift[self.pair.showing(ids)] for name, ids in CATEGORIES.items()}
        figures = {name: values.mean().item() for name, values in means.items() if len(values)}
        if (truth := self.pair.truth) is not None:
            figures["epe"], figures["fl_all"] = accuracy(flow, truth)
            figures["clean_epe"], figures["clean_fl_all"] = accuracy(reference, truth)
            figures["valid_pixels"] = int(truth.isfinite().all(dim=1).sum())
        return figures
