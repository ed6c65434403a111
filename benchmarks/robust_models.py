"""Small classifiers for the benchmarks: two published ones, and others trained here by `feint train`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import feint
from benchmarks.files import SHARED

Case = tuple[nn.Module, Tensor, Tensor]
CIFAR_STATISTICS = [125.3 / 255, 123.0 / 255, 113.9 / 255], [63.0 / 255, 62.1 / 255, 66.7 / 255]
TRAINED = Path(tempfile.gettempdir(), "feint-benchmark-models")


def _stored(name: str, shared: Path) -> tuple[Tensor, Tensor]:
    data = load_file(shared / "data/robust" / f"{name}.safetensors")
    return data["images"] / 255, data["labels"]


def published(name: str, shared: Path = SHARED) -> Case:
    """CNN-A-Adv on ``cifar``, ``mnist`` or ``mnist_test500``."""
    kind = name.partition("_")[0]
    channels, features = (3, 2048) if kind == "cifar" else (1, 1568)
    network = nn.Sequential(
        nn.Conv2d(channels, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(features, 100),
        nn.ReLU(),
        nn.Linear(100, 10),
    )
    network.load_state_dict(load_file(shared / "data/robust" / f"{kind}_cnn_a_adv.safetensors"))
    model = feint.load_model(network, normalize=CIFAR_STATISTICS if kind == "cifar" else False)
    return model.eval().requires_grad_(False), *_stored(name if "_" in name else f"{name}_sdp200", shared)


def pooled_digits() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 12, 5, 2, 2),
        nn.LeakyReLU(),
        nn.Conv2d(12, 16, 3, 1, 1),
        nn.LeakyReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(784, 48),
        nn.LeakyReLU(),
        nn.Linear(48, 10),
    )


def smooth_photos() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.Conv2d(16, 32, 3, 2, 1),
        nn.BatchNorm2d(32),
        nn.SiLU(),
        nn.Conv2d(32, 32, 3, 2, 1),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


def dense_digits() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def trained(architecture: str, eps: float) -> Case:
    """One of the networks above, trained against PGD at `eps` (once), with 200 test images."""
    model, out = f"{__name__}:{architecture}", TRAINED / f"{architecture}-{eps:.4f}"
    if architecture.endswith("digits"):
        data, recipe = SHARED / "data/robust/mnist_test500.safetensors", {"epochs": 40, "augment": "crop"}
        images, labels = _stored("mnist_sdp200", SHARED)
    else:
        data, recipe = SHARED / "data/cifar10", {"epochs": 10}
        records = torch.from_numpy(np.fromfile(data / "test_batch.bin", np.uint8).reshape(-1, 3073)[:200])
        images, labels = records[:, 1:].reshape(-1, 3, 32, 32) / 255, records[:, 0].long()
    feint.train(model, data, "pgd:steps=5", eps=eps, out=out, **recipe)
    return feint.load_model(model, weights=out).requires_grad_(False), images, labels
