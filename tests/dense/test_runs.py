"""What both tasks get from the shared code: reports, defences, transfer and training."""

import json

import pytest
import torch

import feint
from feint.detection.data.annotations import Objects
from feint.segmentation.data.masks import Mask
from tests.dense import toys

TASKS = {
    "detection": (f"{toys.__file__}:detector", toys.boxed, "map"),
    "segmentation": (f"{toys.__file__}:segmenter", toys.masked, "miou"),
}
each_task = pytest.mark.parametrize("task", TASKS)


@each_task
def test_the_report_shows_truth_clean_and_attacked_and_what_fails_first(task, tmp_path):
    model, data, headline = TASKS[task]
    run = feint.evaluate(model, data(6), "pgd", task=task, defence="gaussian:sigma=0.3", out=tmp_path)
    figures = json.loads((tmp_path / "figures.json").read_text())
    bars, gallery = figures[0], figures[-1]
    clean, attacked = (series["y"] for series in bars["series"])
    shares = [after / before for before, after in zip(clean, attacked, strict=True)]
    assert "by class" in bars["title"] and shares == sorted(shares) and shares[0] < 1
    assert [each["caption"] for each in gallery["strips"][0]["pictures"]] == ["truth", "clean", "attacked"]
    assert run.metrics[headline].low < run.metrics[headline].value < run.metrics[headline].high
    assert feint.load_run(tmp_path).metrics == run.metrics and len(run.summary.context) == 2


def tinted(count):
    """Each half of an image is tinted in the channel of its class, by more than the budget."""
    labels = (torch.arange(count)[:, None, None] + torch.arange(32) // 16).expand(count, 32, 32) % 3
    return toys.photos(count).lerp(torch.eye(3)[labels].permute(0, 3, 1, 2), 0.3), labels


@pytest.mark.parametrize(
    ("task", "data", "gain"), [("detection", toys.boxed, 0.03), ("segmentation", tinted, 0.5)]
)
def test_training_hardens(task, data, gain, tmp_path):
    model, _, headline = TASKS[task]
    options = {"task": task, "eps": 8 / 255}
    feint.train(model, data(12), out=tmp_path, epochs=3, lr=0.02, augment="none", **options)
    before, after = (
        feint.evaluate(model, data(12), "pgd", split="train", weights=weights, **options)
        .metrics[headline]
        .value
        for weights in (None, tmp_path)
    )
    assert after > before + gain


def test_a_crop_and_a_mirror_move_the_truth_with_the_pixels():
    labels = torch.arange(100).view(1, 10, 10)
    assert Mask(labels).cropped(2, 4, 3, 5).mirrored(5).labels[0, 0].tolist() == [28, 27, 26, 25, 24]
    boxes = Objects.plain(torch.tensor([[5.0, 1, 8, 4], [0, 2, 5, 4], [0, 0, 2, 2]]), torch.arange(3))
    moved = boxes.cropped(2, 4, 3, 5).mirrored(5)
    assert moved.boxes.tolist() == [[1, 0, 4, 2], [4, 0, 5, 2]] and moved.ignored.tolist() == [False, True]
