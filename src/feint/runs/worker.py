"""Doing the work. The same code runs in the user's process and on each Ray worker."""

import bisect
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from feint import tasks, training
from feint.core.advice import assumed, sound
from feint.core.engine import FRESH_PASSES, Engine
from feint.core.engine.devices import choose_device, device_of, frozen_eval
from feint.core.ensembles import ensemble
from feint.core.errors import Inconclusive, InputError
from feint.core.figures import WEAKEST, Strip
from feint.core.grouping import grouped
from feint.core.randomness import seeded
from feint.core.summary import Cost
from feint.core.task import Data, Outcome, Shard, ShardEvaluation, Task
from feint.runs.corrupted import one_picture
from feint.runs.plan import Job, Victim
from feint.runs.progress import expected_passes, following
from feint.runs.saving import Saver
from feint.runs.store import ShardResult
from feint.runs.study import Study

RANDOM = sound(
    "The model is random: gradients were averaged over draws (EOT), and each example is scored by its mean "
    f"over {FRESH_PASSES} fresh passes."
)
VOTED = assumed(
    "All figures are the smoothed model's, which answers by a vote over draws of the noise. They say nothing "
    "of the model without it.",
    "leave out --certify smoothing",
)
FELL_BACK = sound("A faster copy of the model failed on some batches, which then ran on the model itself.")


@dataclass
class WorkItem:
    """A shard, and the jobs that attack it on one source model."""

    jobs: list[Job]
    positions: list[int]
    illustrate: bool
    broken: Container[str] = ()
    """For a proof, the examples that need none."""

    @property
    def proves(self) -> bool:
        return self.jobs[0].spec.role == "proof"


def _key(item: WorkItem) -> object:
    return item.jobs[0].source.model, item.jobs[0].data, *item.positions


class _Meter:
    """The time and passes of one engine, less what is set aside."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.spent, self.fell_back = engine, Cost(), False

    @contextmanager
    def counting(self, sign: int = 1) -> Iterator[None]:
        cost = self.engine.cost
        began, forward, backward, fallbacks = time.perf_counter(), cost.forward, cost.backward, cost.fallbacks
        yield
        self.spent.seconds += sign * (time.perf_counter() - began)
        self.spent.forward += sign * (cost.forward - forward)
        self.spent.backward += sign * (cost.backward - backward)
        self.fell_back |= cost.fallbacks > fallbacks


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
        self._models: dict[str, tuple[Task, nn.Module]] = {}
        self._data: dict[tuple[str, str], Data] = {}
        self._defended: dict[object, nn.Module] = {}
        self._engines: dict[object, Engine] = {}
        self._ranks: dict[str, list[float]] = {}
        self._passes: dict[str, float] = {}
        self._read_ahead: dict[object, tuple[str, list[str]]] = {}

    def model(self, label: str) -> nn.Module:
        if label not in self._models and label not in self.specs:
            members = list(map(self.model, self.study.sources[label]))
            self._models[label] = self.task, ensemble(members, self.task.merged)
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

    def defended(self, victim: Victim) -> nn.Module:
        if victim.defence and victim.key not in self._defended:
            model = self.task.defend(self.model(victim.model), victim.defence)
            self._defended[victim.key] = self.enter_context(frozen_eval(model, self.device))
        return self._defended[victim.key] if victim.defence else self.model(victim.model)

    def _fingerprints(self, item: WorkItem) -> tuple[str, list[str]]:
        """Taken before the pixels are read, so that a file which changes meanwhile is noticed later."""
        data = self.data(item.jobs[0].source.model, item.jobs[0].data)
        return data.fingerprints(item.positions) if self.out else ("", [])

    def prefetch(self, item: WorkItem) -> None:
        """Start to read an item that is about to be run."""
        self._read_ahead[_key(item)] = self._fingerprints(item)
        self.data(item.jobs[0].source.model, item.jobs[0].data).prefetch(item.positions)

    def engine(self, victim: Victim, data: str) -> Engine:
        if (victim.key, data) not in self._engines:
            engine = Engine(self.defended(victim), self.study.precision, self.study.batch_size)
            self._engines[victim.key, data] = engine
        return self._engines[victim.key, data]

    def run(
        self, item: WorkItem, tick: Callable[[float], None] = lambda share: None
    ) -> Iterator[ShardResult]:
        """Each job's result, as soon as it is done. One clean pass serves all attacks on a victim."""
        data = self.data(item.jobs[0].source.model, item.jobs[0].data)
        ids, seed = [data.ids[position] for position in item.positions], self.study.seed
        ahead = _key(item) in self._read_ahead
        digest, each = self._read_ahead.pop(_key(item)) if ahead else self._fingerprints(item)
        # A list, so that it stays out of the CSV. Runs are paired by it.
        marks = [{"fingerprint": [one]} for one in each] or [{}] * len(ids)
        opened: dict[object, tuple[ShardEvaluation, _Meter]] = {}

        def evaluation(victim: Victim) -> tuple[ShardEvaluation, _Meter]:
            if victim.key not in opened:
                with seeded(seed, ids):
                    opened[victim.key] = self._open(victim, item, tick)
            shard, meter = opened[victim.key]
            meter.spent, meter.fell_back = Cost(), False
            return shard, meter

        saver = self.out and Saver(self.task, self.out)
        rising = sorted(item.jobs, key=lambda job: (job.threat.eps, job.victim is not job.source))
        for jobs in grouped(rising, lambda j: (j.source.key, j.spec.key.attack, j.spec.key.threat)).values():
            first = jobs[0]
            attacker, meter = evaluation(first.source)
            keep = self.study.saves or jobs[-1].victim is not jobs[-1].source
            expected = self._passes.get(first.spec.id) or expected_passes(first.attack) * len(ids)
            followed = nullcontext() if self.task.counts_steps else following(meter.engine, expected, tick)
            with seeded(seed, ids, "attack"), meter.counting(), followed:
                try:
                    crafted = (
                        attacker.prove(first.attack, first.threat, item.broken)
                        if item.proves
                        else attacker.attack(first.attack, first.threat, keep_inputs=keep)
                    )
                except Inconclusive as reason:
                    crafted = Outcome([], inconclusive=str(reason))
            self._passes[first.spec.id] = meter.spent.forward
            for job in jobs:
                outcome, job_meter = crafted, meter
                if job.victim is not job.source and not crafted.inconclusive:
                    receiver, job_meter = evaluation(job.victim)
                    with seeded(seed, ids, "transfer"), job_meter.counting():
                        outcome = receiver.receive(crafted)
                elif saver and job.attack.name != "none" and self.study.saves and not crafted.inconclusive:
                    saver.save(job.spec, attacker, crafted)
                engine = job_meter.engine
                random = VOTED if job.victim.defence and job.victim.defence.votes else RANDOM
                notes = [random] * (engine.random and job.spec.attacks) + [FELL_BACK] * job_meter.fell_back
                access = {"access": outcome.access} if outcome.access else {}
                yield ShardResult(
                    job.spec.id,
                    ids,
                    item.positions,
                    digest,
                    [record | access | mark for record, mark in zip(outcome.records, marks, strict=False)],
                    outcome.warnings + notes,
                    self._strips(job, outcome)
                    if self.out and job.spec.role in ("direct", "corruption")
                    else [],
                    outcome.inconclusive,
                    job_meter.spent,
                    engine.plan,
                )

    def _strips(self, job: Job, outcome: Outcome) -> list[Strip]:
        """Draws only the examples that are among the job's weakest so far."""
        ranks, strips = self._ranks.setdefault(job.spec.id, []), list(outcome.strips)
        most = 1 if job.spec.role == "corruption" else WEAKEST
        for rank, draw in sorted(outcome.drawable, key=lambda each: each[0]):
            if len(ranks) < most or rank < ranks[most - 1]:
                bisect.insort(ranks, rank)
                strips.append(draw().model_copy(update={"rank": rank}))
        return one_picture(strips) if job.spec.role == "corruption" else strips

    def _open(
        self, victim: Victim, item: WorkItem, tick: Callable[[float], None]
    ) -> tuple[ShardEvaluation, _Meter]:
        model, name = self.defended(victim), item.jobs[0].data
        meter = _Meter(self.engine(victim, name))
        shard = Shard(
            model,
            meter.engine,
            self.device,
            self.data(victim.model, name),
            item.positions,
            self.study.seed,
            self.study.on_grid,
            item.illustrate and self.out is not None,
            tick,
            aside=lambda: meter.counting(-1),
            stored=self.out is not None,
        )
        return self.task.evaluation(shard), meter


def open_workers(studies: Sequence[Study], out: Path | None, stack: ExitStack) -> list[Worker]:
    return [stack.enter_context(Worker(study, out)) for study in studies]
