"""The files of a run folder, and the schema of ``summary.json``."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from feint.core.keys import show_budget
from feint.core.stats import Estimate

FORMAT = 2
SIGNIFICANCE = 0.05
FEWEST = 5
"""Examples of a class, below which no sentence singles it out."""
SUMMARY_FILE = "summary.json"
MANIFEST_FILE = "study.json"
STORE_FILE = "records.sqlite"
EXAMPLES_FILE = "examples.csv"
REPORT_FILE = "report.html"

Access = Literal["gradients", "surrogate gradients", "scores", "boxes", "labels", "transfer", "none"]
"""What an attack uses of the model, from the most to the least."""
BLACK_BOX = ("scores", "boxes", "labels")
CORRUPTED = "corrupted_"
"""What the name of a figure under a corruption starts with."""
PROVED = ("certified_accuracy", "undecided", "broken")
"""The metrics that only a proof has."""
Role = Literal["direct", "transfer", "source", "unaware", "undefended", "proof", "corruption"]
"""``source``: the examples made for transfer, on the model that they were made on. ``unaware``: made without
knowing of the defence. ``undefended``: the defence's baseline. ``proof``: a method of ``--certify``."""


def least_access(used: Iterable[Access | None], *, most: bool = False) -> Access | None:
    return (min if most else max)(filter(None, used), key=get_args(Access).index, default=None)


class Metric(BaseModel, frozen=True):
    """How to read a figure."""

    label: str
    better: Literal["higher", "lower"]
    """The direction that is good for the model's owner."""
    unit: Literal["percent", "score", "px", "levels", "count", "number"] = "number"
    """``percent`` is stored as a fraction; ``levels`` is a pixel change, shown out of 255."""
    clean: str | None = None
    """The metric that holds the same figure without an attack."""
    relative: bool = False
    """Whether it measures a change from the clean output, and so is zero without an attack."""
    spoken: str | None = None
    """What a sentence calls it, if not by its label."""
    without_truth: str | None = None
    """Its label where the model's own clean output stands in for the ground truth."""
    sentence: str | None = None
    """How the verdict gives it beside the headline, with ``{}`` for the figure."""

    @property
    def sign(self) -> int:
        """The factor that makes a larger value the better one."""
        return 1 if self.better == "higher" else -1

    def show(self, value: float) -> str:
        match self.unit:
            case "percent":
                return f"{value:.1%}"
            case "score":
                return f"{value:.3f}"
            case "px":
                return f"{value:.2g} px" if 0 < abs(value) < 0.1 else f"{value:.2f} px"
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


class ClassResult(BaseModel):
    """A result's headline for one class, or whatever else its task groups examples by."""

    name: str
    n: int
    clean: Estimate | None
    attacked: Estimate | None
    becomes: dict[str, int] = {}
    """The wrong answers that its examples are given most often under attack."""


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
    role: Role | Literal["worst"] = "direct"
    """``worst``: each example's worst case over all that was verified inside the threat."""
    quantize: bool = False
    cap: float | None = None
    """A further bound on each value, under which the search ran."""
    masked: bool = False
    """Whether the attack was confined to a region."""
    access: Access | None = None
    black_box: bool = False
    """Whether an attack that wanted gradients had to settle for a black-box search."""
    unknown: int = 0
    """The examples of which nothing can be said. They are not counted as robust."""
    relative: bool = False
    """Whether the headline is measured against the model's own clean output, and not against the truth."""
    settings: dict[str, Any] = {}
    precision: str | None = None
    classes: list[ClassResult] = []
    """For a worst case, or a run without an attack: the weakest first."""
    class_kind: str = "class"
    """What those are, such as ``sequence``."""
    folders: dict[str, str] = {}
    """By kind, where in the run folder its images, tensors, videos and result files are."""

    @property
    def subject(self) -> str:
        """The model with its defence."""
        return f"{self.model} with {self.defence}" if self.defence else self.model

    @property
    def budget(self) -> str:
        return show_budget(self.norm, self.eps, self.cap, self.masked)


class ClassDifference(BaseModel):
    name: str
    n: int
    clean: Estimate | None
    attacked: Estimate | None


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
    """First minus second, on the examples that both met."""
    p_value: float
    clean_difference: Estimate | None = None
    classes: list[ClassDifference] = []

    @property
    def supported(self) -> bool:
        """Whether the test, and the interval if there is one, rule out chance."""
        gap = self.difference
        return self.p_value < SIGNIFICANCE and (gap.value != 0 if gap.low is None else gap.clear_of_zero)


class Summary(BaseModel):
    format: int = FORMAT
    complete: bool
    results: list[Result]
    """Direct results in the order given, then transfer results."""
    worst_case: list[Result] = []
    """The headline of each model, data set, defence, budget and goal that was attacked."""
    context: list[Result] = []
    """The ``unaware`` and ``undefended`` results that put a defence in perspective."""
    proofs: list[Result] = []
    """For each model, data set and budget, what was proved, beside the worst case if there is one."""
    corruptions: list[Result] = []
    """One for each model, data set, corruption and severity. `attack` names it, and `eps` is the severity."""
    corruption_means: list[Result] = []
    """Their mean, for each model and data set."""
    comparisons: list[Comparison] = []
    differences: list[Comparison] = []
    """The same for the headlines of models with their defences, also clean and by class."""
    unpaired: list[str] = Field([], exclude=True)
    """In a report on several runs, why some of them are not compared."""
    gates: list[str] = []
    doubts: list[str] = []
    """Why the run's figures cannot be trusted as they stand."""
    measures: dict[str, Metric] = {}
    title: str = ""
    remark: str = ""
    """For a training run, which has no results, what it came to."""
    command: str = ""
    """How to make the run again."""
    seed: int = 0
    environment: dict[str, str] = {}
