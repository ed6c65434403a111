"""Doing the work. The same code runs in the user's process and on each Ray worker."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from torch import nn

from feint import tasks, training
from feint.core.engine import Engine
from feint.core.engine.devices import choose_device, device_of, frozen_eval
from feint.core.errors import Inconclusive, InputError
from feint.core.randomness import seeded
from feint.core.summary import Cost
from feint.core.task import Data, Outcome, Shard, ShardEvaluation, Task
from feint.runs.plan import Job, Victim
from feint.runs.store import Part
from feint.runs.study import Study


@dataclass
class Unit:
    """A shard, and the jobs that attack it on one source model."""

    jobs: list[Job]
    positions: list[int]
    illustrate: bool


class _Meter:
    """The time and passes of one engine, less what is set aside."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.spent = engine, Cost()

    @contextmanager
    def counting(self, sign: int = 1) -> Iterator[None]:
        cost = self.engine.cost
        began, forward, backward = time.perf_counter(), cost.forward, cost.backward
        yield
        self.spent.seconds += sign * (time.perf_counter() - began)
        self.spent.forward += sign * (cost.forward - forward)
        self.spent.backward += sign * (cost.backward - backward)


class Worker(ExitStack):
    """A study's models and data, each loaded once. Closing it gives users' models back as they came."""

    def __init__(self, study: Study, out: Path | None) -> None:
        super().__init__()
        self.study, self.out = study, out
        # A model handed over from Python stays where it is: it may hold tensors that `to` does not move.
        own = [model.model for model in study.models if not isinstance(model.model, str | Path)]
        stays = own and not (study.workers or study.ray)
        self.device = choose_device(study.device or (str(device_of(own[0])) if stays else None))
        self.specs = {model.label: study.model_spec(model) for model in study.models}
        self.data_specs = {data.label: study.data_spec(data) for data in study.data}
        self.precisions: dict[str, str] = {}
        """The precision that the run has settled on for each victim."""
        self._models: dict[str, tuple[Task, nn.Module]] = {}
        self._data: dict[tuple[str, str], Data] = {}
        self._victims: dict[str, tuple[nn.Module, Engine]] = {}

    def model(self, label: str) -> nn.Module:
        if label not in self._models:
            with seeded("loading", self.study.seed):
                spec = training.trained_spec(self.specs[label])
                task, model = tasks.load(spec, next(iter(self.data_specs.values())), self.study.task)
            self._models[label] = task, self.enter_context(frozen_eval(model, self.device))
            if task is not self.task:
                raise InputError(
                    f"'{label}' is a {task.name} model in a {self.task.name} study; split the study"
                )
        return self._models[label][1]

    @property
    def task(self) -> Task:
        if not self._models:
            self.model(next(iter(self.specs)))
        return next(iter(self._models.values()))[0]

    def data(self, model: str, label: str) -> Data:
        if (model, label) not in self._data:
            loaded = self.model(model)
            self._data[model, label] = self.task.open_data(self.data_specs[label], loaded)
        return self._data[model, label]

    def run(self, unit: Unit, tick: Callable[[float], None] = lambda share: None) -> Iterator[Part]:
        """Each job's part, as soon as it is done. One clean pass serves all attacks on a victim."""
        data = self.data(unit.jobs[0].source.model, unit.jobs[0].data)
        ids = [data.ids[position] for position in unit.positions]
        trials: dict[str, tuple[ShardEvaluation, _Meter]] = {}

        def trial(victim: Victim) -> tuple[ShardEvaluation, _Meter]:
            if victim.label not in trials:
                with seeded(self.study.seed, ids, victim.label):
                    trials[victim.label] = self._open_trial(victim, unit, tick)
            trials[victim.label][1].spent = Cost()
            return trials[victim.label]

        def craft(job: Job) -> tuple[str, str, str, str, float]:
            return (
                job.source.label,
                job.attack.name,
                job.attack.model_dump_json(exclude={"eps", "norm"}),
                job.threat.norm,
                job.threat.eps,
            )

        digest = ""
        for key, group in groupby(sorted(unit.jobs, key=craft), craft):
            jobs = sorted(group, key=lambda job: job.victim != job.source)
            attacker, meter = trial(jobs[0].source)
            digest = digest or (data.digest(unit.positions) if self.out else "")
            keep = self.study.save_images or any(job.victim != job.source for job in jobs)
            with seeded(self.study.seed, ids, key), meter.counting():
                try:
                    crafted = attacker.attack(jobs[0].attack, jobs[0].threat, keep_inputs=keep)
                except Inconclusive as reason:
                    crafted = Outcome([], inconclusive=str(reason))
            for job in jobs:
                outcome, job_meter = crafted, meter
                if job.victim != job.source and not crafted.inconclusive:
                    receiver, job_meter = trial(job.victim)
                    with seeded(self.study.seed, ids, job.key), job_meter.counting():
                        outcome = receiver.receive(crafted)
                elif self.out and self.study.save_images and saves_images(job) and not crafted.inconclusive:
                    attacker.save(crafted, self.out / "images" / job.folder_name)
                yield Part(
                    job.key,
                    ids,
                    unit.positions,
                    digest,
                    outcome.records,
                    outcome.warnings,
                    outcome.strips,
                    outcome.inconclusive,
                    job_meter.spent,
                    job_meter.engine.plan,
                )

    def _open_trial(
        self, victim: Victim, unit: Unit, tick: Callable[[float], None]
    ) -> tuple[ShardEvaluation, _Meter]:
        if victim.label not in self._victims:
            model = self.model(victim.model)
            if victim.defence:
                model = self.enter_context(frozen_eval(self.task.defend(model, victim.defence), self.device))
            precision = self.precisions.get(victim.label, self.study.precision)
            self._victims[victim.label] = (
                model,
                Engine(self.task.network(model), precision, self.study.batch_size),
            )
        model, engine = self._victims[victim.label]
        meter = _Meter(engine)
        shard = Shard(
            model,
            engine,
            self.device,
            self.data(victim.model, unit.jobs[0].data),
            unit.positions,
            self.study.seed,
            self.study.on_grid,
            unit.illustrate,
            tick,
            aside=lambda: meter.counting(-1),
        )
        return self.task.evaluation(shard), meter


def saves_images(job: Job) -> bool:
    return job.role == "direct" and job.attack.name != "none"


def open_workers(studies: Sequence[Study], out: Path | None, stack: ExitStack) -> list[Worker]:
    return [stack.enter_context(Worker(study, out)) for study in studies]
