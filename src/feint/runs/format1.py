"""Reading run folders of format 1, which named their jobs by display text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash
from pydantic_core import to_json

from feint.core.attacks.verdict import NAN, NO_GRADIENT
from feint.core.grouping import grouped
from feint.core.keys import PartKey, ThreatKey, show_budget
from feint.core.parts import parse_number, split_choice
from feint.core.summary import Result, Summary
from feint.core.task import Record
from feint.core.threats import THREATS
from feint.runs.manifest import JobKey, JobSpec, RunManifest
from feint.runs.plan import Job
from feint.runs.store import Store
from feint.runs.study import Study

COPIED = (
    "An earlier feint could give attacks with equal options one and the same result. Do not quote the "
    "figures of {}, nor their worst case; the run's command, given again, repeats those attacks"
)
EARLIER_RULES = "An earlier feint, which made fewer checks, stored some of these records."
_BLACK_BOX = {"searched by its boxes alone": "boxes", "no layer could be reached": "scores"}


def upgraded(
    old: dict[str, Any], store: Store, budgets: Iterable[float], summary: Summary | None
) -> RunManifest:
    """The manifest in today's format. Jobs keep their ids. `budgets` are those that the run may have had."""
    budgets = {*budgets, *(result.eps for result in (summary.results if summary else ()))}
    jobs = [
        job
        for id_, description in old["jobs"].items()
        for job in itertools.islice(_readings(old, id_, description, budgets), 1)
    ]
    jobs += [job for job in _context(old["facts"], jobs) if store.shards(job.id)]
    about = summary.model_dump(include={"title", "command", "seed", "environment"}) if summary else {}
    sizes = {"examples": old["examples"], "shard_sizes": old["cohort_sizes"]}
    return RunManifest(jobs=jobs, facts=old["facts"], **sizes, **about)


def for_resuming(
    old: dict[str, Any], store: Store, studies: Sequence[Study], jobs: Sequence[Job]
) -> RunManifest:
    """`upgraded`, with each job under the key that today's plan gives it."""
    budgets = [eps for study in studies for eps in study.eps] + [
        job.attack.eps or job.threat.eps for job in jobs
    ]
    manifest = upgraded(old, store, budgets, None)
    planned = {job.spec.key: job.spec.key for job in jobs}
    for job in (job for job in jobs if job.spec.role == "direct" and studies[job.spec.study].transfer):
        # With transfer on, a direct job ran the attack's variant for transfer.
        planned[job.spec.key.model_copy(update={"attack": job.attack.for_transfer().key})] = job.spec.key
    for stored in manifest.jobs:
        key = stored.key
        threat = THREATS[key.threat.norm](key.threat.eps, key.threat.quantize, cap=key.threat.cap).searched()
        changes: dict[str, Any] = {"threat": threat.key}
        if not stored.attacks:  # its description names no norm
            changes = {
                "threat": next((j.threat.key for j in jobs if j.spec.key.attack == key.attack), key.threat)
            }
        key = key.model_copy(update=changes)
        stored.key = planned.get(key, key) if stored.role == "direct" else key
    return manifest


def migrate(store: Store, jobs: Sequence[JobSpec]) -> None:
    """Upgrade a store in place. What may have been copied, or lacks a verdict, is left to be done again."""
    copies = {job.id for job in possibly_copied(jobs)}
    for job in jobs:
        if job.id in copies or any(map(_without_figures, store.records(job.id))):
            store.forget(job.id)
    upgrade_records(store, jobs)


def _without_figures(record: Record) -> bool:
    return "gradient" in record.get("left_out", "")


def _named(facts: dict[str, Any], what: str) -> list[str]:
    return [name.removeprefix(f"the {what} of ") for name in facts if name.startswith(f"the {what} of ")]


def _settings(facts: dict[str, Any], label: str) -> dict[str, Any]:
    pairs = (
        (re.fullmatch(rf"the (\w+) of {re.escape(label)}", name), value) for name, value in facts.items()
    )
    return {match[1]: value for match, value in pairs if match and match[1] not in ("code", "files")}


def _part(facts: dict[str, Any], label: str) -> PartKey:
    given, settings = split_choice(label), _settings(facts, label)
    return PartKey(name=given.pop("name"), options={name: settings.get(name) for name in given})


def _id(job: JobSpec) -> str:
    """A hash of the text that format 1 showed, so this wording must never change."""
    key = job.key
    budget = f" at {show_budget(key.threat.norm, key.threat.eps)}" * job.attacks
    origin = f" from {key.source}" if key.source else ""
    description = f"{job.attack}{budget}{origin} on {job.victim}, {key.data}"
    options = [part and to_json(part.options).decode() for part in (key.attack, key.defence)]
    return xxhash.xxh3_64_hexdigest(repr((description, key.threat.eps, options)).encode())


def _readings(old: dict[str, Any], id_: str, description: str, budgets: set[float]) -> Iterator[JobSpec]:
    """The jobs that a description can stand for."""
    facts = old["facts"]
    models, attacks, sets = (_named(facts, what) for what in ("weights", "files", "split and box"))

    def any_of(names: Iterable[str]) -> str:
        return "|".join(map(re.escape, sorted(names, key=len, reverse=True)))

    match = re.fullmatch(
        rf"({any_of(attacks)})(?: at (Linf|L2|mean L1) (\S+))?(?: from ({any_of(models)}))?"
        rf" on ({any_of(models)})(?: \+ ({any_of(_named(facts, 'code'))}))?, ({any_of(sets)})",
        description,
    )
    if not match:
        return
    attack, shown, amount, source, model, defence, data = match.groups()
    # Facts are in the order of the studies, each of which lists its settings before its models.
    before = itertools.takewhile(lambda name: name != f"the weights of {model}", facts)
    tasks = [name.split()[-2] for name in before if re.fullmatch(r"the seed of the \w+ study", name)]

    def setting(name: str) -> Any:
        return facts[f"the {name} of the {tasks[-1]} study"]

    norm, settings = (shown or "linf").lower().replace(" ", "-"), _settings(facts, attack)
    limits = ["limit", *["attack_limit"] * bool(shown), *["transfer_limit"] * bool(source)]
    count = min(filter(None, [old["examples"][f"{data} on {source or model}"], *map(setting, limits)]))
    grid = setting("quantize") or setting("save_images")
    rounded = parse_number(amount or "0")
    budgets = budgets | {round(rounded * 255, 1) / 255}
    jobs = [
        JobSpec(
            id=id_,
            key=JobKey(
                model=model,
                defence=defence and _part(facts, defence),
                data=data,
                attack=_part(facts, attack),
                threat=ThreatKey(norm=norm, eps=eps, quantize=grid, cap=settings.get("cap")),
                source=source,
            ),
            role="transfer" if source else "direct",
            task=tasks[-1],
            study=len(tasks) - 1,
            attack=attack,
            defence=defence,
            settings=settings,
            goal={
                name: str(settings[name]) for name in ("target", "perturb", "frames") if "perturb" in settings
            },
            count=count,
        )
        for eps in (
            rounded,
            *(eps for eps in budgets if show_budget(norm, eps) == show_budget(norm, rounded)),
        )
    ]
    yield from sorted(jobs, key=lambda job: _id(job) != id_)  # the description has only four digits of eps


def _context(facts: dict[str, Any], jobs: Sequence[JobSpec]) -> Iterator[JobSpec]:
    """The undefended and unaware jobs that there may be: the manifest did not list them."""
    found = {job.id for job in jobs}
    for job in (job for job in jobs if job.defence and job.role == "direct"):
        for attack in _named(facts, "files"):
            changes = {"attack": attack, "settings": _settings(facts, attack)}
            key = job.key.model_copy(update={"attack": _part(facts, attack)})
            bare = {"role": "undefended", "defence": None, "key": key.model_copy(update={"defence": None})}
            unaware = {"role": "unaware", "key": key.model_copy(update={"source": key.model})}
            for each in (job.model_copy(update=changes | own) for own in (bare, unaware)):
                if (id_ := _id(each)) not in found:
                    found.add(id_)
                    yield each.model_copy(update={"id": id_})


def possibly_copied(jobs: Sequence[JobSpec]) -> list[JobSpec]:
    """The jobs that shared one run of an attack with a different attack, whose options were equal."""

    def shared_run(job: JobSpec) -> object:
        source = (job.key.source, None) if job.key.source else (job.key.model, job.defence)
        return *source, job.key.data, job.key.threat, json.dumps(job.settings)

    groups = grouped(jobs, shared_run).values()
    return [job for group in groups if len({job.key.attack.name for job in group}) > 1 for job in group]


def mark_copies(summary: Summary, jobs: Sequence[JobSpec]) -> None:
    """Say in a summary which of its results may be copies."""
    if not (copies := possibly_copied(jobs)):
        return

    def is_copy(result: Result) -> bool:
        names = {split_choice(label)["name"] for label in result.attack.split(" + ")}
        about = result.model, result.defence, result.data, result.budget.partition(",")[0]
        return any(
            key.attack.name in names
            and (key.model, defence, key.data, show_budget(key.threat.norm, key.threat.eps)) == about
            for key, defence in ((job.key, job.defence) for job in copies)
        )

    doubt = COPIED.format(", ".join(dict.fromkeys(job.key.attack.name for job in copies)))
    summary.doubts = [doubt]
    for result in filter(is_copy, (*summary.results, *summary.worst_case, *summary.context)):
        result.warnings = list(dict.fromkeys([*result.warnings, f"{doubt}."]))


def upgrade_records(store: Store, jobs: Iterable[JobSpec]) -> None:
    """Give stored records today's fields. Doing it twice changes nothing."""
    for job in jobs:
        warnings = " ".join(store.totals(job.id).warnings)
        access = next(({"access": name} for words, name in _BLACK_BOX.items() if words in warnings), {})
        store.rewrite(job.id, lambda record: _upgraded(record) | access, EARLIER_RULES)  # noqa: B023


def _upgraded(record: Record) -> Record:
    if _without_figures(record):
        return {"example": record["example"], "unknown": NO_GRADIENT}
    if "robust" not in record:
        return record
    nan, blind = record["answer"] == record["classes"], record.pop("blind", False)
    if nan or blind or "unknown" in record:
        return {"unknown": NAN if nan else NO_GRADIENT} | record | {"robust": 0.0, "state": "unknown"}
    return record | {"state": "broken" if record["robust"] < 0.5 else "standing"}


def stored_summary(path: Path) -> Summary | None:
    try:
        return Summary.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None
