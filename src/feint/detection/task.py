"""Object detection as a task."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feint.core.advice import doubtful
from feint.core.engine.admission import Sample
from feint.core.engine.precision import Network
from feint.core.ensembles import mean_output
from feint.core.io.files import write_text
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate
from feint.core.task import Record, Reweighted
from feint.dense.task import Breakdown, DenseTask
from feint.detection import metrics
from feint.detection.attacks import ATTACKS
from feint.detection.data.boxes import Boxes
from feint.detection.data.layouts import has_boxes, open_boxes
from feint.detection.evaluation import BoxEvaluation
from feint.detection.models import MODELS, Detector, is_detector, load_detector
from feint.detection.models.base import Output

NEAR_CHANCE = 0.02


def _evidence(network: Network, images: Tensor) -> Tensor:
    """For each class, over all candidates: their order and number may change with rounding."""
    return network(images).logits.logsumexp(dim=1)


class Detection(DenseTask):
    name = "detection"
    models = MODELS
    attacks = ATTACKS
    metrics = metrics.METRICS
    evaluator, result_files = BoxEvaluation, "always"

    def claims_model(self, model: object) -> bool:
        return is_detector(model)

    def claims_data(self, spec: DataSpec) -> bool:
        return has_boxes(spec)

    def load_model(self, spec: ModelSpec) -> Detector:
        return load_detector(spec)

    def open_data(self, spec: DataSpec, model: Detector, *, training: bool = False) -> Boxes:
        spec.refuse("box", "label_column", because="a detector's ground truth is its annotation files")
        return Boxes(open_boxes(spec, training), model, spec.label_order)

    def describe(self, model: Detector, data: Boxes) -> dict[str, str]:  # type: ignore[override]
        scored = f"{len(data.names):,} of the model's {data.outputs:,} are scored"
        return super().describe(model, data) | {
            "Classes": scored,
            "Working threshold": f"{model.threshold:g}",
        }

    def label_and_answer(self, data: Boxes, record: Record) -> tuple[str, str]:
        assert isinstance(data.model, Detector)
        sure = [row for row in record["clean_detections"] if row[1] >= data.model.threshold]
        counts = (Counter(row[0] for row in rows).most_common(4) for rows in (record["objects"], sure))
        label, answer = (", ".join(f"{count} {name}" for name, count in each) or "nothing" for each in counts)
        return label if data.labelled else "none", answer

    def sample(self, model: Detector, data: Boxes, device: torch.device) -> Sample:
        return Sample(data.read(0, device).pixels, _evidence)

    def merged(self, outputs: list[Output]) -> Output:
        """All their candidates. The final detections are the first one's."""
        mean_output([each.logits[:, 0] for each in outputs])  # refuses other classes
        boxes, logits = (
            torch.cat(parts, dim=1) for parts in zip(*(each[:2] for each in outputs), strict=True)
        )
        return Output(boxes, logits, outputs[0].detections)

    def pooled(self, records: Sequence[Record], prefix: str) -> dict[str, Estimate]:
        return metrics.pooled(records, prefix)

    def breakdowns(self, records: Sequence[Record]) -> dict[str, Breakdown]:
        clean, after = (metrics.by_size(records, prefix) for prefix in ("clean_", ""))
        sizes = {name: (clean[name], after[name]) for name in clean}
        return {"AP by class": self.class_breakdown(records), "AP by object size": sizes}

    def classes_of(self, record: Record) -> set[str]:
        return {name for name, _ in record["objects"]}

    def reweighted(self, records: Sequence[Record], weights: np.ndarray) -> Reweighted:
        return metrics.reweighted(records, "" if "linf" in records[0] else "clean_", weights)

    def score(self, record: Record) -> float:
        """An image's own mAP. False detections break ties, since they cost other images their precision."""
        prefix = "" if "linf" in record else "clean_"
        return record.get(f"{prefix}map", 0) - 1e-6 * record[f"{prefix}invented"]

    def caveats(self, records: Sequence[Record]) -> list[str]:
        figures = metrics.mean_precision(records, "clean_")
        if figures and figures[1] < NEAR_CHANCE:
            return [
                doubtful("The clean AP50 is near zero.", "check the classes, the boxes' form and --normalize")
            ]
        return []

    def export(self, records: Sequence[Record], folder: Path) -> None:
        """COCO's results format. Of a random model, it holds every pass."""
        rows = [
            {"image_id": record["image"]["id"], "category_id": category, "bbox": box, "score": score}
            for record in records
            for _, score, (category, *box), *_ in record[
                "detections" if "detections" in record else "clean_detections"
            ]
        ]
        write_text(folder / "detections.json", json.dumps(rows))


TASK = Detection()
