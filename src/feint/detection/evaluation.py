"""A detector on one photo."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from feint.core.io.images import to_image
from feint.core.task import Record
from feint.core.threats import Threat
from feint.dense.evaluation import DenseEvaluation
from feint.detection import metrics
from feint.detection.attacks import DetectionProblem
from feint.detection.data.annotations import Objects
from feint.detection.matching import in_sizes, matched, ranked
from feint.detection.models import Detector
from feint.detection.models.base import Output

MOST_DRAWN = 30


class BoxEvaluation(DenseEvaluation):
    headline = "map"

    @property
    def threshold(self) -> float:
        assert isinstance(self.shard.model, Detector)
        return self.shard.model.threshold

    def _scored(self, output: Output) -> Tensor:
        rows = output.detections[0]
        return ranked(rows[torch.isin(rows[:, 5], rows.new_tensor(list(self.shard.data.names)))])

    def own_truth(self, output: Output) -> Objects:
        rows, (height, width) = self._scored(output), self.example.pixels.shape[2:]
        rows, size = rows[rows[:, 4] >= self.threshold], self.example.size
        return Objects.plain(rows[:, :4], rows[:, 5], (size[1] / width, size[0] / height))

    def problem(self, threat: Threat) -> DetectionProblem:
        shard, clean = self.shard, self.example.pixels
        scored = shard.data.scored.to(clean.device)
        seen = self.own_truth(self.clean[0])
        return DetectionProblem(
            shard.engine, clean, threat, shard.dice, self.truth, seen, scored, self.threshold, seed=shard.seed
        )

    @cached_property
    def _objects(self) -> list[list[object]]:
        real = self.truth.where(~self.truth.ignored)
        sizes = metrics.as_bits(in_sizes(real.areas.cpu().numpy()).T)
        return [
            [self.shard.data.names[label], bits]
            for label, bits in zip(real.classes.tolist(), sizes, strict=True)
        ]

    def about(self) -> Record:
        image_id = self.example.id if self.truth.image_id is None else self.truth.image_id
        return {"objects": self._objects, "image": {"id": image_id}}

    def _judge(self, output: Output) -> tuple[list[list[object]], set[int], int]:
        """The rows of its detections and, at the working threshold, the objects found and the false ones."""
        rows, names = self._scored(output).cpu(), self.shard.data.names
        taken, ignored = matched(rows, self.truth)
        boxes = rows[:, :4].double() * rows.new_tensor(self.truth.scale * 2, dtype=torch.float64)
        boxes[:, 2:] -= boxes[:, :2]
        columns = (
            [names[label] for label in rows[:, 5].long().tolist()],
            rows[:, 4].tolist(),
            [
                [self.shard.data.class_ids[int(label)], *box]
                for label, box in zip(rows[:, 5], boxes.numpy().round(4).tolist(), strict=True)
            ],
            metrics.as_bits((taken >= 0) & ~ignored),
            metrics.as_bits(ignored),
        )
        objects = taken[(rows[:, 4].numpy() >= self.threshold) & ~ignored[:, 0, 0], 0, 0]
        return (
            list(map(list, zip(*columns, strict=True))),
            set(objects[objects >= 0].tolist()),
            int((objects < 0).sum()),
        )

    @cached_property
    def _clean_found(self) -> list[set[int]]:
        return [self._judge(output)[1] for output in self.clean]

    def measured(self, outputs: Sequence[Output]) -> Record:
        passes = list(map(self._judge, outputs)) or [([], set(), 0)] * len(self.clean)
        rows, found, invented = zip(*passes, strict=True)
        record = {
            "found": np.mean(list(map(len, found))).item(),
            "lost": np.mean(
                [len(had - has) for had, has in zip(self._clean_found, found, strict=True)]
            ).item(),
            "invented": np.mean(invented).item(),
            "passes": len(passes),
            "detections": [row for own in rows for row in own],
        }
        figures = metrics.mean_precision([record | {"objects": self._objects}], "")
        return (dict(zip(("map", "ap50"), figures, strict=True)) if figures else {}) | record

    def has_fallen(self, measured: Record) -> bool:
        return not measured.get("ap50")

    def drawn(self, pixels: Tensor, output: Output | None) -> Image.Image:
        picture, real = to_image(pixels[0]).convert("RGB"), self.truth.where(~self.truth.ignored)
        boxes, classes, right = real.boxes, real.classes, [True] * len(real.classes)
        if output is not None:
            rows = self._scored(output)
            rows = rows[rows[:, 4] >= self.threshold][:MOST_DRAWN]
            boxes, classes, right = (
                rows[:, :4],
                rows[:, 5].long(),
                (matched(rows, self.truth)[0][:, 0, 0] >= 0).tolist(),
            )
        pen, unit = ImageDraw.Draw(picture), max(max(picture.size) // 200, 1)
        font = ImageFont.load_default(6 * unit + 4)
        for (left, top, *ends), label, good in zip(boxes.tolist(), classes.tolist(), right, strict=True):
            colour = "#00e05a" if good else "#ff3b30"
            pen.rectangle((left, top, max(ends[0], left), max(ends[1], top)), outline=colour, width=unit)
            pen.text(
                (left + unit, top),
                self.shard.data.names[label][:24],
                colour,
                font,
                stroke_width=1,
                stroke_fill="black",
            )
        return picture
