"""Paired differences between the headlines of different runs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from feint.core.grouping import grouped
from feint.core.summary import STORE_FILE, Comparison
from feint.core.task import Finished, Task
from feint.report.folders import Run
from feint.runs.aggregate import Headline
from feint.runs.folder import stored_results
from feint.runs.pairing import differences


@dataclass
class _Entry:
    run: int
    task: Task
    finished: Finished
    headline: Headline
    digests: dict[tuple[str, ...], str]
    """Of the data, for each stored shard."""

    @property
    def subject(self) -> str:
        return self.finished.result.subject


def across_runs(runs: Sequence[Run]) -> tuple[list[Comparison], list[str]]:
    """The differences, and a sentence for whatever looks comparable but is not."""
    entries, apart = [], []
    found: list[Comparison] = []
    with ExitStack() as stack:
        for number, run in enumerate(runs):
            for study in (
                stack.enter_context(stored_results(run.folder)) if (run.folder / STORE_FILE).is_file() else ()
            ):
                for each in study.headlines:
                    renamed = replace(each.finished, result=run.renamed(each.finished.result))
                    digests = {
                        tuple(examples): digest for examples, digest in study.store.shards(each.job.id)
                    }
                    entries.append(_Entry(number, study.task, renamed, each, digests))
        for rivals in grouped(entries, lambda entry: (entry.task.name, entry.headline.setting)).values():
            first, *others = rivals
            reasons = [_unlike(first, other) for other in others]
            alike = [first, *(other for other, reason in zip(others, reasons, strict=True) if not reason)]
            found += differences(first.task, [each.finished for each in alike], [each.run for each in alike])
            apart += [
                f"{first.subject} and {other.subject} are not compared: {reason}."
                for other, reason in zip(others, reasons, strict=True)
                if reason
            ]
        settings = [
            {each.headline.setting for each in entries if each.run == run} for run in range(len(runs))
        ]
    apart += [
        f"{runs[0].name} and {run.name} are not compared: they have no budget on data of one name in common."
        for run, own in zip(runs[1:], settings[1:], strict=True)
        if own and settings[0] and own.isdisjoint(settings[0])
    ]
    return found, list(dict.fromkeys(apart))


def _unlike(first: _Entry, second: _Entry) -> str | None:
    if first.headline.attacks != second.headline.attacks:
        return "they met different attacks"
    ours, theirs = (
        {r["example"]: r.get("fingerprint") for r in each.finished.records()} for each in (first, second)
    )
    if not (common := ours.keys() & theirs.keys()):
        return "they share no example"
    if all(ours[example] and theirs[example] for example in common):
        same = all(ours[example] == theirs[example] for example in common)
    elif first.digests.keys() == second.digests.keys():  # format 1 has only each shard's
        same = first.digests == second.digests
    else:
        return "one has format 1, and another sample"
    return None if same else "their data has one name, but differs"
