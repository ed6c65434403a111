"""A segmenter on one photo."""

import colorsys
from collections.abc import Sequence
from statistics import fmean

import torch
from PIL import Image
from torch import Tensor

from feint.core.io.images import to_image
from feint.core.task import Record
from feint.core.threats import Threat
from feint.dense.evaluation import DenseEvaluation
from feint.segmentation.attacks import SegmentationProblem
from feint.segmentation.data.masks import Mask
from feint.segmentation.metrics import class_counts


class MaskEvaluation(DenseEvaluation):
    headline = "miou"

    def own_truth(self, output: Tensor) -> Mask:
        return Mask(output.argmax(dim=1))

    def problem(self, threat: Threat) -> SegmentationProblem:
        shard, clean = self.shard, self.example.pixels
        frequencies = shard.data.frequencies[None].to(clean.device)
        return SegmentationProblem(
            shard.engine, clean, threat, shard.dice, self.truth.labels, frequencies, seed=shard.seed
        )

    def measured(self, outputs: Sequence[Tensor]) -> Record:
        labels, names = self.truth.labels, self.shard.data.names
        passes = [torch.stack(class_counts(each.max(dim=1).indices, labels, len(names))) for each in outputs]
        if not passes:
            true = class_counts(labels.clamp_min(0), labels, len(names))[1]
            passes = [torch.stack([0 * true, true, 0 * true])]
        counts = torch.stack(passes).cpu().double().mean(dim=0).T.tolist()
        rows = [[name, *row] for name, row in zip(names, counts, strict=True) if any(row)]
        shown = [(hits, true, given) for _, hits, true, given in rows if true]
        if not shown:
            return {"counts": rows}
        return {
            "miou": fmean(hits / (true + given - hits) for hits, true, given in shown),
            "pixel_accuracy": sum(row[0] for row in shown) / sum(row[1] for row in shown),
            "counts": rows,
        }

    def has_fallen(self, measured: Record) -> bool:
        return not measured.get("pixel_accuracy")

    def drawn(self, pixels: Tensor, output: Tensor | None) -> Image.Image:
        labels = (self.truth.labels if output is None else output.argmax(dim=1))[0].cpu()
        hues = [
            colorsys.hsv_to_rgb(index * 0.618 % 1, 0.85, 1 - index % 3 / 4)
            for index in range(self.shard.data.outputs)
        ]
        colours = torch.tensor([*hues, (0, 0, 0)])[labels].permute(2, 0, 1)
        return to_image(colours.lerp(pixels[0].cpu(), 0.4))
