"""Label maps and masks, and finding them in a folder by the frames' names."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.files import child, entries
from feint.core.io.images import image_files, open_image

CATEGORIES = {
    "void": range(7),
    "flat": range(7, 11),
    "construction": range(11, 17),
    "object": range(17, 21),
    "nature": range(21, 23),
    "sky": range(23, 24),
    "human": range(24, 26),
    "vehicle": range(26, 34),
}
"""Cityscapes' categories with their label ids, which KITTI uses too."""
LAST_ID, LAST_TRAIN_ID, IGNORED = 33, 18, 255
INSTANCES = 256
"""In memory, as in KITTI's instance maps, a label is ``INSTANCES * label id + instance number``."""


@cache
def classes() -> list[Any]:
    """Cityscapes' classes in the order of their ids, each with a name, a train id and a colour."""
    from torchvision.datasets import Cityscapes

    return [each for each in Cityscapes.classes if each.id >= 0]


class NamedLikeFrames:
    """The pictures in a folder and its subfolders, found whatever their letter case and leading zeros."""

    def __init__(self, folder: Path | None) -> None:
        self.paths: dict[str, Path] = {}
        if folder is not None:
            for inner in (folder, *filter(Path.is_dir, entries(folder))):
                for path in image_files(inner):
                    self.paths[self._key(path.relative_to(folder).with_suffix("").as_posix())] = path

    @staticmethod
    def _key(name: str) -> str:
        return re.sub(r"(?<!\d)0+(?=\d)", "", name.lower())

    def find(self, names: Iterable[str]) -> Path | None:
        return next(filter(None, (self.paths.get(self._key(name)) for name in names)), None)


class Labels:
    """A data set's label maps: in `root`'s ``semantic`` and ``instance``, or in a folder of the user's."""

    def __init__(self, root: Path | None, given: Path | None) -> None:
        if given is not None:
            if not given.is_dir():
                raise InputError(f"{given} is not a folder; flow labels are maps named like the first frames")
            root = child(given, "training") or given
        semantic, instance = (
            root and child(root, *names) for names in (("semantic", "semantic_rgb"), ("instance",))
        )
        self.folders = {
            "semantic": NamedLikeFrames(semantic or (None if instance else given)),
            "instance": NamedLikeFrames(instance),
        }

    def files(self, names: Sequence[str]) -> dict[str, Path]:
        return {kind: path for kind, maps in self.folders.items() if (path := maps.find(names))}

    def read(self, names: Sequence[str], size: Sequence[int]) -> Tensor | None:
        """One pair's labels, (1, H, W)."""
        maps = [fitted(self._decode(path), size, path) for path in self.files(names).values()]
        if len(maps) < 2:
            return maps[0] if maps else None
        semantic, instance = maps
        return instance.where(instance // INSTANCES == semantic // INSTANCES, semantic)

    @cached_property
    def train_ids(self) -> bool:
        """Whether the maps hold a segmenter's 19 train ids. As label ids those would show no sky, plant,
        person or vehicle, and much that is unlabelled.
        """
        paths = list(self.folders["semantic"].paths.values())
        counts = np.zeros(256, int)
        for values in map(_stored, paths[:: len(paths) // 32 + 1]):
            if values.ndim == 3 or values[values != IGNORED].max(initial=0) > LAST_TRAIN_ID:
                return False
            counts += np.bincount(values.ravel(), minlength=256)
        return bool(counts[2:IGNORED].any() and counts[[0, 1, 2, IGNORED]].sum() > counts.sum() / 10)

    def _decode(self, path: Path) -> np.ndarray:
        values = _stored(path)
        if values.ndim == 3:
            return _ids_of_colours(values, path) * INSTANCES
        if values.max() < INSTANCES:
            if self.train_ids:
                ids = np.zeros(256, np.int32)
                ids[: LAST_TRAIN_ID + 1] = [each.id for each in classes() if each.train_id != IGNORED]
                return ids[values] * INSTANCES
            if values.any() and np.isin(values, (0, 1, IGNORED)).all():
                raise InputError(
                    f"{path} is a mask, not a label map; give its folder as target={path.parent}"
                )
            values = np.where(values == IGNORED, 0, values) * INSTANCES
        if values.max() // INSTANCES > LAST_ID:
            raise InputError(f"{path} holds values that are not Cityscapes label ids (0 to {LAST_ID})")
        return values


def read_mask(path: Path, size: Sequence[int]) -> Tensor:
    """Where a picture is not black, (1, H, W)."""
    values = np.atleast_3d(_stored(path)).max(axis=2)
    lossy = path.suffix.lower() in (".jpg", ".jpeg", ".jfif", ".webp", ".avif")
    return fitted(values > (127 if lossy else 0), size, path)


def _stored(path: Path) -> np.ndarray:
    """The numbers that a map holds, (H, W), or its colours, (H, W, 3)."""
    colours = np.asarray(open_image(path), np.int32)
    grey = (colours == colours[..., :1]).all()
    with Image.open(path) as file:
        # A palette is either Cityscapes' own, in any order, or just a way to show the ids.
        if file.mode.startswith("I") or (file.mode == "P" and not grey and _by_colour(colours).min() < 0):
            return np.asarray(file, np.int32)
    return colours[..., 0] if grey else colours


def _by_colour(colours: np.ndarray) -> np.ndarray:
    digits = [2**16, 2**8, 1]
    ids = {int(np.dot(each.color, digits)): each.id for each in reversed(classes())}
    present, where = np.unique(colours @ digits, return_inverse=True)
    return np.array([ids.get(code, -1) for code in present], np.int32)[where].reshape(colours.shape[:2])


def _ids_of_colours(colours: np.ndarray, path: Path) -> np.ndarray:
    ids = _by_colour(colours)
    if ids.min() < 0:
        raise InputError(
            f"{path} has the colour {tuple(colours[ids < 0][0].tolist())}, which is no Cityscapes class; "
            "save label ids or Cityscapes' colours as PNG, without smoothing"
        )
    return ids


def fitted(values: np.ndarray, size: Sequence[int], path: object) -> Tensor:
    """A map at the frames' size, by nearest neighbour."""
    (height, width), (rows, columns) = size, values.shape
    if abs(rows * width / (columns * height) - 1) > 0.02:
        raise InputError(f"{path} is {columns} x {rows}, another shape than the frames' {width} x {height}")
    down, across = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in ((height, rows), (width, columns))
    )
    return torch.from_numpy(values[np.ix_(down, across)])[None]
