"""What a kind of model supplies so that runs, transfer, resuming and reports are written once."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.engine import Engine
from feint.core.engine.admission import Sample
from feint.core.engine.devices import device_of
from feint.core.ensembles import mean_output
from feint.core.errors import InputError
from feint.core.figures import Figure, Strip
from feint.core.grouping import grouped
from feint.core.keys import PartKey
from feint.core.parts import Part, Registry
from feint.core.randomness import Dice, derive_seed
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate, weighted_mean
from feint.core.summary import Access, ClassResult, Metric, Result
from feint.core.threats import THREATS, Linf, Norm, Threat
from feint.core.threats.patch import Patch

PATCH_SHARE = 0.02
Record = dict[str, Any]
"""One example under one attack, as finite JSON. Scalars become CSV columns.

``example`` holds its id. ``unknown`` says why nothing can be said of it, and its figures are then those of a
complete failure. ``left_out`` says why the attack does not apply to it, and it then has no figures.
``other_input`` marks a transferred example whose clean input was not this model's own.
"""
AttackedInputs = tuple[Tensor, Sequence[str | None], Access | None, list[str]]
"""The inputs, why each is unknown if it is, what the attack used, and its notes."""
Reweighted = tuple[np.ndarray, dict[str, np.ndarray]]


class Defence(Part):
    """A change to every input before the model sees it. Subclasses write `transform`."""

    differentiable: ClassVar[bool] = False
    votes: ClassVar[bool] = False
    """Whether the defended model answers by a vote over draws, where a random one is scored by their mean."""

    def transform(self, images: Tensor) -> Tensor:
        """(B, C, H, W) in [0, 1], to the same shape and range. May draw from torch's global generator."""
        raise NotImplementedError

    def stand_in(self, images: Tensor) -> Tensor:
        """A smooth approximation of `transform`; its gradient serves unless `differentiable` (BPDA)."""
        return images

    def __call__(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            if self.differentiable or not images.requires_grad:
                return self.transform(images)
            smooth = self.stand_in(images)
            return self.transform(images.detach()) + (smooth - smooth.detach())


class Certifier(Attack):
    """A method of proof. It is planned, stored and costed as an attack is, and runs after the attacks."""

    access = "none"
    shard_size: ClassVar[int | None] = None
    """Set where one example can take minutes, so that the work is stored often and spreads over workers."""

    @property
    def defence(self) -> Defence | None:
        """What the model must be put behind, for the proof and the attacks alike."""
        return None

    @property
    def key(self) -> PartKey:
        return super().key.model_copy(update={"name": f"certify {self.name}"})

    @property
    def label(self) -> str:
        return f"certify {super().label}"


class Data(ABC):
    """A data set as a list of examples (images, sequences or pairs), each read when it is needed."""

    ids: Sequence[str]
    """Unique, and the same wherever the data is stored."""
    notes: Sequence[str] = ()
    """What a reader of the results must know, such as that there is no ground truth."""
    labelled: bool = True
    """False where the model's own clean output stands in for the ground truth."""
    split: str | None = None
    """The part that was read, where the data set has several."""

    is_video: bool = False
    """Whether its examples are sequences, or follow each other as the frames of one."""
    holds_file: bool = False
    """Whether it keeps a file open between reads, whose position forked processes would share."""

    @abstractmethod
    def digest(self, positions: Sequence[int]) -> str:
        """A fingerprint of some examples and their ground truth, by which resuming notices a change."""

    def digests(self, positions: Sequence[int]) -> list[str]:
        """A fingerprint of each example, by which training's examples are recognised later."""
        return [self.digest([position]) for position in positions]

    def fingerprints(self, positions: Sequence[int]) -> tuple[str, list[str]]:
        """`digest` and `digests`, from one reading where that can be done."""
        each = self.digests(positions)
        return each[0] if len(each) == 1 else self.digest(positions), each

    def prefetch(self, positions: Sequence[int]) -> None:  # noqa: B027
        """Start to decode examples that are about to be read, while a GPU works on those before them."""

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        """For each example, a fingerprint of every image or frame in it, whatever its ground truth.

        Examples that share one are never on both sides of a training split.
        """
        return [[digest] for digest in self.digests(positions)]

    def finish_saving(self, folder: Path) -> None:  # noqa: B027
        """Complete a folder that `ShardEvaluation.save` has filled, if the layout needs an index."""


@dataclass
class Outcome:
    """What an attack did to a shard."""

    records: list[Record]
    """One per example, in the shard's order. An example that could not be scored still has one."""
    inputs: Any = None
    """The attacked inputs, in whatever form the task's `receive` and `save` want. Never stored."""
    warnings: list[str] = field(default_factory=list)
    strips: list[Strip] = field(default_factory=list)
    drawable: list[tuple[float, Callable[[], Strip]]] = field(default_factory=list)
    """Examples with their ranks, of which only the weakest so far are drawn."""
    inconclusive: str | None = None
    access: Access | None = None
    """What the attack had to use in place of the access that it declares."""


class VideoFrame(NamedTuple):
    video: str
    number: int
    pixels: Tensor | None
    """(C, H, W), as it was judged. None where the attack changed something other than the frame."""
    drawn: Image.Image
    """With the model's answer on it."""


@dataclass
class Shard:
    """Some examples and the model that meets them: the unit of work that is stored and handed out."""

    model: nn.Module
    """With its defence, frozen, in eval mode and on `device`."""
    engine: Engine
    """Runs `model`. It lasts across shards, so the model is admitted once."""
    device: torch.device
    data: Any
    positions: Sequence[int]
    seed: int
    quantize: bool
    illustrate: bool
    """Whether outcomes should carry pictures. True for the first few shards."""
    tick: Callable[[float], None] = lambda share: None
    """Tells the progress bar what share of the current attack is done."""
    aside: Callable[[], AbstractContextManager[None]] = nullcontext
    """Encloses work that is no part of an attack's cost, such as further measures and pictures."""

    stored: bool = False
    """Whether its records are kept, and so worth a pass for what no figure needs."""

    @property
    def ids(self) -> list[str]:
        return [self.data.ids[position] for position in self.positions]

    def one_by_one(self) -> Iterator["Shard"]:
        """Each example alone, with a seed of its own, since training may repeat one in a batch."""
        for row, position in enumerate(self.positions):
            yield replace(self, positions=[position], seed=derive_seed(self.seed, row))

    @property
    def dice(self) -> Dice:
        return Dice.of(self.seed, self.ids, self.device)


class ShardEvaluation(ABC):
    """A shard's clean pass, made on construction and shared by every attack on it."""

    @abstractmethod
    def __init__(self, shard: Shard) -> None: ...

    @abstractmethod
    def attack(self, attack: Any, threat: Threat, *, keep_inputs: bool) -> Outcome:
        """Attack, then judge with the unmodified model. Earlier calls must not change the records.

        ``Inconclusive`` may be raised. `keep_inputs` says that `receive` or `save` will follow.
        """

    def prove(self, certifier: Any, threat: Threat, broken: Container[str]) -> Outcome:
        """For a task with `certifiers`. Each record has `proved`. The `broken` ids need no effort."""
        raise NotImplementedError

    @abstractmethod
    def receive(self, outcome: Outcome) -> Outcome:
        """Judge this model on inputs that were attacked on another one."""

    @abstractmethod
    def save(self, outcome: Outcome, folder: Path) -> None:
        """Add the attacked inputs to `folder`, losslessly and as a data set that can be read again."""

    @abstractmethod
    def inputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        """The attacked inputs exactly as they were judged, each by its example's id or ``id/frame``."""

    def frames(self, outcome: Outcome) -> Iterator[VideoFrame]:
        """The same as frames of a video."""
        raise NotImplementedError

    def export(self, outcome: Outcome, folder: Path) -> None:  # noqa: B027
        """Write those outputs that are too large for a record."""


@dataclass
class Finished:
    """A result with what is behind it. `records` reads from the store each time it is called."""

    result: Result
    records: Callable[[], list[Record]]
    strips: list[Strip]


class Task(ABC):
    name: ClassVar[str]
    unit: ClassVar[str]
    """What its examples are called, in the plural."""
    models: ClassVar[Mapping[str, str]]
    """Built-in names and prefixes such as ``timm:``, each with a line of description."""
    attacks: ClassVar[Registry[Any]]
    """Holds ``auto`` and ``none`` among others."""
    certifiers: ClassVar[Registry[Any] | None] = None
    defences: ClassVar[Sequence[type[Defence]]] = ()
    """Defences that only this task has."""
    metrics: ClassVar[Mapping[str, Metric]]
    default_eps: ClassVar[Mapping[Norm, float]]
    has_positions: ClassVar[bool] = True
    """Whether its ground truth says where things are."""
    has_state: ClassVar[bool] = False
    """Whether a model's output depends on its earlier ones, so that several cannot be merged."""
    nested_budgets: ClassVar[bool] = False
    """Whether each result, and not only the worst case, counts what its attack found at smaller budgets."""
    counts_steps: ClassVar[bool] = False
    """Whether its attacks tell the progress bar how far they are."""
    result_files: ClassVar[Literal["never", "when saving", "always"]] = "never"
    evaluator: ClassVar[type[ShardEvaluation]]
    one_gradient: ClassVar[str] = "fgsm"
    """The attack by which `feint check` finds whether gradients work, and what one costs."""
    transfer_metric: ClassVar[str | None] = None
    """The headline of a transfer result, if it is not the usual one."""

    @abstractmethod
    def claims_model(self, model: object) -> bool:
        """Whether a user's object or file, or a library's name, is recognisably a model of this task."""

    @abstractmethod
    def claims_data(self, spec: DataSpec) -> bool:
        """Whether the layout is recognisably this task's. Must be quick."""

    @abstractmethod
    def load_model(self, spec: ModelSpec) -> nn.Module:
        """The task's wrapper for ``spec.model``: one of `models`, a ``.onnx`` path or a user's object.

        A user's object arrives with ``spec.weights`` loaded already.
        """

    def load_model_for(self, spec: ModelSpec, data: DataSpec | None) -> nn.Module:
        """The same, for a task with models that take something from the data, such as its class names."""
        return self.load_model(spec)

    @abstractmethod
    def open_data(self, spec: DataSpec, model: Any, *, training: bool = False) -> Data:
        """List the examples of the test split or, for `training`, of the training split."""

    @abstractmethod
    def describe(self, model: Any, data: Any) -> dict[str, str]:
        """How the model and the data were understood, such as the input's size. Runs no model."""

    @abstractmethod
    def label_and_answer(self, data: Any, record: Record) -> tuple[str, str]:
        """An example's ground truth and the model's clean answer, in words."""

    def excerpt(self, model: Any, data: Any) -> tuple[Data, float]:
        """The same examples, cut down if they are large, and how many times as large they really are."""
        return data, 1

    @abstractmethod
    def defend(self, model: Any, defence: Defence) -> nn.Module:
        """A model that shares `model`'s weights and sees its inputs through `defence`."""

    def threats(
        self, attack: Attack, norm: Norm | None, budgets: Sequence[float], quantize: bool = False
    ) -> list[Threat]:
        """What an attack may do, given the run's norm and budgets; either may be unstated."""
        if attack.name == "none":
            return [THREATS[norm or Linf.norm](0.0, quantize)]
        if attack.eps is not None:
            budgets = [attack.eps]
        elif budgets and attack.norm and attack.norm != (norm or Linf.norm):
            raise InputError(f"attack '{attack.name}' has its own norm, so it needs its own eps as well")
        own, budgets = attack.norms[0], budgets or list(filter(None, [attack.default_eps]))
        # A number given without a norm is a pixel value, which not every norm's budget is.
        usual = Linf.norm if budgets and attack.eps is None and THREATS[own].largest > 1 else own
        norm = attack.norm or norm or usual
        if norm not in attack.all_norms():
            raise InputError(
                f"attack '{attack.name}' works in {' or '.join(attack.all_norms())}, not {norm}; "
                f"use --norm {own}, or give it its own budget, as in "
                f"{attack.name}:norm={own},eps={self.default_eps.get(own, 0.5):.3g}"
            )
        defaults = {Patch.norm: PATCH_SHARE, **self.default_eps}
        if not budgets and norm not in defaults:
            raise InputError(f"there is no default budget in {norm}; give --eps")
        asked = [THREATS[norm](float(eps), quantize) for eps in budgets or [defaults[norm]]]
        if any(threat.eps and not threat.searched().eps for threat in asked):
            raise InputError(
                "a budget under 1/255 allows no change on the 8-bit grid; raise it, or do not quantize"
            )
        return [attack.restricted(threat.searched()) for threat in asked]

    def require(self, attack: Any, threat: Threat, model: Any, data: Any) -> None:  # noqa: B027
        """Refuse, before any work is done, an attack that cannot run on this model and data."""

    def shard_size(self, data: Any, device: torch.device) -> int:
        return 1

    @abstractmethod
    def sample(self, model: Any, data: Any, device: torch.device) -> Sample:
        """The data's first inputs, on which the model is admitted and later recognised."""

    def admit(self, engine: Engine, data: Any, device: torch.device) -> None:
        """Once, and on the same sample whichever shard comes first."""
        if engine.plan is None:
            engine.admit(self.sample(engine.model, data, device))

    def evaluation(self, shard: Shard) -> ShardEvaluation:
        self.admit(shard.engine, shard.data, shard.device)
        return self.evaluator(shard)

    def problems(self, shard: Shard, attack: Any, threat: Threat) -> Iterator[Problem]:
        """The shard's examples, on which a patch or a universal change is trained."""
        raise NotImplementedError

    def whole_input(self, model: Any, data: Any) -> Tensor:
        """The data's first image or frame, as an attack meets it."""
        return self.sample(model, data, device_of(model)).inputs

    def merged(self, outputs: list[Any]) -> Any:
        """The outputs of several models as that of one."""
        return mean_output(outputs)

    @abstractmethod
    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        """The metrics that these records define, headline first; empty if they define none."""

    @abstractmethod
    def score(self, record: Record) -> float | None:
        """One example's share in the headline, in the headline's direction. Ranks attacks and models."""

    def class_kind(self, records: Sequence[Record]) -> str:
        """What `classes_of` gives."""
        return "class"

    def classes_of(self, record: Record) -> Iterable[str]:
        """The classes that an example shows."""
        return [record["example"]]

    def reweighted(self, records: Sequence[Record], weights: np.ndarray) -> Reweighted:
        """The headline, overall and by class, with the examples counted by (draws, n) `weights`."""
        scores = np.array([self.score(record) for record in records], dtype=float)
        shown = ((name, row) for row, record in enumerate(records) for name in self.classes_of(record))
        members = {
            name: [row for _, row in own] for name, own in grouped(shown, lambda pair: pair[0]).items()
        }
        return weighted_mean(weights, scores), {
            name: weighted_mean(weights[:, rows], scores[rows]) for name, rows in members.items()
        }

    def by_class(self, records: Sequence[Record], *, attacked: bool) -> list[ClassResult]:
        scored = [record for record in records if self.score(record) is not None]
        counts, once = Counter(name for r in scored for name in self.classes_of(r)), np.ones((1, len(scored)))
        after = self.reweighted(scored, once)[1] if scored else {}
        before = {} if attacked else after
        if attacked and scored and next(iter(self.metrics.values())).clean:
            before = self.reweighted(list(map(self.unattacked, scored)), once)[1]

        def figure(values: Mapping[str, np.ndarray], name: str) -> Estimate | None:
            known = name in values and np.isfinite(values[name][0])
            return Estimate(value=values[name][0], n=counts[name]) if known else None

        return [
            ClassResult(
                name=name,
                n=counts[name],
                clean=figure(before, name),
                attacked=figure(after if attacked else {}, name),
            )
            for name in after
            if figure(after, name)
        ]

    def unattacked(self, record: Record) -> Record:
        """The record had the attacker left the input alone, if an attack can score better than that."""
        return record

    def caveats(self, records: Sequence[Record]) -> list[str]:
        """Warnings that follow from all of a result's records, such as how many were left out."""
        return []

    @abstractmethod
    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        """Figures for the results of one model, data set and defence.

        The report adds the tables, the headline against budget and the transfer matrix.
        """

    def overview(self, finished: Sequence[Finished]) -> list[Figure]:
        """Figures for all models on one data set, transfer results among them."""
        return []

    def for_video(self, attack: Attack) -> Attack:
        """The variant whose changes make up one video."""
        return attack

    def given(self, inputs: Any, truth: Any) -> tuple[Any, Tensor]:
        """For `feint.attack`: its arguments as a data set, and the inputs that the result must be like.

        A task that gives no data set has `attack_batch`.
        """
        raise NotImplementedError

    @staticmethod
    def attack_batch(
        shard: Shard, attack: Any, threat: Threat, mask: Any, images: Tensor, labels: Any, targets: Any
    ) -> AttackedInputs:
        raise NotImplementedError

    def export(self, records: Sequence[Record], folder: Path) -> None:  # noqa: B027
        """Write a result in the formats that other tools read."""
