"""Attacking one pair and judging the result on the unmodified model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from feint.core.batches import max_abs, mean_abs
from feint.core.dice import Dice, seeded
from feint.core.engine import Engine
from feint.core.errors import InputError
from feint.core.images import on_grid
from feint.core.task import Cohort, Outcome, Record, Trial
from feint.core.threat import Threat
from feint.flow.attacks.base import FlowAttack, LeftOut, on_pair
from feint.flow.attacks.plain import EndPointError
from feint.flow.data import Pair
from feint.flow.detectors import detector_scores
from feint.flow.fields import length
from feint.flow.labels import CATEGORIES
from feint.flow.measures import accuracy, collision_errors
from feint.flow.pictures import strip
from feint.flow.regions import check_available

RANDOM_PASSES = 20
NO_GRADIENT = "the attack got no usable gradient on them"


@dataclass
class Attacked:
    frames: Tensor
    """Both frames, changed or not."""
    target: Tensor
    detect: bool
    spent: Record
    """What the attack used of its budget and steps."""


def tune(engine: Engine, pair: Pair) -> None:
    """Tune the engine, unless it is tuned already, on as small a crop as the model allows."""
    if engine.plan is not None:
        return
    sample = pair.frames
    for axis, side in zip((3, 4), engine.model.trial_size, strict=True):  # type: ignore[arg-type]
        if side is not None and side < sample.shape[axis] and engine.model.size is None:
            sample = sample.narrow(axis, (sample.shape[axis] - side) // 2, side)
    if sample.std(dim=(3, 4)).min() < 0.01:  # a blank frame, as in a fade, would pass for a blind model
        sample = Dice.of(0, ["texture"], sample.device).uniform(*sample.shape[1:])
    far = sample.new_full((1, 2, *sample.shape[3:]), 1000)
    on_pair(engine, sample).tune(sample.contiguous(), EndPointError(far, far[:, 0] > 0))


class FlowTrial(Trial):
    def __init__(self, cohort: Cohort) -> None:
        self.cohort = cohort
        (self.position,) = cohort.positions
        self.pair: Pair = cohort.data.read(self.position, cohort.device)
        if cohort.quantize:
            self.pair.frames = on_grid(self.pair.frames)
        tune(cohort.engine, self.pair)

    def attack(self, attack: FlowAttack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        for name in (attack.target, attack.perturb):
            check_available(name, self.cohort.data)
        try:
            problem = attack.problem(self.cohort.engine, self.pair, threat, self.cohort.dice)
            problem.tick = self.cohort.tick
            clean, threat = problem.clean, problem.threat
            changed = attack.run(problem).detach()
        except LeftOut as reason:
            return self._left_out(str(reason))
        if problem.blind:
            return self._left_out(NO_GRADIENT)
        if changed.shape != clean.shape or not changed.isfinite().all():
            raise InputError(
                f"the attack '{attack.name}' must return finite frames shaped {tuple(clean.shape)}"
            )
        if not threat.permits(clean, changed):
            changed = threat.project(clean, changed)
        spent = {
            "mean_l1": mean_abs(changed - clean).item(),
            "linf": max_abs(changed - clean).item(),
            "steps": problem.steps,
        }
        if threat.eps and problem.steps:
            spent["budget_used"] = threat.size(changed - clean).item() / threat.eps
        frames = torch.cat([changed, self.pair.frames[:, changed.shape[1] :]], dim=1)
        outcome = self._judge(Attacked(frames, problem.target, attack.detect, spent), self.cohort.illustrate)
        outcome.warnings += problem.notes
        return outcome if keep_inputs else replace(outcome, inputs=None)

    def receive(self, outcome: Outcome) -> Outcome:
        if outcome.inputs is None:
            return self._left_out(outcome.records[0]["left_out"])
        return self._judge(replace(outcome.inputs, detect=False), illustrate=False)

    def save(self, outcome: Outcome, folder: Path) -> None:
        if outcome.inputs is not None:
            self.cohort.data.save(self.position, replace(self.pair, frames=outcome.inputs.frames), folder)

    def _left_out(self, reason: str) -> Outcome:
        return Outcome([{"example": self.pair.id, "left_out": reason}])

    def _estimator(self, draw: int) -> Callable[[Tensor], Tensor]:
        """The unmodified model. A random one makes the same draw on clean and changed frames."""

        def estimate(frames: Tensor) -> Tensor:
            with seeded(self.cohort.seed, self.pair.id, "verdict", draw):
                return on_pair(self.cohort.engine, frames).exact(frames)

        return estimate

    def _flows(self, frames: Tensor) -> list[Tensor]:
        return [
            self._estimator(draw)(frames) for draw in range(RANDOM_PASSES if self.cohort.engine.random else 1)
        ]

    @cached_property
    def _clean_flows(self) -> list[Tensor]:
        """Made when first needed, since a pair without the target needs none."""
        flows = self._flows(self.pair.frames)
        if not all(flow.isfinite().all() for flow in flows):
            raise InputError(f"the model's flow for the clean pair {self.pair.id} holds NaN or infinity")
        return flows

    @cached_property
    def _clean_scores(self) -> dict[str, float]:
        return detector_scores(self.pair.frames, self._clean_flows[0], self._estimator(0))

    def _judge(self, attacked: Attacked, illustrate: bool) -> Outcome:
        unchanged = torch.equal(attacked.frames, self.pair.frames)
        with self.cohort.aside():
            references = self._clean_flows
        flows = references if unchanged else self._flows(attacked.frames)
        with self.cohort.aside():
            flows = [self._finite(flow) for flow in flows]
            draws = [self._compare(*each, attacked.target) for each in zip(flows, references, strict=True)]
            figures = {name: fmean(draw[name] for draw in draws) for name in draws[0]}
            if attacked.detect:
                scores = self._clean_scores
                if not unchanged:
                    scores = detector_scores(
                        attacked.frames, flows[0], lambda f: self._finite(self._estimator(0)(f))
                    )
                figures |= scores | {f"clean_{name}": score for name, score in self._clean_scores.items()}
            shown = illustrate and strip(self.pair, attacked.frames, attacked.target, references[0], flows[0])
        return Outcome(
            [{"example": self.pair.id} | figures | attacked.spent], attacked, strips=[shown] if shown else []
        )

    def _finite(self, flow: Tensor) -> Tensor:
        """A flow that an attack has made NaN or infinite counts as pointing right out of the frame."""
        return flow.where(flow.abs() < 1e9, max(self.pair.size))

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
