"""Detectors and segmenters. Usage: python -m benchmarks.dense [fastestdet] [detr] [espnet] [espnet_whole]"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

import feint
from benchmarks.files import SHARED
from benchmarks.timing import run_sections, timed
from feint.core.specs import DataSpec
from feint.detection.attacks.objectives import training_loss
from feint.detection.task import TASK

Rows = Iterator[dict[str, object]]
COCO, CAMVID = SHARED / "data/coco", SHARED / "data/camvid"
ESPNET = str(SHARED / "data/weights/segmentation/espnet-camvid.onnx")


def _rows(run: feint.Evaluation, *names: str) -> Rows:
    for result in run.results:
        figures = {key: result.metrics[key].value for name in names for key in (f"clean_{name}", name)}
        cost = {"gradients": result.cost.backward / result.n, "s an image": result.cost.seconds / result.n}
        yield {
            "attack": result.attack,
            "budget": result.budget,
            **figures,
            **cost,
            "search": result.precision,
        }


def fastestdet() -> Rows:
    model, options = str(SHARED / "data/weights/detection/fastestdet.onnx"), {"max_detections": 100}
    attacks = ["noise", "pgd", "tog", "dag:steps=40", "auto:steps=10", "auto"]
    return _rows(feint.evaluate(model, COCO, attacks, eps="0.5/255", options=options), "map", "ap50")


def detr() -> Rows:
    """Ten gradients on six photos, and the time of a plain float32 loop of as many steps on one of them."""
    model: Any = feint.load_model("hf:facebook/detr-resnet-50").requires_grad_(False)
    yield from _rows(feint.evaluate(model, COCO, "auto:steps=10", eps="4/255", limit=6), "map", "ap50")
    one = TASK.open_data(DataSpec(path=COCO), model).read(0, torch.device("cpu"))

    def plain() -> None:
        pixels = one.pixels
        for _ in range(10):
            (gradient,) = torch.autograd.grad(
                training_loss(model(pixels.requires_grad_()), one.truth), pixels
            )
            pixels = (
                (pixels.detach() + gradient.sign() / 255)
                .clamp(one.pixels - 4 / 255, one.pixels + 4 / 255)
                .clamp(0, 1)
            )

    target = [{"boxes": one.truth.boxes, "labels": one.truth.classes}]
    theirs, _ = timed(plain)
    ours = feint.evaluate(model, (one.pixels.detach(), target), "pgd", eps="4/255").results[0]
    yield {
        "attack": "pgd beside a plain loop",
        "s an image": ours.cost.seconds,
        "ratio": theirs / ours.cost.seconds,
    }


def _against_sea(data: Any, **options: Any) -> Rows:
    for eps in ("0.5/255", "1/255"):
        run = feint.evaluate(
            ESPNET, data, ["pgd", "segpgd", "cospgd", "sea", "auto"], eps=eps, normalize=False, **options
        )
        yield from _rows(run, "miou", "pixel_accuracy")


def espnet() -> Rows:
    """The central 160 x 224 pixels of two frames, since SEA takes ten minutes a whole frame on one core."""
    names = [path.name for path in sorted((CAMVID / "test").iterdir())[3::4]]
    images, masks = (
        np.stack([np.array(Image.open(CAMVID / folder / name))[100:260, 128:352] for name in names])
        for folder in ("test", "testannot")
    )
    return _against_sea((torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks)))


def espnet_whole() -> Rows:
    return _against_sea(CAMVID / "test", labels=CAMVID / "testannot", limit=1)


if __name__ == "__main__":
    run_sections(fastestdet, detr, espnet, espnet_whole)
