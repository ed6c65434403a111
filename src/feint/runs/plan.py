"""A study spelled out as jobs, one for each result."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import xxhash

from feint.core.errors import InputError, unknown
from feint.core.io.files import safe_name
from feint.core.parts import Choice
from feint.core.summary import show_budget
from feint.core.task import Attack, Defence, Task
from feint.core.threats.base import Threat
from feint.runs.study import Study
from feint.tasks import defences_of

MAX_JOBS = 10_000


@dataclass(frozen=True)
class Victim:
    """A model, by its label, with its defence."""

    model: str
    defence: Defence | None = None

    @property
    def label(self) -> str:
        return f"{self.model} + {self.defence.label}" if self.defence else self.model


@dataclass(frozen=True)
class Job:
    study: int
    """Its position among the studies that share a run."""
    role: Literal["direct", "transfer", "unaware", "undefended"]
    victim: Victim
    source: Victim
    """What the attack is run on."""
    data: str
    attack: Attack
    attack_label: str
    """As the user typed it; `attack` may be its variant for transfer."""
    threat: Threat
    limit: int | None

    @cached_property
    def description(self) -> str:
        budget = f" at {show_budget(self.threat.norm, self.threat.eps)}" if self.attack.name != "none" else ""
        origin = f" from {self.source.label}" if self.source != self.victim else ""
        return f"{self.attack.label}{budget}{origin} on {self.victim.label}, {self.data}"

    @cached_property
    def key(self) -> str:
        options = [
            part and part.model_dump_json(exclude_defaults=True, exclude={"eps", "norm"})
            for part in (self.attack, self.victim.defence)
        ]
        return xxhash.xxh3_64_hexdigest(repr((self.description, self.threat.eps, options)).encode())

    @property
    def folder_name(self) -> str:
        words = f"{self.victim.label} {self.attack_label} {self.threat.eps:.3g}"
        return safe_name(
            f"{''.join(c if c.isalnum() or c in '._' else '-' for c in words)[-80:]}-{self.key[:6]}"
        )


def sweep(choices: Sequence[Choice]) -> Iterator[Choice]:
    """A table whose values are lists stands for every combination of them."""
    for choice in choices:
        if isinstance(choice, dict):
            for values in itertools.product(*map(_values, choice.values())):
                yield dict(zip(choice, values, strict=True))
        else:
            yield choice


def _values(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def check_size(study: Study) -> None:
    """Refuse an oversized or ambiguous study before anything is expanded or loaded."""

    def count(choices: Sequence[Choice]) -> int:
        return sum(
            math.prod(len(_values(v)) for v in c.values()) if isinstance(c, dict) else 1 for c in choices
        )

    sources = len(study.transfer) if isinstance(study.transfer, list) else len(study.models) * study.transfer
    sizes = (
        len(study.models),
        len(study.data),
        count(study.attacks),
        count(study.defences),
        len(study.eps),
        sources,
    )
    if (total := math.prod(max(size, 1) for size in sizes)) > MAX_JOBS:
        raise InputError(
            f"the study has {total:,} jobs, over the limit of {MAX_JOBS:,}; split it into several"
        )
    for kind, specs in (("models", study.models), ("data sets", study.data)):
        label, times = Counter(spec.label for spec in specs).most_common(1)[0]
        if times > 1:
            raise InputError(f"{times} {kind} are called '{label}'; give each a `name`")
    labels = [model.label for model in study.models]
    for name in study.transfer if isinstance(study.transfer, list) else ():
        if name not in labels:
            raise unknown("source for transfer", name, labels)


def _located(choice: Choice, study: Study) -> Choice:
    return (
        choice | {"name": study.locate_code(choice.get("name"))}
        if isinstance(choice, dict)
        else study.locate_code(choice)
    )


def attacks_of(study: Study, task: Task) -> list[tuple[Attack, Threat]]:
    attacks = [
        task.attacks.create(_located(choice, study)).beside(study.folder) for choice in sweep(study.attacks)
    ]
    return [
        (attack, threat)
        for attack in attacks
        for threat in task.threats(attack, study.norm, study.eps, study.on_grid)
    ]


def list_jobs(index: int, study: Study, task: Task) -> list[Job]:
    attacks = attacks_of(study, task)
    defences = [
        None if str(choice).lower() == "none" else defences_of(task).create(_located(choice, study))
        for choice in sweep(study.defences or ["none"])
    ]
    models = [model.label for model in study.models]
    sources = study.transfer if isinstance(study.transfer, list) else models * study.transfer
    attack_limit = min(filter(None, (study.limit, study.attack_limit)), default=None)
    transfer_limit = min(filter(None, (attack_limit, study.transfer_limit)), default=None)

    jobs = []
    for model, data, defence, (attack, threat) in itertools.product(models, study.data, defences, attacks):
        victim, bare, clean = Victim(model, defence), Victim(model), attack.name == "none"
        limit = study.limit if clean else attack_limit
        travelling = attack if clean else attack.for_transfer()
        planned: list[tuple[Any, ...]] = [
            ("direct", victim, victim, travelling if sources else attack, limit)
        ]
        if defence and None not in defences:
            planned.append(("undefended", bare, bare, travelling, limit))
        if defence and not clean:
            planned.append(("unaware", victim, bare, travelling, limit))
        if not clean:
            planned += [
                ("transfer", victim, Victim(other), travelling, transfer_limit)
                for other in sources
                if other != model
            ]
        jobs += [
            Job(index, role, to, on, data.label, run, attack.label, threat, n)
            for role, to, on, run, n in planned
        ]
    unique = {job.key: job for job in jobs}
    return sorted(unique.values(), key=lambda job: job.role == "transfer")
