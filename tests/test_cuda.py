"""The CUDA path, held to the CPU's results."""

import pytest
import torch

import feint
from tests import toys
from tests.classification.test_attacks import CASES, EPS
from tests.classification.test_masking import MASKS, Masked

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def robust(model, device, attack, **options):
    result = feint.evaluate(model, toys.labelled(toys.convnet(), 100), attack, device=device, **options)
    return result.metrics["robust_accuracy"].value


@pytest.mark.parametrize(("attack", "norm"), CASES)
def test_every_attack_is_as_strong_as_on_the_cpu(attack, norm):
    on_cpu, on_gpu = (
        robust(toys.convnet(), device, attack, norm=norm, eps=EPS[norm] / 2) for device in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.1 if attack.startswith(("square", "noise")) else 0.04)


@pytest.mark.parametrize("mask", [name for name in MASKS if name != "numpy"])
def test_auto_sees_through_masks(mask):
    plain = robust(toys.convnet(), "cpu", "auto", eps=3 / 255)
    assert robust(Masked(toys.convnet(), MASKS[mask]), "cuda", "auto", eps=3 / 255) == pytest.approx(
        plain, abs=0.021
    )


def test_tensors_and_generators_come_back_as_they_were():
    model = toys.convnet().cuda()
    images, labels = (tensor.cuda() for tensor in toys.labelled(toys.convnet()))
    state = torch.cuda.get_rng_state()
    attacked = feint.attack(model, images, labels, eps=0.1, mask=torch.ones(8, 8), quantize=True)
    assert (model(attacked).argmax(dim=1) != labels).all()
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_the_batch_shrinks_when_the_card_is_full():
    model = toys.convnet().cuda()
    share = torch.cuda.mem_get_info()[0] // 20

    def hog(_, inputs):
        torch.empty(len(inputs[0]) * share, dtype=torch.uint8, device="cuda")

    model.register_forward_pre_hook(hog)
    assert robust(model, "cuda", "pgd", eps=0.1, batch_size=100) == 0
    torch.cuda.empty_cache()


@pytest.mark.parametrize("method", ["ibp", "crown", "auto:seconds=5"])
def test_proofs_are_those_of_the_cpu(method):
    data, options = toys.labelled(toys.convnet(), 12), {"eps": 2 / 255, "certify": method}
    on_cpu, on_gpu = (
        feint.evaluate(toys.convnet(), data, device=each, **options) for each in ("cpu", "cuda")
    )
    assert on_gpu.metrics["certified_accuracy"] == on_cpu.metrics["certified_accuracy"]
