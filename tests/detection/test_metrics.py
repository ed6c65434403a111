"""mAP against pycocotools, on detections made to meet its corner cases."""

import json

import numpy as np
import pytest
import torch

import feint
from feint.detection import Candidates, Detector, metrics
from feint.runs.store import Store
from tests import toys

IDS = (3, 7, 20)


class Scripted(Detector):
    """Gives the rows for the image whose number is in its first pixel."""

    classes, nms, max_detections = ("a", "b", "c"), 1, 1000

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def candidates(self, images):
        rows = torch.tensor(
            self.rows[round(float(images[0, 0, 0, 0].detach()) * 255) % len(self.rows)]
        ).float()[None]
        logits = torch.full((*rows.shape[:2], 3), -20.0).scatter(2, rows[..., 5:].long(), rows[..., 4:5])
        return Candidates(rows[..., :4], logits + 0 * images.mean())


def scenes(folder, seed, count=7):
    """With crowds, empty images, tied scores, boxes of every size, and over 100 of a class."""
    random, annotations, rows = np.random.default_rng(seed), [], []
    for image in range(count):
        toys.write_photo(folder / f"val/{image}.png", torch.full((3, 8, 8), image / 255))
        boxes = np.hstack([random.integers(0, 100, (6, 2)), random.choice([16, 32, 60, 96, 150], (6, 2))])
        labels = random.integers(0, 3, 6)
        for box, label in list(zip(boxes.tolist(), labels, strict=True))[: random.integers(0, 7)]:
            about = {
                "id": len(annotations) + 1,
                "image_id": 50 - image,
                "category_id": IDS[label],
                "bbox": box,
            }
            annotations.append(about | {"iscrowd": int(random.random() < 0.2), "area": box[2] * box[3]})
        picks = random.integers(0, 6, 330 if image == 0 else 20)
        found = boxes[picks] + random.integers(-6, 7, (len(picks), 4)) * random.integers(
            0, 2, (len(picks), 1)
        )
        classes = np.where(random.random(len(picks)) < 0.8, labels[picks], 0)
        found[:, 2:] += found[:, :2]
        rows.append(np.column_stack([found, random.integers(-8, 8, len(picks)) / 2, classes]).tolist())
    content = {
        "info": {},
        "images": [{"id": 50 - image, "file_name": f"{image}.png"} for image in range(count)],
        "categories": [{"id": each, "name": name} for each, name in zip(IDS, "abc", strict=True)],
        "annotations": annotations,
    }
    (folder / "annotations").mkdir()
    (folder / "annotations/instances_val.json").write_text(json.dumps(content))
    return Scripted(rows)


def records_of(out):
    (job,) = json.loads((out / "study.json").read_text())["jobs"]
    return list(Store.copy_of(out).records(job["id"]))


@pytest.mark.parametrize("seed", range(5))
def test_the_figures_are_pycocotools(seed, tmp_path):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    run = feint.evaluate(
        scenes(tmp_path / "data", seed), tmp_path / "data", "none", out=(out := tmp_path / "run")
    )
    truth = coco.COCO(tmp_path / "data/annotations/instances_val.json")
    theirs = cocoeval.COCOeval(truth, truth.loadRes(str(next(out.glob("results/*/detections.json")))), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    sizes = metrics.by_size(records_of(out), "clean_")
    ours = [run.metrics["clean_map"].value, run.metrics["clean_ap50"].value]
    ours += [sizes.get(name, -1) for name in ("small", "medium", "large")]
    assert ours[0] > 0.02 and ours == pytest.approx(theirs.stats[[0, 1, 3, 4, 5]], abs=1e-9)


def test_a_weight_counts_an_image_that_often(tmp_path):
    feint.evaluate(scenes(tmp_path / "data", 0), tmp_path / "data", "none", out=tmp_path / "run")
    records, weights = records_of(tmp_path / "run"), np.array([2, 0, 1, 3, 0, 1, 1.0])
    for number, record in enumerate(records):  # copies would otherwise tie in another order
        for place, row in enumerate(record["clean_detections"]):
            row[1] -= 1e-6 * number + 1e-9 * place
    repeated = [record for record, count in zip(records, weights, strict=True) for _ in range(int(count))]
    weighted = metrics._means(metrics._classes(records, "clean_")[0], weights[None])[:, 0]
    assert weighted == pytest.approx(metrics.mean_precision(repeated, "clean_"))
