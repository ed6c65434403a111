"""All three tasks on pictures that come with scikit-image."""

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


def studies(folder: Path) -> list[dict[str, Any]]:
    """Write the samples under `folder`, and return a study for each task."""
    photos = folder / "photos"
    photos.mkdir(parents=True, exist_ok=True)
    for name in PHOTOS:
        shutil.copyfile(str(files("skimage") / "data" / name), photos / name)
    classification = {
        "title": "feint demo",
        "models": [{"model": "timm:deit_tiny_patch16_224.fb_in1k", "name": "DeiT-tiny"}],
        "data": [photos],
        "attacks": ["pgd", "noise"],
        "eps": ["0.1/255", "0.25/255", "1/255", "4/255"],
    }
    return [classification, tracking.sample(folder), flow.sample(folder)]
