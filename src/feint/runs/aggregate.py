"""From stored records to results: each job's figures, the worst case, and paired comparisons.

Only the manifest and the store are read: no model or data set is loaded.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import get_args

import numpy as np

from feint.core.figures import Figure
from feint.core.grouping import grouped
from feint.core.keys import PartKey, ThreatKey
from feint.core.summary import Comparison, Cost, Result, Role, Summary, least_access
from feint.core.task import Finished, Record
from feint.runs import corrupted
from feint.runs.manifest import JobSpec, RunManifest
from feint.runs.pairing import compared, differences, pairs_of
from feint.runs.proofs import Proofs
from feint.runs.results import add_classes, result_of
from feint.runs.store import Store, Totals
from feint.tasks import get_task


@dataclass
class Headline:
    """A worst case or, where nothing was attacked, a clean result."""

    finished: Finished
    job: JobSpec
    attacks: frozenset[PartKey]

    @property
    def setting(self) -> object:
        """Headlines compare only where this is equal."""
        return (
            self.finished.result.data,
            self.job.key.threat,
            *self.job.goal.items(),
            self.finished.result.headline,
        )


def results_of(manifest: RunManifest, store: Store) -> list["StudyResults"]:
    return [StudyResults(jobs, store) for jobs in grouped(manifest.jobs, lambda job: job.study).values()]


def figures_of(studies: Sequence["StudyResults"]) -> list[Figure]:
    return [figure for study in studies for figure in study.figures()]


def aggregate(manifest: RunManifest, store: Store) -> tuple[Summary, list["StudyResults"]]:
    studies = results_of(manifest, store)
    worst = [[each.finished.result for each in study.worst_cases] for study in studies]
    proofs = [each for study, own in zip(studies, worst, strict=True) for each in study.brackets(own)]
    means = [result for study in studies for result in study.corruption_means()]
    summary = Summary(
        complete=all(study.complete for study in studies),
        results=[result for study in studies for result in study.of_role("direct", "transfer")],
        worst_case=[result for own in worst for result in own],
        proofs=proofs,
        context=[result for study in studies for result in study.of_role("unaware", "undefended")],
        corruptions=[result for study in studies for result in study.of_role("corruption")],
        corruption_means=means,
        comparisons=[comparison for study in studies for comparison in study.comparisons()],
        differences=[difference for study in studies for difference in study.differences()],
        measures={
            name: metric
            for study in studies
            for name, metric in corrupted.measures(study.task).items()
            if any(name in r.metrics for r in (*study.of_role(*get_args(Role)), *means))
        },
        **manifest.model_dump(include={"title", "command", "seed", "environment", "gates"}),
    )
    return summary, studies


class StudyResults:
    """The results of one study's jobs, as far as they have been done."""

    def __init__(self, jobs: Sequence[JobSpec], store: Store) -> None:
        self.task, self.store = get_task(jobs[0].task), store
        self.sign = next(iter(self.task.metrics.values())).sign
        self.proofs = Proofs(self.task, jobs, store)
        self._same_attack = grouped(jobs, self._attack_on_victim)
        self.finished: dict[str, Finished] = {}
        self.complete = True
        for job in jobs:
            totals, records = store.totals(job.id), self.records(job)
            self.complete &= bool(totals.inconclusive) or len(records) >= job.count
            if records or totals.inconclusive:
                result = result_of(self.task, job, records, totals)
                result = corrupted.as_corrupted(result, self.task) if job.role == "corruption" else result
                self.finished[job.id] = Finished(result, partial(self.records, job), totals.strips)
        self.jobs = [job for job in jobs if job.id in self.finished]
        self.worst_cases = list(self._worst_cases())
        self.headlines = [
            each for each in self.worst_cases or self._clean_headlines() if each.finished.result.headline
        ]

    @staticmethod
    def _attack_on_victim(job: JobSpec) -> object:
        return job.key.model_copy(update={"threat": None})

    def records(self, job: JobSpec) -> list[Record]:
        nested = self.task.nested_budgets and job.role not in ("transfer", "proof")
        smaller = [
            self._decided(other)
            for other in self._same_attack[self._attack_on_victim(job)]
            if nested and other is not job and job.key.threat.contains(other.key.threat)
        ]
        return self._worst([self.proofs.records(job), *smaller])

    def _decided(self, job: JobSpec) -> Iterator[Record]:
        """A job's records that hold a verdict on the model's own clean inputs."""
        records = self.proofs.counterexamples(job) if job.role == "proof" else self.proofs.records(job)
        return (record for record in records if "unknown" not in record and "other_input" not in record)

    def _inside(self, threat: ThreatKey, job: JobSpec) -> Iterator[Record]:
        """Those of a job's verdicts whose change lies inside `threat`, by its own threat or by its size."""
        wholly = threat.contains(job.key.threat)
        return (r for r in self._decided(job) if wholly or threat.holds(r, job.key.threat))

    def _worst(self, alternatives: Iterable[Iterable[Record]]) -> list[Record]:
        """For each example of the first set of records, its worst record in any set."""

        def merit(record: Record) -> tuple[float, bool]:  # a failure that was seen outranks an assumed one
            score = self.task.score(record)
            return np.inf if score is None else self.sign * score, "unknown" in record

        sets = iter(alternatives)
        worst = {record["example"]: record for record in next(sets)}
        for record in itertools.chain.from_iterable(sets):
            if record["example"] in worst and merit(record) < merit(worst[record["example"]]):
                worst[record["example"]] = record
        return list(worst.values())

    def of_role(self, *roles: str) -> list[Result]:
        return [self.finished[job.id].result for job in self.jobs if job.role in roles]

    def _under_corruptions(self) -> Iterator[list[JobSpec]]:
        yield from grouped(
            (job for job in self.jobs if job.role == "corruption"), lambda job: job.subject
        ).values()

    def corruption_means(self) -> Iterator[Result]:
        for jobs in self._under_corruptions():
            first = next(iter(self.store.records(jobs[0].id)), {})
            on_imagenet = jobs[0].labelled and first.get("classes") in (1000, 1001)
            if mean := corrupted.mean_of([self.finished[job.id].result for job in jobs], on_imagenet):
                yield mean

    def _clean_headlines(self) -> Iterator[Headline]:
        for job in (job for job in self._scored() if not job.attacks):
            finished = self.finished[job.id]
            add_classes(self.task, finished.result, finished.records())
            yield Headline(finished, job, frozenset())

    def _worst_cases(self) -> Iterator[Headline]:
        """Each example's worst case over everything that was verified inside each threat."""
        attacked = (job for job in self.jobs if job.attacks)
        for jobs in grouped(attacked, lambda job: (job.subject, *job.goal.items())).values():
            direct = (job for job in jobs if job.role == "direct")
            for threat, own in grouped(direct, lambda job: job.key.threat).items():
                yield self._worst_case(threat, own, jobs)

    def _worst_case(self, threat: ThreatKey, own: list[JobSpec], jobs: list[JobSpec]) -> Headline:
        results = [self.finished[job.id].result for job in own]
        decisive = [job for job, result in zip(own, results, strict=True) if not result.inconclusive]
        # The examples are those of the first, and a trained attack leaves out some that the others met.
        decisive.sort(key=lambda job: (job.access == "transfer", -job.count))
        failed = [result for result in results if result.inconclusive]

        def pool(first: list[Record]) -> list[Record]:
            others = (job for job in jobs if job is not decisive[0])
            sets = [
                self.proofs.records(job) if job in decisive else self._inside(threat, job) for job in others
            ]
            return self._worst([first, *sets, map(self.task.unattacked, first)])

        if failed and not any(job.key.attack.name == "auto" for job in decisive):
            worst = failed[0].model_copy()  # what the others left standing proves nothing
        else:
            first, alone = self.records(decisive[0]), self.finished[decisive[0].id].result
            pooled = pool(first)
            worst = (
                alone.model_copy() if pooled == first else result_of(self.task, decisive[0], pooled, Totals())
            )
            self._no_better_than_its_parts(worst, [self.finished[job.id].result for job in decisive])
            if worst.headline:
                add_classes(self.task, worst, pooled)
        worst.role, worst.attack = "worst", " + ".join(result.attack for result in results)
        worst.cost = sum((result.cost for result in results), Cost())
        worst.settings = results[0].settings if len(results) == 1 else {}
        worst.black_box = any(result.black_box for result in results)
        worst.access = least_access([result.access for result in results], most=not worst.black_box)
        worst.folders = {}
        finished = Finished(worst, lambda: pool(self.records(decisive[0])), [])
        return Headline(finished, own[0], frozenset(job.key.attack for job in own))

    def brackets(self, worst_cases: Sequence[Result]) -> Iterator[Result]:
        """Each proof with the worst case of its threat as its headline. That worst case gains its figures."""
        about = {"model", "data", "defence", "norm", "eps", "quantize", "n"}
        for proof in (result.model_copy() for result in self.of_role("proof")):
            for worst in worst_cases:
                if worst.model_dump(include=about) == proof.model_dump(include=about) and worst.headline:
                    worst.metrics = worst.metrics | proof.metrics
                    proof.metrics = {worst.headline: worst.metrics[worst.headline]} | proof.metrics
                    proof.headline = worst.headline
            yield proof

    def _no_better_than_its_parts(self, worst: Result, parts: Sequence[Result]) -> None:
        """Examples are ranked by the headline. Other figures of quality, and pooled ones, need not follow."""
        worst.metrics = dict(worst.metrics)
        for name, figure in worst.metrics.items():
            metric = self.task.metrics[name]
            if metric.clean and self.task.metrics[metric.clean].better == metric.better:
                others = [part.metrics.get(name) for part in parts] + [worst.metrics.get(metric.clean)]
                alike = [other for other in others if other and other.n == figure.n]
                worst.metrics[name] = min([figure, *alike], key=lambda each: metric.sign * each.value)

    def _scored(self) -> Iterator[JobSpec]:
        return (job for job in self.jobs if job.role == "direct" and self.finished[job.id].result.headline)

    def comparisons(self) -> Iterator[Comparison]:
        for group in grouped(self._scored(), lambda job: job.key.model_copy(update={"model": ""})).values():
            rivals = [_loaded(self.finished[job.id]) for job in group] if len(group) > 1 else []
            for first, second in pairs_of(len(rivals)):
                if comparison := compared(self.task, rivals[first], rivals[second]):
                    yield comparison

    def differences(self) -> Iterator[Comparison]:
        for rivals in grouped(self.headlines, lambda each: (each.setting, each.attacks)).values():
            if len(rivals) > 1:
                yield from differences(self.task, [_loaded(each.finished) for each in rivals])

    def figures(self) -> Iterator[Figure]:
        shown = (
            job
            for job in self.jobs
            if job.role in ("direct", "transfer") and self.finished[job.id].result.headline
        )
        for data, jobs in grouped(shown, lambda job: job.name_of("data")).items():
            for figure in self.task.overview([self.finished[job.id] for job in jobs]):
                figure.section = f"Overview of {data}"
                yield figure
        for group in grouped(self._scored(), lambda job: job.subject).values():
            for figure in self.task.figures([self.finished[job.id] for job in group]):
                figure.section = figure.section or group[0].title
                yield figure
        for jobs in self._under_corruptions():
            figure = corrupted.gallery([self.finished[job.id] for job in jobs])
            figure.section = jobs[0].title
            yield figure


def _loaded(finished: Finished) -> Finished:
    """For records that are read several times."""
    return replace(finished, records=cache(finished.records))
