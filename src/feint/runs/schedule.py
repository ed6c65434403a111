"""Which shards are still to do."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from feint import training
from feint.core.errors import InputError
from feint.core.randomness import derive_seed
from feint.runs.manifest import subject
from feint.runs.plan import Job
from feint.runs.store import Store
from feint.runs.worker import Unit, Worker

ILLUSTRATED_EXAMPLES = 4
"""Shards carry pictures until this many examples have come before them."""


def sample(shop: Worker, job: Job) -> list[int]:
    """The positions that a job covers. Samples of different sizes are nested."""
    data = shop.data(job.source.model, job.data)
    positions = set(range(len(data.ids)))
    insisted = (shop.data_specs[job.data].split or "").lower().startswith("train")
    for model in {job.source.model, job.victim.model}:
        own = shop.data(model, job.data)
        if (unseen := training.unseen(shop.specs[model], own)) is not None:
            fate = "are scored as asked, which flatters it" if insisted else "were left out"
            own.notes = [*own.notes, f"{len(own.ids) - len(unseen)} examples that trained {model} {fate}."]
            positions = positions if insisted else positions & set(unseen)
    if not positions:
        raise InputError(
            f"every example of {job.data} was used to train {job.victim.model}; give it other data"
        )
    if job.limit is None:
        return sorted(positions)
    return sorted(
        heapq.nsmallest(job.limit, positions, key=lambda p: derive_seed(shop.study.seed, data.ids[p]))
    )


def pending(
    shops: Sequence[Worker], jobs: Sequence[Job], cohort_sizes: Mapping[str, int], store: Store
) -> list[Unit]:
    samples: dict[object, list[int]] = {}
    units: defaultdict[tuple[str, tuple[int, ...], bool], list[Job]] = defaultdict(list)
    for job in jobs:
        if store.totals(job.key).inconclusive:
            continue
        shop, size = shops[job.study], cohort_sizes[subject(job)]
        if (key := (subject(job), job.victim.model, job.limit)) not in samples:
            samples[key] = sample(shop, job)
        ids = shop.data(job.source.model, job.data).ids
        done = {example for examples, _ in store.shards(job.key) for example in examples}
        for start in range(0, len(samples[key]), size):
            if left := tuple(p for p in samples[key][start : start + size] if ids[p] not in done):
                units[subject(job), left, start < ILLUSTRATED_EXAMPLES].append(job)
    return [Unit(group, list(positions), illustrate) for (_, positions, illustrate), group in units.items()]
