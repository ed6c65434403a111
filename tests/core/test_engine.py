import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from feint.classification.attacks.objectives import Misclassify
from feint.classification.models.classifier import Classifier
from feint.core.attacks.search import search
from feint.core.engine import Engine
from feint.core.engine.admission import Sample
from feint.core.engine.precision import build, candidates
from feint.core.engine.rewrites import FasterOperators, rewrite_layers
from feint.core.randomness import Dice, seeded
from feint.core.steps import Steepest, UntilCycle, constant
from feint.core.threats import Linf
from tests import toys


class Shortcut(nn.Module):
    """The convolution feeds both a BatchNorm and a shortcut, so the two must not be folded."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, images):
        features = self.conv(images)
        return (self.norm(features).tanh() + features).mean(dim=(2, 3))


NETWORKS = {
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, num_classes=7),
    "resnet": lambda: timm.create_model("resnet10t", num_classes=7),
    "convnext": lambda: timm.create_model("convnext_atto", num_classes=7),
    "shortcut": Shortcut,
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(("plan", "error"), [("fp32-rewritten", 1e-3), ("bf16", 0.35)])
def test_a_rewritten_model_computes_the_same_and_leaves_the_original(name, plan, error):
    with seeded(name):
        model = Classifier(NETWORKS[name]()).eval().requires_grad_(False)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_var.uniform_(0.3, 2)
                module.weight.uniform_(0.5, 1.5)
        images = torch.rand(4, 3, 64, 64)

    def run(network):
        leaf = images.clone().requires_grad_()
        output = network(leaf)
        return output.detach(), *torch.autograd.grad(output[:, 0].sum(), leaf)

    before = run(model)
    for ours, theirs in zip(run(build(model, plan, lambda copy: copy(images[:1]))), before, strict=True):
        assert (ours - theirs).norm() <= error * theirs.norm()
    assert all(map(torch.equal, run(model), before))


def test_a_model_that_low_precision_ruins_stays_in_float32():
    model = toys.linear()
    offset = nn.Linear(192, 192)
    offset.weight.data, offset.bias.data = torch.eye(192), torch.full((192,), 3000.0)
    engine = Engine(nn.Sequential(model[0], offset, model[1]).requires_grad_(False), "bf16")
    engine.admit(Sample(toys.images(4), lambda network, images: network(images)))
    assert engine.plan != "bf16"


def test_the_batch_shrinks_when_memory_runs_out():
    model = toys.convnet()
    images, labels = toys.labelled(model, 20)
    expected = Engine(model).probe(images, Misclassify(labels)).gradient

    def cramped(_, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(cramped)
    engine = Engine(model, batch_size=20)
    assert torch.allclose(engine.probe(images, Misclassify(labels)).gradient, expected, atol=1e-6)
    assert (engine.cost.forward, engine.cost.backward) == (20, 20)


def test_a_success_that_the_true_model_denies_does_not_stop_the_search():
    model = toys.linear()
    images, labels = toys.labelled(model)
    eager = Engine(model).through(
        lambda _: lambda x: model(x) - 9 * nn.functional.one_hot(model(x).argmax(1), 5)
    )
    found = search(eager, images, Linf(1e-5), Misclassify(labels), Steepest(constant(1e-5)), steps=3)
    assert not found.fooled.any()


def test_stopping_on_a_cycle_gives_the_same_verdicts_for_less():
    model = toys.convnet()
    images, labels = toys.labelled(model)
    engines = {rule: Engine(model) for rule in (Steepest, UntilCycle)}
    full, short = (
        search(engine, images, Linf(0.01), Misclassify(labels), rule(constant(0.0025)), steps=100).fooled
        for rule, engine in engines.items()
    )
    assert 0 < full.sum() < len(full)
    assert torch.equal(full, short)
    assert engines[UntilCycle].cost.backward < engines[Steepest].cost.backward / 2


def test_an_examples_randomness_is_its_own():
    assert torch.equal(Dice.of(1, "abc").normal(5)[2], Dice.of(1, "ca").normal(5)[0])
    assert not torch.equal(Dice.of(1, "a").normal(5), Dice.of(2, "a").normal(5))
    assert not torch.equal(Dice.of(1, "a").normal(5), Dice.of(1, "a").child(0).normal(5))


def test_one_example_gets_the_gradient_that_it_gets_among_others():
    class Tokens(nn.Sequential):
        def forward(self, images):
            return self[1](self[0](images).flatten(2).transpose(1, 2)).cos().mean(dim=1)

    with seeded("tokens"):
        engine = Engine(Tokens(nn.BatchNorm2d(3), nn.Linear(3, 5)).eval())
    images, labels = toys.images(2), torch.tensor([0, 1])
    among = engine.probe(images, Misclassify(labels)).gradient
    assert torch.allclose(engine.probe(images[:1], Misclassify(labels[:1])).gradient, among[:1], atol=1e-7)


@given(st.integers(1, 7), st.integers(0, 3), st.integers(7, 12), st.integers(7, 12), st.booleans())
def test_a_rewritten_convolution_is_the_same_convolution(size, padding, height, width, patches):
    with seeded(size, height):
        layer = nn.Conv2d(3, 4, size, size if patches else 2, 0 if patches else (padding, 1))
        images = torch.rand(2, 3, height, width, requires_grad=True)
    with FasterOperators(int8=False):
        ours = layer(images)
    assert torch.allclose(ours, layer(images), atol=1e-5)


def test_a_kernel_larger_than_its_map_gets_a_true_weight_gradient_in_bfloat16():
    with seeded("small map"):
        layer, maps = nn.Conv2d(48, 96, 3, 2, 1), torch.randn(27, 48, 1, 1)
    (expected,) = torch.autograd.grad(layer(maps).square().sum(), layer.weight)
    for _ in range(5):
        torch.full((200_000,), torch.nan)  # leaves NaN in memory that is about to be reused
        with torch.autocast("cpu", torch.bfloat16), FasterOperators(int8=False):
            loss = layer(maps).float().square().sum()
        assert (torch.autograd.grad(loss, layer.weight)[0] - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("instructions", [False, True])
def test_bfloat16_is_not_chosen_where_it_is_only_emulated(monkeypatch, instructions):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx2_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    assert ("bf16" in candidates(torch.device("cpu"))) == instructions


def test_a_detectors_frozen_batch_norm_is_folded():
    from torchvision.ops import FrozenBatchNorm2d

    norm = FrozenBatchNorm2d(4, eps=0.1)
    for statistic in norm.buffers():
        statistic.copy_(torch.arange(1.0, 5))
    model, images = nn.Sequential(nn.Conv2d(3, 4, 3), norm).eval(), torch.rand(1, 3, 8, 8)
    expected = model(images)
    rewrite_layers(model, lambda network: network(images))
    assert torch.allclose(model[0](images), expected, atol=1e-5)
    assert torch.allclose(model(images), expected, atol=1e-5)


@given(st.integers(1, 3), st.integers(64, 200), st.booleans(), st.booleans(), st.booleans())
def test_large_float32_products_keep_their_values_and_gradients(count, width, biased, transposed, pointwise):
    with seeded(count, width):
        layer = nn.Conv2d(width, 190, 1, bias=biased) if pointwise else nn.Linear(width, 190, bias=biased)
        inputs = torch.randn(count, width, 14, 14) if pointwise else torch.randn(count, 14, 14, width)
    inputs = inputs.transpose(1, 2).contiguous().transpose(1, 2) if transposed else inputs

    def run():
        leaf = inputs.detach().requires_grad_()
        output = layer.requires_grad_(False)(leaf).relu_()
        return output, torch.autograd.grad(output.square().transpose(1, 3).sum(), leaf)[0]

    expected = run()
    with FasterOperators(int8=False):
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
