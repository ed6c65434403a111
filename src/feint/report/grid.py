"""A table as data, which one template draws."""

from collections.abc import Sequence
from dataclasses import dataclass

from feint.core.figures import Table
from feint.core.summary import Comparison, Summary
from feint.report.reading import Measurement, metric

MAX_ROWS = 300
MAX_COLUMNS = 30
MAX_CELLS = 3000


@dataclass(frozen=True)
class Cell:
    text: str = ""
    note: str = ""
    """Small print under the text, such as an interval."""
    damage: float | None = None
    """From 0 to 1: how strongly the cell is tinted."""
    style: str = ""

    @classmethod
    def of(cls, figure: Measurement | None, style: str = "") -> "Cell":
        return cls(str(figure), figure.interval, style=style) if figure else cls()

    @classmethod
    def tinted(cls, figure: Measurement, scale: float, style: str = "") -> "Cell":
        share, has_interval = min(max(figure.estimate.value / scale, 0), 1), figure.estimate.low is not None
        damage = 1 - share if figure.metric.better == "higher" else share
        return cls(str(figure), figure.interval * has_interval, damage, style)

    @classmethod
    def better(cls, summary: Summary, test: Comparison) -> "Cell":
        if not test.supported:
            return cls("too close to call", style="aside")
        ahead = Measurement(metric(summary, test.metric), test.difference).merit > 0
        return cls(test.first if ahead else test.second, style="strong")


INCONCLUSIVE = Cell("inconclusive", style="doubt")


@dataclass(frozen=True)
class Grid:
    title: str
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    """A row of one cell under a longer header is a heading for the rows below it."""
    caption: str = ""
    labels: int = 1
    """How many leading columns hold names, not figures."""

    @classmethod
    def of(cls, table: Table) -> "Grid":
        return cls(
            table.title,
            list(map(Cell, table.header)),
            [list(map(Cell, row)) for row in table.rows],
            table.caption,
            table.labels,
        )

    @property
    def shown(self) -> tuple[int, int]:
        """The numbers of rows and columns that fit on a page."""
        columns = min(len(self.header), MAX_COLUMNS)
        return min(len(self.rows), MAX_ROWS, MAX_CELLS // max(columns, 1)), columns
