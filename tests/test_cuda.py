"""The CUDA path, held to the CPU's results."""

import warnings

import pytest
import torch

import feint
from tests import toys
from tests.classification.test_attacks import CASES, EPS
from tests.classification.test_masking import MASKS, Masked

pytestmark = pytest.mark.cuda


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


def waits(attack, steps, **options):
    """How often the host waits for the device, at a budget that breaks nothing."""
    images, labels = (tensor.cuda() for tensor in toys.labelled(toys.convnet()))
    model = toys.convnet().cuda()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            feint.attack(model, images, labels, attack, eps=1e-5, steps=steps, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(each.message) for each in caught)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("attack", "options"), [("pgd", {"stop_early": False}), ("mim", {}), ("apgd", {})])
def test_a_step_waits_for_the_device_once(attack, options, norm):
    few, many = (waits(attack, steps, norm=norm, **options) for steps in (20, 60))
    assert few > 20 and many - few <= 40 + 2
