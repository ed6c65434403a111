"""Lines, bars and radars as inline SVG, whose legends are left to the page, or as files."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from feint.core.figures import Bars, Lines, Radar, Series, showing
from feint.core.text import printable

Chart = Lines | Bars | Radar
Panel = Canvas | SubFigure

COLOURS = [
    "#2f5fd0",
    "#d9480f",
    "#0b8a6b",
    "#9c36b5",
    "#c79100",
    "#1098ad",
    "#d6336c",
    "#5c940d",
    "#6b4f3a",
    "#495057",
    *(
        "#8fb0f5",
        "#ffa070",
        "#63d6b6",
        "#d59be3",
        "#f0cf62",
        "#7ad3e2",
        "#f59bbb",
        "#b0d96a",
        "#bfa18a",
        "#adb5bd",
    ),
]
WIDTH = 4.8
MAX_SERIES = 20
MAX_CATEGORIES = 60

_STYLE = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "feint",
    "text.parse_math": False,
    "font.size": 10,
    "font.family": "DejaVu Sans",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#c9ced6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e9ebef",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "ytick.major.pad": 6,
    "lines.linewidth": 1.8,
    "lines.markersize": 4,
}


def coloured(series: Sequence[Series]) -> Iterator[tuple[Series, str]]:
    return zip(series, itertools.cycle(COLOURS))


def trimmed(figure: Chart) -> Chart:
    """No more series and categories than can be read, with a caption that says so."""
    series, changes = figure.series[:MAX_SERIES], {}
    caption = figure.caption + showing(MAX_SERIES, len(figure.series), "series")
    if not isinstance(figure, Lines) and len(figure.categories) > MAX_CATEGORIES:
        caption += showing(MAX_CATEGORIES, len(figure.categories), "categories")
        changes = {"categories": figure.categories[:MAX_CATEGORIES]}
        series = [
            each.model_copy(update={key: getattr(each, key)[:MAX_CATEGORIES] for key in ("y", "low", "high")})
            for each in series
        ]
    return figure.model_copy(update={"series": series, "caption": caption.strip(), **changes})


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a browser sets the text, in its own fonts
        yield


def _drawn(figure: Chart, canvas: Panel) -> None:
    match figure:
        case Lines():
            _lines(figure, canvas)
        case Bars():
            _bars(figure, canvas)
        case Radar():
            _radar(figure, canvas)


def _height(figure: Chart) -> float:
    if isinstance(figure, Bars):
        return 0.6 + max(len(figure.categories), 1) * (0.22 + 0.06 * max(len(figure.series), 1))
    return 3.1 if isinstance(figure, Lines) else 3.5


def draw(figure: Chart) -> str:
    """An ``<svg>`` element. Margins are fixed, since fitting them would triple the time."""
    with _styled():
        _drawn(figure, canvas := Canvas((WIDTH, _height(figure))))
        text = io.StringIO()
        canvas.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def document(figures: Sequence[Chart], kind: str, creator: str, *, titled: bool) -> bytes:
    """A PDF with a page for each chart, or an SVG with one under the other. Each has its legend."""
    from matplotlib.backends.backend_pdf import PdfPages

    content, figures = io.BytesIO(), list(map(trimmed, figures))
    with _styled():
        if kind == "svg":
            metadata = {"Creator": creator, "Date": None, "Format": None, "Type": None}
            _stacked(figures, titled).savefig(content, format="svg", bbox_inches="tight", metadata=metadata)
        else:
            with PdfPages(content, metadata={"Creator": creator, "CreationDate": None}) as pages:
                for figure in figures:
                    pages.savefig(_stacked([figure], titled), bbox_inches="tight")
    return content.getvalue()


def _stacked(figures: Sequence[Chart], titled: bool) -> Canvas:
    heights = [
        each for f in figures for each in (0.7 * titled + 0.01, _height(f), 0.22 * len(f.series) + 0.4)
    ]
    canvas = Canvas((WIDTH, sum(heights)))
    panels: Any = canvas.subfigures(len(heights), height_ratios=heights, hspace=0, facecolor="none")
    for figure, above, middle, below in zip(figures, panels[::3], panels[1::3], panels[2::3], strict=True):
        _drawn(figure, middle)
        if titled:
            above.text(0.02, 0.05, textwrap.fill(printable(figure.title), 56), weight="bold", size=9)
        lines = [
            Line2D([], [], color=colour, linestyle=_dashes(each)) for each, colour in coloured(figure.series)
        ]
        labels = [printable(each.label) for each in figure.series]
        cut = figure.caption[figure.caption.find("Showing") :] if "Showing" in figure.caption else None
        below.legend(lines, labels, loc="upper left", frameon=False, fontsize=9, title=cut, alignment="left")
    return canvas


def _dashes(series: Series) -> Literal["--", "-"]:
    return "--" if series.dashed else "-"


def _lines(figure: Lines, canvas: Panel) -> None:
    axes = canvas.add_axes((0.15, 0.16, 0.81, 0.8), xlabel=figure.x_label, ylabel=figure.y_label)
    shade = 0.3 / (len(figure.series) + 1)  # overlapping bands must not hide the lines
    for series, colour in coloured(figure.series):
        x, y = series.x or range(len(series.y)), np.array(series.y, dtype=float)
        marker = "o" if len(y) <= 16 else ""
        axes.plot(x, y, color=colour, linestyle=_dashes(series), marker=marker)
        if series.low and series.high:
            axes.fill_between(x, series.low, series.high, color=colour, alpha=shade, linewidth=0)
    if figure.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=3))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if figure.percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if figure.y_range:
        low, high = figure.y_range
        axes.set_ylim(low - 0.02 * (high - low), high + 0.02 * (high - low))
    axes.margins(x=0.02)


def _bars(figure: Bars, canvas: Panel) -> None:
    """Horizontal, so that categories stay legible on a phone."""
    count, lanes = len(figure.categories), max(len(figure.series), 1)
    height = _height(figure)
    labels = [_wrapped(category, 22) for category in figure.categories]
    left = 0.05 + 0.015 * max((len(line) for label in labels for line in label.splitlines()), default=0)
    axes = canvas.add_axes((left, 0.52 / height, 0.96 - left, 1 - 0.6 / height), xlabel=figure.y_label)
    for lane, (series, colour) in enumerate(coloured(figure.series)):
        places = np.arange(count) + (lane - (lanes - 1) / 2) * 0.75 / lanes
        axes.barh(places, np.array(series.y, dtype=float), 0.68 / lanes, color=colour)
        if series.low and series.high:
            axes.hlines(places, series.low, series.high, color="#16202e", linewidth=1)
    axes.set_yticks(range(count), labels)
    axes.set_ylim(max(count, 1) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if figure.percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False, axis="y")


def _radar(figure: Radar, canvas: Panel) -> None:
    axes = canvas.add_axes((0.1, 0.14, 0.8, 0.72), polar=True)
    angles = np.linspace(0, 2 * np.pi, len(figure.categories), endpoint=False)
    for series, colour in coloured(figure.series):
        x, y = np.append(angles, angles[:1]), np.array([*series.y, *series.y[:1]], dtype=float)
        axes.plot(x, y, color=colour, linestyle=_dashes(series), marker="o", markersize=3)
        axes.fill(x, y, color=colour, alpha=0.06)
    axes.set_xticks(angles, [_wrapped(category, 14) for category in figure.categories])
    for label, across in zip(axes.get_xticklabels(), np.cos(angles), strict=True):
        label.set_horizontalalignment("left" if across > 0.2 else "right" if across < -0.2 else "center")
    axes.tick_params(pad=0, labelsize=9)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_locator(MaxNLocator(4, prune="lower"))


def _wrapped(label: str, width: int) -> str:
    return textwrap.fill(label, width, max_lines=2, placeholder="…")
