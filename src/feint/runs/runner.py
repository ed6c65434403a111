"""Running studies from start to finish, or from where they stopped."""

import platform
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from importlib.metadata import version
from pathlib import Path

import torch

from feint import tasks, training
from feint.core.engine.allocator import keeping_memory
from feint.core.errors import InputError
from feint.core.io.files import safe_name
from feint.core.io.folder import claim
from feint.core.summary import REPORT_FILE, STORE_FILE, SUMMARY_FILE, Summary
from feint.core.text import printable
from feint.core.training import Recipe
from feint.report import write_report
from feint.runs import format1
from feint.runs.aggregate import aggregate
from feint.runs.check import gist
from feint.runs.dispatch import results_of
from feint.runs.gate import check_shared_gates, gates_of
from feint.runs.manifest import RunManifest, read_manifest
from feint.runs.outputs import write_tables
from feint.runs.plan import Job, attacks_of, certifier_of, check_size, corruptions_of, list_jobs
from feint.runs.progress import progress_bar
from feint.runs.resuming import add_fingerprints, check_same_study
from feint.runs.saving import finish_videos
from feint.runs.schedule import assign_examples, pending, proof_items
from feint.runs.store import Store
from feint.runs.study import Study
from feint.runs.worker import Worker, WorkItem, open_workers


def run_studies(
    studies: Sequence[Study], out: Path | None, *, command: str = "", progress: bool = False
) -> Summary:
    """Run into the folder `out`, or without one keep nothing. The first study says where work is done."""
    if not studies:
        raise InputError("give at least one study to run")
    check_shared_gates(studies)
    for study in studies:
        check_size(study)
        if out is None and (study.saves or any(model.train is not None for model in study.models)):
            raise InputError("saving and training need a run folder; give `out`")
        if task := tasks.named_task(study.models[0].model):
            attacks_of(study, task)  # a slip in an attack should not wait for a download or a training run
            certifier_of(study, task)
            corruptions_of(study, task)

    with ExitStack() as stack:
        if out is not None:
            stack.enter_context(claim(out, STORE_FILE))
        store = stack.enter_context(closing(Store(out)))
        if out is not None:
            studies = [_trained(study, out, progress) for study in studies]
        workers = open_workers(studies, out, stack)
        manifest, jobs, samples = _planned(workers, command)
        for line in gist(workers, jobs) if progress else ():
            print(line, file=sys.stderr)
        if out is not None:
            add_fingerprints(manifest, workers, jobs)
            if not store.is_empty():
                _resume(manifest, out, store, workers, jobs)
            manifest.write(out)
            for name in (SUMMARY_FILE, REPORT_FILE):  # a kill must not leave those of an earlier study
                (out / name).unlink(missing_ok=True)
        try:
            items = pending(workers, jobs, samples, manifest.shard_sizes, store)
            _work(workers, jobs, [item for item in items if not item.proves], store, progress, "Attacking")
            _work(workers, jobs, list(proof_items(workers, jobs, items, store)), store, progress, "Proving")
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                _conclude(manifest, store, workers, out)
            raise
        return _conclude(manifest, store, workers, out)


def _planned(workers: Sequence[Worker], command: str) -> tuple[RunManifest, list[Job], list[list[int]]]:
    """The manifest, the jobs, and the positions that each job covers."""
    study, device = workers[0].study, workers[0].device
    environment = {
        "feint": version("feint"),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
    }
    gates = gates_of(study, workers[0].task)
    manifest = RunManifest(
        jobs=[], gates=gates, title=study.title, command=command, seed=study.seed, environment=environment
    )
    jobs, samples = [], []
    for index, worker in enumerate(workers):
        jobs += (own := list_jobs(index, worker.study, worker.task))
        samples += assign_examples(worker, own)
        for job in own:
            data = worker.data(job.source.model, job.data)
            manifest.examples[job.subject] = len(data.ids)
            manifest.shard_sizes[job.subject] = worker.task.shard_size(data, worker.device)
    manifest.jobs = [job.spec for job in jobs]
    return manifest, jobs, samples


def _resume(
    now: RunManifest, out: Path, store: Store, workers: Sequence[Worker], jobs: Sequence[Job]
) -> None:
    """Take over the stored work, if it is this study's."""
    earlier = stored = read_manifest(out)
    if isinstance(earlier, dict):
        earlier = format1.for_resuming(earlier, store, [worker.study for worker in workers], jobs)
    ids = {job.key: job.id for job in earlier.jobs}
    for job in now.jobs:
        job.id = ids.get(job.key, job.id)
    check_same_study(earlier, now, out, store, workers)
    now.shard_sizes |= earlier.shard_sizes
    if stored is not earlier:
        format1.migrate(store, earlier.jobs)


def _conclude(manifest: RunManifest, store: Store, workers: Sequence[Worker], out: Path | None) -> Summary:
    summary, studies = aggregate(manifest, store)
    if out is None:
        return summary
    for worker, study in zip(workers, studies, strict=True):
        for job in (job for job in study.jobs if study.finished[job.id].result.headline):
            if "results" in job.folders:
                study.task.export(study.records(job), out / job.folders["results"])
            if "images" in job.folders:
                worker.data(job.key.model, job.key.data).finish_saving(out / job.folders["images"])
            if "videos" in job.folders and study.finished[job.id].result.n >= job.count:
                finish_videos(out / job.folders["videos"], worker.data_specs[job.key.data].path)
    write_tables(out, summary, studies)
    write_report([out], out / REPORT_FILE)
    return summary


def _trained(study: Study, out: Path, progress: bool) -> Study:
    models = []
    for model in study.models:
        if model.train is not None:
            folder = (out / "trained" / safe_name(model.label)).resolve()
            inherited = {
                "seed": study.seed,
                "device": study.device,
                "norm": study.norm,
                "eps": max(study.eps, default=None),
            }
            recipe = Recipe.parse(
                {key: value for key, value in inherited.items() if value is not None} | model.train,
                f"train of '{model.label}'",
            )
            training.train(
                study.model_spec(model),
                study.data_spec(study.data[0]),
                recipe,
                folder,
                task=study.task,
                progress=progress,
            )
            model = model.model_copy(update={"weights": folder, "train": None})
        models.append(model)
    return study.model_copy(update={"models": models})


@keeping_memory()
def _work(
    workers: Sequence[Worker],
    jobs: Sequence[Job],
    items: Sequence[WorkItem],
    store: Store,
    show: bool,
    title: str,
) -> None:
    if not items:
        return
    specs = {job.spec.id: job.spec for job in jobs}
    inconclusive: set[str] = set()

    with progress_bar(show) as bar:
        total, done = sum(len(item.jobs) * len(item.positions) for item in items), 0
        line = bar.add_task(title, total=total)

        def tick(examples: float) -> None:
            bar.update(line, completed=done + examples)

        with closing(results_of(workers, items, inconclusive, tick)) as parts:
            for part in parts:
                store.add(part)
                if part.inconclusive:
                    inconclusive.add(part.job)
                done += len(part.examples)
                bar.update(line, completed=done, description=printable(specs[part.job].description[:44]))
        bar.update(line, completed=total)
