"""L1, L0, patches and masks, against what a linear model allows."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import linprog, minimize
from torch import nn
from torch.nn import functional as F

import feint
from feint.core.randomness import Dice
from feint.core.threats import L1, THREATS
from tests import toys
from tests.conformance.conftest import damage, unchanged
from tests.conformance.toys import TOYS

MODEL = toys.linear().requires_grad_(False)
MODEL[1].bias[0] += 1.5  # so that some images withstand a pixel or a small patch
PIXELS, LABELS = toys.labelled(MODEL, 30)


def gains():
    """For each image and class: the margin to close, and each value's slope and room to move that way."""
    weight, scores = MODEL[1].weight.detach(), MODEL(PIXELS).detach()
    slopes = (weight - weight[LABELS][:, None]).view(30, 5, 3, 8, 8)
    margins = (scores.gather(1, LABELS[:, None]) - scores).scatter(1, LABELS[:, None], torch.inf)
    return margins, slopes.abs(), torch.where(slopes > 0, 1 - PIXELS[:, None], PIXELS[:, None])


def exact_distances(norm):
    margins, slopes, room = gains()
    if norm == "l0":
        most = (slopes * room).sum(dim=2).flatten(2).sort(descending=True).values.cumsum(dim=2)
        return ((most <= margins[..., None]).sum(dim=2) + 1).amin(dim=1).float()
    distances = torch.full_like(margins, torch.inf)
    for at in map(tuple, margins.isfinite().nonzero().tolist()):
        bounds = [(0, most) for most in room[at].flatten().tolist()]
        distances[at] = linprog(
            np.ones(192), -slopes[at].view(1, -1).numpy(), -float(margins[at]), bounds=bounds
        ).fun
    return distances.amin(dim=1)


def standing(attacked):
    return MODEL(attacked).argmax(dim=1) == LABELS


@pytest.mark.parametrize(("norm", "eps"), [("l1", 3), ("l0", 2)])
def test_auto_breaks_exactly_what_can_be_broken(norm, eps):
    safe = exact_distances(norm) > eps
    assert 2 < safe.sum() < 28
    assert torch.equal(standing(feint.attack(MODEL, PIXELS, LABELS, norm=norm, eps=eps)), safe)


@pytest.mark.parametrize("norm", ["l1", "l0"])
def test_min_norm_finds_the_exact_distances(norm):
    attacked = feint.attack(MODEL, PIXELS, LABELS, "min-norm", norm=norm, eps=60)
    assert not standing(attacked).any()
    assert torch.allclose(THREATS[norm](1).size(attacked - PIXELS), exact_distances(norm), rtol=0.04)


def test_a_patch_is_found_wherever_one_exists():
    margins, slopes, room = gains()
    most = F.avg_pool2d((slopes * room).sum(dim=2), 2, 1).amax(dim=(2, 3)) * 4
    safe = (most < margins).all(dim=1)
    assert 2 < safe.sum() < 28
    assert torch.equal(standing(feint.attack(MODEL, PIXELS, LABELS, norm="patch", eps=4 / 64)), safe)


def test_the_l1_projection_is_the_nearest_point():
    generator = np.random.RandomState(1)
    clean, change = generator.rand(12), generator.randn(12) * 0.6
    room = np.where(change > 0, 1 - clean, clean)
    best = minimize(
        lambda size: ((size - abs(change)) ** 2).sum(),
        room / 9,
        bounds=[(0, each) for each in room],
        constraints={"type": "ineq", "fun": lambda size: 1.2 - size.sum()},
        tol=1e-12,
    )
    ours = L1(1.2).project(*(torch.tensor(v)[None].float() for v in (clean, clean + change)))
    assert np.allclose(ours[0], clean + np.sign(change) * best.x, atol=1e-4)


def measured(norm, change):
    """Each example's size, worked out without the threat."""
    changed = (change.abs() > 1e-6).any(dim=1).numpy()
    if norm == "l1":
        return change.double().abs().flatten(1).sum(dim=1).numpy()
    if norm == "l0":
        return changed.sum(axis=(1, 2))
    spans = [[np.ptp(each) + 1 if len(each) else 0 for each in one.nonzero()] for one in changed]
    return np.minimum(np.max(spans, axis=1)[:, None], changed.shape[1:]).prod(axis=1) / changed[0].size


@given(
    st.integers(0, 10**6),
    st.sampled_from([("l1", 1.5), ("l0", 3), ("patch", 0.2)]),
    st.booleans(),
    st.booleans(),
)
def test_projections_and_samples_lie_inside(seed, budget, quantize, masked):
    generator, (norm, eps) = torch.Generator().manual_seed(seed), budget
    shape = (3, 1 + seed % 2 * 2, 3 + seed % 5, 3 + seed % 7)
    clean = torch.randint(-40, 296, shape, generator=generator).clamp(0, 255) / 255
    mask = torch.rand(1, 1, *shape[2:], generator=generator) < 0.6 if masked else None
    threat = THREATS[norm](eps, quantize, mask)
    for wild in (clean + torch.randn(shape, generator=generator), threat.sample(clean, Dice.of(seed, "abc"))):
        result = threat.project(clean, wild)
        assert measured(norm, result - clean).max() <= eps * (1 + 1e-5)
        assert 0 <= result.min() <= result.max() <= 1 and threat.permits(clean, result).all()
        assert not masked or torch.equal(result * ~mask, clean * ~mask)
    assert not threat.permits(clean, (clean + 0.5) % 1).any()


BUDGETS = {
    "classification": {"l1": 1.5, "l0": 1, "patch": 0.07},
    "detection": {"l1": 10, "l0": 10, "patch": 0.1},
    "segmentation": {"l1": 10, "l0": 10, "patch": 0.1},
    "flow": {"l1": 20, "l0": 20, "patch": 0.05},
    "tracking": {"l1": 30, "l0": 30, "patch": 0.005},
}


def run_toy(task, folder, attacks, **options):
    toy = TOYS[task]
    attacks = [{"name": name} | toy.options.get(name, {}) for name in attacks]
    return feint.evaluate(toy.model(unchanged), toy.data(folder, True), attacks, task=task, **options)


@pytest.mark.parametrize("norm", ["l1", "l0", "patch"])
@pytest.mark.parametrize("task", TOYS)
def test_auto_beats_noise_and_pgd_in_every_task(task, norm, tmp_path):
    run = run_toy(task, tmp_path, ["auto", "pgd", "noise"], norm=norm, eps=BUDGETS[task][norm])
    assert damage(run, "auto") > damage(run, "noise")
    assert damage(run, "auto") >= damage(run, "pgd") - 0.02


@pytest.mark.parametrize("task", TOYS)
def test_a_mask_confines_the_saved_images(task, tmp_path):
    Image.fromarray(np.array([[True, False]])).save(tmp_path / "left.png")
    run_toy(task, tmp_path / "data", ["pgd"], eps=0, save_images=True, out=tmp_path / "clean")
    options = {"eps": 8 / 255, "save_images": True, "mask": tmp_path / "left.png"}
    run = run_toy(task, tmp_path / "same", ["pgd"], out=tmp_path / "run", **options)
    assert run.results[0].budget == "Linf 8/255 in the mask"
    before, after = (
        np.stack(
            [
                np.array(Image.open(path))
                for path in sorted(folder.rglob("*.png"))
                if "masks" not in path.parts[-2:]
            ]
        )
        for folder in (tmp_path / "clean/images", tmp_path / "run/images")
    )
    changed, half = (before != after).any(axis=(0, 1, 3)), (before.shape[2] + 1) // 2
    assert changed[:half].any() and not changed[half:].any()


def test_a_mask_gives_the_figure_that_it_allows():
    mask = torch.zeros(8, 8, dtype=torch.bool)
    mask[:3] = True
    margins, slopes, _ = gains()
    safe = ((slopes * mask).sum(dim=(2, 3, 4)) * 0.03 < margins).all(dim=1)
    run = feint.evaluate(MODEL, (PIXELS, LABELS), eps=0.03, mask=mask)
    assert run.metrics["robust_accuracy"].value == pytest.approx(float(safe.float().mean()))


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.zeros((8, 8), np.uint8), "all black"),
        (np.linspace(0, 255, 64).astype(np.uint8).reshape(8, 8), "several shades"),
        (np.tile(np.eye(8, dtype=np.uint8)[..., None] * 255, 4), "transparent"),
    ],
)
def test_an_unclear_mask_is_refused(pixels, message, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(MODEL, (PIXELS, LABELS), mask=tmp_path / "mask.png")


@pytest.mark.parametrize(
    ("norm", "eps", "message"),
    [("l0", 0.5, "whole number"), ("patch", 2, "2/100"), ("patch", 0.001, "under one pixel")],
)
def test_a_senseless_budget_is_refused(norm, eps, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(MODEL, (PIXELS, LABELS), norm=norm, eps=eps)


def test_a_patch_behind_a_median_is_no_weaker_than_plain_colours():
    model = nn.Sequential(nn.ReflectionPad2d(1), nn.Unfold(3), Median(), toys.convnet())
    images, labels = toys.labelled(model, 16)
    safe = torch.ones(16, dtype=torch.bool)
    for top, left, *colour in itertools.product(range(7), range(7), *[(0.0, 1.0)] * 3):
        patched = images.clone()
        patched[..., top : top + 2, left : left + 2] = torch.tensor(colour).view(3, 1, 1)
        safe &= model(patched).argmax(dim=1) == labels
    attacked = feint.attack(model, images, labels, norm="patch", eps=4 / 64)
    assert not safe.all() and not (model(attacked).argmax(dim=1) == labels)[~safe].any()


class Median(nn.Module):
    def forward(self, windows):
        return windows.view(-1, 3, 9, 8, 8).median(dim=2).values


def test_thin_lines_of_a_mask_survive_shrinking():
    (mask := torch.zeros(80, 80, dtype=torch.bool))[::10] = True
    assert not feint.evaluate(MODEL, (PIXELS, LABELS), "pgd", mask=mask).failures
