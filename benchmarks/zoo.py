"""Sixteen small robust networks that differ in kind, and five published ones.

`auto` is developed on `TUNING` alone. `HELD_OUT` was fixed beforehand, and is only ever reported.
Usage: python -m benchmarks.zoo, which trains whatever is missing.
"""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

import feint
from benchmarks.files import SHARED
from benchmarks.robust_models import CIFAR_STATISTICS, published

FOLDER = Path(tempfile.gettempdir(), "feint-benchmark-zoo")
TEST_IMAGES = 500
SQUARE_BREAKS = [76, 401, 712, 969]
"""Test images of the tiny network that random search breaks, and below those that a MIP solver does."""
SOLVER_BREAKS = [1406, 2244, 6605, 4974, 7027, 9754, 4633, 1105, 4479, 9751]
SOLVER_BREAKS += [7903, 3542, 9680, 3343, 333, 4963, 758, 4432, 1028, 8847]
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}


@dataclass(frozen=True)
class Case:
    model: nn.Module
    images: Tensor
    labels: Tensor
    eps: float
    norm: str = "linf"


@dataclass(frozen=True)
class Member:
    data: str
    """``mnist`` or ``cifar``; ``parity`` and ``vehicles`` have 2 classes, and ``pairs`` of digits 100."""
    layout: str
    activation: str
    training: str
    eps: float
    norm: str = "linf"
    lr: float | None = None

    @property
    def name(self) -> str:
        return "-".join((self.data, self.layout, self.activation, self.training, self.norm))


TUNING = (
    Member("mnist", "strided", "relu", "fgsm", 0.3),
    Member("mnist", "pooled", "relu", "trades", 0.3),
    Member("mnist", "dense", "silu", "pgd", 1.5, "l2"),
    Member("parity", "strided", "relu", "interval", 0.2),
    Member("pairs", "strided", "gelu", "pgd", 0.15),
    Member("cifar", "residual", "relu", "pgd", 4 / 255),
    Member("cifar", "vit", "gelu", "fgsm", 4 / 255, lr=5e-4),
    Member("vehicles", "pooled", "silu", "trades", 0.5, "l2"),
)
HELD_OUT = (
    Member("mnist", "pooled", "relu", "fgsm", 0.25),
    Member("mnist", "strided", "relu", "interval", 0.2),
    Member("mnist", "vit", "gelu", "pgd", 0.15),
    Member("parity", "residual", "silu", "trades", 0.3),
    Member("pairs", "pooled", "relu", "pgd", 1.0, "l2"),
    Member("cifar", "strided", "gelu", "trades", 4 / 255),
    Member("cifar", "residual", "silu", "fgsm", 0.5, "l2"),
    Member("vehicles", "dense", "relu", "pgd", 8 / 255),
)


@cache
def _mnist() -> tuple[Tensor, Tensor]:
    with np.load(SHARED / "data/robust/mnist_test.npz") as arrays:
        return torch.from_numpy(arrays["images"]).view(-1, 1, 28, 28) / 255, torch.from_numpy(
            arrays["labels"]
        ).long()


def _cifar(name: str) -> tuple[Tensor, Tensor]:
    records = torch.from_numpy(np.fromfile(SHARED / "data/cifar10" / name, np.uint8).reshape(-1, 3073))
    return records[:, 1:].reshape(-1, 3, 32, 32) / 255, records[:, 0].long()


def _data(name: str, training: bool) -> tuple[Tensor, Tensor]:
    if name in ("cifar", "vehicles"):
        images, labels = _cifar("data_batch_1.bin" if training else "test_batch.bin")
    else:
        images, labels = (each[1000:] if training else each[:1000] for each in _mnist())
    if name == "pairs":  # two digits side by side, narrowed to one digit's width
        images = F.avg_pool2d(torch.cat([images, images.roll(1, 0)], dim=3), (1, 2))
        labels = 10 * labels + labels.roll(1, 0)
    if name in ("parity", "vehicles"):
        labels = labels % 2 if name == "parity" else torch.isin(labels, torch.tensor([0, 1, 8, 9])).long()
    return (images, labels) if training else (images[:TEST_IMAGES], labels[:TEST_IMAGES])


class _Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def _network(member: Member, channels: int, side: int, classes: int) -> nn.Module:
    active, cells = ACTIVATIONS[member.activation], (side // 4) ** 2

    def head(features: int) -> list[nn.Module]:
        return [nn.Flatten(), nn.Linear(features, 64), active(), nn.Linear(64, classes)]

    match member.layout:
        case "dense":
            return nn.Sequential(nn.Flatten(), nn.Linear(channels * side**2, 128), active(), *head(128))
        case "strided":
            layers = [nn.Conv2d(channels, 12, 4, 2, 1), active(), nn.Conv2d(12, 16, 4, 2, 1), active()]
        case "pooled":
            first = [nn.Conv2d(channels, 8, 5, 2, 2), active()]
            layers = [*first, nn.Conv2d(8, 16, 3, 1, 1), active(), nn.MaxPool2d(2)]
        case "residual":
            block = _Residual(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), active(), nn.Conv2d(16, 16, 1))
            layers = [nn.Conv2d(channels, 16, 6, 4, 1), nn.BatchNorm2d(16), active(), block, active()]
        case _:
            sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "mlp_ratio": 2}
            return VisionTransformer(side, side // 4, channels, classes, **sizes)
    return nn.Sequential(*layers, *head(16 * cells))


def _train_with_intervals(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float) -> None:
    """Interval bound propagation (Gowal et al. 2018, arXiv:1810.12715), with the budget ramping up."""
    updates = 2500
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for update in range(updates):
        rows, share = torch.randint(len(images), (64,)), min(max(update / updates - 0.05, 0) / 0.55, 1)
        low, high = ((images[rows] + sign * share * eps).clamp(0, 1) for sign in (-1, 1))
        for layer in model:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                absolute = {"weight": layer.weight.abs(), "bias": 0 * layer.bias}
                centre = layer((low + high) / 2)
                radius = torch.func.functional_call(layer, absolute, (high - low) / 2)
                low, high = centre - radius, centre + radius
            else:
                low, high = layer(low), layer(high)
        worst = torch.where(F.one_hot(labels[rows], high.shape[1]).bool(), low, high)
        optimizer.zero_grad()
        sum(F.cross_entropy(scores, labels[rows]) for scores in (model(images[rows]), worst)).backward()
        optimizer.step()


def trained(member: Member) -> Case:
    images, labels = _data(member.data, training=True)
    path = FOLDER / f"{member.name}.safetensors"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = _network(member, images.shape[1], images.shape[2], int(labels.max()) + 1)
        if not path.exists() and member.training == "interval":
            _train_with_intervals(model, images, labels, member.eps)
            FOLDER.mkdir(exist_ok=True)
            save_file(model.state_dict(), path)
    if not path.exists():
        attack, loss = ("pgd", "trades") if member.training == "trades" else (member.training, "madry")
        recipe = {"eps": member.eps, "norm": member.norm, "loss": loss, "batch_size": 100, "holdout": 0.02}
        out = FOLDER / member.name
        feint.train(
            model, (images, labels), attack, epochs=8, normalize=False, out=out, lr=member.lr, **recipe
        )
        (out / "model.safetensors").rename(path)
    model.load_state_dict(load_file(path))
    ready = feint.load_model(model, normalize=False).eval().requires_grad_(False)
    return Case(ready, *_data(member.data, training=False), member.eps, member.norm)


class WinnersTakeAll(nn.Module):
    """Keeps the largest tenth of an image's activations (Xiao et al., arXiv:1905.10510)."""

    def forward(self, maps: Tensor) -> Tensor:
        least = maps.flatten(1).topk(int(0.1 * maps[0].numel())).values[:, -1]
        return maps * (maps >= least.view(-1, 1, 1, 1)).to(maps.dtype)


def _loaded(name: str, *layers: nn.Module) -> nn.Module:
    model = nn.Sequential(*layers)
    weights = load_file(SHARED / f"data/robust/{name}.safetensors")
    model.load_state_dict({key: value for key, value in weights.items() if key in model.state_dict()})
    return model.eval().requires_grad_(False)


def given(name: str, count: int = TEST_IMAGES) -> Case:
    """``cifar`` and ``mnist`` (CNN-A), ``tiny``, ``trades`` or ``kwta``, on their first test images."""
    if name in ("cifar", "mnist"):
        return Case(*published(name), 2 / 255 if name == "cifar" else 0.3)
    relu, pool = nn.ReLU, nn.MaxPool2d
    if name == "kwta":
        widths = (3, 16, 32, 32, 32, 64, 64)
        blocks = [
            layer
            for before, after, stride in zip(widths, widths[1:], (2, 2, 1, 1, 2, 1), strict=False)
            for layer in (
                nn.Conv2d(before, after, 3, stride, 1, bias=False),
                nn.BatchNorm2d(after),
                WinnersTakeAll(),
            )
        ]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
        model = feint.load_model(
            _loaded("cifar_kwta", nn.Identity(), *blocks, *head), normalize=CIFAR_STATISTICS
        )
        return Case(model, *published("cifar")[1:], 2 / 255)
    if name == "tiny":
        layers = nn.Conv2d(1, 4, 5, 2, 2), relu(), nn.Conv2d(4, 8, 5, 2, 2), relu(), nn.Flatten()
        model = _loaded("mnist_tiny_adv", *layers, nn.Linear(392, 128), relu(), nn.Linear(128, 10))
    else:
        first = nn.Conv2d(1, 32, 3), relu(), nn.Conv2d(32, 32, 3), relu(), pool(2)
        second = nn.Conv2d(32, 64, 3), relu(), nn.Conv2d(64, 64, 3), relu(), pool(2)
        head = nn.Flatten(), nn.Linear(1024, 200), relu(), nn.Linear(200, 200), relu(), nn.Linear(200, 10)
        model = _loaded("mnist_trades", *first, *second, *head)
    return Case(model, *(each[:count] for each in _mnist()), 0.3)


if __name__ == "__main__":
    for each in (*TUNING, *HELD_OUT):
        case = trained(each)
        print(
            each.name,
            f"{(case.model(case.images).argmax(dim=1) == case.labels).float().mean():.1%}",
            flush=True,
        )
