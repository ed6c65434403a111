"""Proofs on the published networks, smoothing, and certified training. Run it on one thread.

Usage: python -m benchmarks.certify [bounds] [cifar] [mnist] [hard_cases] [smoothing] [training]
"""

import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import feint
from benchmarks import zoo
from benchmarks.files import SHARED
from benchmarks.timing import run_sections, timed
from feint.certify.smoothing import lower_confidence, required_share

Rows = Iterator[dict[str, object]]
SECONDS = 60


def _proofs(
    model: Any, data: Any, attack: str, **options: Any
) -> tuple[feint.Evaluation, list[dict[str, str]]]:
    with tempfile.TemporaryDirectory() as out:
        run = feint.evaluate(model, data, attack, out=out, **options)
        with Path(out, "examples.csv").open() as file:
            return run, [row for row in csv.DictReader(file) if row["attack"].startswith("certify")]


def bounds() -> Rows:
    """Beside auto_LiRPA's bounds. The time is that of the whole call."""
    case, reference = zoo.given("cifar"), json.loads((SHARED / "reference/certify/bounds.json").read_text())
    for method in ("ibp", "crown"):
        given, options = (
            (case.model, (case.images, case.labels), "none"),
            {"eps": case.eps, "certify": method},
        )
        _, rows = _proofs(*given, **options)
        seconds, run = timed(lambda given=given, options=options: feint.evaluate(*given, **options), 2)
        gains = [float(row["bound"]) - theirs for row, theirs in zip(rows, reference[method], strict=False)]
        proved = round(200 * run.metrics["certified_accuracy"].value)
        yield {
            "method": method,
            "proved": proved,
            "seconds": seconds,
            "least gain": min(gains),
            "most": max(gains),
        }


def _over_time(name: str) -> Rows:
    """One run gives every shorter limit too, since an image's proof says how long it took."""
    case = zoo.given(name)
    run, rows = _proofs(
        case.model, (case.images, case.labels), "auto", eps=case.eps, certify=f"auto:seconds={SECONDS}"
    )
    times = [float(row["seconds"] or 0) for row in rows if row["state"] == "proved"]
    yield (
        {"network": name}
        | {
            f"{limit} s": f"{sum(each <= limit for each in times) / len(rows):.1%}"
            for limit in (0, 1, 3, 10, 30, SECONDS)
        }
        | {"attacked": f"{run.metrics['robust_accuracy'].value:.1%}", "minutes": run.cost.seconds / 60}
    )


def cifar() -> Rows:
    return _over_time("cifar")


def mnist() -> Rows:
    return _over_time("mnist")


def hard_cases() -> Rows:
    tiny = zoo.given("tiny", 10_000)
    data = tiny.images[zoo.SOLVER_BREAKS], tiny.labels[zoo.SOLVER_BREAKS]
    run = feint.evaluate(tiny.model, data, "none", eps=tiny.eps, certify="auto:seconds=10")
    yield {name: run.metrics[name].value for name in ("certified_accuracy", "undecided", "broken")}


def digits() -> nn.Module:
    layers = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))


def _trained(name: str, **recipe: Any) -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    """On MNIST's last 9,000 test images. The first 1,000 come back with it."""
    case = zoo.given("tiny", 10_000)
    out = feint.train(
        f"{__name__}:digits", (case.images[1000:], case.labels[1000:]), out=zoo.FOLDER / name, **recipe
    )
    return feint.load_model(f"{__name__}:digits", weights=out), (case.images[:1000], case.labels[:1000])


def smoothing() -> Rows:
    """Beside Cohen's test with 100,000 draws, on 40 images."""
    sigma, draws = 0.5, 100_000
    model, (images, labels) = _trained("noise", noise=sigma)
    images, labels = images[:40], labels[:40]
    with torch.no_grad():
        hits = [
            sum(
                int((model(image + sigma * torch.randn(500, *image.shape)).argmax(1) == label).sum())
                for _ in range(draws // 500)
            )
            for image, label in zip(images, labels, strict=True)
        ]
    for radius in (0.5, 1.0):
        fixed = [lower_confidence(each, draws, 1e-3) > required_share(radius, sigma) for each in hits]
        run, rows = _proofs(
            model, (images, labels), "none", norm="l2", eps=radius, certify=f"smoothing:sigma={sigma}"
        )
        ours = [row["state"] == "proved" for row in rows]
        yield {
            "radius": radius,
            "fixed test proves": sum(fixed),
            "feint proves": sum(ours),
            "same verdict": sum(a == b for a, b in zip(fixed, ours, strict=True)),
            "fewer passes": draws * len(images) / run.summary.proofs[0].cost.forward,
        }


def training() -> Rows:
    for loss in ("mtl-ibp", "ibp"):
        seconds, (model, data) = timed(lambda loss=loss: _trained(loss, loss=loss, eps=0.1))
        row: dict[str, object] = {"loss": loss, "training s": seconds}
        for method in ("ibp", "auto:seconds=3"):
            metrics = feint.evaluate(model, data, "pgd", eps=0.1, certify=method).metrics
            row[method] = f"{metrics['certified_accuracy'].value:.1%}"
        yield row | {name: f"{metrics[f'{name}_accuracy'].value:.1%}" for name in ("robust", "clean")}


if __name__ == "__main__":
    run_sections(bounds, cifar, mnist, hard_cases, smoothing, training)
