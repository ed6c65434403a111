"""A classifier, a detector, a tracker and a flow model on pictures that come with scikit-image."""

import shutil
from importlib.resources import files
from pathlib import Path
from typing import Any

from feint.flow import demo as flow
from feint.tracking import demo as tracking

PHOTOS = (
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "astronaut.png",
    "motorcycle_left.png",
    "clock_motion.png",
)
WITH_OBJECTS = ("chelsea.png", "coffee.png", "motorcycle_left.png")


def _photos(folder: Path, names: tuple[str, ...]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copyfile(str(files("skimage") / "data" / name), folder / name)
    return folder


def _detection(folder: Path) -> dict[str, Any]:
    return {
        "models": [{"model": "hf:facebook/detr-resnet-50", "name": "DETR", "size": 256}],
        "data": [_photos(folder / "objects", WITH_OBJECTS)],
        "attacks": ["auto:steps=10", "noise"],
        "eps": ["4/255"],
    }


def studies(folder: Path, *, detection: bool) -> list[dict[str, Any]]:
    """Write the samples under `folder`, and return a study for each task."""
    classification = {
        "title": "feint demo",
        "models": [{"model": "timm:deit_tiny_patch16_224.fb_in1k", "name": "DeiT-tiny"}],
        "data": [_photos(folder / "photos", PHOTOS)],
        "attacks": ["pgd", "noise"],
        "eps": ["0.1/255", "0.25/255", "1/255", "4/255"],
    }
    return [
        classification,
        *([_detection(folder)] if detection else []),
        tracking.sample(folder),
        flow.sample(folder),
    ]
