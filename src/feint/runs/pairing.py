"""Paired differences between results on the same examples, within a run or across runs."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from feint.core.stats import RESAMPLES, Estimate, of_resamples, resampling, sign_test
from feint.core.summary import ClassDifference, Comparison
from feint.core.task import Finished, Record, Task

ALL_PAIRS_UP_TO = 8
"""With more models, each is compared with the first only."""
BY_CLASS_UP_TO = 4
RESAMPLED_WEIGHTS = 10**7


def pairs_of(count: int) -> list[tuple[int, int]]:
    every = itertools.combinations(range(count), 2)
    return list(every if count <= ALL_PAIRS_UP_TO else itertools.islice(every, count - 1))


def compared(
    task: Task, first: Finished, second: Finished, *, clean: bool = False, by_class: bool = False
) -> Comparison | None:
    """None if they share no example. Both are resampled alike, so a pooled figure gets its interval too."""
    theirs = {r["example"]: r for r in second.records() if task.score(r) is not None}
    pairs = [
        (r, theirs[r["example"]])
        for r in first.records()
        if r["example"] in theirs and task.score(r) is not None
    ]
    if not pairs:
        return None
    sides = [list(each) for each in zip(*pairs, strict=True)]
    weights = resampling(len(pairs), min(max(RESAMPLED_WEIGHTS // len(pairs), 200), RESAMPLES))
    counts = Counter(name for record in sides[0] for name in task.classes_of(record))

    def differences(
        ours: list[Record], others: list[Record]
    ) -> tuple[Estimate | None, dict[str, Estimate | None]]:
        (whole, parts), (other_whole, other_parts) = (
            task.reweighted(each, weights) for each in (ours, others)
        )
        shared = [name for name in parts if name in other_parts] if by_class else []
        return _estimate(whole - other_whole, len(pairs)), {
            name: _estimate(parts[name] - other_parts[name], counts[name]) for name in shared
        }

    result, attacked = first.result, first.result.attack != "none"
    difference, after = differences(*sides)
    if difference is None:
        return None
    twins = clean and attacked and task.metrics[str(result.headline)].clean
    unharmed, before = (
        differences(*(list(map(task.unattacked, each)) for each in sides)) if twins else (None, {})
    )
    gaps = np.array([list(map(task.score, pair)) for pair in pairs]) @ [1, -1]
    wins, losses = int((gaps > 0).sum()), int((gaps < 0).sum())
    return Comparison(
        **result.model_dump(include={"data", "defence", "attack", "norm", "eps"}),
        metric=result.headline,
        first=result.model,
        second=second.result.model,
        difference=difference,
        # Winning on most examples is no evidence for a difference that points the other way.
        p_value=sign_test(wins, losses) if (wins - losses) * difference.value >= 0 else 1,
        clean_difference=unharmed,
        classes=[
            ClassDifference(
                name=name,
                n=counts[name],
                clean=before.get(name) if attacked else each,
                attacked=each if attacked else None,
            )
            for name, each in after.items()
        ],
    )


def _estimate(figures: np.ndarray, n: int) -> Estimate | None:
    return of_resamples(figures, n) if np.isfinite(figures[0]) else None


def differences(
    task: Task, rivals: Sequence[Finished], among: Sequence[int] | None = None
) -> Iterator[Comparison]:
    """Later headlines minus earlier ones, and the best and the worst against their neighbours.

    With `among`, which numbers each one's run, only those of different runs are compared.
    """
    ranked = sorted(
        range(len(rivals)), key=lambda at: rivals[at].result.metrics[str(rivals[at].result.headline)].value
    )
    ends = [
        sorted(pair)
        for pair in (ranked[:2], ranked[-2:], ranked[:: max(len(ranked) - 1, 1)])
        if len(pair) == 2
    ]
    for earlier, later in dict.fromkeys([*pairs_of(len(rivals)), *map(tuple, ends)]):
        if among is None or among[earlier] != among[later]:
            first, second = rivals[later], rivals[earlier]
            by_class = earlier == 0 and len(rivals) <= BY_CLASS_UP_TO
            if found := compared(task, first, second, clean=True, by_class=by_class):
                names = {"first": first.result.subject, "second": second.result.subject, "defence": None}
                yield found.model_copy(update=names)
