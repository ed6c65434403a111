import csv
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import feint
from feint.core.attacks.trained import Trained
from feint.core.engine import Engine
from feint.core.io.images import read_image
from feint.core.randomness import Dice
from feint.core.threats import Linf
from feint.tracking import Box, Candidates, Frame, TrackerAttack, View
from feint.tracking.attacks import ATTACKS
from feint.tracking.attacks.generator import Generator
from feint.tracking.attacks.view import Attacker
from feint.tracking.models.correlation import Correlation
from feint.tracking.models.mixformer import MixFormer
from tests.tracking.toys import Centroid, Spotter, draw, true_boxes, write_rows, write_sequence, write_video

EPS = 10 / 255
NAMES = [attack.name for attack in ATTACKS if attack.name != "none" and not issubclass(attack, Trained)]


def evaluate(model, data, attack, **options):
    return feint.evaluate(model, data, attack, **{"eps": EPS, "precision": "fp32"} | options)


def values(evaluation, metric="success"):
    return [result.metrics[metric].value for result in evaluation.summary.results]


def track(folder, name="First"):
    return np.loadtxt(next(folder.glob(f"results/*/{name}.txt")), delimiter=",")


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    """Loud and random, so that only the projection keeps it in the budget."""
    torch.manual_seed(0)
    weights, path = (
        Generator(4, 2, 1.0).state_dict(),
        tmp_path_factory.mktemp("csa") / "generator.safetensors",
    )
    save_file(weights | {"model.model.3.bias": torch.ones(3)}, path)
    return path


@pytest.fixture(params=NAMES)
def attack(request, generator):
    return {"csa": f"csa:weights={generator}", "iou": "iou:queries=8"}.get(request.param, request.param)


def test_saved_frames_are_in_the_budget_and_give_the_same_track(otb, tmp_path, attack):
    attacked = evaluate(Spotter(), otb / "First", attack, save_images=True, out=tmp_path / "run")
    (saved,) = (tmp_path / "run/images").iterdir()
    pairs = zip(sorted(saved.glob("First/img/*")), sorted(otb.glob("First/img/*")), strict=True)
    changes = [float((read_image(ours) - read_image(clean)).abs().max()) for ours, clean in pairs]
    assert changes[0] == 0
    assert max(changes) == pytest.approx(EPS, abs=1e-6) == attacked.metrics["linf"].value
    again = evaluate(Spotter(), saved, "none", out=tmp_path / "again")
    assert np.array_equal(track(tmp_path / "run"), track(tmp_path / "again"))
    assert values(again) == values(attacked)


def test_attacks_repeat_and_never_read_the_ground_truth(otb, tmp_path, attack):
    wrong = write_sequence(tmp_path / "First")
    write_rows(wrong / "groundtruth_rect.txt", [true_boxes(1)[0], *true_boxes(11, (5, 60))])
    for name, data in (("right", otb / "First"), ("wrong", wrong)):
        evaluate(Spotter(), data, attack, out=tmp_path / name)
    assert np.array_equal(track(tmp_path / "right"), track(tmp_path / "wrong"))


def test_every_attack_moves_a_corner_head(tmp_path, attack):
    torch.manual_seed(0)
    tracker = MixFormer((64, 64, 64), (0, 0, 1))
    for corner in ("tl", "br"):
        tracker.box_head[f"conv5_{corner}"].weight.data *= 300
    attack = f"{attack}:steps=1" if attack in ("auto", "rtaa") else attack.replace("queries=8", "queries=4")
    evaluate(tracker, write_sequence(tmp_path / "First", frames=2), ["none", attack], out=tmp_path / "run")
    clean, attacked = (np.loadtxt(path, delimiter=",") for path in tmp_path.glob("run/results/*/First.txt"))
    assert np.isfinite(attacked).all() and not np.array_equal(clean, attacked)


def test_auto_loses_the_target_and_noise_does_not(otb):
    found = evaluate(Spotter(), otb, ["none", "noise", "auto", "auto:where=crop"])
    clean, noise, *attacked = values(found)
    assert clean > 0.7 and noise > 0.8 * clean
    assert max(attacked) < 0.2 * clean


def test_iou_keeps_to_its_queries(otb):
    noise, pooled = evaluate(Spotter(), otb, ["noise", "iou:grain=64,queries=30"]).summary.results
    assert pooled.metrics["rms"].value <= noise.metrics["rms"].value
    assert (pooled.metrics["queries"].value, pooled.cost.backward) == (30, 0)


def test_the_unbounded_iou_attack_is_plainly_visible(otb):
    found = evaluate(Spotter(), otb, "iou", eps=1).metrics
    assert found["linf"].value > 32 / 255 and found["queries"].value <= 40


def test_auto_rests_once_the_target_is_lost(tmp_path):
    found = evaluate(Spotter(), write_sequence(tmp_path, frames=40, start=(70, 50)), "auto")
    assert values(found)[0] < 0.1 and found.summary.results[0].cost.backward < 40


@pytest.mark.parametrize("side", [5, 16, 25, 32, 45, 200])
def test_the_search_sees_the_crop_that_the_tracker_will_cut(side):
    tracker, dice = Spotter(), Dice.of(0, ["clip"])
    frame = Frame(np.random.default_rng(0).integers(20, 230, (300, 400, 3), dtype=np.uint8))
    state = tracker.start(frame, Box(100, 0, side, side))
    view = View(Attacker(tracker, Engine(tracker), Linf(EPS), dice), frame, 1, state)
    pixels = view.threat.sample(view.clean, dice, surface=True)
    errors = (view.applied(pixels).crop(view.window, 64) - view.crop(pixels)).abs() * 255
    assert (errors <= 1.5).float().mean() > 0.98  # all but the cells that straddle the frame's edge
    assert view.clean.shape[-1] < 128


class Detached(Spotter):
    def detect(self, search, memory):
        return super().detect(search.detach(), memory)


class Rounding(Spotter):
    def detect(self, search, memory):
        return super().detect((search * 255).round() / 255, memory)


@pytest.mark.parametrize("tracker", [Detached, Rounding, Centroid])
def test_without_a_gradient_rtaa_gives_no_figure_and_auto_finds_another_way(otb, tracker):
    rtaa, auto = evaluate(tracker(), otb / "First", ["rtaa", "auto"]).summary.results
    assert "no usable gradient" in rtaa.inconclusive and "success" not in rtaa.metrics
    assert auto.access == ("boxes" if tracker is Centroid else "surrogate gradients")
    assert (
        auto.metrics["success"].value
        < (0.9 if tracker is Centroid else 0.3) * auto.metrics["clean_success"].value
    )


def test_a_users_tracker_is_left_as_it_came(otb):
    tracker = Centroid()
    assert values(evaluate(tracker, otb, "none")) == [pytest.approx(20 / 21)]
    assert not vars(tracker)


def test_an_opencv_tracker_takes_transferred_frames_but_no_queries(otb):
    cv2 = pytest.importorskip("cv2")
    models = [{"model": Spotter(), "name": "source"}, {"model": cv2.TrackerMIL.create(), "name": "MIL"}]
    study = {"models": models, "data": [otb / "First"], "attacks": ["iou:queries=4"], "transfer": ["source"]}
    _, direct, transferred = feint.run(study).summary.results
    assert "cannot be copied" in direct.inconclusive
    assert transferred.source == "source" and transferred.metrics["linf"].value > 0


def test_transfer_to_a_twin_gives_the_direct_result(otb):
    models = [{"model": Spotter(), "name": name} for name in "ab"]
    study = {"models": models, "data": [otb], "attacks": ["auto"], "transfer": ["a"], "precision": "fp32"}
    direct, _, transferred = values(feint.run(study))
    assert direct == transferred < 0.3


def test_the_template_is_changed_only_when_asked(otb, tmp_path, generator):
    evaluate(
        Spotter(), otb / "First", f"csa:weights={generator},mode=template", save_images=True, out=tmp_path
    )
    pairs = zip(sorted(tmp_path.glob("images/*/First/img/*")), sorted(otb.glob("First/img/*")), strict=True)
    assert [not torch.equal(read_image(a), read_image(b)) for a, b in pairs] == [True] + [False] * 11


class Reckless(TrackerAttack):
    def perturb(self, view):
        return torch.full_like(view.clean, 7 * (-1) ** view.index)


def test_a_users_attack_is_held_to_the_budget(otb):
    assert values(evaluate(Spotter(), otb, Reckless()), "linf") == [pytest.approx(EPS, abs=1e-6)]


def test_an_attack_that_returns_nan_gives_no_figure(otb):
    class Undefined(TrackerAttack):
        def perturb(self, view):
            return torch.full_like(view.clean, torch.nan if view.index % 2 else 7)

    assert "NaN" in evaluate(Spotter(), otb, Undefined()).results[0].inconclusive


@pytest.mark.parametrize("defence", ["bit-depth", "random-resize", "rtaa:steps=1"])
def test_a_defence_is_also_judged_unaware_and_undefended(tmp_path, defence):
    data = write_sequence(tmp_path, frames=6)
    summary = evaluate(Spotter(), data, "auto:steps=4", defences=[defence]).summary
    assert len(summary.results) == 1
    assert sorted(result.role for result in summary.context) == ["unaware", "undefended"]


def test_rtaas_defence_undoes_an_attack_that_ignores_it(otb):
    summary = evaluate(Spotter(), otb, "rtaa:where=crop", eps=6 / 255, defences=["rtaa:steps=2"]).summary
    success = {result.role: result.metrics["success"].value for result in summary.context}
    assert success["unaware"] > success["undefended"] + 0.1


def test_vot_restarts_five_frames_after_a_failure(tmp_path):
    data = write_sequence(tmp_path / "ball", "vot", 24)
    found = evaluate(Spotter(), data, "auto", save_images=True, out=tmp_path / "run")
    lines = next(tmp_path.glob("run/results/*/baseline/ball/ball_001.txt")).read_text().split()
    failure = lines.index("2")
    assert lines[0] == "1" and lines[failure : failure + 6] == list("200001")
    assert (found.metrics["failures"].value, found.metrics["clean_failures"].value) == (lines.count("2"), 0)
    again = evaluate(Spotter(), next(tmp_path.glob("run/images/*")), "none")
    assert again.metrics["short_eao"] == found.metrics["short_eao"]


def test_got10ks_test_split_gives_a_submission(tmp_path):
    folder = write_sequence(tmp_path / "test/GOT-10k_Test_000001", "got10k", 4)
    write_rows(folder / "groundtruth.txt", true_boxes(1))
    (result,) = evaluate(Spotter(), tmp_path / "test", "noise", out=tmp_path / "run").summary.results
    assert any("no ground truth" in warning for warning in result.warnings)
    with zipfile.ZipFile(next(tmp_path.glob("run/results/*/submission.zip"))) as archive:
        shapes = {name: np.loadtxt(archive.open(name), delimiter=",").shape for name in archive.namelist()}
    assert shapes == {
        f"{folder.name}/{folder.name}_001.txt": (4, 4),
        f"{folder.name}/{folder.name}_time.txt": (4,),
    }


def test_a_users_video_is_scored_against_its_clean_track(tmp_path):
    video = write_video(tmp_path / "my clip.mkv", true_boxes(12))
    found = evaluate(Spotter(), video, "auto", box="40,30,16,16", save_images=True, out=tmp_path / "run")
    assert found.metrics["clean_success"].value == pytest.approx(20 / 21) and values(found)[0] < 0.3
    assert values(evaluate(Spotter(), next(tmp_path.glob("run/images/*")), "none")) == values(found)


def test_the_report_has_the_trackers_figures(otb, tmp_path):
    evaluate(Spotter(), otb, "auto", out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    for title in (
        "Success plot",
        "Precision plot",
        "Success by attribute",
        "Overlap over time: First",
        "Attacked frames",
    ):
        assert title in page
    with (tmp_path / "examples.csv").open(encoding="utf-8-sig") as file:
        assert [row["example"] for row in csv.DictReader(file)] == ["First", "Second"]


def test_the_correlation_tracker_follows_the_demos_clips(tmp_path):
    from feint.tracking.demo import sample

    (clips,) = sample(tmp_path)["data"]
    assert values(evaluate(Correlation(torch.nn.AvgPool2d(8)), clips, "none"))[0] > 0.5


@pytest.mark.parametrize(
    ("model", "file"), [("vittrack", "vittrack.onnx"), ("nanotrack", "nanotrack_v2_head.onnx")]
)
def test_auto_takes_most_of_a_real_trackers_success(shared, weights, model, file):
    found = evaluate(model, shared / "data/otb/Crossing", "auto", weights=weights / file, eps=4 / 255).metrics
    assert found["success"].value < 0.15 * found["clean_success"].value


def test_auto_on_boxes_alone_is_the_iou_attack(otb):
    auto, iou = evaluate(Centroid(), otb / "First", ["auto", "iou"]).summary.results
    assert auto.metrics["queries"].value > 0
    assert auto.metrics["success"] == iou.metrics["success"]


class Rounded(Spotter):
    """Its answers have the values of `precision`, and the type `given`."""

    def __init__(self, precision, given):
        super().__init__()
        self.precision, self.given = precision, given

    def detect(self, search, memory):
        scores, boxes, _ = super().detect(search, memory)
        return Candidates(*(each.to(self.precision).to(self.given) for each in (scores, boxes)))


@pytest.mark.parametrize(
    ("precision", "defence"), [(torch.half, None), (torch.bfloat16, "rtaa:steps=1"), (torch.double, None)]
)
def test_candidates_in_another_precision_count_as_their_values(otb, precision, defence):
    own, plain = (
        evaluate(Rounded(precision, given), otb / "First", "auto:steps=2", defence=defence)
        for given in (precision, torch.float32)
    )
    assert values(own) == values(plain)
    assert values(own)[0] < values(own, "clean_success")[0]


def test_a_query_changes_nothing_outside_the_mask():
    tracker, dice, boxes = Spotter(), Dice.of(0, ["clip"]), true_boxes(2)
    mask = torch.zeros(1, 1, 96, 128, dtype=torch.bool)
    mask[..., :48] = True
    state, frame = tracker.start(Frame(draw(boxes[0])), Box(*boxes[0])), Frame(draw(boxes[1]))
    view = View(Attacker(tracker, Engine(tracker), Linf(EPS, mask=mask), dice), frame, 1, state)
    changes = dice.signs(6, *view.grid(32))[0] * EPS
    real = [tracker.peek(state, view.applied(view.plus(change[None]))) for change in changes]
    assert view.peek(changes).numpy() == pytest.approx(np.array(real), abs=0.01)
