"""A study spelled out as jobs, one for each result."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import xxhash

from feint import corruptions
from feint.core.attacks.base import Attack
from feint.core.attacks.trained import Trained
from feint.core.errors import InputError, unknown
from feint.core.grouping import grouped
from feint.core.io.masks import read_mask
from feint.core.keys import PartKey
from feint.core.parts import Choice
from feint.core.summary import Role
from feint.core.task import Certifier, Defence, Task
from feint.core.threats import Linf, Threat
from feint.corruptions import Corruption
from feint.defences.modules import as_defence
from feint.runs.manifest import JobKey, JobSpec
from feint.runs.naming import Naming, given_labels, namesakes, plain_names, sweep
from feint.runs.saving import kinds_saved
from feint.runs.study import Study, as_list
from feint.tasks import defences_of

MAX_JOBS = 10_000


@dataclass(frozen=True)
class Victim:
    """A model, by its name in the study, with its defence."""

    model: str
    defence: Defence | None = None
    namesake: int = 0

    @property
    def key(self) -> tuple[str, PartKey | None]:
        return self.model, self.defence.key.model_copy(
            update={"namesake": self.namesake}
        ) if self.defence else None


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    victim: Victim
    source: Victim
    """What the attack is run on."""
    attack: Attack
    """The attack that the spec names, or its variant for transfer."""
    threat: Threat
    limit: int | None

    @property
    def data(self) -> str:
        return self.spec.key.data

    @property
    def subject(self) -> str:
        return f"{self.data} on {self.source.model}"


def check_size(study: Study) -> None:
    """Refuse an oversized or ambiguous study before anything is expanded or loaded."""

    def count(choices: Sequence[Choice]) -> int:
        return sum(
            math.prod(len(as_list(v)) for v in c.values()) if isinstance(c, dict) else 1 for c in choices
        )

    sizes = (
        len(study.models),
        len(study.data),
        count(study.attacks),
        count(study.defences),
        len(study.eps),
        len(study.sources),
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
    for source, group in study.sources.items():
        for name in (name for name in group if name not in labels):
            raise unknown("source for transfer", name, labels)
        if len(group) != 1 and (not group or {*labels} <= {*group} or source in labels):
            raise InputError(f"the sources {group} leave no other model to transfer to")


def _located(choice: Choice, study: Study) -> Choice:
    return (
        choice | {"name": study.locate_code(choice.get("name"))}
        if isinstance(choice, dict)
        else study.locate_code(choice)
    )


def attacks_of(study: Study, task: Task) -> list[tuple[Attack, Threat, Naming]]:
    given = [
        (task.attacks.create(_located(choice, study)).beside(study.folder), naming)
        for choice, naming in sweep(study.chosen_attacks)
    ]
    if any(attack.name != "none" and not isinstance(attack, Trained) for attack, _ in given):
        given = [(_with_own_budget(attack, study.norm or Linf.norm), naming) for attack, naming in given]
    if study.mask is not None and all(attack.name == "none" for attack, _ in given) and not study.certify:
        raise InputError("--mask confines an attack, and there is none; leave it out")
    given = [(task.for_video(attack) if study.save_video else attack, naming) for attack, naming in given]
    attacks = [(each, naming) for attack, naming in given for each in (attack, attack.baseline) if each]
    return [
        (attack, threat, naming) for attack, naming in attacks for threat in _threats(attack, study, task)
    ]


def _with_own_budget(attack: Attack, norm: str) -> Attack:
    """A trained attack keeps its own budget where the run's is for other attacks, in another norm."""
    if not isinstance(attack, Trained) or norm in attack.norms:
        return attack
    return attack.model_copy(
        update={"norm": attack.norms[0], "eps": attack.default_eps if attack.eps is None else attack.eps}
    )


def _threats(attack: Attack, study: Study, task: Task) -> list[Threat]:
    threats = task.threats(attack, study.norm, study.eps, study.on_grid)
    if study.mask is None or attack.name == "none":
        return threats
    mask = read_mask(study.locate(study.mask) if isinstance(study.mask, str | Path) else study.mask)
    return [replace(threat, mask=mask) for threat in threats]


def corruptions_of(study: Study, task: Task) -> list[tuple[Attack, Threat, Naming]]:
    parts = [
        part for choice, _ in sweep(study.corruptions) for part in corruptions.chosen(_located(choice, study))
    ]
    return [
        (part.for_positions() if task.has_positions else part, Linf(1.0, study.on_grid), Naming())
        for part in parts
    ]


def certifier_of(study: Study, task: Task) -> Certifier | None:
    if study.certify is None or str(study.certify).lower() == "none":
        return None
    if task.certifiers is None:
        raise InputError(f"there are no proofs for {task.name}; leave out --certify")
    certifier = task.certifiers.create(study.certify)
    if certifier.defence and study.transfer:
        raise InputError(f"a study with {certifier.name} cannot have transfer; run the two apart")
    if certifier.defence and any(str(choice).lower() != "none" for choice in study.defences):
        raise InputError(
            f"{certifier.name} is a defence itself; leave out --defence, or put that inside the model"
        )
    return certifier


def list_jobs(index: int, study: Study, task: Task) -> list[Job]:
    attacks = attacks_of(study, task) + corruptions_of(study, task)
    named = [
        (
            None
            if str(choice).lower() == "none"
            else defences_of(task).create(as_defence(_located(choice, study))),
            naming,
        )
        for choice, naming in sweep(study.defences or ["none"])
    ]
    defences = [defence for defence, _ in named]
    certifier = certifier_of(study, task)
    smoothed = bool(certifier and certifier.defence)
    if certifier:
        attacks += [(certifier, threat, Naming()) for threat in _threats(certifier, study, task)]
        defences = [certifier.defence] if smoothed else defences
    numbers = namesakes(attack for attack, *_ in attacks) | namesakes(defences)
    labels = given_labels([(attack, naming) for attack, _, naming in attacks]) | given_labels(named)
    unnamed = plain_names(study)
    models = [model.label for model in study.models]
    sources = study.sources
    if task.has_state and any(len(group) > 1 for group in sources.values()):
        raise InputError("each tracker follows a track of its own, so several cannot be one source")
    attack_limit = min(filter(None, (study.limit, study.attack_limit)), default=None)
    transfer_limit = min(filter(None, (attack_limit, study.transfer_limit)), default=None)

    def planned(
        data: str,
        attack: Attack,
        threat: Threat,
        role: Role,
        victim: Victim,
        source: Victim,
        limit: int | None,
    ) -> Job:
        run = attack
        if role not in ("direct", "proof", "corruption") and attack.name != "none":
            run = attack.for_other_models() if role in ("source", "transfer") else attack.for_transfer()
        key = JobKey(
            model=victim.model,
            defence=victim.key[1],
            data=data,
            attack=run.key.model_copy(update={"namesake": numbers[id(attack)]}),
            threat=threat.key,
            source=None if source is victim else source.model,
        )
        spec = JobSpec(
            id=xxhash.xxh3_64_hexdigest(json.dumps(key.model_dump(), sort_keys=True).encode()),
            key=key,
            role=role,
            task=task.name,
            study=index,
            attack=(attack.title if isinstance(attack, Corruption) else attack.label) + key.attack.suffix,
            defence=victim.defence.label + key.defence.suffix if victim.defence and key.defence else None,
            settings=run.settings,
            goal=run.scope,
            access=run.access,
        )
        shown = {"attack": labels.get(id(attack)), "defence": labels.get(id(victim.defence))}
        spec.names = unnamed | {what: name for what, name in shown.items() if name}
        spec.saves = kinds_saved(study, task, spec)
        return Job(spec, victim, source, run, threat, limit)

    jobs = []
    for model, data, defence, (attack, threat, _) in itertools.product(models, study.data, defences, attacks):
        victim, bare = Victim(model, defence, numbers.get(id(defence), 0)), Victim(model)
        job, clean = partial(planned, data.label, attack, threat), attack.name == "none"
        limit = study.limit if clean else attack_limit
        if isinstance(attack, Corruption):
            jobs.append(job("corruption", victim, victim, study.limit))
            continue
        jobs.append(job("proof" if attack is certifier else "direct", victim, victim, limit))
        if attack is certifier or smoothed:
            continue
        if defence and None not in defences:
            jobs.append(job("undefended", bare, bare, limit))
        if clean:
            continue
        if defence:
            jobs.append(job("unaware", victim, bare, limit))
        elif model in sources and len(models) > 1:
            jobs.append(job("source", bare, bare, transfer_limit))
        jobs += [
            job("transfer", victim, Victim(other), transfer_limit)
            for other, group in sources.items()
            if model not in group
        ]
    # Where two roles need the same work, the one that is shown keeps it.
    unique = grouped(jobs, lambda job: job.spec.key).values()
    kept = [min(same, key=lambda job: job.spec.role != "direct") for same in unique]
    return sorted(kept, key=lambda job: job.spec.role == "transfer")
