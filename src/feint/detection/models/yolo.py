"""Detectors with Ultralytics' input and output, as modules or ONNX files."""

from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.core.io.images import size_of, to_tensor
from feint.dense.model import Size
from feint.detection.models.base import ABSENT, Candidates, Detector, from_centres, log_odds, rows_of

Layout = Literal["v8", "v5", "end-to-end"]
GREY, STRIDE = 114 / 255, 32
MOST_END_TO_END = 1000  # rows; a dense head has more


class Yolo(Detector):
    """The photo keeps its proportions and is padded with grey, inside the model, where no attack reaches."""

    size: Size = (640, 640)
    fixed = True
    """False pads only to the next multiple of the stride, as Ultralytics does for modules."""
    layout: Layout | None = None
    count = 0
    """The number of classes, where it is known and their names are not."""

    def _fitted(self, height: int, width: int) -> Size:
        scale = min(self.size[0] / height, self.size[1] / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def shrunk(self, photo: Image.Image | Tensor) -> Image.Image | Tensor:
        height, width = size_of(photo)
        if height <= self.size[0] and width <= self.size[1]:
            return photo
        if isinstance(photo, Image.Image):
            photo = to_tensor(photo.convert("L") if self.channels == 1 else photo)
        pixels = photo.float() / 255 if photo.dtype == torch.uint8 else photo
        return F.interpolate(pixels[None], self._fitted(height, width), mode="bilinear")[0]

    def candidates(self, images: Tensor) -> Candidates:
        (height, width), fitted = images.shape[2:], self._fitted(*images.shape[2:])
        if fitted != (height, width):
            images = F.interpolate(images, fitted, mode="bilinear")
        down, across = (
            whole - side if self.fixed else (whole - side) % STRIDE
            for whole, side in zip(self.size, fitted, strict=True)
        )
        padded = F.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2), value=GREY)
        output = self.network(self.normalised(padded))
        while isinstance(output, tuple | list) and output:
            output = output[0]
        boxes, logits = self._decoded(output)
        corner = boxes.new_tensor([across // 2, down // 2] * 2)
        return Candidates(
            (boxes - corner) * boxes.new_tensor([width / fitted[1], height / fitted[0]] * 2), logits
        )

    def _decoded(self, output: Any) -> Candidates:
        if not isinstance(output, Tensor) or output.ndim != 3:
            raise InputError(
                "a detector must return Ultralytics' (batch, 4 + classes, N) or (batch, N, 5 + classes); "
                "for any other output, subclass feint.detection.Detector"
            )
        output, count = output.float(), len(self.classes or ()) or self.count
        self.layout = self.layout or _layout(output.shape[1], output.shape[2], count)
        if self.layout == "end-to-end":
            if not count:
                raise InputError("an end-to-end detector does not show its number of classes; give --classes")
            absent = output.new_full((*output.shape[:2], count), ABSENT)
            return Candidates(
                output[..., :4], absent.scatter(2, output[..., 5:6].long(), log_odds(output[..., 4:5]))
            )
        rows = output.transpose(1, 2) if self.layout == "v8" else output
        # A segmenting model's mask coefficients follow its scores.
        scores = (
            rows[..., 4:][..., : count or None]
            if self.layout == "v8"
            else rows[..., 5:][..., : count or None] * rows[..., 4:5]
        )
        if scores.min() < 0 or scores.max() > 1:
            raise InputError(
                f"read in YOLO's {self.layout} layout, the model's scores leave [0, 1]; give --classes or "
                "--model-option layout=..., or subclass feint.detection.Detector"
            )
        return Candidates(from_centres(rows[..., :4]), log_odds(scores))

    def select(self, boxes: Tensor, logits: Tensor) -> Tensor:
        if self.layout != "end-to-end":
            return super().select(boxes, logits)
        best, classes = logits.max(dim=1)
        return rows_of(boxes, best.sigmoid(), classes)[best.sigmoid() > self.min_score][: self.max_detections]

    def detect(self, images: Tensor) -> Any:
        found, detections = super().detect(images)
        for each in detections:
            each[:, :4] = each[:, :4].clamp_min(0).minimum(each.new_tensor(images.shape[:1:-1] * 2))
        return found, detections


def _layout(second: int, third: int, classes: int) -> Layout:
    fitting: list[Layout] = []
    if third == 6 and second <= MOST_END_TO_END:
        fitting.append("end-to-end")
    if second in (4 + classes, 36 + classes) if classes else 4 < second < third:
        fitting.append("v8")
    if third in (5 + classes, 37 + classes) if classes else 5 < third < second:
        fitting.append("v5")
    if len(fitting) != 1:
        raise InputError(
            f"an output shaped (batch, {second}, {third}) for {classes or 'unnamed'} classes fits "
            f"{' and '.join(fitting) or 'no layout'}; check --classes, or give "
            "--model-option layout=v8, v5 or end-to-end"
        )
    return fitting[0]
