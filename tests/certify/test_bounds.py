"""Bounds against sampled and attacked points, a solver, closed forms and another verifier."""

import json

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import feint
from feint.certify import crown
from feint.certify.activations import Smooth
from feint.certify.branching import Prover
from feint.certify.operators import _FUNCTIONS
from feint.certify.regions import region_of
from feint.certify.verifier import Verifier
from feint.core.randomness import Dice
from feint.core.threats import L2, Linf
from tests import toys
from tests.certify.networks import ACTIVATIONS, MIDDLES, dense, exact_margin, network

repeatable = settings(derandomize=True, deadline=None, database=None, phases=[Phase.generate])


def least_found(model, images, labels, threat):
    """Each margin's least value, (images, classes), over random points and a descent from each."""
    count, tries = len(images), 12
    clean, truth = images.repeat_interleave(tries, 0), labels.repeat_interleave(tries)[:, None]
    points = threat.sample(clean, Dice.of(0, range(len(clean))), surface=True)
    rivals, least = (torch.arange(len(clean)) % 3)[:, None], torch.tensor(torch.inf)
    for step in range(20):
        scores = model(points.requires_grad_())
        margins = scores.gather(1, truth) - scores
        (gradient,) = torch.autograd.grad(margins.gather(1, rivals).sum(), points)
        least = least.minimum(margins.detach().view(count, tries, -1).amin(dim=1))
        points = threat.confine(
            clean, points.detach() - threat.eps / (1 + step / 2) * threat.direction(gradient)
        )
    return least.scatter(1, labels[:, None], torch.inf)


def prover(verifier, image, label, threat, least, seconds):
    (hidden,), _ = verifier.linear(image, label, threat)
    return Prover(
        verifier.crown.layers, hidden, region_of(threat, image.double()), least, seconds, lambda *_: False
    )


@pytest.mark.parametrize("middle", MIDDLES)
@settings(repeatable, max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    activation=st.sampled_from(list(ACTIVATIONS)),
    threat=st.sampled_from([Linf(0.003), Linf(0.03), Linf(0.3), L2(0.03), L2(0.5)]),
)
def test_no_point_lies_below_a_bound(middle, seed, activation, threat):
    model, images, labels = network(seed, middle, activation)
    verifier, found = Verifier(model, images), least_found(model, images, labels, threat)
    assert (verifier.intervals(images, labels, threat) <= found + 1e-4).all()
    assert (verifier.linear(images, labels, threat)[1] <= found + 1e-4).all()
    least, rival = found[0].min(dim=0)
    beyond = prover(verifier, images[:1], labels[:1], threat, float(least) + 1e-4, 0.15)
    assert not beyond.prove(int(labels[0]), [int(rival)])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("middle", ["plain", "max pool"])
def test_linear_bounds_close_in_on_the_truth_as_the_budget_shrinks(middle, activation):
    model, images, labels = network(0, middle, activation)
    threat = Linf(1e-4)
    start, found = (least_found(model, images, labels, each) for each in (Linf(0), threat))
    bounds, rivals = Verifier(model, images).linear(images, labels, threat)[1], found.isfinite()
    assert (found - bounds)[rivals].sum() <= 0.25 * (start - found)[rivals].sum() + 1e-5


def test_tiles_give_the_bounds_of_single_images(monkeypatch):
    (model, _, labels), images = (
        network(0),
        torch.rand(4, 2, 16, 16, generator=torch.Generator().manual_seed(0)),
    )
    model = nn.Sequential(*model[:4], nn.AdaptiveAvgPool2d(2), *model[4:])
    alone = Verifier(model, images).linear(images, labels, Linf(0.1))[1]
    monkeypatch.setattr(crown, "TILE_COLUMNS", 4)
    verifier = Verifier(model, images)
    assert torch.allclose(verifier.linear(images, labels, Linf(0.1))[1], alone)
    assert len(verifier.crown._tiles(2, 4)) > 1


@pytest.mark.parametrize(
    "function",
    [_FUNCTIONS[name]() for name in ("sigmoid", "tanh", "silu")]
    + [_FUNCTIONS["gelu"](kind) for kind in ("none", "tanh")]
    + [_FUNCTIONS["elu"](alpha=1)],
)
def test_a_smooth_functions_constants_hold(function: Smooth):
    values = function(points := torch.linspace(-12, 12, 240_001, dtype=torch.float64))
    assert (values.diff(n=2).abs() / 1e-8).max() <= function.curvature + 1e-6
    assert values.min() >= function(torch.tensor([-12, *function.turns], dtype=points.dtype)).min() - 1e-12


@settings(repeatable, max_examples=12)
@given(seed=st.integers(0, 10**6), eps=st.sampled_from([0.1, 0.3, 1.0]))
def test_branch_and_bound_agrees_with_a_solver(seed, eps):
    model, image = dense(seed)
    label, verifier = model(image).argmax(dim=1), Verifier(model, image)
    exact = exact_margin(model, image, int(label), eps)
    below, above = (
        prover(verifier, image, label, Linf(eps), exact + gap, seconds).prove(int(label), [1 - int(label)])
        for gap, seconds in ((-0.003, 20), (1e-5, 0.3))
    )
    assert below and not above


@pytest.mark.parametrize("threat", [Linf(0.02), L2(0.1)])
def test_a_linear_models_bounds_are_exact(threat):
    model = toys.linear()
    images, labels = toys.labelled(model)
    weight, scores = model[1].weight.detach(), model(images).detach()
    slopes = (weight[labels, None] - weight).norm(p=1 if threat.box else 2, dim=2)
    exact = (scores.gather(1, labels[:, None]) - scores - threat.eps * slopes).scatter(
        1, labels[:, None], torch.inf
    )
    verifier = Verifier(model, images)
    for bounds in (verifier.intervals(images, labels, threat), verifier.linear(images, labels, threat)[1]):
        assert torch.allclose(bounds.float(), exact, atol=1e-5)


def test_the_published_network_has_the_reference_bounds(shared):
    from benchmarks.robust_models import published

    model, images, labels = published("cifar", shared)
    reference = json.loads((shared / "reference/certify/bounds.json").read_text())
    verifier, given = Verifier(model, images[:4]), (images[:20], labels[:20], Linf(2 / 255))
    assert verifier.intervals(*given).amin(dim=1).tolist() == pytest.approx(reference["ibp"], abs=1e-3)
    assert (verifier.linear(*given)[1].amin(dim=1) >= torch.tensor(reference["crown"][:20]) - 1e-4).all()


def test_images_that_a_solver_breaks_are_never_proved(shared, monkeypatch):
    from benchmarks import zoo

    monkeypatch.setattr(zoo, "SHARED", shared)
    tiny = zoo.given("tiny", 10_000)
    data = tiny.images[zoo.SOLVER_BREAKS], tiny.labels[zoo.SOLVER_BREAKS]
    run = feint.evaluate(tiny.model, data, "none", eps=0.3, certify="auto:seconds=0.5")
    assert run.metrics["certified_accuracy"].value == 0


def test_a_traced_network_has_its_modules_bounds():
    model, images, labels = network(0, "transposed")
    own, traced = (Verifier(each, images) for each in (model, torch.jit.trace(model, images)))
    assert torch.allclose(*(each.linear(images, labels, Linf(0.03))[1] for each in (own, traced)))


@pytest.mark.parametrize(
    "step",
    [
        nn.AvgPool2d(1, divisor_override=-2),
        nn.AdaptiveMaxPool2d(4),
        lambda maps: maps.clamp(min=torch.tensor([0, 0.5]).view(2, 1, 1)),
        lambda maps: maps.clamp(0.7, 0.2),
        lambda maps: (torch._foreach_clamp_max_([maps := maps.clone()], 2), maps)[1],
    ],
)
def test_a_step_without_a_sound_rule_is_refused(step):
    model = nn.Flatten()
    model.register_forward_pre_hook(lambda _, given: step(*given))
    with pytest.raises(feint.InputError, match="bounds cannot pass"):
        Verifier(model, network(0)[1])
