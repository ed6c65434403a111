"""``--fail-under`` and ``--fail-over``."""

from feint.core.errors import InputError
from feint.core.summary import Result, Summary
from feint.core.task import Task
from feint.runs.study import Study


def check_gate(study: Study, task: Task) -> None:
    """Refuse, before the run, a gate that points the wrong way or can never be met."""
    metric = next(iter(task.metrics.values()))
    right, wrong = ("under", "over") if metric.better == "higher" else ("over", "under")
    if getattr(study, f"fail_{wrong}") is not None:
        raise InputError(
            f"in {task.name}, a {metric.better} headline is better; use --fail-{right}, not --fail-{wrong}"
        )
    if study.fail_under is not None and study.fail_under > 1:
        raise InputError(f"--fail-under takes a fraction; did you mean {study.fail_under / 100:g}?")


def worst_result(summary: Summary) -> Result:
    """The result with the worst headline; an inconclusive one comes first."""

    def merit(result: Result) -> float:
        if result.headline is None:
            return float("-inf")
        return result.metrics[result.headline].value * (
            1 if summary.measures[result.headline].better == "higher" else -1
        )

    return min(summary.worst_case or summary.results, key=merit)


def failures(study: Study, summary: Summary) -> list[str]:
    """Why the run does not pass, if it does not."""
    reasons = [
        f"{r.attack} on {r.model} is inconclusive: {r.inconclusive}"
        for r in summary.results
        if r.inconclusive
    ]
    worst = worst_result(summary)
    if worst.headline is not None:
        metric, value = summary.measures[worst.headline], worst.metrics[worst.headline].value
        found = f"{metric.label} of {worst.model} is {metric.show(value)}"
        if study.fail_under is not None and value < study.fail_under:
            reasons.append(f"{found}, under the gate of {metric.show(study.fail_under)}")
        if study.fail_over is not None and value > study.fail_over:
            reasons.append(f"{found}, over the gate of {metric.show(study.fail_over)}")
    return reasons
