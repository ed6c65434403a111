"""Figures as data. Tasks describe them, the run folder stores them, and the report draws them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from feint.core.stats import Estimate

FIGURES_FILE = "figures.json"
WEAKEST = 4
"""The examples of a result that are pictured."""


class _Figure(BaseModel):
    title: str
    caption: str = ""
    section: str = ""
    """What the figure is about, such as a model and data set. The report groups figures by it."""


class Series(BaseModel):
    label: str
    y: list[float | None]
    x: list[float] = []
    """For `Lines` only; bars and radars take their positions from the figure's categories."""
    low: list[float] = []
    high: list[float] = []
    dashed: bool = False

    @classmethod
    def of(cls, label: str, estimates: Sequence[Estimate], x: Sequence[float]) -> Self:
        """With a band if every estimate has an interval."""
        bounds = [
            (each.low, each.high) for each in estimates if each.low is not None and each.high is not None
        ]
        low, high = (
            map(list, zip(*bounds, strict=True)) if bounds and len(bounds) == len(estimates) else ([], [])
        )
        return cls(label=label, x=list(x), y=[each.value for each in estimates], low=low, high=high)


class Lines(_Figure):
    kind: Literal["lines"] = "lines"
    x_label: str
    y_label: str
    series: list[Series]
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    percent: bool = False
    """Show y, a fraction, as a percentage."""


class Bars(_Figure):
    kind: Literal["bars"] = "bars"
    categories: list[str]
    y_label: str
    series: list[Series]
    percent: bool = False


class Radar(_Figure):
    kind: Literal["radar"] = "radar"
    categories: list[str]
    series: list[Series]


class Table(_Figure):
    kind: Literal["table"] = "table"
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many leading columns hold names, not figures."""


class Picture(BaseModel):
    image: str
    """A data URI from `images.thumbnail`."""
    caption: str


class Strip(BaseModel):
    """The pictures of one example, side by side."""

    title: str
    pictures: list[Picture]
    rank: float = 0
    """Lower for a weaker example."""
    facts: dict[str, Any] = {}
    """What the task needs to draw on it later."""


class Gallery(_Figure):
    kind: Literal["gallery"] = "gallery"
    strips: list[Strip]
    wide: bool = False
    """Give each strip the page's whole width, as video frames need."""


Figure = Annotated[Lines | Bars | Radar | Table | Gallery, Field(discriminator="kind")]
FIGURES = TypeAdapter(list[Figure])


def showing(shown: int, total: int, what: str) -> str:
    """For a caption, a sentence on what was left out, if anything was."""
    return f" Showing {shown:,} of {total:,} {what}." if shown < total else ""
