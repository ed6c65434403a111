"""What a run knows of its models, data and settings, so that resuming cannot mix results."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from feint.core import plugins, user_code
from feint.core.engine.admission import agree, behaviour
from feint.core.errors import InputError
from feint.core.io.files import digest
from feint.core.io.weights import weights_digest
from feint.core.parts import Part
from feint.core.randomness import seeded
from feint.runs.manifest import RunManifest
from feint.runs.plan import Job
from feint.runs.store import Store
from feint.runs.worker import Worker
from feint.tasks import named_task

_SETTINGS = {
    "seed",
    "limit",
    "attack_limit",
    "transfer_limit",
    "quantize",
    "save_images",
    "save_tensors",
    "save_video",
    "precision",
}


def add_fingerprints(manifest: RunManifest, workers: Sequence[Worker], jobs: Sequence[Job]) -> None:
    manifest.facts = json.loads(json.dumps(dict(_facts(workers, jobs)), default=str))
    for job in {(job.spec.study, job.victim.key, job.data): job for job in jobs}.values():
        worker = workers[job.spec.study]
        model, data = worker.defended(job.victim), worker.data(job.victim.model, job.data)
        with seeded("behaviour"):
            outputs, random = behaviour(model, worker.task.sample(model, data, worker.device))
        where = f" on {worker.device.type}" if random else ""  # each kind of device has its own generator
        if outputs:
            manifest.behaviour[f"{job.spec.victim} for {job.data}{where}"] = outputs


def _facts(workers: Sequence[Worker], jobs: Sequence[Job]) -> Iterator[tuple[str, Any]]:
    for worker in workers:
        for name, value in worker.study.model_dump(include=_SETTINGS).items():
            yield f"the {name} of the {worker.task.name} study", value
        for label, spec in worker.specs.items():
            if not named_task(spec.model):
                yield from _code(label, spec.model)
            for name in ("size", "normalize", "options"):
                yield f"the {name} of {label}", getattr(spec, name)
            classes = digest([spec.classes]) if isinstance(spec.classes, Path) else spec.classes
            yield f"the classes of {label}", classes
            if not named_task(spec.model):
                yield (
                    f"a setting inside {label}",
                    user_code.state_digest(worker.model(label), floats_only=True),
                )
            yield f"the weights of {label}", weights_digest(worker.model(label))
            graphs = [Path(each) for each in (spec.model, spec.weights) if plugins.is_onnx(each)]
            yield f"the graph of {label}", digest(graphs)
        for label, data in worker.data_specs.items():
            yield f"the split and box of {label}", (data.split, data.box)
    attacks = {job.attack.label + job.spec.key.attack.suffix: job.attack for job in jobs}
    for label, attack in attacks.items():
        yield f"the files of {label}", digest(attack.files())
    defences = {str(job.spec.defence): job.victim.defence for job in jobs if job.victim.defence}
    for label, part in (*attacks.items(), *defences.items()):
        if not part.built_in:
            yield f"a setting inside {label}", user_code.state_digest(part, floats_only=True)
        yield from _code(label, part)
        if function := getattr(part, "source", None):
            yield f"the function of {label}", user_code.source_digest(function)
            if is_module := isinstance(function, nn.Module):
                yield f"the weights of {label}", weights_digest(function)
            yield f"a value that {label} holds", user_code.state_digest(function, floats_only=is_module)
        # A key leaves defaults out, and a later release may have other ones.
        for name, value in part.settings.items():
            yield f"the {name} of {label}", value


def _code(label: str, thing: object) -> Iterator[tuple[str, Any]]:
    """Fingerprints of the user's own code behind a model, an attack or a defence."""
    if isinstance(thing, str) and plugins.REFERENCE.fullmatch(thing):
        thing = plugins.resolve(thing)
    elif not isinstance(thing, Part):
        yield f"the code of {label}", user_code.layout_digest(thing)
        yield f"the source of {label}", user_code.source_digest(thing)
        return
    files = user_code.source_files(thing)
    yield f"the code of {label}", digest(files[:1]) if files else None
    yield f"the code that {label} imports", digest(files[1:])
    yield f"the source of {label}", user_code.source_digest(thing)


def check_same_study(
    earlier: RunManifest, now: RunManifest, folder: Path, store: Store, workers: Sequence[Worker]
) -> None:
    """Refuse a folder whose stored records do not belong to this study."""
    if change := next(_changes(earlier, now, store, workers), None):
        raise InputError(
            f"{folder} belongs to a different study: {change}; restore that, or choose another --out"
        )


def _changes(
    earlier: RunManifest, now: RunManifest, store: Store, workers: Sequence[Worker]
) -> Iterator[str]:
    for name in (name for name in earlier.facts if name in now.facts):
        old, new = earlier.facts[name], now.facts[name]
        if old != new and not (old is None and new is False):  # `normalize` could once be left unsaid
            digests = any(isinstance(value, str) and len(value) == 16 for value in (old, new))
            yield f"{name} changed" + ("" if digests else f" from {old} to {new}")
    ids = {job.id for job in now.jobs}
    for job in earlier.jobs:
        if job.id not in ids and job.asked_for:
            yield f"it has '{job.description}', and this study's models, data, attacks or eps leave that out"
    # Fewer examples are fine if none had been done: that is how an unreadable file is removed.
    for name, count in earlier.examples.items():
        if now.examples.get(name, 0) > count:
            yield f"the data changed: {name} had {count} examples and now has {now.examples[name]}"
    yield from _changed_data(now, store, workers)
    for name in earlier.behaviour.keys() & now.behaviour.keys():
        if not agree(torch.tensor(earlier.behaviour[name]), torch.tensor(now.behaviour[name])):
            yield f"the outputs of {name} changed, so the model or the data's first example did"


def _changed_data(now: RunManifest, store: Store, workers: Sequence[Worker]) -> Iterator[str]:
    @functools.cache
    def positions(study: int, model: str, data: str) -> dict[str, int]:
        return {example: position for position, example in enumerate(workers[study].data(model, data).ids)}

    checked = set()
    for job in now.jobs:
        model, name = job.key.source or job.key.model, job.key.data
        for examples, stored in store.shards(job.id):
            if (name, examples[0], stored) in checked:
                continue
            checked.add((name, examples[0], stored))
            where = positions(job.study, model, name)
            if missing := [example for example in examples if example not in where]:
                yield f"the data changed: {missing[0]} is gone from {name}"
            elif workers[job.study].data(model, name).digest([where[e] for e in examples]) != stored:
                span = examples[0] if len(examples) == 1 else f"one of {examples[0]} to {examples[-1]}"
                yield f"the data changed: {span} in {name}"
