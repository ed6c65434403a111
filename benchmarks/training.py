"""PGD training in feint beside a plain loop with torchattacks and beside ART's trainer.

All sides train the same network on the same CIFAR-10 images with the same optimiser, schedule and ramp.
The peers take ten steps, as feint's ``pgd:steps=10`` does. feint's time is the whole call, with tuning,
held-out judging and checkpoints; the peers' is their loop alone, on images already in memory.
"""

import argparse
import copy
import math
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import feint
from benchmarks.files import SHARED
from benchmarks.timing import show, timed
from feint.classification.data.layouts import open_images
from feint.core.io.weights import read_weights
from feint.core.specs import DataSpec, ModelSpec
from feint.core.training import Recipe
from feint.training import train

DATA = SHARED / "data/cifar10"
BATCH, RATE, DECAY, RAMP, STEPS = 64, 2e-3, 0.05, 0.3, 10
OURS = ("pgd", "pgd:steps=10", "fgsm")


def small_cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.BatchNorm2d(3, affine=False)]
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.Conv2d(128, 128, 3, 1, 1, bias=False), nn.BatchNorm2d(128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))


def resnet18() -> nn.Module:
    from torchvision.models import resnet18

    return nn.Sequential(nn.BatchNorm2d(3, affine=False), resnet18(num_classes=10))


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.epochs, self.eps, self.seed = options.epochs, options.eps / 255, options.seed
        self.device = torch.device(options.device)

    def recipe(self, attack: str) -> Recipe:
        shared = {"batch_size": BATCH, "lr": RATE, "weight_decay": DECAY, "ramp": RAMP, "seed": self.seed}
        return Recipe(
            attacks=[attack],
            eps=self.eps,
            epochs=self.epochs,
            device=str(self.device),
            augment="none",
            clip=0,
            **shared,
        )

    def ours(self, model: nn.Module, attack: str, folder: Path) -> list[str]:
        """Returns the images that were held out, so that the peers can leave them out too."""
        manifest = train(
            ModelSpec(model=model), DataSpec(path=DATA), self.recipe(attack), folder, progress=False
        )
        assert manifest
        model.load_state_dict(read_weights(folder))
        print(f"{attack}: {manifest.verdict()[0]}", file=sys.stderr)
        return manifest.validation

    def schedule(self, model: nn.Module, count: int) -> tuple[torch.optim.Optimizer, Callable[[], float]]:
        """An optimiser, and a function to call before each update, which returns that update's budget."""
        optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
        total = self.epochs * math.ceil(count / BATCH)
        updates = iter(range(total))

        def advance() -> float:
            done = (next(updates) + 1) / total
            rate = done / 0.1 if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2
            optimizer.param_groups[0]["lr"] = RATE * rate
            return self.eps * min(done / RAMP, 1)

        return optimizer, advance

    def plain_loop(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        import torchattacks

        optimizer, advance = self.schedule(model.train(), len(images))
        for _ in range(self.epochs):
            for rows in torch.randperm(len(images)).split(BATCH):
                eps = advance()
                clean, wanted = images[rows].to(self.device), labels[rows].to(self.device)
                attacked = torchattacks.PGD(model, eps, eps / 4, STEPS)(clean, wanted)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(attacked), wanted).backward()
                optimizer.step()

    def art(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        from art.attacks.evasion import ProjectedGradientDescentPyTorch
        from art.defences.trainer import AdversarialTrainer
        from art.estimators.classification import PyTorchClassifier

        optimizer, advance = self.schedule(model, len(images))

        class Ramped(ProjectedGradientDescentPyTorch):
            def generate(self, x: np.ndarray, y: np.ndarray | None = None, **options: object) -> np.ndarray:
                eps = advance()
                self.set_params(eps=eps, eps_step=eps / 4)
                return super().generate(x, y, **options)

        kind = "cpu" if self.device.type == "cpu" else "gpu"
        classifier = PyTorchClassifier(
            model, nn.CrossEntropyLoss(), (3, 32, 32), 10, optimizer, clip_values=(0, 1), device_type=kind
        )
        # This is what AdversarialTrainerMadryPGD builds, but for the ramp.
        attack = Ramped(classifier, max_iter=STEPS, num_random_init=1, batch_size=BATCH, verbose=False)
        AdversarialTrainer(classifier, attack, ratio=1).fit(
            images.numpy(), labels.numpy(), BATCH, self.epochs
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=["small_cnn", "resnet18"], default="small_cnn")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--eps", type=float, default=4, help="out of 255")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="*", default=["plain_loop", "art"])
    parser.add_argument("--judge", default="auto", help="the attack that scores the trained networks")
    options = parser.parse_args()
    bench = Bench(options)
    torch.manual_seed(options.seed)
    start = globals()[options.network]().to(bench.device)
    models = {name: copy.deepcopy(start) for name in (*OURS, *options.peers)}
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        warm_up = Recipe(epochs=1, limit=2 * BATCH, batch_size=BATCH, device=options.device)
        train(ModelSpec(model=start), DataSpec(path=DATA), warm_up, Path(scratch, "warm"), progress=False)
        for index, name in enumerate(OURS):
            folder = Path(scratch, str(index))
            seconds[name], held = timed(partial(bench.ours, models[name], name, folder))
    source = open_images(DataSpec(path=DATA), training=True)
    pairs = source.read([position for position, name in enumerate(source.ids) if name not in held])
    images, labels = torch.stack([image for image, _ in pairs]), torch.tensor([label for _, label in pairs])
    for name in options.peers:
        peer = getattr(bench, name)
        peer(copy.deepcopy(start), images[:BATCH], labels[:BATCH])
        seconds[name], _ = timed(partial(peer, models[name], images, labels))

    rows = []
    for name, model in models.items():
        metrics = feint.evaluate(
            model, DATA, attack=options.judge, eps=bench.eps, device=options.device
        ).metrics
        rows.append(
            {
                "trainer": f"feint, {name}" if name in OURS else name,
                "s / epoch": seconds[name] / bench.epochs,
                "speed": min(seconds[peer] for peer in options.peers or [name]) / seconds[name],
                "clean %": 100 * metrics["clean_accuracy"].value,
                f"{options.judge} %": 100 * metrics["robust_accuracy"].value,
            }
        )
    show(rows)


if __name__ == "__main__":
    main()
