"""The progress bar."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from feint.core.attacks.base import Attack
from feint.core.engine import Engine

USUAL_STEPS = 100


def wanted(progress: bool | None) -> bool:
    """By default, in a terminal or a notebook."""
    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter if progress is None else progress


def progress_bar(shown: bool, *, transient: bool = False) -> bars.Progress:
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not shown,
        transient=transient,
    )


def expected_passes(attack: Attack) -> float:
    """For one example, before any has been seen."""
    return 2 + math.fsum(attack.expected_steps or [USUAL_STEPS] * 2) / 2


@contextmanager
def following(engine: Engine, expected: float, tick: Callable[[float], None]) -> Iterator[None]:
    """Tell `tick` what share of an attack is done, judged by its passes. Past 80% the share slows down."""
    cost, start = engine.cost, engine.cost.forward

    def watch() -> None:
        share = (cost.forward - start) / max(expected, 1)
        tick(share if share < 0.8 else 1 - 0.16 / share)

    idle, cost.watch = cost.watch, watch
    try:
        yield
    finally:
        cost.watch = idle
