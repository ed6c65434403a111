"""Semantic segmentation as a task."""

from collections.abc import Sequence

import numpy as np
import torch

from feint.core.advice import doubtful
from feint.core.engine.admission import Sample
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate
from feint.core.task import Record, Reweighted
from feint.dense.task import Breakdown, DenseTask
from feint.segmentation import metrics
from feint.segmentation.attacks import ATTACKS
from feint.segmentation.attacks.objectives import Missegment
from feint.segmentation.data.layouts import has_masks, open_masks
from feint.segmentation.data.masks import Masks
from feint.segmentation.evaluation import MaskEvaluation
from feint.segmentation.models import MODELS, Segmenter, is_segmenter, load_segmenter

NEAR_CHANCE = 0.1


class Segmentation(DenseTask):
    name = "segmentation"
    models = MODELS
    attacks = ATTACKS
    metrics = metrics.METRICS
    evaluator = MaskEvaluation

    def claims_model(self, model: object) -> bool:
        return is_segmenter(model)

    def claims_data(self, spec: DataSpec) -> bool:
        return has_masks(spec)

    def load_model(self, spec: ModelSpec) -> Segmenter:
        return load_segmenter(spec)

    def open_data(self, spec: DataSpec, model: Segmenter, *, training: bool = False) -> Masks:
        spec.refuse("box", "label_column", because="a segmenter's ground truth is its masks")
        return Masks(open_masks(spec, training), model, spec.label_order, training=training)

    def label_and_answer(self, data: Masks, record: Record) -> tuple[str, str]:
        largest = (sorted(record["clean_counts"], key=lambda row: -row[at])[:3] for at in (2, 3))
        label, answer = (", ".join(row[0] for row in rows) for rows in largest)
        return label if data.labelled else "none", answer

    def sample(self, model: Segmenter, data: Masks, device: torch.device) -> Sample:
        pixels = data.read(0, device).pixels
        labels = pixels.new_zeros(pixels[:, 0].shape, dtype=torch.long)
        return Sample(pixels, lambda network, images: network(images), Missegment(labels))

    def pooled(self, records: Sequence[Record], prefix: str) -> dict[str, Estimate]:
        return metrics.pooled(records, prefix)

    def breakdowns(self, records: Sequence[Record]) -> dict[str, Breakdown]:
        return {"IoU by class": self.class_breakdown(records)}

    def classes_of(self, record: Record) -> list[str]:
        return [name for name, _, true, _ in record["clean_counts"] if true]

    def reweighted(self, records: Sequence[Record], weights: np.ndarray) -> Reweighted:
        return metrics.reweighted(records, "" if "linf" in records[0] else "clean_", weights)

    def score(self, record: Record) -> float | None:
        return record.get("miou", record.get("clean_miou"))

    def caveats(self, records: Sequence[Record]) -> list[str]:
        ious = metrics.reweighted(records, "clean_", np.ones((1, len(records))))[1]
        if ious and np.mean(list(ious.values())) < NEAR_CHANCE:
            return [doubtful("The clean mIoU is very low.", "check the masks' numbers and --normalize")]
        return []


TASK = Segmentation()
