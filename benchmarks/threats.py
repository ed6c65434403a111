"""Patches, corruptions and attackers without the weights. Usage: python -m benchmarks.threats [SECTION...]"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

import feint
from benchmarks.dense import COCO
from benchmarks.duel import photos, standing
from benchmarks.files import SHARED
from benchmarks.flow import WEIGHTS as RAFT_SMALL
from benchmarks.timing import run_sections, timed
from benchmarks.tracking import WEIGHTS as TRACKERS
from benchmarks.tracking import photo_clips
from feint.core.io.images import write_png
from feint.corruptions import ALEXNET_ERRORS, SEVERITIES

Rows = Iterator[dict[str, object]]
RESNET_18, DEIT_S = "timm:resnet18.a1_in1k", "timm:deit_small_patch16_224.fb_in1k"
RESNET_50, VIT_B = "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"
PHOTOS = SHARED / "data/imagenet"
PATCH_AREA, PATCH_UPDATES, DRAWS = 0.05, 120, 4


def _success(model: object, attack: str, **options: Any) -> dict[str, object]:
    (result,) = feint.evaluate(model, PHOTOS, attack, **options).results
    success, cost = result.metrics["success_rate"], result.cost
    asked = {"median queries": result.metrics["median_queries"].value} if "queries" in attack else {}
    return {
        "budget": result.budget,
        "broken": round(success.value * success.n),
        "of": success.n,
        **asked,
        "passes an image": cost.forward / success.n,
        "s an image": cost.seconds / success.n,
    }


def found_patches() -> Rows:
    for model in (RESNET_18, DEIT_S):
        yield {"model": model} | _success(model, "auto", norm="patch", eps=0.02, limit=48)


def label_only() -> Rows:
    model = feint.load_model(RESNET_18)
    api = feint.load_model(lambda images: model(images).argmax(dim=1), size=224)
    api.preprocessing = model.preprocessing
    yield _success(api, "auto:queries=10000", eps=0.05, limit=48)


def universal_patch() -> Rows:
    """Both sides train a square of the same area, turned and scaled alike, and are scored by one judge."""
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    model, images, labels = photos(RESNET_18, 128)
    training, test = ((images[part], labels[part]) for part in (torch.arange(128) % 4 > 0, slice(0, None, 4)))

    def accuracy(patch: Path, grey: bool = False) -> float:
        attack = {"name": "patch", "weights": patch, "lighting": 0, "grey": grey}
        attacked = (feint.attack(model, *test, attack, eps=PATCH_AREA, seed=seed) for seed in range(DRAWS))
        return fmean(standing(model, each, test[1]).float().mean() for each in attacked)

    side = PATCH_AREA**0.5
    peer = AdversarialPatchPyTorch(
        PyTorchClassifier(model, nn.CrossEntropyLoss(), (3, 224, 224), 1000, clip_values=(0, 1)),
        rotation_max=20,
        scale_min=0.8 * side,
        scale_max=side,
        learning_rate=0.1,
        max_iter=PATCH_UPDATES // 6,
        batch_size=16,
        patch_shape=(3, round(224 * side), round(224 * side)),
        patch_type="square",
        targeted=False,
        verbose=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        seconds, (patch, _) = timed(lambda: peer.generate(*(each.cpu().numpy() for each in training)))
        write_png(theirs := Path(folder, "art.png"), torch.from_numpy(patch))
        yield {"patch": "grey", "held-out accuracy": accuracy(theirs, grey=True)}
        yield {"patch": "ART", "held-out accuracy": accuracy(theirs), "seconds": seconds}
        for epochs in (1, 2, 7):
            out, recipe = Path(folder, str(epochs)), {"eps": PATCH_AREA, "epochs": epochs, "holdout": 0.1}
            own, _ = timed(
                lambda out=out, recipe=recipe: feint.train(
                    model, training, "patch:lighting=0", out=out, **recipe
                )
            )
            yield {
                "patch": "feint",
                "held-out accuracy": accuracy(out),
                "seconds": own,
                "ratio": seconds / own,
            }


def _beside_grey(
    name: str, model: str, training: Any, test: Path, recipe: dict[str, Any], **options: Any
) -> dict[str, object]:
    """The patch is trained on ImageNet's photos, so all of `test` is new to it."""
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = timed(lambda: feint.train(model, training, "patch", out=folder, **options | recipe))
        run = feint.evaluate(model, test, {"name": "patch", "weights": folder}, **options)
    trained, grey = run.results
    figure = str(trained.headline)
    clean = trained.metrics.get(f"clean_{figure}")
    return {
        "model": name,
        "budget": trained.budget,
        "held out": trained.n,
        "figure": figure,
        "clean": clean and clean.value,
        "grey": grey.metrics[figure].value,
        "trained": trained.metrics[figure].value,
        "training s": seconds,
    }


def patch_on_detector() -> Rows:
    model, recipe = str(SHARED / "data/weights/detection/fastestdet.onnx"), {"epochs": 20, "holdout": 0.05}
    yield _beside_grey("FastestDet", model, PHOTOS, COCO, recipe, normalize=False, task="detection")


def patch_on_tracker() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        clips = photo_clips(Path(folder))
        for name, weights in TRACKERS.items():
            yield _beside_grey(name, name, clips, SHARED / "data/otb", {"holdout": 0.03}, weights=weights)


def patch_on_flow() -> Rows:
    """Each training pair is two crops of one photo, up to 8 pixels apart."""
    images = nn.functional.interpolate(photos(RESNET_18, 64)[1], (144, 272), mode="bilinear")
    corners = np.random.default_rng(0).integers(17, size=(len(images), 2))
    pairs = [
        (each[:, 8:136, 8:264], each[:, y : y + 128, x : x + 256])
        for each, (y, x) in zip(images, corners, strict=True)
    ]
    recipe = {"epochs": 10, "batch_size": 2, "holdout": 0.06, "size": None, "options": {"iterations": 6}}
    yield _beside_grey(
        "RAFT-small",
        "raft_small",
        pairs,
        SHARED / "data/kitti2015",
        recipe,
        weights=RAFT_SMALL,
        size="128x416",
    )


def corruptions() -> Rows:
    """The largest difference in grey levels, and the mean change as a multiple of the reference's."""
    import imagecorruptions

    images = (photos(RESNET_18, 32)[1].cpu() * 255).round().byte()
    arrays, totals = images.permute(0, 2, 3, 1).contiguous().numpy(), torch.zeros(2)
    for name, theirs in zip(ALEXNET_ERRORS, imagecorruptions.get_corruption_names(), strict=True):
        choice = f"{name}:local=true" if name == "elastic" else name
        runs = (
            lambda theirs=theirs: [
                [imagecorruptions.corrupt(each, n, theirs) for each in arrays] for n in SEVERITIES
            ],
            lambda choice=choice: [feint.corrupt(images, choice, severity=n) for n in SEVERITIES],
        )
        (peer, reference), (own, ours) = (timed(run, 2) for run in runs)  # the first run compiles
        totals += torch.tensor([peer, own])
        expected, given = (
            torch.from_numpy(np.array(reference)).permute(0, 1, 4, 2, 3).float(),
            torch.stack(ours).float(),
        )
        change = (given - images).abs().mean() / (expected - images).abs().mean()
        yield {
            "corruption": name,
            "largest difference": int((given - expected).abs().max()),
            "mean change": float(change),
            "peer s": peer,
            "ratio": peer / own,
        }
    yield {"corruption": "all 75", "peer s": float(totals[0]), "ratio": float(totals[0] / totals[1])}


def transfer() -> Rows:
    """Of the photos that a target gets right when clean, those that it gets wrong."""
    import torchattack

    source, images, labels = photos(RESNET_50, 24, first=64)
    targets = {name: feint.load_model(name) for name in (DEIT_S, VIT_B)}
    attacks = {
        "mim": lambda: feint.attack(
            source, images, labels, "mim:stop_early=false", eps="16/255", step="1.6/255"
        ),
        "auto": lambda: feint.attack(source, images, labels, "auto:transfer=true", eps="16/255"),
        "torchattack's BSR": lambda: torch.cat(
            [
                torchattack.BSR(source, device=images.device, eps=16 / 255)(*one)
                for one in zip(images.split(1), labels.split(1), strict=True)
            ]
        ),
    }
    for name, run in attacks.items():
        seconds, attacked = timed(run)
        row: dict[str, object] = {"attack": name, "seconds": seconds}
        for target, model in targets.items():
            right = standing(model, images, labels)
            row[target] = f"{int((right & ~standing(model, attacked, labels)).sum())} of {int(right.sum())}"
        yield row


if __name__ == "__main__":
    run_sections(
        found_patches,
        universal_patch,
        patch_on_detector,
        patch_on_tracker,
        patch_on_flow,
        corruptions,
        label_only,
        transfer,
    )
