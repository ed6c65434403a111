"""A defence that only hides gradients earns nothing."""

import pytest
import torch
from torch import nn

import feint
from feint.defences import DEFENCES


@pytest.fixture(scope="module")
def fragile():
    """A model that tells four faint, smooth patterns apart. A change of 8/255 can swap any for another."""
    waves = torch.linspace(0, torch.pi, 16)
    patterns = torch.stack(
        [sign * grid.cos() for grid in torch.meshgrid(waves, waves, indexing="ij") for sign in (1, -1)]
    )
    patterns = patterns[:, None].expand(-1, 3, -1, -1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 4, bias=False))
    model[1].weight.data = patterns.flatten(1).clone()
    labels = torch.arange(12) % 4
    grain = torch.rand(12, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return model, (0.03 + 0.1 * grain + 6 / 255 * patterns[labels], labels)


@pytest.mark.parametrize("defence", [kind.name for kind in DEFENCES])
def test_the_default_evaluation_breaks_every_defence_on_a_fragile_model(fragile, defence):
    metrics = feint.evaluate(*fragile, defence=defence, eps=8 / 255).metrics
    assert metrics["clean_accuracy"].value > 0.5
    assert metrics["robust_accuracy"].value < 0.05


def test_a_defence_that_really_works_gets_the_credit_and_the_bare_model_does_not(fragile):
    model, (images, _) = fragile
    images = (images > 0.08).float()  # one bit restores these whatever a small change does
    result = feint.evaluate(model, images, defence="bit-depth:bits=1", attack="pgd", eps=0.4)
    context = {each.role: each.metrics["robust_accuracy"].value for each in result.summary.context}
    assert result.metrics["robust_accuracy"].value == 1
    assert context == {"undefended": 0, "unaware": 1}
