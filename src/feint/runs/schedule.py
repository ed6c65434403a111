"""Which examples each job covers, and which shards are still to do."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from feint import training
from feint.core.advice import doubtful, sound
from feint.core.attacks.trained import Trained
from feint.core.errors import InputError
from feint.core.grouping import grouped
from feint.core.notes import notes_of
from feint.core.randomness import derive_seed
from feint.core.specs import ModelSpec
from feint.core.task import Certifier
from feint.runs.plan import Job
from feint.runs.proofs import Proofs
from feint.runs.store import Store
from feint.runs.worker import Worker, WorkItem

ILLUSTRATED_EXAMPLES = 4
"""Shards carry pictures until this many examples have come before them."""


def assign_examples(worker: Worker, jobs: Sequence[Job]) -> list[list[int]]:
    """The positions that each job covers, which its spec counts. Samples of different sizes are nested."""

    @cache
    def unseen(model: str, data: str) -> Sequence[int] | None:
        return training.unseen(worker.specs[model], worker.data(model, data), worker.model(model))

    @cache
    def sample(
        source: str, victim: str, name: str, limit: int | None, trained: Path | None
    ) -> tuple[list[int], list[str]]:
        data, notes = worker.data(source, name), []
        ids, positions = data.ids, set(range(len(data.ids)))
        insisted = (worker.data_specs[name].split or "").lower().startswith("train")
        shaped = {
            model: unseen(model, name) for model in (*worker.study.sources.get(source, [source]), victim)
        }
        if trained:
            shaped["the attack"] = training.unseen(ModelSpec(model=None, weights=trained), data)
        for what, allowed in shaped.items():
            if allowed is not None:
                seen = f"{len(ids) - len(allowed)} examples that trained {what}"
                notes.append(
                    doubtful(f"{seen} are scored as asked, which flatters it.", "leave out --split")
                    if insisted
                    else sound(f"{seen} were left out.")
                )
                positions = positions if insisted else positions & set(allowed)
            if not positions:
                raise InputError(f"every example of {name} was used to train {what}; give it other data")
        if limit is not None:
            positions = set(
                heapq.nsmallest(limit, positions, lambda p: derive_seed(worker.study.seed, ids[p]))
            )
        return sorted(positions), notes

    samples = []
    for job in jobs:
        trained = job.attack.weights if isinstance(job.attack, Trained) else None
        positions, notes = sample(job.source.model, job.victim.model, job.data, job.limit, trained)
        data = worker.data(job.victim.model, job.data)
        worker.task.require(job.attack, job.threat, worker.defended(job.victim), data)
        if worker.study.save_video and not data.is_video:
            raise InputError(
                f"--save-video needs a video or sequences, and {job.spec.name_of('data')} is neither"
            )
        if job.attack.in_one_shard and len(positions) < len(data.ids):
            raise InputError(
                "a video is attacked as a whole, so none can be left out; cut it, and give no --limit"
            )
        job.spec.count, job.spec.labelled, job.spec.notes = (
            len(positions),
            data.labelled,
            [*notes_of(worker.model(job.victim.model)), *data.notes, *notes],
        )
        samples.append(positions)
    return samples


def pending(
    workers: Sequence[Worker],
    jobs: Sequence[Job],
    samples: Sequence[list[int]],
    shard_sizes: Mapping[str, int],
    store: Store,
) -> list[WorkItem]:
    items: defaultdict[tuple[object, tuple[int, ...], bool], list[Job]] = defaultdict(list)
    for job, sample in zip(jobs, samples, strict=True):
        if store.totals(job.spec.id).inconclusive:
            continue
        ids, size = workers[job.spec.study].data(job.source.model, job.data).ids, shard_sizes[job.subject]
        proves = job.spec.role == "proof"
        size = min(size, job.attack.shard_size or size) if isinstance(job.attack, Certifier) else size
        size = len(sample) if job.attack.in_one_shard else size
        done = {example for examples, _ in store.shards(job.spec.id) for example in examples}
        for start in range(0, len(sample), size):
            if left := tuple(p for p in sample[start : start + size] if ids[p] not in done):
                items[
                    (job.spec.study, job.source.model, job.data, proves and job.spec.id),
                    left,
                    start < ILLUSTRATED_EXAMPLES,
                ].append(job)
    return [
        WorkItem(group, list(positions), illustrate) for (_, positions, illustrate), group in items.items()
    ]


def proof_items(
    workers: Sequence[Worker], jobs: Sequence[Job], items: Sequence[WorkItem], store: Store
) -> Iterator[WorkItem]:
    """Those of `items` that are proofs, each told what the attacks have broken."""
    for own in grouped((item for item in items if item.proves), lambda item: item.jobs[0].spec.id).values():
        job = own[0].jobs[0]
        worker, study = (
            workers[job.spec.study],
            [each.spec for each in jobs if each.spec.study == job.spec.study],
        )
        broken, ids = (
            Proofs(worker.task, study, store).broken(job.spec),
            worker.data(job.victim.model, job.data).ids,
        )
        for item in own:
            yield replace(item, broken=broken.intersection(ids[position] for position in item.positions))
