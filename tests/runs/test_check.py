"""`feint check`, and the line that precedes an evaluation."""

import pytest
import torch
from torch import nn

import feint
from tests import toys
from tests.conformance.toys import TOYS


def test_it_shows_what_was_understood(cli, model, tmp_path):
    toys.write_class_folders(tmp_path / "data/val")
    toys.write_class_folders(tmp_path / "data/train", 7)
    shown = " ".join(cli("check", model, "data", "--normalize", "0,0,0,1,1,1", "--limit", 10).split())
    for fact in (
        "24 images of the val split, 10 of them used",
        "8 x 8, RGB",
        "mean 0, 0, 0; deviation 1, 1, 1",
    ):
        assert fact in shown
    assert "Clean accuracy 100.0%" in shown and "Gradients they work" in shown
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data"]


def test_labels_and_answers_are_the_models():
    images, labels = toys.labelled(toys.convnet(), 5)
    labels[2] = (labels[2] + 1) % 5
    found = feint.check(toys.convnet(), (images, labels), classes=list(toys.CLASSES))
    answers = toys.convnet()(images).argmax(dim=1)
    expected = [(str(row), toys.CLASSES[labels[row]], toys.CLASSES[answers[row]]) for row in range(5)]
    assert found.examples == expected and found.metrics["clean_accuracy"].value == 0.8


def test_a_missing_gradient_is_named_and_no_time_is_promised():
    class Hidden(nn.Sequential):
        def forward(self, images):
            return super().forward(torch.from_numpy(images.detach().numpy()))

    found = feint.check(Hidden(toys.convnet()), toys.images(6))
    assert not found.gradients and list(found.seconds.values()) == [None]


def test_the_time_grows_with_the_steps_and_allows_for_early_stops():
    attacks = ["pgd:steps=1000", "pgd:steps=100,stop_early=false"]
    long, short = feint.check(toys.convnet(), toys.images(6), attacks).seconds.values()
    assert long[0] < short[0] == short[1] < long[1] < 10 * short[1]


@pytest.mark.parametrize("task", TOYS)
def test_every_task_can_be_checked(task, tmp_path):
    found = feint.check(TOYS[task].model(lambda pixels: pixels), TOYS[task].data(tmp_path, True), task=task)
    assert found.facts["Task"] == task and found.gradients and found.metrics
    assert all(0 < least <= most for least, most in found.seconds.values())
    assert all(label != "none" for _, label, _ in found.examples)


def test_an_evaluation_starts_with_the_gist(cli, model, photos):
    first = cli("eval", model, photos, "--attack", "none", "--out", "run").splitlines()[0]
    assert "24 images" in first and "8 x 8" in first and "Normalisation: none" in first


def test_it_refuses_what_the_run_would(tmp_path):
    toy = TOYS["flow"]
    with pytest.raises(feint.InputError, match="needs label maps"):
        feint.check(toy.model(lambda pixels: pixels), toy.data(tmp_path, True), "auto:target=vehicle")
