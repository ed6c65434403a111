import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from feint.core.errors import InputError
from feint.core.randomness import Dice
from feint.core.threats import THREATS, Linf, MeanL1


@st.composite
def cases(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    shape = (3, draw(st.sampled_from([1, 3])), draw(st.integers(1, 7)), draw(st.integers(1, 7)))
    clean = torch.randint(-40, 296, shape, generator=generator).clamp(0, 255) / 255
    wild = clean + torch.randn(shape, generator=generator) * draw(st.sampled_from([1e-3, 0.05, 3]))
    rows = draw(st.sampled_from([None, 1, 3]))
    mask = rows and torch.rand(rows, 1, *shape[2:], generator=generator) < 0.6
    norm = draw(st.sampled_from(["linf", "l2", "mean-l1"]))
    eps, cap = draw(st.floats(0, 1)) ** 3, draw(st.sampled_from([None, 0.03]))
    return THREATS[norm](eps, draw(st.booleans()), mask, cap), clean, wild


def assert_inside(threat, clean, result):
    change = (result.double() - clean.double()).flatten(1).abs().numpy()
    sizes = {"linf": change.max(1), "l2": np.linalg.norm(change, axis=1), "mean-l1": change.mean(1)}
    assert sizes[threat.norm].max() <= threat.eps * (1 + 1e-5) + 1e-6
    assert change.max() <= (threat.cap or 1) + 1e-6
    assert 0 <= result.min() <= result.max() <= 1
    if threat.mask is not None:
        assert torch.equal(result * ~threat.mask, clean * ~threat.mask)
    if threat.quantize:
        assert torch.equal(result, (result * 255).round() / 255)
    assert threat.permits(clean, result).all()


@given(cases())
def test_a_projection_lands_inside_and_stays_put(case):
    threat, clean, wild = case
    result = threat.project(clean, wild)
    assert_inside(threat, clean, result)
    assert torch.allclose(threat.project(clean, result), result, atol=1e-6)


@given(cases(), st.booleans())
def test_samples_lie_inside(case, surface):
    threat, clean, _ = case
    assert_inside(threat, clean, threat.snap(clean, threat.sample(clean, Dice.of(0, "abc"), surface=surface)))


def test_the_mean_l1_projection_is_the_nearest_point():
    generator = np.random.RandomState(0)
    clean, change = generator.rand(12), generator.randn(12) * 0.3
    room = np.minimum(np.where(change > 0, 1 - clean, clean), 0.2)
    budget = {"type": "ineq", "fun": lambda size: 0.05 - size.mean()}
    best = minimize(
        lambda size: ((size - abs(change)) ** 2).sum(),
        room / 9,
        bounds=[(0, r) for r in room],
        constraints=budget,
        tol=1e-12,
    )
    ours = MeanL1(0.05, cap=0.2).project(*(torch.tensor(v)[None].float() for v in (clean, clean + change)))
    assert np.allclose(ours[0], clean + np.sign(change) * best.x, atol=1e-4)


@pytest.mark.parametrize("norm", ["linf", "l2", "mean-l1"])
def test_what_lies_outside_is_not_permitted(norm):
    clean = torch.full((1, 1, 2, 2), 0.5)
    assert not THREATS[norm](0.01).permits(clean, clean + 0.011)
    assert not THREATS[norm](1).permits(clean, clean + 0.501)
    assert not THREATS[norm](1, mask=torch.eye(2).bool()[None, None]).permits(clean, clean + 1e-3)


def test_a_budget_in_grey_levels_is_refused():
    with pytest.raises(InputError, match="did you mean 8/255"):
        Linf(8)


@pytest.mark.parametrize(("norm", "eps"), [("mean-l1", 1e-3), ("mean-l1", 3e-3), ("l2", 0.05), ("l2", 0.3)])
def test_the_grid_does_not_swallow_an_evenly_spread_change(norm, eps):
    clean, threat = torch.full((1, 3, 32, 32), 100 / 255), THREATS[norm](eps, quantize=True)
    assert threat.size(threat.project(clean, clean + 0.5) - clean) == pytest.approx(eps, rel=0.01)
