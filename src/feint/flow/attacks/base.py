"""What every flow attack is given, and the options that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from feint.core.attacks.bpda import straight_through
from feint.core.attacks.objective import Objective
from feint.core.attacks.search import SearchResult, search
from feint.core.engine import RANDOM_DRAWS, Engine
from feint.core.errors import InputError
from feint.core.parts import Number, Registry
from feint.core.randomness import Dice
from feint.core.steps import Point, StepRule
from feint.core.task import Attack
from feint.core.threats.base import Norm, Threat
from feint.flow.data.pairs import Pair
from feint.flow.data.regions import Masks, RegionName, region
from feint.flow.models.base import FAITHFUL, Approximation

NUDGE = 1e-6  # added to a difference of flows, which at the clean frames is zero and has no gradient


class LeftOut(Exception):
    """This pair cannot be attacked in this way. The message completes "pairs were left out: "."""


def on_pair(engine: Engine, frames: Tensor, how: Approximation | None) -> Engine:
    """A view that runs (B, 1 or 2, 3, H, W) inputs, taking a missing second frame from `frames`."""

    def call(network: Any, inputs: Tensor) -> Tensor:
        return network(inputs[:, 0], (inputs if inputs.shape[1] == 2 else frames)[:, 1], how)

    return engine.calling(call)


@dataclass
class Problem:
    """One pair to attack."""

    engine: Engine
    pair: Pair
    clean: Tensor
    """The frames that may change, (1, 1 or 2, 3, H, W)."""
    threat: Threat
    target: Tensor
    """The pixels whose flow is to move, (1, H, W)."""
    dice: Dice
    tick: Callable[[float], None] = lambda share: None
    rewired: bool = False
    """Whether searches lay a gradient through rounding, `no_grad` and NaNs in the model."""
    steps: int = 0
    """The gradient steps taken so far."""
    zero_gradient: bool = False
    """Whether none of them had a gradient."""
    notes: list[str] = field(default_factory=list)
    """What the attack found out and did about it, for the report."""

    @property
    def whole_step(self) -> float:
        """The size of one step along `Threat.direction` that spends the whole budget."""
        if self.threat.norm != "mean-l1" or self.threat.mask is None:
            return self.threat.eps
        return self.threat.eps / self.threat.mask.float().mean().item()

    def view(self, how: Approximation = FAITHFUL) -> Engine:
        """The engine, as a search runs it on this pair."""
        view = on_pair(self.engine, self.pair.frames, how)
        return view.searching_with(straight_through(view.in_float32().search_pass)) if self.rewired else view

    def reference(self, how: Approximation = FAITHFUL) -> Tensor:
        """The clean flow as the search sees it, so that its own rounding does not count as a shift."""
        draws = RANDOM_DRAWS if self.engine.random else 1
        return torch.stack([self.view(how).fast(self.clean) for _ in range(draws)]).mean(dim=0)

    def search(
        self,
        objective: Objective,
        rule: StepRule,
        *,
        steps: int,
        planned: int | None = None,
        how: Approximation = FAITHFUL,
        **options: Any,
    ) -> SearchResult:
        """`core.search.search`, by default for its last point. `planned` counts all of an attack's steps."""
        options = {"keep": "last", "judge_last": False, "stop_early": False, **options}
        counted, fresh = _Counted(rule, self, planned or steps), self.steps == 0
        found = search(self.view(how), self.clean, self.threat, objective, counted, steps=steps, **options)
        self.zero_gradient = (fresh or self.zero_gradient) and bool(found.zero_gradient)
        return found

    def completed(self, changed: Tensor) -> Tensor:
        """What an attack returned, held to the threat, with the frame that stays: (1, 2, 3, H, W)."""
        if changed.shape != self.clean.shape or not changed.isfinite().all():
            raise InputError(f"a flow attack must return finite frames shaped {tuple(self.clean.shape)}")
        changed = changed.detach()
        if not self.threat.permits(self.clean, changed):
            changed = self.threat.confine(self.clean, changed)
        changed = self.threat.snap(self.clean, changed)
        return torch.cat([changed, self.pair.frames[:, changed.shape[1] :]], dim=1)


@dataclass
class _Counted(StepRule):
    rule: StepRule
    problem: Problem
    planned: int

    def move(self, at: Point) -> Tensor:
        self.problem.steps += 1
        self.problem.tick(self.problem.steps / self.planned)
        return self.rule.move(at)

    def spent(self) -> Tensor | None:
        return self.rule.spent()


class FlowAttack(Attack):
    """Subclass this, give it options as fields, and write `run`."""

    norms: ClassVar[tuple[Norm, ...]] = ("linf", "l2", "mean-l1")

    target: RegionName = "all"
    """Whose flow to move: all, a category or class, an instance (car#2), a box (x,y,w,h) or a mask file."""
    perturb: RegionName = "all"
    """Which pixels may change: all, target, or anything that `target` can be."""
    frames: Literal["first", "both"] | None = None
    """Which frames may change; by default the first with a target, otherwise both."""
    cap: Number | None = Field(None, gt=0, le=1)
    """The most that any one value may change, whatever the norm."""
    detect: bool = True
    """Also give the three detectors' scores, which take two more passes."""

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.target == "target":
            raise ValueError("target=target names nothing; give a category such as vehicle")
        return self

    def run(self, problem: Problem) -> Tensor:
        """Changed frames, shaped like ``problem.clean``. They are projected and judged afterwards."""
        raise NotImplementedError

    @property
    def frame_count(self) -> int:
        return 2 if self.frames == "both" or (self.frames is None and self.target == "all") else 1

    @property
    def goal(self) -> str:
        """Empty for the whole flow under no further constraint."""
        stated = [
            f"{name}={value}" for name in ("target", "perturb") if (value := getattr(self, name)) != "all"
        ]
        if self.frame_count != (2 if self.target == "all" else 1):
            stated.append(f"frames={self.frames}")
        return ",".join(stated + ([f"cap={self.cap:.4g}"] if self.cap else []))

    def _masks(self) -> dict[str, Path]:
        named = {
            name: text
            for name in ("target", "perturb")
            if (text := getattr(self, name)) not in ("all", "target")
        }
        return {name: each.path for name, text in named.items() if isinstance(each := region(text), Masks)}

    def beside(self, folder: Path) -> Self:
        moved = {name: str(folder / path.expanduser()) for name, path in self._masks().items()}
        return self if folder == Path() else self.model_copy(update=moved)

    def files(self) -> list[Path]:
        paths = self._masks().values()
        return [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]

    def bounded(self, threat: Threat, clean: Tensor) -> Threat:
        """`threat`, which has its mask, with this attack's cap."""
        return replace(threat, cap=self.cap)

    def problem(self, engine: Engine, pair: Pair, threat: Threat, dice: Dice) -> Problem:
        target = _select(self.target, pair)
        free = target if self.perturb == "target" else _select(self.perturb, pair)
        clean = pair.frames[:, : self.frame_count]
        threat = replace(threat, mask=None if free.all() else free[:, None, None])
        return Problem(engine, pair, clean, self.bounded(threat, clean), target, dice)


def _select(name: str, pair: Pair) -> Tensor:
    mask = pair.everywhere if name == "all" else region(name).select(pair)
    if not mask.any():
        raise LeftOut(f"they have no pixel of {name}")
    return mask


ATTACKS: Registry[FlowAttack] = Registry("attack", FlowAttack)
