"""The options that all flow attacks share."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.parts import Number, Registry
from feint.core.threats import Norm, Threat
from feint.flow.attacks.problem import FlowProblem, LeftOut, PairFlows, on_pair
from feint.flow.data.pairs import Pair
from feint.flow.data.regions import Masks, RegionName, region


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
    video: bool = False
    """Change each frame of a video once, for both pairs that it is in. --save-video sets it."""

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if self.target == "target":
            raise ValueError("target=target names nothing; give a category such as vehicle")
        if self.video and self.frames == "both":
            raise ValueError("in a video, each pair changes its first frame; leave out `frames`")
        return self

    @property
    def in_one_shard(self) -> bool:
        return self.video

    @property
    def frame_count(self) -> int:
        return (
            2
            if self.frames == "both" or (self.frames is None and self.target == "all" and not self.video)
            else 1
        )

    @property
    def scope(self) -> dict[str, str]:
        return {
            "target": self.target,
            "perturb": self.perturb,
            "frames": "all" if self.video else str(self.frame_count),
        }

    def restricted(self, threat: Threat) -> Threat:
        return replace(threat, cap=self.cap)

    def _masks(self) -> dict[str, Path]:
        named = {
            name: text
            for name in ("target", "perturb")
            if (text := getattr(self, name)) not in ("all", "target")
        }
        return {name: each.path for name, text in named.items() if isinstance(each := region(text), Masks)}

    def beside(self, folder: Path) -> Self:
        moved = {name: str(folder / path) for name, path in self._masks().items()}
        return self if folder == Path() else self.model_copy(update=moved)

    def files(self) -> list[Path]:
        paths = self._masks().values()
        return [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]

    def bounded(self, threat: Threat, clean: Tensor) -> Threat:
        """`threat`, which has its mask, with any cap that the attack sets for itself."""
        return threat

    def problem(self, flows: PairFlows, threat: Threat) -> FlowProblem:
        pair = flows.pair
        target = _select(self.target, pair)
        free = target if self.perturb == "target" else _select(self.perturb, pair)
        clean = pair.frames[:, : self.frame_count]
        if (inside := threat.fitted(free[:, None]).mask) is not None and not (
            free := free & inside[:, 0]
        ).any():
            raise LeftOut(f"they have no pixel of {self.perturb} inside the mask")
        threat = self.bounded(
            replace(self.restricted(threat), mask=None if free.all() else free[:, None, None]), clean
        )
        return FlowProblem(on_pair(flows.engine, pair.frames), clean, threat, flows.dice, pair, target, flows)


def _select(name: str, pair: Pair) -> Tensor:
    mask = pair.everywhere if name == "all" else region(name).select(pair)
    if not mask.any():
        raise LeftOut(f"they have no pixel of {name}")
    return mask


ATTACKS: Registry[FlowAttack] = Registry("attack", FlowAttack)
