"""What the two tasks share as tasks."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.figures import WEAKEST, Bars, Figure, Gallery, Series
from feint.core.io.images import require_batch
from feint.core.stats import Estimate, maximum
from feint.core.task import Defence, Finished, Record, Shard, Task
from feint.core.threats import Threat
from feint.dense.data import DenseData
from feint.dense.evaluation import DenseEvaluation
from feint.dense.model import DenseModel

Breakdown = dict[str, tuple[float, float]]
"""For each class or size, the clean figure and the attacked one."""


class DenseTask(Task):
    unit = "images"
    default_eps: ClassVar = {"linf": 2 / 255, "l2": 2.0}
    nested_budgets = True

    def defend(self, model: DenseModel, defence: Defence) -> DenseModel:
        defended = copy.copy(model)
        defended.defence = defence
        return defended

    def describe(self, model: DenseModel, data: DenseData) -> dict[str, str]:
        height, width = data.read(0, torch.device("cpu")).pixels.shape[2:]
        facts = {"Input": f"{height} x {width}", "Normalisation": "the model's own; it is given [0, 1]"}
        if model.input_size and (size := model.input_size((height, width))) != (height, width):
            facts["Input"] += ", which the model makes {} x {}".format(*size)
        if model.statistics:
            mean, std = (", ".join(f"{value:.3g}" for value in each) for each in model.statistics)
            facts["Normalisation"] = f"mean {mean}; deviation {std}"
        return facts

    @abstractmethod
    def pooled(self, records: Sequence[Record], prefix: str) -> dict[str, Estimate]:
        """The figures, headline first, from the records' entries that start with `prefix`."""

    @abstractmethod
    def breakdowns(self, records: Sequence[Record]) -> dict[str, Breakdown]:
        """By what the figure is broken down, as in ``IoU by class``."""

    def class_breakdown(self, records: Sequence[Record]) -> Breakdown:
        classes = self.by_class(records, attacked=True)
        return {
            each.name: (each.clean.value, each.attacked.value)
            for each in classes
            if each.clean and each.attacked
        }

    def problems(self, shard: Shard, attack: Attack, threat: Threat) -> Iterator[Problem]:
        for evaluation in map(self.evaluation, shard.one_by_one()):
            assert isinstance(evaluation, DenseEvaluation)
            yield evaluation.problem(threat)

    def given(self, inputs: Any, truth: Any) -> tuple[Any, Tensor]:
        require_batch(inputs)
        return inputs if truth is None else (inputs, truth), inputs

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        clean = {f"clean_{name}": figure for name, figure in self.pooled(records, "clean_").items()}
        clean = {name: figure for name, figure in clean.items() if name in self.metrics}
        if "linf" not in records[0] or not clean:
            return clean
        return self.pooled(records, "") | clean | {"linf": maximum([record["linf"] for record in records])}

    def unattacked(self, record: Record) -> Record:
        clean = {
            name.removeprefix("clean_"): value for name, value in record.items() if name.startswith("clean_")
        }
        return {name: value for name, value in record.items() if name != "unknown"} | clean

    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        attacked = [each for each in finished if each.result.attack != "none"]
        titles = [f"{each.result.attack} at {each.result.budget}" for each in attacked]
        found = [self.breakdowns(each.records()) for each in attacked]
        figures: list[Figure] = [
            _bars(kind, titles, [each[kind] for each in found]) for kind in (found or [{}])[0]
        ]
        return figures + [
            Gallery(
                title=f"The weakest examples under {title}",
                caption="Those that lose most of their own figure.",
                strips=each.strips[:WEAKEST],
                wide=True,
            )
            for title, each in zip(titles, attacked, strict=True)
            if each.strips
        ]


def _bars(kind: str, titles: Sequence[str], found: Sequence[Breakdown]) -> Bars:
    def kept(name: str) -> float:
        clean = found[0][name][0]
        return sum(each[name][1] for each in found if name in each) / clean if clean > 0 else float("inf")

    names = sorted(found[0], key=kept)
    series = [Series(label="clean", y=[found[0][name][0] for name in names])]
    series += [
        Series(label=title, y=[each[name][1] if name in each else None for name in names])
        for title, each in zip(titles, found, strict=True)
    ]
    caption = "Those that lose the largest share of their clean figure come first."
    return Bars(
        title=kind, caption=caption, categories=names, y_label=kind.partition(" by ")[0], series=series
    )
