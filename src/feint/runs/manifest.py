"""What a run knows of its weights, data, settings and seed, so that resuming cannot mix results."""

import functools
import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash
from pydantic import BaseModel
from torch import nn

from feint.core import plugins
from feint.core.errors import InputError
from feint.core.io.files import digest, read_text, write_text
from feint.core.parts import Part
from feint.core.summary import FORMAT
from feint.runs.plan import Job
from feint.runs.store import Store
from feint.runs.worker import Worker

MANIFEST_FILE = "study.json"
_SETTINGS = {"seed", "limit", "attack_limit", "transfer_limit", "quantize", "save_images", "precision"}


class Manifest(BaseModel):
    """The resolved study."""

    format: int = FORMAT
    facts: dict[str, Any]
    """Whatever shapes a result, under the name that a refusal gives it."""
    jobs: dict[str, str]
    examples: dict[str, int]
    cohort_sizes: dict[str, int]


def subject(job: Job) -> str:
    return f"{job.data} on {job.source.model}"


def describe(shops: Sequence[Worker], jobs: Sequence[Job], fingerprints: bool) -> Manifest:
    manifest = Manifest(
        facts={},
        jobs={job.key: job.description for job in jobs if job.role in ("direct", "transfer")},
        examples={},
        cohort_sizes={},
    )
    for job in jobs:
        shop = shops[job.study]
        data = shop.data(job.source.model, job.data)
        manifest.examples[subject(job)] = len(data.ids)
        manifest.cohort_sizes[subject(job)] = shop.task.shard_size(data, shop.device)
    if fingerprints:
        manifest.facts = json.loads(json.dumps(dict(_facts(shops, jobs)), default=str))
    return manifest


def _facts(shops: Sequence[Worker], jobs: Sequence[Job]) -> Iterator[tuple[str, Any]]:
    for shop in shops:
        for name, value in shop.study.model_dump(include=_SETTINGS).items():
            yield f"the {name} of the {shop.task.name} study", value
        for label, spec in shop.specs.items():
            yield f"the code of {label}", _code_digest(spec.model)
            for name in ("size", "normalize", "options"):
                yield f"the {name} of {label}", getattr(spec, name)
            yield (
                f"the classes of {label}",
                digest([spec.classes]) if isinstance(spec.classes, Path) else spec.classes,
            )
            yield f"the weights of {label}", _weights_digest(shop.model(label))
        for label, data in shop.data_specs.items():
            yield f"the split and box of {label}", (data.split, data.box)
    parts: dict[str, Part] = {
        part.label: part for job in jobs for part in (job.attack, job.victim.defence) if part
    }
    for label, part in parts.items():
        yield f"the code of {label}", _code_digest(part)
        # A label leaves defaults out, and a later release may have other ones.
        for name, value in part.model_dump(mode="json", exclude={"eps", "norm"}).items():
            yield f"the {name} of {label}", value
    for label, attack in {job.attack.label: job.attack for job in jobs}.items():
        yield f"the files of {label}", digest(attack.files())


def _weights_digest(model: nn.Module) -> str:
    state = xxhash.xxh3_64()
    for tensor in (*model.parameters(), *model.buffers()):
        state.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _code_digest(thing: object) -> str | None:
    """A fingerprint of the user's own file that a model or part comes from."""
    if isinstance(thing, str):
        if thing.partition(":")[0].lower() in (
            "timm",
            "hf",
            "torchvision",
            "ptlflow",
        ) or not plugins.REFERENCE.fullmatch(thing):
            return None
        thing = plugins.resolve(thing)
    elif not isinstance(thing, Part):
        return (
            xxhash.xxh3_64_hexdigest(repr(thing).encode())
            if isinstance(thing, nn.Module) and " at 0x" not in repr(thing)
            else None
        )
    module = inspect.getmodule(thing)
    file = getattr(module, "__file__", None)
    return digest([Path(file)]) if module and file and not module.__name__.startswith("feint.") else None


def reconcile(
    manifest: Manifest, folder: Path, store: Store, shops: Sequence[Worker], jobs: Sequence[Job]
) -> None:
    """Check that a folder's stored records belong to this study, then record the study there."""
    path = folder / MANIFEST_FILE
    if not store.is_empty():
        stored = json.loads(read_text(path))
        if stored.get("format") != FORMAT:
            raise InputError(f"{folder} has format {stored.get('format')}, which needs a newer feint")
        earlier = Manifest.model_validate(stored)
        if change := next(_changes(earlier, manifest, store, shops, jobs), None):
            raise InputError(
                f"{folder} belongs to a different study: {change}; restore that, or choose another --out"
            )
        manifest.cohort_sizes |= earlier.cohort_sizes
    write_text(path, manifest.model_dump_json(indent=1))


def _changes(
    earlier: Manifest, now: Manifest, store: Store, shops: Sequence[Worker], jobs: Sequence[Job]
) -> Iterator[str]:
    for name in (name for name in earlier.facts if name in now.facts):
        if (old := earlier.facts[name]) != (new := now.facts[name]):
            yield f"{name} changed" + (
                "" if isinstance(old, str) and len(old) == 16 else f" from {old} to {new}"
            )
    for key, description in earlier.jobs.items():
        if key not in now.jobs:
            yield f"it has '{description}', and this study's models, data, attacks or eps leave that out"
    # Fewer examples are fine if none had been done: that is how an unreadable file is removed.
    for name, count in earlier.examples.items():
        if now.examples.get(name, 0) > count:
            yield f"the data changed: {name} had {count} examples and now has {now.examples[name]}"

    @functools.cache
    def positions(study: int, model: str, data: str) -> dict[str, int]:
        return {example: position for position, example in enumerate(shops[study].data(model, data).ids)}

    checked = set()
    for job in jobs:
        for examples, stored in store.shards(job.key):
            if (job.data, stored) in checked:
                continue
            checked.add((job.data, stored))
            where = positions(job.study, job.source.model, job.data)
            if missing := [example for example in examples if example not in where]:
                yield f"the data changed: {missing[0]} is gone from {job.data}"
            elif (
                shops[job.study].data(job.source.model, job.data).digest([where[e] for e in examples])
                != stored
            ):
                span = examples[0] if len(examples) == 1 else f"one of {examples[0]} to {examples[-1]}"
                yield f"the data changed: {span} in {job.data}"
