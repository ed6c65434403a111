"""A table as data, which one template draws."""

from collections.abc import Sequence
from dataclasses import dataclass

from feint.report.reading import Measurement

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

    @property
    def shown(self) -> tuple[int, int]:
        """The numbers of rows and columns that fit on a page."""
        columns = min(len(self.header), MAX_COLUMNS)
        return min(len(self.rows), MAX_ROWS, MAX_CELLS // max(columns, 1)), columns
