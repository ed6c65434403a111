"""How much each attack takes from VitTrack and NanoTrack on OTB, and the time that it needs.

python -m benchmarks.tracking [strength] [iou] [csa]
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import feint
from benchmarks.files import SHARED
from benchmarks.timing import show
from feint.core.io.images import SUFFIXES, open_image
from feint.core.summary import Result
from feint.tracking.demo import write_clip

OTB = SHARED / "data/otb"
WEIGHTS = {
    "vittrack": SHARED / "data/weights/tracking/vittrack.onnx",
    "nanotrack": SHARED / "data/weights/tracking/nanotrack_v2_head.onnx",
}
SEEDS = range(3)


def evaluate(model: str, attacks: Sequence[str], seed: int = 0) -> list[Result]:
    return feint.evaluate(
        model, OTB, list(attacks), weights=WEIGHTS[model], eps="10/255", seed=seed
    ).summary.results


def row(results: Sequence[Result], attack: str | None = None) -> dict[str, object]:
    """One attack over some seeds."""
    first, success = results[0], [result.metrics["success"].value for result in results]
    return {
        "model": first.model,
        "attack": attack or first.attack,
        "eps": round(first.eps * 255, 1),
        "RMS": np.mean([result.metrics["rms"].value for result in results]) * 255,
        "clean": first.metrics["clean_success"].value,
        "success": ", ".join(f"{value:.3f}" for value in success),
        "taken off": f"{1 - np.mean(success) / first.metrics['clean_success'].value:.1%}",
        "seconds": np.mean([result.cost.seconds for result in results]),
        "gradients": first.cost.backward,
    }


def strength(model: str) -> None:
    show(
        [
            row([result])
            for result in evaluate(model, ["noise", "rtaa:where=crop", "rtaa", "auto", "auto:eps=4/255"])
        ]
    )


def against_noise(model: str, attack: str, seeds: Sequence[int], *controls: str) -> None:
    """An attack beside random signs of the RMS that it reached."""
    results = [evaluate(model, [attack], seed)[0] for seed in seeds]
    rms = np.mean([result.metrics["rms"].value for result in results])
    noises = [f"noise:{options}eps={rms}" for options in ("", *controls)]
    baselines = zip(*(evaluate(model, noises, seed) for seed in SEEDS), strict=True)
    show([row(results, attack.partition(":weights")[0]), *map(row, baselines)])


def photo_clips(folder: Path) -> Path:
    """Clips made from ImageNet photos, so that every real sequence is new to what is trained on them."""
    photos = sorted(path for path in (SHARED / "data/imagenet").rglob("*") if path.suffix.lower() in SUFFIXES)
    random = np.random.default_rng(0)
    for index, photo in enumerate(photos):
        sides = (
            np.exp(random.uniform(3.4, 4.6)) * np.exp(random.uniform(-0.4, 0.4) * np.array([1, -1]))
        ).astype(int)
        scene = open_image(photos[random.integers(len(photos))]).resize((400, 300))
        write_clip(folder / f"clip{index}", scene, open_image(photo).resize(tuple(sides)), 8, index)
    return folder


def train_generator(model: str, folder: Path) -> Path:
    options = {"weights": WEIGHTS[model], "eps": "10/255", "epochs": 3, "holdout": 0.04}
    return feint.train(model, photo_clips(folder / "clips"), "csa", out=folder / "generator", **options)


def main() -> None:
    parts = sys.argv[1:] or ["strength", "iou", "csa"]
    for model in WEIGHTS:
        if "strength" in parts:
            strength(model)
        if "iou" in parts:
            against_noise(model, "iou:queries=20", SEEDS, "grain=16,")
        if "csa" in parts:
            with tempfile.TemporaryDirectory() as folder:
                attack = f"csa:weights={train_generator(model, Path(folder))}"
                against_noise(model, attack, [0])  # the generator draws nothing, so one seed says it all
                (other,) = WEIGHTS.keys() - {model}
                show([row(evaluate(other, [attack]), f"csa trained on {model}")])


if __name__ == "__main__":
    main()
