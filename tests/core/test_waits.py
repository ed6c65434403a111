"""How often a search would wait for a GPU, counted on a CPU that passes for one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from feint.classification.attacks import ATTACKS
from feint.classification.attacks.batch import ImageBatch
from feint.core.engine import Engine
from feint.core.randomness import Dice
from feint.core.threats import L2, Linf
from tests import toys

READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "new_tensor",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        indexes = func.__name__ in ("__getitem__", "__setitem__")
        by_flags = indexes and getattr(args[1], "dtype", None) == torch.bool  # the result's size is read back
        self.count += func.__name__ in READS or by_flags
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("threat", [Linf(1e-5), L2(1e-5)], ids=lambda threat: threat.norm)
@pytest.mark.parametrize("attack", ["pgd:stop_early=false,", "mim:", "apgd:"])
def test_a_step_waits_for_the_device_once(attack, threat, monkeypatch):
    images, labels = toys.labelled(toys.convnet(), 12)
    batch = ImageBatch(Engine(toys.convnet(), "fp32"), images, labels, Dice.of(0, range(12)), 0)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)

    def waits(steps):
        with Waits() as counted:
            attacked = batch.attack(ATTACKS.create(f"{attack}steps={steps}"), threat)
        assert torch.equal(attacked.answers[:, 0], labels)
        return counted.count

    assert waits(60) - waits(20) == 40
