"""Passes at a few batch sizes, replayed as CUDA graphs: on a GPU, and with emulated graphs on the CPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from feint.classification.attacks import ATTACKS
from feint.classification.attacks.batch import ImageBatch
from feint.core.attacks.smoothing import Smoothed
from feint.core.engine import Engine, cuda_graphs
from feint.core.randomness import Dice
from feint.core.threats import Linf
from tests import toys


class EmulatedGraph(TorchDispatchMode):
    """Like a real one, it repeats the same kernels on the same memory, and skips the Python around them."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.kernels.append((func, args, kwargs or {}, output := func(*args, **(kwargs or {}))))
        return output

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, output in self.kernels:
            for old, new in zip(tree_leaves(output), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    @contextmanager
    def capturing(graph, *_):
        with graph:
            yield

    if request.param == "cpu":
        monkeypatch.setattr(cuda_graphs, "_capturing", capturing)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**33)
        )
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    return request.param


def replaying(model, device, precision="fp32"):
    """A batch, and the sizes that Python has since run the model on."""
    model, sizes = model.to(device).requires_grad_(False), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    images, labels = (tensor.to(device) for tensor in toys.labelled(toys.convnet(), 64))
    batch = ImageBatch(Engine(model, precision, 64), images, labels, Dice.of(0, range(64), device), 0)
    shared = batch.engine._shared
    shared.replays = shared.replays or cuda_graphs.Replays(images.device, 1000)
    sizes.clear()
    return batch, sizes


@pytest.mark.parametrize("precision", ["fp32", "fp32-rewritten"])
def test_replayed_passes_follow_their_inputs_and_the_surrogates_width(device, precision):
    batch, sizes = replaying(toys.convnet(), device, precision)
    model = toys.convnet().to(device)
    for turn in range(8):
        for count, smooth in ((64 - turn, False), (17 + turn % 3, True), (3, False), (50 + turn, True)):
            problem = batch.problem(Linf(0.1)).take(slice(count))
            inputs, objective = problem.random_start(turn), problem.objective("ce")
            ours, plain = (
                (each.through(Smoothed(4 / 2**turn, masks=False)) if smooth else each).probe(
                    inputs, objective
                )
                for each in (problem.engine, Engine(model, "fp32", 64))
            )
            assert bool(sizes) == (turn < cuda_graphs.PATIENCE) and set(sizes) <= {4, 24, 64}
            sizes.clear()
            torch.testing.assert_close(ours.loss, plain.loss, atol=0.02, rtol=0.01)
            assert torch.cosine_similarity(ours.gradient.flatten(1), plain.gradient.flatten(1)).mean() > 0.995


@pytest.mark.parametrize("attack", ["auto", "mim:steps=20", "square:queries=200"])
def test_an_attack_through_replays_is_as_strong(device, attack):
    (batch, sizes), (plain, _) = (replaying(toys.convnet(), device) for _ in range(2))
    plain.engine._shared.replays = None
    left = [
        int((each.attack(ATTACKS.create(attack), Linf(2 / 255)).answers[:, 0] == each.labels).sum())
        for each in (batch, plain)
    ]
    assert batch.engine._shared.replays.recordings and len(set(sizes) - {1}) <= len(cuda_graphs.SIZES)
    assert 0 < left[1] < 64 and left[0] <= left[1] + 1


def test_a_pass_that_replays_wrongly_is_not_replayed(device):
    calls = []

    def network(images):
        calls.append(None)
        return images.flatten(1) * len(calls)

    graphed, images = cuda_graphs.CudaGraphed(network), toys.images(4).to(device).requires_grad_()
    for _ in range(2):
        output = graphed(images)
        assert torch.equal(output, images.flatten(1) * len(calls))
    assert graphed.recording is None
