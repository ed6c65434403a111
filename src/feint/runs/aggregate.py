"""From stored records to results: each job's figures, the worst case, and paired comparisons."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from feint.core.figures import Figure
from feint.core.stats import bootstrap, sign_test
from feint.core.summary import Comparison, Cost, Result
from feint.core.task import Finished, Record
from feint.runs.plan import Job
from feint.runs.store import Store
from feint.runs.worker import Worker

ALL_PAIRS_UP_TO = 8
"""With more models, each is compared with the first only."""


def _grouped(jobs: Iterable[Job], key: Callable[[Job], Hashable]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return list(groups.values())


class Results:
    """The results of one study's jobs, as far as they have been done."""

    def __init__(self, shop: Worker, jobs: Sequence[Job], store: Store) -> None:
        self.shop, self.task, self.store = shop, shop.task, store
        self._smaller: dict[str, list[Job]] = {}
        if self.task.nested_budgets:
            own = (job for job in jobs if job.role != "transfer")
            for group in _grouped(
                own, lambda j: (j.victim.label, j.role, j.data, j.attack.label, j.threat.norm)
            ):
                self._smaller |= {
                    job.key: [j for j in group if j.threat.eps < job.threat.eps] for job in group
                }
        self.finished: dict[str, Finished] = {}
        for job in jobs:
            totals, records = store.totals(job.key), self.records(job)
            if records or totals.inconclusive:
                result = self._result(job, records, totals.warnings, totals.inconclusive)
                result.cost, result.precision = totals.spent, totals.precision
                self.finished[job.key] = Finished(result, partial(self.records, job), totals.strips)
        self.jobs = [job for job in jobs if job.key in self.finished]

    def records(self, job: Job) -> list[Record]:
        return self._worst(self.store.records(each.key) for each in [job, *self._smaller.get(job.key, [])])

    def _worst(self, alternatives: Iterable[Iterable[Record]]) -> list[Record]:
        """For each example of the first set of records, its worst record in any set."""
        sign = 1 if next(iter(self.task.metrics.values())).better == "higher" else -1

        def merit(record: Record) -> float:
            return np.inf if (score := self.task.score(record)) is None else sign * score

        sets = iter(alternatives)
        worst = {record["example"]: record for record in next(sets)}
        for record in itertools.chain.from_iterable(sets):
            if record["example"] in worst and merit(record) < merit(worst[record["example"]]):
                worst[record["example"]] = record
        return list(worst.values())

    def _result(
        self, job: Job, records: Sequence[Record], warnings: list[str], inconclusive: str | None
    ) -> Result:
        metrics = self.task.summarise(records) if records else {}
        inconclusive = (
            inconclusive
            or self.task.inconclusive(records)
            or (None if metrics else "no example could be scored")
        )
        headline = (
            self.task.transfer_metric
            if job.role == "transfer" and self.task.transfer_metric in metrics
            else next(iter(metrics), None)
        )
        warnings = [
            *self.shop.data(job.victim.model, job.data).notes,
            *warnings,
            *(self.task.caveats(records) if records else ()),
        ]
        if inconclusive:
            metrics = {name: value for name, value in metrics.items() if name.startswith("clean_")}
            advice = (
                "; `auto` works round this"
                if "gradient" in inconclusive and job.attack.name != "auto"
                else ""
            )
            warnings.append(f"Inconclusive: {inconclusive}{advice}.")
        return Result(
            task=self.task.name,
            model=job.victim.model,
            data=job.data,
            defence=job.victim.defence and job.victim.defence.label,
            attack=job.attack_label,
            norm=job.threat.norm,
            eps=job.threat.eps,
            n=len(records),
            metrics=metrics,
            warnings=list(dict.fromkeys(warnings)),
            headline=None if inconclusive else headline,
            inconclusive=inconclusive,
            source=job.source.model if job.role == "transfer" else None,
            role=job.role,
            quantize=job.threat.quantize,
            settings=job.attack.model_dump(mode="json", exclude={"eps", "norm"}),
        )

    def of_role(self, *roles: str) -> list[Result]:
        return [self.finished[job.key].result for job in self.jobs if job.role in roles]

    def worst_cases(self) -> Iterator[Result]:
        # An attacker who knows of a defence can still ignore it, so the unaware attack counts too.
        attacked = (
            job for job in self.jobs if job.role in ("direct", "unaware") and job.attack.name != "none"
        )
        for group in _grouped(
            attacked, lambda j: (j.victim.label, j.data, j.threat.norm, j.threat.eps, j.attack.goal)
        ):
            results = {job.key: self.finished[job.key].result for job in group}
            direct = [results[job.key] for job in group if job.role == "direct"]
            sound = [job for job in group if not results[job.key].inconclusive]
            failed = [result for result in direct if result.inconclusive]
            if not direct:
                continue
            if failed and not any(job.role == "direct" and job.attack.name == "auto" for job in sound):
                worst = failed[0].model_copy()  # what the others left standing proves nothing
            elif len(group) == 1:
                worst = direct[0].model_copy()
            else:
                worst = self._result(sound[0], self._worst(map(self.records, sound)), [], None)
                worst.cost, worst.settings = sum((result.cost for result in direct), Cost()), {}
            worst.role, worst.attack = "worst", " + ".join(result.attack for result in direct)
            yield worst

    def comparisons(self) -> Iterator[Comparison]:
        direct = (job for job in self.jobs if job.role == "direct" and self.finished[job.key].result.headline)
        for group in _grouped(
            direct,
            lambda j: (
                j.data,
                j.victim.defence and j.victim.defence.label,
                j.attack.label,
                j.threat.norm,
                j.threat.eps,
            ),
        ):
            if len(group) < 2:
                continue
            scores = {
                job.key: {r["example"]: s for r in self.records(job) if (s := self.task.score(r)) is not None}
                for job in group
            }
            pairs = (
                itertools.combinations(group, 2)
                if len(group) <= ALL_PAIRS_UP_TO
                else ((group[0], job) for job in group[1:])
            )
            for first, second in pairs:
                ours, theirs = scores[first.key], scores[second.key]
                differences = np.array(
                    [score - theirs[example] for example, score in ours.items() if example in theirs]
                )
                if len(differences):
                    result = self.finished[first.key].result
                    yield Comparison(
                        **result.model_dump(include={"data", "defence", "attack", "norm", "eps"}),
                        metric=result.headline,
                        first=first.victim.model,
                        second=second.victim.model,
                        difference=bootstrap(differences),
                        p_value=sign_test(int((differences > 0).sum()), int((differences < 0).sum())),
                    )

    def figures(self) -> Iterator[Figure]:
        direct = (job for job in self.jobs if job.role == "direct" and self.finished[job.key].result.headline)
        for group in _grouped(direct, lambda job: (job.victim.label, job.data)):
            for figure in self.task.figures([self.finished[job.key] for job in group]):
                figure.section = figure.section or f"{group[0].victim.label} on {group[0].data}"
                yield figure
