"""Examples that are meant for other models."""

import pytest
import torch

import feint
from tests import toys

PIXELS, LABELS = toys.labelled(toys.convnet(), 24)


def test_dim_without_its_transformation_is_mim():
    options = {"eps": 0.03, "step": 0.003, "stop_early": False}
    dim, mim = (feint.attack(toys.linear(), PIXELS, None, a, **options) for a in ("dim:probability=0", "mim"))
    assert ((dim - mim).abs() < 1e-6).float().mean() > 0.99


def test_several_sources_are_their_mean():
    first, second, mean = toys.linear(0), toys.linear(1), toys.linear(0)
    for own, other in zip(mean.parameters(), second.parameters(), strict=True):
        own.data.lerp_(other.data, 0.5)
    together, alone = (
        feint.attack(each, PIXELS, LABELS, "fgsm:stop_early=false") for each in ([first, second], mean)
    )
    assert torch.allclose(together, alone)


def study(**options):
    models = [toys.convnet(), toys.other_convnet(), toys.convnet()]
    named = [{"model": model, "name": name} for model, name in zip(models, "abc", strict=True)]
    return feint.run({"models": named, "data": [{"path": (PIXELS, LABELS)}], "eps": 0.05} | options)


def test_a_group_of_sources_attacks_only_the_others():
    (moved,) = (r for r in study(attacks=["mim"], transfer=[["a", "b"]]).results if r.source)
    assert (moved.source, moved.model) == ("a + b", "c")
    assert moved.metrics["transfer_rate"].value > 0.8


def test_a_group_needs_a_target():
    with pytest.raises(feint.InputError, match="no other model"):
        study(transfer=[["a", "b", "c"]])


def test_auto_for_transfer_is_no_weaker_on_its_source():
    model = toys.convnet()
    left = (
        (model(feint.attack(model, PIXELS, LABELS, eps=0.015, transfer=each)).argmax(dim=1) == LABELS).sum()
        for each in (True, False)
    )
    assert next(left) <= next(left)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 1.2)])
def test_bsr_nears_the_best_change_where_position_does_not_matter(norm, eps):
    def redness(images):
        red = (images[:, 0] - images[:, 1]).mean(dim=(1, 2))
        return torch.stack([torch.full_like(red, 2), red], dim=1)

    images, options = torch.full((2, 3, 24, 24), 0.5), {"eps": eps, "norm": norm}
    gain, best = (redness(feint.attack(redness, images, attack=a, **options))[:, 1] for a in ("bsr", "fgsm"))
    assert (gain > 0.9 * best).all() and (gain < 1.001 * best).all()
