from argparse import Namespace
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.tracking import Box, Candidates, Frame
from feint.tracking.attacks.generator import load_generator
from feint.tracking.data.frames import Window
from feint.tracking.models.mixformer import MixFormer, precise_pool
from feint.tracking.models.tracker import State
from feint.tracking.models.transt import TransT
from tests.parity import seeded_normal, synthetic_weights

FRAME = Frame(np.full((200, 300, 3), (10, 20, 31), np.uint8))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def close(values, tolerance=1e-4):
    return pytest.approx(np.array(values), abs=tolerance)


def published(shared, tmp_path, name, listing, gain):
    """Load a file with the published checkpoint's keys, shapes and pickled settings."""
    rows = [
        line.split("\t") for line in (shared / "reference/tracking" / listing).read_text().splitlines()[1:]
    ]
    shapes = {key: [int(side) for side in shape.strip("[]").split(",") if side] for key, shape, *_ in rows}
    blanks = {
        key: torch.zeros(shape, dtype=torch.float if shape else torch.long) for key, shape in shapes.items()
    }
    net = synthetic_weights(SimpleNamespace(state_dict=lambda: blanks), gain)
    torch.save({"net": net, "epoch": 1000, "settings": Namespace(lr=1)}, tmp_path / "checkpoint.pth.tar")
    tracker = feint.load_model(name, weights=tmp_path / "checkpoint.pth.tar")
    tracker.normalise = nn.Identity()
    return tracker


def test_transt_matches_the_authors_network(shared, golden, tmp_path):
    def gain(key):
        return 3 if key.endswith("in_proj_weight") else 0.125 if key.endswith("out_proj.weight") else 1

    tracker, expected = published(shared, tmp_path, "transt", "transt.tsv", gain), golden["forward"]["transt"]
    template, search = (seeded_normal(*each) for each in expected["inputs"].items())
    found = tracker.detect(search, tracker.encode(template))
    assert found.scores[0, expected["tokens"]].numpy() == close(-np.diff(expected["pred_logits"])[:, 0])
    assert found.boxes[0, expected["tokens"]].numpy() == close(expected["pred_boxes"])


def test_mixformer_matches_the_authors_network(shared, golden, tmp_path):
    tracker = published(
        shared, tmp_path, "mixformer", "mixformer_cvt.tsv", lambda key: 8 if "conv5" in key else 1
    )
    expected = golden["forward"]["mixformer_cvt"]
    template, online, search = (seeded_normal(*each) for each in expected["inputs"].items())
    second = seeded_normal("online_template2", online.shape)
    for values, templates in ((expected["two_online_templates"], (online, second)), (expected, (online,))):
        memory = tracker.remember(template, *templates)
        found = tracker.detect(search, memory)
        assert found.boxes[0, 0].numpy() == close(values["pred_boxes"])
        assert found.extra[0][0][:, expected["cells"]].numpy() == close(
            [values["tl_logits"], values["br_logits"]], 1e-3
        )
        maps, _ = tracker.backbone(search, cache=memory.cache)
        score = tracker.score_branch(maps, torch.tensor([expected["score_box_xyxy"]]), memory.first)
        assert score.numpy() == close(values["score_logit"])
    assert found.scores[0].numpy() == close(expected["score_logit_on_own_box"])


def test_precise_pooling_of_a_ramp_is_its_value_at_each_bins_centre():
    ramp = torch.arange(20.0).expand(1, 1, 20, 20)
    assert precise_pool(ramp, torch.tensor([[2.3, 4, 10.3, 9]]))[0, 0, 1].numpy() == close(
        [3.3, 5.3, 7.3, 9.3]
    )
    assert not precise_pool(ramp, torch.tensor([[5.0, 4, 3, 9]])).any()


def test_transt_tracks_by_the_authors_rules():
    tracker = TransT(depth=1)
    state = State(Box(100, 50, 40, 20), None, FRAME.size, tracker.padding(FRAME))
    window = tracker.search_window(state, FRAME)
    assert window == Window(60, 0, 120, (10, 20, 31))  # the side is the root of 130 * 110, rounded up
    scores, boxes = torch.full((1, 1024), -9.0), torch.zeros(1, 1024, 4)
    scores[0, 0], scores[0, 16 * 32 + 20] = 9, 0  # a sure corner loses to an unsure token near the middle
    boxes[0, 16 * 32 + 20] = torch.tensor([0.75, -0.1, 0.5, 0.01])
    assert tracker.locate(state, window, Candidates(scores, boxes)) == [
        pytest.approx(Box.around(150, 0, 60, 10))
    ]


class Scripted(MixFormer):
    """MixFormer's bookkeeping on given scores, with templates reduced to the frame's brightness."""

    def __init__(self, schedule=None):
        super().__init__((64, 64, 64), (1, 1, 1), schedule)

    def remember(self, *templates):
        return [round(float(template.max()) * 255) for template in templates]

    def memories(self, scores):
        state = self.start(Frame(np.zeros((200, 300, 3), np.uint8)), Box(100, 80, 40, 40))
        for age, score in enumerate(scores, start=1):
            frame = Frame(np.full((200, 300, 3), age, np.uint8))
            state = self.advance(
                replace(state, age=age), frame, Candidates(torch.tensor([[score]]).logit(), None)
            )
            if age % self.schedule.interval == 0:
                yield state.memory


def test_mixformer_keeps_the_surest_template_of_each_interval():
    scores = [0.6, 0.9, 0.7, 0.2, 0.2, 0.8] + [0.4] * 6 + [0.7] * 6 + [0.6] * 5 + [0.7]
    assert list(Scripted().suited("otb").memories(scores)) == [
        [0, 0, 2],
        [0, 0, 2, 0],
        [0, 13, 2, 0],
        [0, 13, 24, 0],
    ]


def test_mixformer_large_has_its_own_schedules():
    with torch.device("meta"):
        large = MixFormer((192, 768, 1024), (1, 1, 1))
    assert [large.suited(name).schedule for name in ("otb", "trackingnet", "uav123", "lasot")] == [
        (4.55, 6, 2, 1),
        (4.5, 25, 3, 0.98),
        (4.5, 25, 3, 1),
        (4.55, 200, 2, 1),
    ]
    assert large.suited("got10k").schedule.interval == 200


def test_mixformer_forgets_a_best_score_on_got10k_and_obeys_a_stated_schedule():
    assert list(Scripted().suited("got10k").memories([0.9] + [0.1] * 8 + [0.8])) == [[0, 0, 10]]
    assert Scripted("lasot").suited("otb").schedule.interval == 200


def test_mixformer_places_its_window_and_mends_an_inverted_box():
    tracker = Scripted().suited("vot")
    state = State(Box(100, 50, 45, 5), None, FRAME.size, (0, 0, 0))
    window = tracker.search_window(state, FRAME)
    assert window == Window(85, 15, 75, trim=1)
    found = Candidates(torch.zeros(1, 1), torch.tensor([[[0.5, 3.0, 0.4, -0.2]]]))
    assert tracker.locate(state, window, found) == [pytest.approx(Box(107.5, 190, 30, 10))]


@pytest.mark.parametrize(
    ("reference", "model", "file", "options"),
    [
        ("cv2.TrackerVit", "vittrack", "vittrack.onnx", {}),
        ("cv2.TrackerNano_v2", "nanotrack", "nanotrack_v2_head.onnx", {}),
        ("nanotrack_v2_authors_rules", "nanotrack", "nanotrack_v2_head.onnx", {"rules": "authors"}),
        ("nanotrack_v3_authors_rules", "nanotrack", "nanotrack_v3_head.onnx", {}),
    ],
)
def test_real_trackers_follow_their_references(
    shared, golden, weights, tmp_path, reference, model, file, options
):
    expected = golden["trackers_on_otb"][reference]
    data, names = ("", list(expected)) if reference.startswith("cv2") else ("Crossing", ["Crossing"])
    found = feint.evaluate(
        model, shared / "data/otb" / data, "none", weights=weights / file, options=options, out=tmp_path
    )
    assert found.metrics["success"].value == close(
        np.mean([expected[name]["success_auc"] for name in names]), 0.005
    )
    for name in names:
        boxes = np.loadtxt(next(tmp_path.glob(f"results/*/{name}.txt")), delimiter=",")
        assert boxes[1:6] == close(expected[name]["boxes_frames_2_to_6"], 0.02)


def test_wrong_weights_are_explained(weights, tmp_path):
    for model, file, message in [
        ("transt", None, "needs --weights"),
        ("vittrack", weights / "nanotrack_v2_head.onnx", "is not VitTrack"),
        ("nanotrack", weights / "nanotrack_v2_backbone.onnx", "names the head"),
        ("nanotrack", tmp_path, "neither an .onnx file nor a training run"),
    ]:
        with pytest.raises(feint.InputError, match=message):
            feint.load_model(model, weights=file)


@pytest.mark.parametrize(("levels", "for_templates"), [(7, True), (8, False)])
def test_a_generator_in_the_authors_layout_loads(tmp_path, levels, for_templates):
    widths, prefix, weights = [3, 2, 4, 8] + [16] * (levels - 3), "model.model.", {}
    for level in range(levels):
        outer, inner, last = widths[level], widths[level + 1], level == levels - 1
        down, up, norms = (
            (0, 3, {}) if level == 0 else (1, 3, {4: outer}) if last else (1, 5, {2: inner, 6: outer})
        )
        weights[f"{prefix}{down}.weight"] = torch.zeros(inner, outer, 4, 4)
        weights[f"{prefix}{up}.weight"] = torch.zeros(inner if last else 2 * inner, outer, 4, 4)
        for place, width in norms.items():
            weights |= {
                f"{prefix}{place}.{key}": value for key, value in nn.BatchNorm2d(width).state_dict().items()
            }
        prefix += "3.model." if level else "1.model."
    weights["model.model.3.bias"] = torch.tensor([0.2, 0, 0]).atanh()
    torch.save(weights, tmp_path / "1_net_G.pth")
    generator = load_generator(tmp_path / "1_net_G.pth")
    assert generator.for_templates == for_templates
    # Their first channel is blue, and their pixels span two units.
    assert generator(torch.full((1, 3, 127, 127), 0.5)).mean(dim=(0, 2, 3)).numpy() == close([0, 0, 0.1])
