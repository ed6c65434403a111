"""How much the attacks and hardening achieve. Tracking is chaotic, so each bound needs a wide margin."""

import shutil

import numpy as np
import pytest
from PIL import Image
from torch.nn import functional as F

import feint
from feint.core.io.images import open_image
from feint.tracking.demo import write_clip
from tests.tracking.toys import Centroid, Spotter, true_boxes, write_rows, write_sequence

OPTIONS = {"eps": 10 / 255, "precision": "fp32"}
FILES = {"vittrack": "vittrack.onnx", "nanotrack": "nanotrack_v2_head.onnx"}
TRUTHS = {
    "Car4": "groundtruth_rect.txt",
    "Crossing": "groundtruth_rect.txt",
    "Jogging": "groundtruth_rect.2.txt",
}


def results(model, data, attacks, **options):
    return feint.evaluate(model, data, attacks, **OPTIONS | options).results


def successes(model, data, attacks, **options):
    """The clean success, then that under each attack."""
    found = results(model, data, attacks, **options)
    return [found[0].metrics["clean_success"].value, *(each.metrics["success"].value for each in found)]


@pytest.fixture
def real(shared, tmp_path):
    """Makes a data set of the first frames of some OTB sequences."""

    def cut(frames, names=("Crossing", "Jogging")):
        for name in names:
            source, folder = shared / "data/otb" / name, tmp_path / "real" / name
            (folder / "img").mkdir(parents=True)
            for image in sorted(source.glob("img/*.jpg"))[:frames]:
                shutil.copyfile(image, folder / "img" / image.name)
            rows = (source / TRUTHS[name]).read_text().splitlines()
            write_rows(folder / "groundtruth_rect.txt", rows[:frames])
        return tmp_path / "real"

    return cut


@pytest.mark.parametrize(("model", "frames"), [("vittrack", 32), ("nanotrack", 24)])
def test_rtaa_loses_the_target_and_noise_does_not(real, weights, model, frames):
    # RTAA flees the tracker's last box. On the toy's blank clips the only other place to go is the target.
    attacks = ["noise", "rtaa", "rtaa:where=crop"]
    clean, noise, *attacked = successes(model, real(frames), attacks, weights=weights / FILES[model])
    assert clean > 0.7 and noise > 0.8 * clean
    assert max(attacked) < 0.4 * clean


def test_iou_beats_noise_within_its_queries(real, weights):
    found = results("vittrack", real(16), ["noise", "iou:queries=30"], weights=weights / FILES["vittrack"])
    noise, pooled = (result.metrics for result in found)
    assert pooled["success"].value < noise["success"].value - 0.1
    assert pooled["rms"].value <= noise["rms"].value and pooled["queries"].value == 30


def test_the_unbounded_iou_attack_takes_much_of_the_success(real, weights):
    clean, attacked = successes(
        "vittrack", real(20, TRUTHS), "iou", weights=weights / FILES["vittrack"], eps=1
    )
    assert attacked < clean - 0.2


def test_auto_lowers_success_from_boxes_alone(otb):
    noise, auto = (result.metrics for result in results(Centroid(), otb, ["noise", "auto"]))
    assert auto["queries"].value > 0
    assert auto["success"].value < min(auto["clean_success"].value, noise["success"].value) - 0.1


def test_a_large_target_is_attacked_on_the_crops_grid(tmp_path):
    """At four times the size, the search window is four times as wide as the crop."""
    data = write_sequence(tmp_path)
    for path in data.glob("img/*"):
        open_image(path).resize((512, 384), Image.Resampling.NEAREST).save(path)
    write_rows(data / "groundtruth_rect.txt", 4 * np.array(true_boxes(12)))
    clean, noise, auto = successes(Spotter(), data, ["noise", "auto"])
    assert clean > 0.7 and auto < noise / 2


@pytest.mark.parametrize("defence", ["bit-depth", "rtaa:steps=1"])
def test_auto_breaks_a_defended_tracker(tmp_path, defence):
    data = write_sequence(tmp_path, frames=6)
    clean, attacked = successes(Spotter(), data, "auto:steps=4", defences=[defence])
    assert attacked < 0.6 * clean


def test_auto_breaks_a_randomly_resizing_tracker(real, weights):
    # The toy's only weak spot is a pattern of single pixels, which an unknown resizing scrambles.
    options = {"defences": ["random-resize"], "weights": weights / FILES["vittrack"]}
    clean, attacked = successes("vittrack", real(6, ["Crossing"]), "auto:steps=4", **options)
    assert attacked < 0.6 * clean


def test_a_trained_generator_beats_noise_on_other_clips(shared, real, weights, tmp_path):
    photos = [open_image(path) for path in sorted(shared.glob("data/imagenet/**/*.jpg"))[:40]]
    sides = np.random.default_rng(0).integers(30, 80, (20, 2)).tolist()
    for seed, (scene, target, size) in enumerate(zip(photos[::2], photos[1::2], sides, strict=True)):
        write_clip(tmp_path / f"clips/{seed}", scene.resize((320, 240)), target.resize(size), 8, seed)
    file = weights / FILES["nanotrack"]
    run = feint.train(
        "nanotrack", tmp_path / "clips", "csa", weights=file, epochs=5, out=tmp_path / "run", **OPTIONS
    )
    noise, csa = results("nanotrack", real(80), ["noise", f"csa:weights={run}"], weights=file)
    assert csa.metrics["success"].value < noise.metrics["success"].value - 0.15
    assert csa.metrics["rms"].value > 0.95 * noise.metrics["rms"].value


class Trainable(Spotter):
    """Spotter, but its filters stay deaf to flat areas when trained. Else each update resizes every box."""

    def __init__(self):
        super().__init__()
        self.filters.register_forward_pre_hook(
            lambda _, inputs: inputs[0] - F.interpolate(F.avg_pool2d(inputs[0], 4), scale_factor=4)
        )


def test_hardening_helps_against_the_attack_and_keeps_the_clean_track(otb, tmp_path):
    model, clips = f"{__name__}:Trainable", write_sequence(tmp_path / "clip", frames=20, start=(55, 35))
    run = feint.train(model, clips, "rtaa:steps=1", epochs=30, lr=0.06, out=tmp_path / "run", **OPTIONS)
    clean, attacked = successes(model, otb, "auto")
    hardened_clean, hardened = successes(model, otb, "auto", weights=run)
    assert hardened > attacked + 0.2 and hardened_clean > clean - 0.1
