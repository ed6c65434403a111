"""Training for proofs."""

import pytest
import torch
from torch import nn

import feint
from feint.certify import intervals
from feint.certify.regions import region_of
from feint.certify.tracing import trace
from feint.core.randomness import seeded
from feint.core.threats import Linf
from tests import toys


def build():
    with seeded("certified"):
        layers = nn.Conv2d(1, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(96, 32), nn.ReLU(), nn.Linear(32, 2))


def data(count, seed):
    """One patch tells the class at any budget. All other pixels tell it too, by less than the budget."""
    with seeded(seed):
        labels = torch.arange(count) % 2
        images = 0.5 + (labels.view(-1, 1, 1, 1) - 0.5) * 0.08 + 0.01 * torch.randn(count, 1, 8, 8)
        images[:, 0, 2, 2] = labels.float()
        return images, labels


def certified(out, method, **options):
    run = feint.evaluate(f"{__file__}:build", data(40, 1), "none", weights=out, certify=method, **options)
    return run.metrics["certified_accuracy"].value


def trained(out, **options):
    recipe = {"epochs": 25, "lr": 0.02, "augment": "none", "batch_size": 20, "precision": "fp32"}
    return feint.train(f"{__file__}:build", data(200, 0), out=out, **recipe, **options)


@pytest.mark.parametrize("loss", ["ibp", "mtl-ibp"])
def test_training_on_bounds_makes_intervals_prove(loss, tmp_path):
    plain, bounded = trained(tmp_path / "a", attack="none"), trained(tmp_path / "b", loss=loss, eps=0.1)
    assert certified(plain, "ibp", eps=0.1) < 0.1 and certified(bounded, "ibp", eps=0.1) > 0.9


def test_training_with_noise_makes_smoothing_prove_more(tmp_path):
    plain, noisy = trained(tmp_path / "a", attack="none"), trained(tmp_path / "b", noise=0.25)
    options = {"method": "smoothing:sigma=0.25,draws=3000", "norm": "l2", "eps": 0.4}
    assert certified(noisy, **options) > certified(plain, **options) + 0.3


def test_the_bounds_gradient_takes_in_the_batch_statistics():
    model, (images, labels) = build().double(), data(6, 0)

    def total():
        graph, _ = trace(model, images.double())
        return intervals.margins(graph, region_of(Linf(0.05), images.double()), labels).sum()

    total().backward()
    for weight in (model[0].weight, model[1].weight, model[4].weight, model[6].weight):
        direction, values = weight.grad / weight.grad.norm(), []
        for step in (1e-6, -2e-6, 1e-6):
            weight.data += step * direction
            values.append(total().item())
        assert (values[0] - values[1]) / 2e-6 == pytest.approx(weight.grad.norm().item(), rel=1e-4)


@pytest.mark.parametrize("recipe", [{"loss": "ibp"}, {"attack": "fgsm"}])
def test_a_scripted_model_is_trained_as_its_module_is(recipe, tmp_path):
    model = toys.linear().requires_grad_()
    trained = []
    for name, given in (("plain", model), ("scripted", torch.jit.script(model))):
        folder = feint.train(given, toys.labelled(model), eps=0.01, epochs=2, out=tmp_path / name, **recipe)
        trained.append(feint.load_model("tests.toys:linear", weights=folder).state_dict())
    torch.testing.assert_close(*trained)
