"""Clips made from photos, with exact boxes: one photo's cut-out wanders over another."""

import math
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from feint.core.io.images import open_image
from feint.tracking.data.clips import Clip
from feint.tracking.data.layouts import write_annotations


def write_clip(folder: Path, scene: Image.Image, target: Image.Image, frames: int, seed: int = 0) -> None:
    """Write a sequence in OTB's layout. `target` must be smaller than `scene`."""
    (folder / "img").mkdir(parents=True, exist_ok=True)
    outline = Image.new("L", target.size)
    ImageDraw.Draw(outline).rounded_rectangle(
        (1, 1, target.width - 2, target.height - 2), min(target.size) / 3, 255
    )
    outline = outline.filter(ImageFilter.GaussianBlur(1))
    random, room = np.random.default_rng(seed), np.subtract(scene.size, target.size)
    phases, speeds = random.uniform(0, 2 * math.pi, 2), random.uniform(0.15, 0.3, 2) * min(target.size) / room
    boxes = []
    for index in range(frames):
        left, top = (room * (0.5 + 0.35 * np.sin(phases + speeds * index))).astype(int).tolist()
        frame = scene.copy()
        frame.paste(target, (left, top), outline)
        frame.save(folder / "img" / f"{index + 1:04d}.jpg", quality=92)
        boxes.append([left, top, *target.size])
    write_annotations(Clip(folder.name, "otb", [], boxes), folder)


def photo(name: str, size: tuple[int, int], part: tuple[int, int, int, int] | None = None) -> Image.Image:
    """One of scikit-image's photos, or a part of it."""
    return open_image(Path(str(files("skimage") / "data" / name))).resize(size, box=part)


def sample(folder: Path) -> dict[str, Any]:
    """Write the demo's clips under `folder` and return their study."""
    clips = folder / "clips"
    write_clip(
        clips / "cat", photo("coffee.png", (360, 240)), photo("chelsea.png", (52, 46), (90, 30, 390, 295)), 30
    )
    write_clip(
        clips / "astronaut",
        photo("motorcycle_left.png", (360, 240)),
        photo("astronaut.png", (42, 52), (145, 20, 305, 218)),
        30,
        1,
    )
    return {
        "models": ["correlation"],
        "data": [clips],
        "attacks": ["auto", "noise"],
        "eps": ["4/255", "10/255"],
    }
