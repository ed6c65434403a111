"""A job's records as a result: its figures, its warnings, and what was really done."""

from collections.abc import Iterable, Sequence

from feint.core.advice import assumed, sound
from feint.core.attacks.verdict import too_many, unknown_summary
from feint.core.grouping import grouped
from feint.core.summary import BLACK_BOX, ClassResult, Result, least_access
from feint.core.task import Record, Task
from feint.runs.manifest import JobSpec
from feint.runs.store import Totals

MOST_CLASSES = 1000


def _scored(records: Iterable[Record]) -> list[Record]:
    return [record for record in records if "left_out" not in record]


def result_of(task: Task, job: JobSpec, records: Sequence[Record], totals: Totals) -> Result:
    key, scored = job.key, _scored(records)
    metrics = task.summarise(scored) if scored else {}
    left_out = grouped((record for record in records if "left_out" in record), lambda r: r["left_out"])
    unknown = [record["unknown"] for record in scored if "unknown" in record]
    why = unknown_summary(unknown, len(scored), task.unit)
    inconclusive = totals.inconclusive or (why if too_many(len(unknown), len(scored)) else None)
    if not (inconclusive or metrics):
        cause = "; ".join(left_out) or "none has anything to score"
        inconclusive = f"all {task.unit} were left out: {cause}"
    warnings = [
        *job.notes,
        *totals.warnings,
        *(
            sound(f"{len(some)} of {len(records)} {task.unit} were left out: {r}.")
            for r, some in left_out.items()
        ),
        *(task.caveats(scored) if scored else ()),
    ]
    transfers = job.role == "transfer" and task.transfer_metric in metrics
    headline = task.transfer_metric if transfers else next(iter(metrics), None)
    if inconclusive:
        metrics = {name: value for name, value in metrics.items() if name.startswith("clean_")}
        untried = "gradient" in inconclusive and key.attack.name != "auto"
        remedy = "try `auto`" if untried else "mend that, and run again"
        warnings.append(f"Inconclusive: {inconclusive}. There is no figure to trust; {remedy}.")
    elif unknown:
        warnings.append(sound(f"{why}; they are not counted as robust."))
    used = least_access(record.get("access") for record in scored)
    caps = [record.get("cap") for record in scored]
    cap = key.threat.cap or (max(filter(None, caps)) if caps and all(caps) else None)
    if any(caps) and not key.threat.cap:
        fact = f"{job.name_of('attack')} capped each value's change."
        warnings.append(assumed(fact, "give `cap=1`, which searches the whole budget"))
    return Result(
        task=task.name,
        model=job.name_of("model"),
        data=job.name_of("data"),
        defence=job.name_of("defence") or None,
        attack=job.name_of("attack"),
        norm=key.threat.norm,
        eps=key.threat.eps,
        n=len(records),
        metrics=metrics,
        cost=totals.cost,
        warnings=list(dict.fromkeys(warnings)),
        headline=None if inconclusive else headline,
        inconclusive=inconclusive,
        source=key.source if job.role == "transfer" else None,
        role=job.role,
        quantize=key.threat.quantize,
        cap=cap,
        access="transfer" if job.role == "transfer" else used or job.access,
        black_box=used in BLACK_BOX and job.access not in BLACK_BOX,
        masked=bool(key.threat.mask),
        unknown=len(unknown),
        relative=not job.labelled or bool(headline and task.metrics[headline].relative),
        settings=job.settings | ({"cap": cap} if "cap" in job.settings else {}),
        precision=totals.precision,
        folders={} if inconclusive else job.folders,
    )


def add_classes(task: Task, result: Result, records: Iterable[Record]) -> None:
    """Give a headline its figures by class, the weakest first."""
    sign, scored = next(iter(task.metrics.values())).sign, _scored(records)

    def merit(each: ClassResult) -> list[float]:
        return [sign * figure.value for figure in (each.attacked, each.clean) if figure]

    result.class_kind = task.class_kind(scored)
    result.classes = sorted(task.by_class(scored, attacked=result.attack != "none"), key=merit)[:MOST_CLASSES]
