"""Image classification as a task."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from feint.classification import metrics
from feint.classification.attacks import ATTACKS
from feint.classification.data.examples import Examples
from feint.classification.data.layouts import open_images
from feint.classification.evaluation import ImageEvaluation
from feint.classification.models.classifier import Classifier
from feint.classification.models.loading import MODELS, load_classifier
from feint.core.figures import Figure, Gallery, Lines, Series
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate
from feint.core.task import Defence, Finished, Record, Shard, ShardEvaluation, Task

SHARD_VALUES = {"cpu": 5_000_000, "cuda": 80_000_000}  # 33 and 531 photos of 224 x 224
SHARD_LIMIT = {"cpu": 500, "cuda": 4000}


class Classification(Task):
    name = "classification"
    models = MODELS
    attacks = ATTACKS
    metrics = metrics.METRICS
    default_eps = {"linf": 4 / 255, "l2": 0.5}  # noqa: RUF012
    nested_budgets = True
    transfer_metric = "transfer_rate"

    def claims_model(self, model: object) -> bool:
        return isinstance(model, Classifier)

    def claims_data(self, spec: DataSpec) -> bool:
        return False  # it takes whatever no other task claims

    def load_model(self, spec: ModelSpec) -> Classifier:
        return load_classifier(spec)

    def open_data(self, spec: DataSpec, model: Classifier, *, training: bool = False) -> Examples:
        return Examples(open_images(spec, training), model)

    def defend(self, model: Classifier, defence: Defence) -> nn.Module:
        defended = copy.copy(model)
        defended.defence = defence
        return defended

    def shard_size(self, data: Examples, device: torch.device) -> int:
        kind = "cuda" if device.type == "cuda" else "cpu"
        return min(max(SHARD_VALUES[kind] // data.shape.numel(), 1), SHARD_LIMIT[kind])

    def evaluation(self, shard: Shard) -> ShardEvaluation:
        return ImageEvaluation(shard)

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        return metrics.summarise(records)

    def score(self, record: Record) -> float | None:
        return metrics.robust(record) if "robust" in record else record["clean"]

    def caveats(self, records: Sequence[Record]) -> list[str]:
        return metrics.caveats(records)

    def inconclusive(self, records: Sequence[Record]) -> str | None:
        return metrics.inconclusive(records)

    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        curves = {
            (f.result.attack, f.result.norm): f for f in finished if "median_distance" in f.result.metrics
        }
        figures: list[Figure] = [_accuracy_curve(each) for each in curves.values()]
        for each in finished:
            if each.strips:
                figures.append(
                    Gallery(title=f"{each.result.attack} at {each.result.budget}", strips=each.strips[:4])
                )
        return figures


def _accuracy_curve(finished: Finished) -> Lines:
    records = finished.records()
    distances = np.array(
        [np.inf if r["distance"] is None else r["distance"] * (r["clean"] > 0) for r in records]
    )
    budgets = np.linspace(0, np.quantile(distances[np.isfinite(distances)], 0.98), 120)
    scale, unit = (255, "Linf, out of 255") if finished.result.norm == "linf" else (1, "L2")
    curve = Series(
        label=finished.result.attack,
        x=(budgets * scale).tolist(),
        y=[float((distances > b).mean()) for b in budgets],
    )
    return Lines(
        title="Accuracy at every budget",
        caption="From each image's smallest breaking change.",
        x_label=f"Budget ({unit})",
        y_label="Robust accuracy",
        series=[curve],
        y_range=(0, 1),
        percent=True,
    )


TASK = Classification()
