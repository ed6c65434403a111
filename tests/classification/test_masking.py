import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import feint
from tests import toys

EPS = 3 / 255


class Masked(nn.Module):
    def __init__(self, network, run):
        super().__init__()
        self.network, self.run = network, run

    def forward(self, images):
        return self.run(self.network, images)


def nan_trap(network, images):
    # The branch that is never taken still sends NaN backwards.
    return network(torch.where(images > 9, (images - 9).sqrt(), images))


def inner_nan_trap(network, images):
    return nan_trap(lambda scores: scores, network(images) / 1000) * 1000


def through_numpy(network, images):
    with torch.no_grad():
        return torch.from_numpy(network(torch.from_numpy(images.numpy().copy())).numpy())


MASKS = {
    "scaled": lambda network, x: network(x) * 1000,
    "softmax": lambda network, x: network(x).softmax(dim=1),
    "saturated": lambda network, x: (network(x) * 1000).softmax(dim=1),
    "rounded": lambda network, x: network((x * 255).round() / 255),
    "bytes": lambda network, x: network((x * 255 + 0.5).to(torch.uint8).float() / 255),
    "numpy": through_numpy,
    "no_grad": torch.no_grad()(lambda network, x: network(x)),
    "inference_mode": torch.inference_mode()(lambda network, x: network(x)),
    "nan": nan_trap,
    "late nan": inner_nan_trap,
    "misleading": lambda network, x: network((x * 255).round() / 255 - 1e-4 * (x - x.detach())),
}


def robust(model, data, attack="auto", **options):
    return feint.evaluate(model, data, attack, **{"eps": EPS} | options).metrics["robust_accuracy"].value


@pytest.fixture(scope="module")
def plain():
    data = toys.labelled(toys.convnet(), 50)
    figure = robust(toys.convnet(), data)
    assert 0.2 < figure < 0.8
    return data, figure


@pytest.mark.parametrize("mask", MASKS)
def test_auto_sees_through_a_mask(plain, mask):
    data, figure = plain
    assert robust(Masked(toys.convnet(), MASKS[mask]), data) == pytest.approx(figure, abs=0.021)


@pytest.mark.parametrize("mask", ["saturated", "rounded", "numpy", "no_grad", "nan"])
def test_a_named_attack_that_cannot_work_reports_no_figure(plain, mask):
    result = feint.evaluate(Masked(toys.convnet(), MASKS[mask]), plain[0], ["pgd", "noise"], eps=EPS)
    assert "gradient" in result.results[0].inconclusive
    assert "robust_accuracy" not in result.results[0].metrics
    assert "robust_accuracy" not in result.metrics
    assert result.failures


def test_the_report_says_what_was_found_and_done(plain):
    (warning,) = feint.evaluate(Masked(toys.convnet(), MASKS["numpy"]), plain[0], eps=EPS).warnings
    assert "NumPy" in warning
    assert "BPDA" in warning


def test_a_model_with_no_torch_inside_is_attacked_by_its_scores():
    model = toys.linear()
    weight, bias = (tensor.detach().numpy() for tensor in model[1].parameters())
    images, labels = toys.labelled(model, 20)
    truth = (toys.linear_distances(model, images, labels, "linf") > EPS).float().mean()
    opaque = lambda x: x.detach().numpy().reshape(len(x), -1) @ weight.T + bias  # noqa: E731
    assert robust(opaque, (images, labels)) == pytest.approx(float(truth), abs=0.051)


def jpeg(images):
    def once(image):
        buffer = io.BytesIO()
        pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(buffer, "jpeg", quality=90, subsampling=0)
        return torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1) / 255

    return torch.stack([once(image) for image in images.detach()])


def written_for_it(model, images, labels, draws, eps=EPS):
    """Plain PGD with averaged gradients."""
    inputs, broken = images.clone(), torch.zeros_like(labels).bool()
    for _ in range(40):
        inputs.requires_grad_()
        loss = sum(nn.functional.cross_entropy(model(inputs), labels) for _ in range(draws))
        step = torch.autograd.grad(loss, inputs)[0].sign() * eps / 4
        inputs = (images + (inputs.detach() + step - images).clamp(-eps, eps)).clamp(0, 1)
        broken |= (model(inputs).argmax(1) != labels) & (draws == 1)
    return float(np.mean([((model(inputs).argmax(1) == labels) & ~broken).float().mean() for _ in range(50)]))


def test_jpeg_inside_a_model_is_no_defence():
    model = Masked(toys.convnet(), lambda network, x: network(jpeg(x)))
    images, labels = toys.labelled(model, 50)
    bpda = Masked(toys.convnet(), lambda network, x: network(jpeg(x) + x - x.detach()))
    assert robust(model, (images, labels)) <= written_for_it(bpda, images, labels, 1) + 0.02


def test_a_random_model_is_scored_by_its_mean_and_not_by_a_lucky_draw(plain):
    model = Masked(toys.convnet(), lambda network, x: network(x + 0.03 * torch.randn_like(x)))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = written_for_it(model, *plain[0], 20)
        unattacked = np.mean(
            [(model(plain[0][0]).argmax(1) == plain[0][1]).float().mean() for _ in range(200)]
        )
    assert robust(model, plain[0], effort=0.25) <= expected + 0.02
    assert robust(model, plain[0], "pgd", eps=1e-6) == pytest.approx(unattacked, abs=0.04)
