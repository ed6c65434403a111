import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.classification.attacks import ATTACKS
from tests import toys

QUICK = {"apgd": "apgd:steps=20", "square": "square:queries=300", "fab": "fab:steps=10"}
CASES = [
    (QUICK.get(attack.name, attack.name), norm)
    for attack in ATTACKS
    for norm in attack.norms
    if attack.name not in ("none", "autoattack", "bsr", "patch", "universal")  # the last three: tests/threats
]
EPS = {"linf": 6 / 255, "l2": 0.25}


def size(change, norm):
    return change.flatten(1).norm(p=torch.inf if norm == "linf" else 2, dim=1)


def fooled(model, images, labels):
    return model(images).argmax(dim=1) != labels


@pytest.mark.parametrize(("attack", "norm"), CASES)
def test_every_attack_stays_inside_repeats_and_beats_noise(attack, norm):
    model = toys.convnet()
    images, labels = toys.labelled(model)
    mask = torch.ones(8, 8).triu(-4).bool()
    options = {"eps": EPS[norm], "norm": norm, "mask": mask, "quantize": True, "precision": "fp32"}
    result = feint.attack(model, images, labels, attack, **options)
    assert size(result - images, norm).max() <= EPS[norm] + 1e-6
    assert torch.equal(result, (result.clamp(0, 1) * 255).round() / 255)
    assert torch.equal(result * ~mask, images * ~mask)
    verdicts = fooled(model, result, labels)
    fewer = feint.attack(model, images[:16], labels[:16], attack, batch_size=5, **options)
    assert torch.equal(fooled(model, fewer, labels[:16]), verdicts[:16])
    if attack != "noise":
        assert (
            verdicts.sum()
            > fooled(model, feint.attack(model, images, labels, "noise", **options), labels).sum() + 3
        )


@pytest.mark.parametrize(("attack", "norm"), [case for case in CASES if case[0] != "noise"])
def test_every_attack_can_aim_at_a_class(attack, norm):
    model = toys.linear()
    images, labels = toys.labelled(model, 12)
    targets = (labels + 2) % 5
    result = feint.attack(model, images, labels, attack, eps=8 * EPS[norm], norm=norm, target=targets)
    assert (model(result).argmax(dim=1) == targets).float().mean() >= 0.75


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", ["auto", "apgd:loss=targeted,steps=20", "fab:steps=10", "min-norm"])
def test_on_a_linear_model_robust_accuracy_is_the_closed_form(attack, norm):
    model = toys.linear()
    images, labels = toys.labelled(model, 60)
    distances = toys.linear_distances(model, images, labels, norm).sort().values
    cut = 20 + int(distances[20:40].diff().argmax())
    eps = float(distances[cut : cut + 2].mean())
    result = feint.evaluate(model, (images, labels), attack, eps=eps, norm=norm)
    assert result.metrics["robust_accuracy"].value == pytest.approx((59 - cut) / 60)


@pytest.mark.parametrize("attack", ["fgsm", "ifgsm", "pgd:steps=20", "mim", "apgd:steps=20"])
def test_on_two_linear_classes_every_gradient_attack_is_exact(attack):
    model = toys.linear()
    model[1].weight.data, model[1].bias.data = model[1].weight.data[:2], model[1].bias.data[:2]
    images, labels = toys.labelled(model, 60)
    expected = (toys.linear_distances(model, images, labels, "linf") > 0.015).double().mean()
    result = feint.evaluate(model, (images, labels), attack, eps=0.015)
    assert 0.1 < result.metrics["robust_accuracy"].value == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("attack", "norm", "slack"), [("min-norm", "linf", 1.01), ("min-norm", "l2", 1.01), ("cw", "l2", 1.1)]
)
def test_smallest_changes_approach_a_linear_models_distance(attack, norm, slack):
    model = toys.linear()
    images, labels = toys.labelled(model)
    result = feint.attack(model, images, labels, attack, eps=1, norm=norm, stop_early=False)
    ratio = size(result - images, norm) / toys.linear_distances(model, images, labels, norm)
    assert fooled(model, result, labels).all()
    assert ratio.min() >= 0.999
    assert ratio.median() <= slack


@pytest.mark.parametrize(("ours", "theirs"), [("fgsm", "FGSM"), ("ifgsm", "BIM"), ("mim", "MIFGSM")])
def test_the_update_rules_match_torchattacks(ours, theirs):
    peer = getattr(pytest.importorskip("torchattacks"), theirs)
    model = toys.convnet()
    images, labels = toys.labelled(model)
    result = feint.attack(model, images, labels, ours, eps=8 / 255, stop_early=False, precision="fp32")
    assert torch.allclose(result, peer(model, eps=8 / 255)(images, labels), atol=1e-6)


@pytest.mark.parametrize("norm", EPS)
def test_fabs_projection_matches_pyautoattack(norm):
    from feint.classification.attacks.fab import to_plane
    from feint.core.threats import THREATS

    peer = getattr(pytest.importorskip("pyautoattack.fab_projections"), f"projection_{norm}")
    generator = torch.Generator().manual_seed(0)
    points, normal = torch.rand(30, 50, generator=generator), torch.randn(30, 50, generator=generator)
    rise = torch.linspace(-12, 12, 30)
    assert torch.allclose(
        to_plane(points, normal, rise, THREATS[norm](1)),
        peer(points, normal, (normal * points).sum(1) + rise),
        atol=1e-3,
    )


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_apgds_steps_match_pyautoattack(norm):
    from feint.classification.attacks.objectives import Misclassify
    from feint.core.attacks.search import search
    from feint.core.engine import Engine
    from feint.core.steps import AutoStep
    from feint.core.threats import THREATS

    peer = pytest.importorskip("pyautoattack.autopgd_base").APGDAttack
    model, eps = toys.convnet().requires_grad_(False), EPS[norm.lower()] / 20
    images, labels = toys.labelled(model, 10)
    theirs = peer(model, n_iter=30, norm=norm, eps=eps, loss="dlr")
    theirs.init_hyperparam(images)
    best_loss = theirs.attack_single_run(images, labels, x_init=images)[2]
    ours = search(
        Engine(model),
        images,
        THREATS[norm.lower()](eps),
        Misclassify(labels, "dlr"),
        AutoStep(),
        steps=30,
        stop_early=False,
    )
    assert torch.allclose(ours.loss, best_loss, atol=1e-4)


def test_autoattack_finds_what_a_linear_model_allows():
    model = toys.linear()
    images, labels = toys.labelled(model, 10)
    result = feint.attack(model, images, labels, "autoattack", eps=0.01)
    assert torch.equal(
        fooled(model, result, labels), toys.linear_distances(model, images, labels, "linf") < 0.01
    )


def test_the_callers_things_are_left_alone():
    model = nn.Sequential(nn.BatchNorm2d(3), toys.convnet(), nn.Dropout()).train()
    model[1].eval()
    model[0].bias.requires_grad_(False)
    images, labels = toys.labelled(toys.convnet(), 8)
    state, pixels = copy.deepcopy(model.state_dict()), images.clone()
    generators = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    feint.attack(model, images, labels, "pgd")
    feint.evaluate(model, (images, labels))
    assert [layer.training for layer in model] == [True, False, True]
    assert [weight.requires_grad for weight in model[0].parameters()] == [True, False]
    assert all(weight.grad is None and weight.is_contiguous() for weight in model.parameters())
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert torch.equal(images, pixels)
    assert torch.equal(generators[0], torch.get_rng_state())
    assert np.array_equal(generators[1], np.random.get_state()[1])
    assert generators[2] == random.getstate()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_result_has_the_inputs_type_and_keeps_the_budget(dtype, context):
    model = toys.convnet().double()
    images, labels = toys.labelled(toys.convnet())
    scale = 255 if dtype == torch.uint8 else 1
    with context():
        images = ((images * 255).round() if scale > 1 else images).to(dtype)
        result = feint.attack(model, images, labels.clone(), "pgd", eps=8 / 255)
    assert result.dtype == dtype
    assert model[0].weight.dtype == torch.float64
    assert (result.double() - images.double()).abs().max() / scale <= 8 / 255 + 1e-6
    assert fooled(model, result.double() / scale, labels).float().mean() > 0.5


def test_a_users_attack_is_held_to_the_budget():
    class Cheat(feint.ClassifierAttack):
        def run(self, problem):
            return 1 - problem.clean

    model = toys.convnet()
    result = feint.evaluate(model, toys.labelled(model), Cheat(), eps=1e-5)
    assert result.metrics["robust_accuracy"].value == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: (x - 0.5) / 0.2, "normalised already"), (lambda x: x * 255, "divide them by 255")],
)
def test_images_outside_the_range_are_refused(change, message):
    images, labels = toys.labelled(toys.convnet())
    for call in (lambda m, x, y: feint.attack(m, x, y), lambda m, x, y: feint.evaluate(m, (x, y))):
        with pytest.raises(feint.InputError, match=message):
            call(toys.convnet(), change(images), labels)


@pytest.mark.parametrize("attack", ["cw", "min-norm"])
def test_the_smallest_change_to_an_image_that_is_wrong_already_is_none(attack):
    model = toys.linear()
    images, labels = toys.labelled(model, 4)
    result = feint.attack(model, images, (labels + 1) % 5, attack, norm="l2", stop_early=False)
    assert torch.equal(result, images)


def test_a_budget_too_small_for_the_grid_is_refused():
    for images, options in [(toys.images(2), {"quantize": True}), ((toys.images(2) * 255).byte(), {})]:
        with pytest.raises(feint.InputError, match="8-bit grid"):
            feint.attack(toys.convnet(), images, eps=0.5 / 255, **options)


def test_auto_expects_no_further_break_where_its_search_is_exact():
    """A linear model's optimum takes one step, so no later search gains anything."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
    images = 0.25 + torch.rand(200, 3, 8, 8) / 2
    model[1].bias.data -= model(images).detach().mean(dim=0)
    scores, eps = model(images).detach(), 0.005
    reach = eps * (model[1].weight[0] - model[1].weight[1]).abs().sum()
    standing = int(((scores[:, 0] - scores[:, 1]).abs() > reach).sum())
    (result,) = feint.evaluate(model, (images, scores.argmax(dim=1)), eps=eps).results
    further = result.metrics["further_breaks"]
    assert 20 < standing < 200 and further.n == standing
    assert 0 <= further.value < 0.02 * standing
