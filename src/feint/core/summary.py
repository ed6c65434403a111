"""The schema of ``summary.json``."""

from typing import Any, Literal

from pydantic import BaseModel

from feint.core.stats import Estimate

FORMAT = 1
SUMMARY_FILE = "summary.json"


class Metric(BaseModel, frozen=True):
    """How to read a figure."""

    label: str
    better: Literal["higher", "lower"]
    """The direction that is good for the model's owner."""
    unit: Literal["percent", "score", "px", "levels", "count", "number"] = "number"
    """``percent`` is stored as a fraction; ``levels`` is a pixel change, shown out of 255."""
    clean: str | None = None
    """The metric that holds the same figure without an attack."""

    def show(self, value: float) -> str:
        match self.unit:
            case "percent":
                return f"{value:.1%}"
            case "score":
                return f"{value:.3f}"
            case "px":
                return f"{value:.2f} px"
            case "levels":
                return f"{value * 255:.3g}/255"
            case "count":
                return f"{value:,.0f}"
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


class Cost(BaseModel):
    """The attack and its verification, without loading and the shared clean pass."""

    seconds: float = 0
    forward: int = 0
    backward: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(**{name: value + getattr(other, name) for name, value in self})


class Result(BaseModel):
    """One model, data set, defence, attack and budget."""

    task: str
    model: str
    data: str
    defence: str | None = None
    attack: str
    norm: str
    eps: float
    n: int
    metrics: dict[str, Estimate]
    cost: Cost = Cost()
    warnings: list[str] = []
    headline: str | None
    """The metric that the verdict rests on; None when the result is inconclusive."""
    inconclusive: str | None = None
    source: str | None = None
    """In a transfer result, the model that the examples were made on."""
    role: Literal["direct", "transfer", "unaware", "undefended", "worst"] = "direct"
    """``unaware``: made without knowing of the defence. ``undefended``: the defence's baseline.
    ``worst``: each example's worst case over the attacks that share a budget and a goal."""
    quantize: bool = False
    settings: dict[str, Any] = {}
    precision: str | None = None

    @property
    def budget(self) -> str:
        return show_budget(self.norm, self.eps)


class Comparison(BaseModel):
    """A paired test of two models' headline figures on the same examples."""

    data: str
    defence: str | None
    attack: str
    norm: str
    eps: float
    metric: str
    first: str
    second: str
    difference: Estimate
    """First minus second, averaged over examples."""
    p_value: float


class Summary(BaseModel):
    format: int = FORMAT
    complete: bool
    results: list[Result]
    """Direct results in the order given, then transfer results."""
    worst_case: list[Result] = []
    """The headline of each model, data set, defence, budget and goal that was attacked."""
    context: list[Result] = []
    """The ``unaware`` and ``undefended`` results that put a defence in perspective."""
    comparisons: list[Comparison] = []
    measures: dict[str, Metric] = {}
    title: str = ""
    command: str = ""
    """How to make the run again."""
    seed: int = 0
    environment: dict[str, str] = {}


def show_budget(norm: str, eps: float) -> str:
    levels = round(eps * 255, 2)
    amount = (
        f"{levels:g}/255"
        if norm == "linf" and abs(levels - eps * 255) < 1e-6 and levels <= 64
        else f"{eps:.4g}"
    )
    return f"{ {'linf': 'Linf', 'l2': 'L2', 'mean-l1': 'mean L1'}[norm] } {amount}"
