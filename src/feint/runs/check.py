"""What feint makes of a model and a data set, and what a run would cost, without running it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from feint.core.grouping import grouped
from feint.core.randomness import derive_seed
from feint.core.stats import Estimate
from feint.core.tables import text_table
from feint.core.task import Record
from feint.core.text import printable
from feint.runs.plan import Job, check_size, list_jobs
from feint.runs.schedule import assign_examples
from feint.runs.store import ShardResult
from feint.runs.study import Study
from feint.runs.worker import Worker, WorkItem

CLEAN_SECONDS, MOST_EXAMPLES, SHOWN = 3, 500, 5
PROBE_SECONDS = 0.5  # of clean passes: as many examples then get one gradient


@dataclass(repr=False)
class Check:
    facts: dict[str, str]
    """The task, the data, the input size, the normalisation and so on, in words."""
    examples: list[tuple[str, str, str]]
    """The first few, each with its label and the model's answer."""
    metrics: dict[str, Estimate]
    """The clean figures on a sample."""
    gradients: bool
    seconds: dict[str, tuple[float, float] | None]
    """For each attack and budget, the time if every example falls at once and if none does."""
    warnings: list[str]

    def __repr__(self) -> str:
        costs = {f"Time for {name}": _span(span) for name, span in self.seconds.items()}
        facts = [[printable(cell) for cell in row] for row in (self.facts | costs).items()]
        examples = [list(map(printable, row)) for row in self.examples]
        parts = (
            text_table([], facts),
            text_table(["Example", "Label", "Answer"], examples),
            "\n".join(f"Note: {printable(warning)}" for warning in self.warnings),
        )
        return "\n\n".join(filter(None, parts))


def _span(seconds: tuple[float, float] | None) -> str:
    if seconds is None:
        return "not estimated"
    least, most = (str(timedelta(seconds=max(round(float(f"{each:.2g}")), 1))) for each in seconds)
    return f"about {most}" if least == most else f"about {least} if all fall at once, {most} if none does"


def understood(worker: Worker, job: Job) -> dict[str, str]:
    """How a job's model and data were read. No model runs."""
    task, data = worker.task, worker.data(job.victim.model, job.data)
    count = f"{len(data.ids):,} {task.unit[: -1 if len(data.ids) == 1 else None]}" + (
        f" of the {data.split} split" if data.split else ""
    )
    if job.spec.count < len(data.ids):
        count += f", {job.spec.count:,} of them used"
    return {
        "Task": task.name,
        "Model": f"{job.spec.name_of('model')}, on {worker.device}",
        "Data": f"{job.spec.name_of('data')}, {count}" + ", without ground truth" * (not data.labelled),
    } | task.describe(worker.model(job.victim.model), data)


def gist(workers: Sequence[Worker], jobs: Sequence[Job]) -> Iterator[str]:
    """A line for each model and data set."""
    for job, *_ in grouped(jobs, lambda job: (job.spec.study, job.victim.model, job.data)).values():
        facts = understood(workers[job.spec.study], job)
        yield printable(" ".join(f"{name}: {value}." for name, value in facts.items()))


class _Excerpts(Worker):
    """Once `cut`, works on excerpts of large examples, which are really `stretch` times as large."""

    stretch = 1.0

    def cut(self, job: Job) -> None:
        key = job.victim.model, job.data
        self._data[key], self.stretch = self.task.excerpt(self.model(key[0]), self.data(*key))

    def timed(self, job: Job, positions: list[int]) -> tuple[ShardResult, float]:
        """A job's result on some examples, and the seconds that a whole example would take."""
        began = time.perf_counter()
        (result,) = self.run(WorkItem([job], sorted(positions), False))
        return result, (time.perf_counter() - began) / len(positions) * self.stretch


def check_study(study: Study) -> Check:
    check_size(study)
    with _Excerpts(study, None) as worker:
        task = worker.task
        planned = list_jobs(0, study, task)
        probes = {
            "attacks": ["none", task.one_gradient],
            "defences": [],
            "certify": None,
            "corruptions": [],
            "mask": None,
            "transfer": False,
            "save_video": False,
            "eps": [],
            "norm": None,
        }
        clean, probe = list_jobs(0, study.model_copy(update=probes), task)
        *_, positions = assign_examples(worker, [*planned, clean])
        facts = understood(worker, clean)
        worker.cut(clean)
        data = worker.data(clean.victim.model, clean.data)
        shuffled = sorted(positions, key=lambda position: derive_seed(study.seed, data.ids[position]))
        records, each = _clean_sample(worker, clean, shuffled[:MOST_EXAMPLES])
        count = min(max(int(PROBE_SECONDS * worker.stretch / each), 1), task.shard_size(data, worker.device))
        stepped, _ = worker.timed(probe, shuffled[:count])
        gradients, verdict = _gradients(stepped)
        cost = stepped.cost  # a backward pass takes twice a forward one
        step = cost.seconds * 3 * cost.backward / max(cost.forward + 2 * cost.backward, 1)
        step *= worker.stretch / len(stepped.examples)
        metrics = {name: each for name, each in task.summarise(records).items() if name.startswith("clean_")}
        if metrics and data.labelled:
            name, figure = next(iter(metrics.items()))
            sample = f"{'excerpts of ' * (worker.stretch > 1)}{figure.n} of the {task.unit}"
            label = task.metrics[name].label
            facts[label[0].upper() + label[1:]] = f"{task.metrics[name].show(figure.value)} on {sample}"
        return Check(
            facts | {"Gradients": verdict},
            [(record["example"], *task.label_and_answer(data, record)) for record in records[:SHOWN]],
            metrics,
            gradients,
            {
                _title(job): _seconds(job, each, step if gradients else None)
                for job in planned
                if job.spec.role == "direct"
            },
            list(dict.fromkeys([*clean.spec.notes, *task.caveats(records), *stepped.warnings])),
        )


def _clean_sample(worker: _Excerpts, job: Job, positions: list[int]) -> tuple[list[Record], float]:
    """Ever larger shards, while time remains. Returns their records, and the seconds for an example."""
    most = worker.task.shard_size(worker.data(job.victim.model, job.data), worker.device)
    records: list[Record] = []
    spent, quickest = 0.0, float("inf")
    while spent < CLEAN_SECONDS and (
        some := positions[len(records) :][: min(max(len(records), SHOWN), most)]
    ):
        result, each = worker.timed(job, some)
        spent, quickest = spent + each * len(some) / worker.stretch, min(quickest, each)
        records += result.records
    return records, quickest


def _gradients(result: ShardResult) -> tuple[bool, str]:
    unknown = [record["unknown"] for record in result.records if "unknown" in record]
    if not (result.inconclusive or unknown):
        return True, "they work"
    why = result.inconclusive or f"{unknown[0]}, for {len(unknown)} of {len(result.records)}"
    return False, f"{why}. `auto` will try to work round that; other gradient attacks will be inconclusive"


def _title(job: Job) -> str:
    behind = f" behind {job.spec.name_of('defence')}" if job.spec.defence else ""
    return f"{job.spec.name_of('attack')}{behind}" + f" at {job.spec.key.threat.label}" * job.spec.attacks


def _seconds(job: Job, clean: float, step: float | None) -> tuple[float, float] | None:
    steps = job.attack.expected_steps if job.spec.attacks else (0, 0)
    if steps is None or job.spec.defence or (step is None and steps[1]):
        return None
    least, most = (job.spec.count * (clean * (1 + job.spec.attacks) + count * (step or 0)) for count in steps)
    return least, most
