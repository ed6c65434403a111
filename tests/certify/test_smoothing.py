"""Randomised smoothing against closed forms: a linear model's smoothed form is the model itself."""

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.certify import smoothing


def coin(share, generator):
    return lambda count: torch.from_numpy(generator.random(count) < share).long()


@pytest.mark.parametrize("share", [0.6, 0.95])
def test_a_false_claim_is_proved_no_more_often_than_stated(share):
    generator, trials, error = np.random.default_rng(0), 1500, 0.05
    wrong = sum(smoothing.certified(coin(share, generator), 1, share, error, 2000)[0] for _ in range(trials))
    assert 0 < wrong / trials <= error


def test_it_reaches_the_fixed_tests_verdicts_with_far_fewer_draws():
    generator, needed = np.random.default_rng(0), smoothing.required_share(0.5, 0.5)
    shares = generator.beta(2, 0.5, 150)
    fixed = [smoothing.lower_confidence(generator.binomial(10**5, p), 10**5, 1e-3) > needed for p in shares]
    verdicts, draws = zip(
        *(smoothing.certified(coin(p, generator), 1, needed, 1e-3, 10**5) for p in shares), strict=True
    )
    assert np.not_equal(verdicts, fixed).sum() <= 2 and np.mean(draws) < 10**5 / 30


@pytest.fixture
def halfspace():
    """Class 1 where the first pixel is above a half, and images at known distances from that."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).requires_grad_(False)
    model[1].weight.zero_()[1, 0], model[1].bias[:] = 1, torch.tensor([0, -0.5])
    images = torch.full((8, 1, 4, 4), 0.5)
    images[:, 0, 0, 0] += torch.tensor([-0.2, -0.05, 0.05, 0.1, 0.15, 0.25, 0.3, 0.4])
    return model, (images, torch.ones(8).long())


def test_the_smoothed_model_is_what_is_scored_attacked_and_proved(halfspace):
    run = feint.evaluate(*halfspace, "pgd", eps=0.2, norm="l2", certify="smoothing:sigma=0.25")
    shown = {name: run.metrics[f"{name}_accuracy"].value * 8 for name in ("clean", "robust", "certified")}
    assert shown == {"clean": 6, "robust": 3, "certified": 3}
    assert "smoothed model" in repr(run) and "probability at most 0.001" in repr(run)
    assert [result.defence for result in run.results] == ["smoothing:sigma=0.25"]


def test_a_linf_budget_is_proved_by_the_ball_around_it(halfspace):
    run = feint.evaluate(*halfspace, "none", eps=0.05, certify="smoothing:sigma=0.25")
    assert run.metrics["certified_accuracy"].value * 8 == 3


def test_a_radius_beyond_the_draws_is_refused(halfspace):
    with pytest.raises(feint.InputError, match=r"at most 0\.94.*--norm l2"):
        feint.evaluate(*halfspace, eps=0.5, certify="smoothing:sigma=0.25")
