"""Corruptions against the reference package, and in runs."""

from functools import partial

import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given
from hypothesis import strategies as st

import feint
from feint.core.attacks.transform import Scene
from feint.core.randomness import Dice
from feint.corruptions import ALEXNET_ERRORS, chosen
from tests import toys
from tests.conformance.conftest import unchanged
from tests.conformance.toys import TOYS

NAMES = list(ALEXNET_ERRORS)
DETERMINISTIC = ["defocus-blur", "zoom-blur", "brightness", "contrast", "pixelate", "jpeg"]
PHOTO = np.ascontiguousarray(skimage.data.astronaut()[:384:6, :480:6])
IMAGE = torch.from_numpy(PHOTO).permute(2, 0, 1)[None]


def reference(name, severity, count):
    peer = pytest.importorskip("imagecorruptions")
    np.random.seed(0)
    theirs = peer.get_corruption_names()[NAMES.index(name)]
    photos = np.stack([peer.corrupt(PHOTO, severity, theirs) for _ in range(count)])
    return torch.from_numpy(photos).permute(0, 3, 1, 2).float()


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_pixels_equal_the_references(name):
    for severity in range(1, 6):
        assert (feint.corrupt(IMAGE, name, severity=severity) - reference(name, severity, 1)).abs().max() <= 2


@pytest.mark.parametrize("name", [name for name in NAMES if name not in (*DETERMINISTIC, "frost", "elastic")])
def test_the_mean_change_equals_the_references(name):
    count = 400 if name == "fog" else 40
    for severity in (1, 5):
        ours = feint.corrupt(IMAGE.expand(count, -1, -1, -1), name, severity=severity).float()
        changes = [float((each - IMAGE).abs().mean()) for each in (ours, reference(name, severity, count))]
        assert changes[0] == pytest.approx(changes[1], rel=0.05)


@given(
    st.sampled_from(NAMES), st.integers(1, 5), st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 40)
)
def test_any_size_works_alike_in_bytes_and_floats(name, severity, channels, height, width):
    images = torch.from_numpy(
        np.random.RandomState(0).randint(0, 256, (2, channels, height, width), np.uint8)
    )
    kept, changed = images.clone(), feint.corrupt(images, name, severity=severity)
    assert changed.shape == images.shape and changed.dtype == torch.uint8 and torch.equal(images, kept)
    assert torch.equal(feint.corrupt(images / 255, name, severity=severity), changed / 255)
    assert (feint.corrupt(images[:1], name, severity=severity).int() - changed[:1]).abs().max() <= 1


@pytest.mark.parametrize("name", [name for name in NAMES if name not in DETERMINISTIC])
def test_only_noise_and_snowflakes_change_from_frame_to_frame(name):
    fog, dice = chosen(f"{name}:severity=3")[0], Dice.of(0, ["clip"])
    first, second = (fog.apply(IMAGE / 255, Scene(dice, frame=frame)) for frame in (0, 1))
    assert torch.equal(first, second) != (name.endswith("noise") or name == "snow")
    assert not torch.equal(first, fog.apply(IMAGE / 255, Scene(Dice.of(0, ["another"]))))


def test_figures_are_those_of_the_corrupted_images():
    model = toys.convnet()
    pixels, labels = toys.labelled(model)
    run = feint.evaluate(model, (pixels, labels), corruption="contrast", require="corrupted_accuracy>=0.99")
    right = [
        float((model(feint.corrupt(pixels, "contrast", severity=n)).argmax(dim=1) == labels).double().mean())
        for n in range(1, 6)
    ]
    assert [each.metrics["corrupted_accuracy"].value for each in run.summary.corruptions] == right
    assert run.metrics["corrupted_accuracy"].value == pytest.approx(np.mean(right))
    assert "robust_accuracy" not in run.metrics and "mce" not in run.metrics and run.failures


def test_mce_divides_by_alexnets_errors():
    def always_zero(images):
        return torch.eye(1000)[[0] * len(images)] + 0 * images.mean(dim=(1, 2, 3))[:, None]

    run = feint.evaluate(always_zero, (toys.images(4), torch.tensor([0, 0, 0, 1])), corruption="all")
    assert len(run.summary.corruptions) == 75
    assert run.metrics["mce"].value == pytest.approx(np.mean([0.25 / e for e in ALEXNET_ERRORS.values()]))
    assert any("stand-in" in warning for warning in run.warnings)


def blackout(images, severity):
    return images * (severity < 4)


@pytest.mark.parametrize("task", TOYS)
def test_a_users_transform_serves_every_task(task, tmp_path):
    toy = TOYS[task]
    data = toy.data(tmp_path / "data", True)
    run = feint.evaluate(toy.model(unchanged), data, corruption=blackout, task=task, out=tmp_path / "run")
    name = run.summary.corruptions[0].headline
    measure, values = run.summary.measures[name], [r.metrics[name].value for r in run.summary.corruptions]
    clean = run.metrics[measure.clean].value
    assert values[:3] == pytest.approx([clean] * 3) and values[3] == values[4] != pytest.approx(clean)
    assert run.report.read_text().count("data:image/") >= 5


@pytest.mark.parametrize(
    ("corruption", "message"),
    [("fgo", "fog"), ("fog:severity=6", "severity"), (lambda images: images * 255, "from 0 to 1")],
)
def test_a_bad_corruption_is_refused(corruption, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(toys.linear(), toys.images(2), corruption=corruption)


def dimmed(images, gain, severity=1):
    return images * gain


def test_a_changed_transform_does_not_resume(tmp_path):
    data = toys.labelled(toys.linear())
    run = feint.evaluate(toys.linear(), data, corruption=partial(dimmed, gain=1, severity=5), out=tmp_path)
    assert [result.attack for result in run.summary.corruptions] == ["dimmed"]
    with pytest.raises(feint.InputError, match="dimmed"):
        feint.evaluate(toys.linear(), data, corruption=partial(dimmed, gain=0, severity=5), out=tmp_path)


def test_saved_images_give_the_corrupted_figure(tmp_path):
    data, model = toys.labelled(toys.linear()), toys.linear()
    run = feint.evaluate(model, data, corruption="fog:severity=5", save_images=True, out=tmp_path)
    again = feint.evaluate(model, tmp_path / run.summary.corruptions[0].folders["images"], "none")
    assert again.metrics["clean_accuracy"].value == run.metrics["corrupted_accuracy"].value < 1
