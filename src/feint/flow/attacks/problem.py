"""What every flow attack is given."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from feint.core.attacks.objective import Objective, answered
from feint.core.attacks.problem import AttackLog, Problem
from feint.core.attacks.search import SearchResult
from feint.core.attacks.verdict import require_answers
from feint.core.engine import RANDOM_DRAWS, Engine
from feint.core.randomness import Dice
from feint.core.steps import Point, StepRule
from feint.core.threats.base import changed_pixels
from feint.core.threats.patch import Patch, PlacedPatch
from feint.core.vision.insets import Inset
from feint.flow.attacks.objectives import EndPointError
from feint.flow.data.pairs import Pair
from feint.flow.fields import length, mean_over
from feint.flow.models.base import FAITHFUL, Approximation


class LeftOut(Exception):
    """This pair cannot be attacked in this way. The message completes "pairs were left out: "."""


def estimate(network: Any, inputs: Tensor, frames: Tensor, how: Approximation | None = None) -> Tensor:
    """The flow for (B, 1 or 2, 3, H, W) inputs, taking a missing second frame from `frames`."""
    return network(inputs[:, 0], (inputs if inputs.shape[1] == 2 else frames)[:, 1], how)


def on_pair(engine: Engine, frames: Tensor, how: Approximation = FAITHFUL) -> Engine:
    return engine.calling(partial(estimate, frames=frames), partial(estimate, frames=frames, how=how))


@dataclass
class FlowProblem(Problem):
    """One pair to attack. `clean` holds the frames that may change, (1, 1 or 2, 3, H, W)."""

    pair: Pair
    target: Tensor
    """The pixels whose flow is to move, (1, H, W)."""
    flows: "PairFlows"
    tick: Callable[[float], None] = lambda share: None

    def objective(self) -> EndPointError:
        return EndPointError(self.reference(), self.target)

    def shared_objective(self, inputs: Tensor, copies: int) -> EndPointError:
        return EndPointError(self.reference(), self.target & ~self.covered(inputs))

    def covered(self, inputs: Tensor) -> Tensor:
        """The pixels under a patch, (1, H, W). They are not scored: a patch that stands still has no flow."""
        return changed_pixels(inputs - self.clean)[:, 0, 0] & isinstance(self.threat, Patch)

    def placed(self, threat: PlacedPatch) -> Self:
        assert threat.mask is not None
        return self.but(threat=threat, target=self.target & ~threat.mask[:, 0, 0])

    def restored(self, output: Tensor, inset: Inset) -> Tensor:
        return inset.sampled(output, back=True) / inset.scale

    def approximated(self, how: Approximation) -> Self:
        return self.but(engine=on_pair(self.engine, self.pair.frames, how))

    def reference(self) -> Tensor:
        """The clean flow as the search sees it, so that its own rounding does not count as a shift."""
        draws = RANDOM_DRAWS if self.engine.random else 1
        return torch.stack([self.engine.fast(self.flows.pair.frames) for _ in range(draws)]).mean(dim=0)

    def search(self, objective: Objective, rule: StepRule, **options: Any) -> SearchResult:
        """The gradient loop, by default for its last point. `planned` counts all of an attack's steps."""
        counted = _Counted(rule, self.log, self.tick, options.pop("planned", options["steps"]))
        options = {"keep": "last", "judge_last": False, "stop_early": False, **options}
        return super().search(objective, counted, **options)

    def completed(self, changed: Tensor) -> Tensor:
        """The changed frames with the one that stays, (1, 2, 3, H, W)."""
        return torch.cat([changed, self.pair.frames[:, changed.shape[1] :]], dim=1)

    def passes(self, inputs: Tensor) -> list[Tensor]:
        return self.flows.of(self.completed(inputs))

    def damage(self, inputs: Tensor) -> Tensor:
        return mean_over(
            length(self.passes(inputs)[0] - self.flows.clean[0]), self.target & ~self.covered(inputs)
        )

    def rounding_error(self) -> Tensor:
        return self.flows.rounding_error


@dataclass
class PairFlows:
    """The unmodified model's flows on one pair, each computed once."""

    engine: Engine
    pair: Pair
    dice: Dice
    aside: Callable[[], AbstractContextManager[None]] = nullcontext
    recent: list[tuple[Tensor, list[Tensor]]] = field(default_factory=list)

    def passes(self, frames: Tensor) -> list[Tensor]:
        """A random model makes the same draws on clean and changed frames, so chance is no shift."""
        return on_pair(self.engine, frames).passes(frames, self.dice.seeds.tolist())

    @cached_property
    def clean(self) -> list[Tensor]:
        with self.aside():
            flows = self.passes(self.pair.frames)
        require_answers(torch.stack([answered(flow) for flow in flows], dim=1), [self.pair.id])
        return flows

    @cached_property
    def rounding_error(self) -> Tensor:
        """By how many pixels the search's precision typically misses the clean flow."""
        exact = self.clean[0]
        with self.aside():
            return length(on_pair(self.engine, self.pair.frames).fast(self.pair.frames) - exact).median()

    def of(self, frames: Tensor) -> list[Tensor]:
        for known, flows in [(self.pair.frames, self.clean), *self.recent]:
            if torch.equal(known, frames):
                return flows
        self.recent.append((frames, self.passes(frames)))
        return self.recent[-1][1]


@dataclass
class _Counted(StepRule):
    rule: StepRule
    log: AttackLog
    tick: Callable[[float], None]
    planned: int

    def move(self, at: Point) -> Tensor:
        self.log.steps += 1
        self.tick(min(self.log.steps / self.planned, 1))
        return self.rule.move(at)

    def spent(self) -> Tensor | None:
        return self.rule.spent()
