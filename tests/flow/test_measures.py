import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

import feint
from feint.core.specs import DataSpec
from feint.flow.charts.pictures import colour_wheel
from feint.flow.data.pairs import open_pairs
from feint.flow.fields import pixel_grid
from feint.flow.metrics.detectors import detector_scores
from feint.flow.metrics.measures import HORIZON, accuracy, collision_errors, expansion, time_to_collision
from tests.flow.scenes import moving, true_flow
from tests.parity import seeded_normal


def approaching(depth, speed):
    """The flow of a wall that faces a pinhole camera and comes `speed` nearer in a frame."""
    offsets = pixel_grid(torch.empty(20, 30)) - torch.tensor([11.0, 7.0])[:, None, None]
    return offsets * (depth / (depth - speed) - 1)


@pytest.mark.parametrize(
    ("depth", "speed", "frames"), [(21, 1, 21), (8, 2, 4), (500, 1, HORIZON), (9, -1, HORIZON)]
)
def test_time_to_collision_with_a_wall(depth, speed, frames):
    assert time_to_collision(approaching(depth, speed) + 3).numpy() == pytest.approx(frames, rel=1e-3)


def test_collision_errors():
    relative, in_depth = collision_errors(approaching(30, 1), approaching(20, 1))
    assert relative.numpy() == pytest.approx(0.5, rel=1e-2)
    assert in_depth.numpy() == pytest.approx(1e4 * np.log((29 / 30) / (19 / 20)), rel=1e-2)


def test_expansion_matches_the_reference(golden):
    case = golden["expansion"]
    x, y = (pixel_grid(torch.empty(12, 16)) - torch.tensor([8, 6])[:, None, None])[0]
    flow = torch.stack([0.05 * x + 0.02 * y, -0.01 * x + 0.03 * y])
    flow = flow + 0.02 * seeded_normal("expansion.noise", (1, 2, 12, 16))
    rows, columns = zip(*case["pixels_yx"], strict=True)
    assert expansion(flow)[0, rows, columns].tolist() == pytest.approx(case["scale"], rel=case["rtol"])
    seconds = 0.1 * time_to_collision(flow)[0, rows, columns]
    assert seconds.tolist() == pytest.approx(case["ttc_seconds_dt_0.1"], rel=case["rtol"])


def test_an_outlier_is_off_by_three_pixels_and_five_percent():
    truth = torch.tensor([[10, 100, 10, torch.nan], [0, 0, 0, torch.nan]])[None, :, None]
    flow = torch.tensor([[13.0, 104, 12, 99], [4, 0, 0, 99]])[None, :, None]
    assert accuracy(flow, truth) == pytest.approx(((5 + 4 + 2) / 3, 1 / 3))


def test_colour_wheel_matches_the_reference(golden):
    case = golden["colour_wheel"]
    colours = colour_wheel(7 * torch.tensor(case["uv"]).T[:, None], radius=7)
    assert (255 * colours[:, 0].T).floor().numpy() == pytest.approx(np.array(case["rgb"]), abs=case["atol"])


def test_detectors_against_scipy():
    frames, flow = moving()[None], true_flow()[None]
    scores = detector_scores(frames, flow, lambda filtered: flow + (filtered - frames)[:, 1, :2])
    second = frames[0, 1, :2].numpy()
    blurred = ndimage.convolve(second, np.outer([1, 2, 1], [1, 2, 1])[None] / 16, mode="nearest")
    medians = ndimage.median_filter(second, (1, 3, 3), mode="nearest")
    expected = [0, *(np.abs(each - second).sum(axis=0).mean() for each in (blurred, medians))]
    assert list(scores.values()) == pytest.approx(expected, abs=1e-5)
    still = detector_scores(frames, 0 * flow, lambda filtered: flow)["warping_score"]
    assert still == pytest.approx((frames[0, 0] - frames[0, 1]).abs().mean().item(), abs=1e-5)


def test_detectors_match_the_reference(shared, golden):
    model = feint.load_model("raft_small", weights=shared / "data/weights/flow/raft-small.pth")
    frames = F.avg_pool2d(open_pairs(DataSpec(path=shared / "data/kitti2015")).read(1).frames[0], 2)[None]
    with torch.no_grad():
        scores = detector_scores(frames, model(*frames.unbind(1)), lambda each: model(*each.unbind(1)))
    case = golden["detection_scores_clean"]
    assert scores == pytest.approx({f"{k}_score": v for k, v in case["000003"].items()}, rel=case["rtol"])
