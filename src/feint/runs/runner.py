"""Running studies from start to finish, or from where they stopped."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from feint import tasks, training
from feint.core.errors import InputError
from feint.core.io.files import safe_name
from feint.core.io.folder import claim
from feint.core.summary import Summary
from feint.core.training import Recipe
from feint.runs.aggregate import Results
from feint.runs.gate import check_gate
from feint.runs.manifest import describe, reconcile
from feint.runs.outputs import summarise, write_outputs
from feint.runs.plan import Job, attacks_of, check_size, list_jobs
from feint.runs.schedule import pending
from feint.runs.store import STORE_FILE, Part, Store
from feint.runs.study import Study
from feint.runs.worker import Unit, Worker, open_workers


def run_studies(
    studies: Sequence[Study], out: Path | None, *, command: str = "", progress: bool = False
) -> Summary:
    """Run into the folder `out`, or without one keep nothing. The first study says where work is done."""
    for study in studies:
        check_size(study)
        if out is None and (study.save_images or any(model.train is not None for model in study.models)):
            raise InputError("saving images and training need a run folder; give `out`")
        if task := tasks.named_task(study.models[0].model):
            attacks_of(study, task)  # a slip in an attack should not wait for a download or a training run

    with ExitStack() as stack:
        if out is not None:
            stack.enter_context(claim(out, STORE_FILE))
        store = stack.enter_context(closing(Store(out)))
        if out is not None:
            studies = [_trained(study, out, progress) for study in studies]
        shops = open_workers(studies, out, stack)
        jobs = [job for index, shop in enumerate(shops) for job in list_jobs(index, shop.study, shop.task)]
        for shop in shops:
            check_gate(shop.study, shop.task)
        manifest = describe(shops, jobs, fingerprints=out is not None)
        if out is not None:
            reconcile(manifest, out, store, shops, jobs)
        units = pending(shops, jobs, manifest.cohort_sizes, store)

        def conclude(complete: bool) -> Summary:
            results = [
                Results(shop, [j for j in jobs if j.study == index], store)
                for index, shop in enumerate(shops)
            ]
            summary = summarise(results, complete, command)
            if out is not None:
                write_outputs(out, summary, results)
            return summary

        try:
            _work(shops, jobs, units, store, progress)
        except (KeyboardInterrupt, InputError):
            with suppress(OSError):  # the first error is the one to report
                conclude(complete=False)
            raise
        return conclude(complete=True)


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


def _work(
    shops: Sequence[Worker], jobs: Sequence[Job], units: Sequence[Unit], store: Store, show: bool
) -> None:
    by_key = {job.key: job for job in jobs}
    hopeless: set[str] = set()

    def note_precision(job: Job, precision: str | None) -> None:
        if precision:
            shops[job.study].precisions.setdefault(job.victim.label, precision)

    def remaining() -> Iterator[Unit]:
        for unit in units:
            if open_jobs := [job for job in unit.jobs if job.key not in hopeless]:
                yield Unit(open_jobs, unit.positions, unit.illustrate)

    for job in jobs:
        note_precision(job, store.totals(job.key).precision)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), disable=not (show and units)) as bar:
        total, done = sum(len(unit.jobs) * len(unit.positions) for unit in units), 0
        line = bar.add_task("Attacking", total=total)

        def tick(examples: float) -> None:
            bar.update(line, completed=done + examples)

        with closing(_parts(shops, remaining(), tick)) as parts:
            for part in parts:
                store.add(part)
                note_precision(by_key[part.job], part.precision)
                if part.inconclusive:
                    hopeless.add(part.job)
                done += len(part.examples)
                bar.update(line, completed=done, description=by_key[part.job].description[:60])
        bar.update(line, completed=total)


def _parts(
    shops: Sequence[Worker], units: Iterator[Unit], tick: Callable[[float], None]
) -> Generator[Part, None, None]:
    if shops[0].study.workers or shops[0].study.ray:
        from feint.runs.ray import run_on_ray

        yield from run_on_ray(shops, units)
    else:
        for unit in units:
            count = len(unit.positions)
            yield from shops[unit.jobs[0].study].run(unit, lambda share: tick(share * count))  # noqa: B023
