"""Patches and universal changes that are trained once."""

import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.core.io.images import write_png
from tests import toys
from tests.conformance.conftest import unchanged
from tests.conformance.toys import TOYS
from tests.dense import toys as dense
from tests.flow import scenes
from tests.tracking import toys as clips


def two_classes():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].weight.data, model[1].bias.data = toys.linear()[1].weight.data[:2], torch.tensor([1.0, 0])
    return model


def test_a_universal_change_on_a_linear_model_is_the_sign_of_its_weights(tmp_path):
    model, pixels = two_classes(), toys.images(40)
    options = {"eps": 0.02, "epochs": 1, "out": tmp_path}
    folder = feint.train(model, (pixels, torch.zeros(40).long()), "universal", **options)
    fresh, best = toys.images(4, seed=1), model[1].weight.diff(dim=0).sign().view(3, 8, 8) * 0.02
    attacked = feint.attack(model, fresh, attack={"name": "universal", "weights": folder})
    assert torch.allclose(attacked - fresh, best, atol=1e-5)


class Redness(nn.Module):
    def forward(self, images):
        red = (images[:, 0] - images[:, 1]).mean(dim=(1, 2))
        return torch.stack([torch.full_like(red, 0.05), red], dim=1) * 10


def sequences(folder):
    for number in range(5):
        clips.write_sequence(folder / f"clip{number}", frames=6, start=(30 + 7 * number, 30))
    return folder


CASES = {
    "classification": (Redness, lambda _: (dense.photos(20, 16), torch.zeros(20).long()), 0.2),
    "detection": (dense.Grid, lambda _: dense.boxed(10), 0.3),
    "segmentation": (dense.Segmenter, lambda _: dense.masked(5), 0.2),
    "flow": (scenes.Convolutional, lambda _: [tuple(scenes.moving(seed=seed)) for seed in range(5)], 0.1),
    "tracking": (clips.Spotter, sequences, 0.2),
}


@pytest.mark.parametrize("task", TOYS)
def test_a_patch_beats_grey_on_held_out_examples(task, tmp_path):
    make, data, eps = CASES[task]
    data, options = data(tmp_path / "data"), {"task": task, "precision": "fp32"}
    folder = feint.train(make(), data, "patch", eps=eps, epochs=1, out=tmp_path / "patch", **options)
    run = feint.evaluate(make(), data, {"name": "patch", "weights": folder}, **options)
    trained, grey = run.results
    sign = 1 if run.summary.measures[trained.headline].better == "higher" else -1
    assert sign * trained.metrics[trained.headline].value < sign * grey.metrics[grey.headline].value
    assert any("that trained the attack were left out" in warning for warning in trained.warnings)
    assert min(Image.open(folder / "patch.png").size) >= 1024


def test_the_printed_patch_is_the_trained_one(tmp_path):
    _, data, eps = CASES["classification"]
    folder = feint.train(Redness(), data(None), "patch", eps=eps, epochs=1, out=tmp_path)
    stored, printed = (
        feint.attack(Redness(), dense.photos(3, 16), attack={"name": "patch", "weights": each}, eps=eps)
        for each in (folder, folder / "patch.png")
    )
    assert torch.allclose(stored, printed, atol=1 / 255)


def test_a_patch_covers_its_share_of_the_area(tmp_path):
    write_png(tmp_path / "white.png", torch.ones(3, 5, 5))
    attack = {"name": "patch", "weights": tmp_path / "white.png", "lighting": 0, "scale": 1}
    attacked = feint.attack(Redness(), torch.zeros(8, 3, 100, 100), attack=attack, eps=0.1)
    assert torch.allclose(attacked.mean(dim=(1, 2, 3)), torch.tensor(0.1), rtol=0.03)
    assert len(attacked.unique(dim=0)) == 8


def test_the_model_is_left_as_it_was(tmp_path):
    toy = TOYS["classification"]
    model = toy.model(unchanged)
    feint.train(model, toy.data(None, True), "patch", eps=0.2, epochs=1, out=tmp_path)
    assert all(map(torch.equal, model.parameters(), toy.model(unchanged).parameters()))
    with pytest.raises(feint.InputError, match="not a model"):
        feint.load_model(tmp_path)


def test_an_untrained_patch_says_how_to_get_one():
    with pytest.raises(feint.InputError, match="feint train"):
        feint.evaluate(toys.linear(), toys.images(2), "patch")


@pytest.mark.parametrize("side", [16, 23, 64])
def test_a_patch_never_changes_more_than_its_share(side, tmp_path):
    write_png(tmp_path / "white.png", torch.ones(3, 5, 5))
    attack = {"name": "patch", "weights": tmp_path / "white.png", "scale": 1}
    attacked = feint.attack(Redness(), torch.zeros(40, 3, side, side), attack=attack, eps=0.05)
    assert attacked.bool().float().mean() > 0.03 and attacked.bool().float().mean(dim=(1, 2, 3)).max() <= 0.05


def test_a_patch_is_placed_inside_a_mask(tmp_path):
    write_png(tmp_path / "white.png", torch.ones(3, 5, 5))
    (mask := torch.zeros(64, 64, dtype=torch.bool))[30:54, 5:29] = True
    attack = {"name": "patch", "weights": tmp_path / "white.png", "lighting": 0, "scale": 1}
    attacked = feint.attack(Redness(), torch.zeros(8, 3, 64, 64), attack=attack, eps=0.05, mask=mask)
    assert torch.allclose(attacked.mean(dim=(1, 2, 3)), torch.tensor(0.05), rtol=0.05)


def test_evaluation_takes_on_the_settings_of_training(tmp_path):
    data = toys.labelled(toys.linear())
    folder = feint.train(toys.linear(), data, "patch:target=3,rotation=0", eps=0.2, epochs=1, out=tmp_path)
    settings = (
        feint.evaluate(toys.linear(), data, {"name": "patch", "weights": folder, "scale": 1})
        .results[0]
        .settings
    )
    assert (settings["target"], settings["rotation"], settings["scale"]) == (3, 0, 1)


def test_the_worst_case_keeps_the_examples_that_a_trained_attack_leaves_out(tmp_path):
    model, data = toys.linear(), toys.labelled(toys.linear())
    trained = {
        "name": "universal",
        "weights": feint.train(model, data, "universal", eps=0.005, epochs=1, out=tmp_path),
    }
    runs = (
        feint.evaluate(model, data, each, eps=0.005)
        for each in ([trained, "auto"], ["auto", trained], "auto")
    )
    assert len({run.metrics["robust_accuracy"] for run in runs}) == 1
