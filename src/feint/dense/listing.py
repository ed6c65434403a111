"""Photos with their annotations, before they meet a model."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from feint.core.errors import InputError
from feint.core.io import video
from feint.core.io.files import child, digest, entries, read_text, safe_name, write_text
from feint.core.io.images import SUFFIXES, as_rgb, checked_pixels, is_photo, open_image
from feint.core.io.splits import TEST, TRAINING, VALIDATION, WHOLE, choose, require_whole, split_folders
from feint.core.randomness import seeded
from feint.core.specs import DataSpec

Photo = Image.Image | Tensor


@dataclass
class Listing:
    ids: Sequence[str]
    photo: Callable[[int], Photo]
    annotation: Callable[[int], Any] | None = None
    """In the task's own form, with the data's class numbers. None if there is no ground truth."""
    names: Sequence[str] | None = None
    """The classes that those numbers index. Without them, a number is a model's output."""
    ordered: bool = True
    """Whether `names` are in an order of the data set's own, which a model trained on it would share."""
    class_ids: Sequence[Any] = ()
    """The number that the files give each of `names`, if it is not its place."""
    counts_from_1: bool = False
    split: str | None = None
    is_video: bool = False
    notes: list[str] = field(default_factory=list)
    files: Sequence[Sequence[Path]] = ()
    """For each photo on disk: its file, then those that annotate it alone."""
    root: Path | None = None
    """The folder whose layout saved images repeat."""
    finish_saving: Callable[[Path], None] = lambda folder: None
    """Adds what the layout needs beside the `files`."""

    def pixels_digest(self, position: int) -> str:
        if self.files:
            return digest(self.files[position][:1])
        return xxhash.xxh3_64_hexdigest(np.asarray(self.photo(position)).tobytes())

    def saved_as(self, position: int, folder: Path) -> Path:
        """Where an attacked photo goes. The files that annotate it are copied to their places too."""
        if not (self.files and self.root):
            return folder / "images" / f"{safe_name(self.ids[position])}.png"
        photo, *others = self.files[position]
        copy_files(others, self.root, folder)
        return inside(photo, self.root, folder).with_suffix(".png")


def inside(path: Path, root: Path, folder: Path) -> Path:
    """`path`'s place in a copy of `root`, which it cannot leave."""
    parts = path.relative_to(root).parts if path.is_relative_to(root) else path.parts[-3:]
    return folder.joinpath(*map(safe_name, parts))


def copy_files(paths: Sequence[Path | None], root: Path, folder: Path) -> None:
    for path in filter(None, paths):
        (target := inside(path, root, folder)).parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # it may be a link
        shutil.copyfile(path, target)


def photos_under(folder: Path) -> Iterator[Path]:
    for path in entries(folder):
        if path.is_dir():
            yield from photos_under(path)
        elif is_photo(path):
            yield path


def by_stem(folder: Path) -> dict[str, Path]:
    """A folder's photos, by their path without its suffix."""
    found: dict[str, Path] = {}
    for path in photos_under(folder):
        if found.setdefault(stem := path.relative_to(folder).with_suffix("").as_posix(), path) != path:
            raise InputError(f"{folder} has two images called {stem}; rename or remove one")
    return found


def of_files(ids: Sequence[str], files: Sequence[Sequence[Path]], root: Path, **rest: Any) -> Listing:
    return Listing(ids, lambda position: open_image(files[position][0]), files=files, root=root, **rest)


def chosen_split(splits: Sequence[str], spec: DataSpec, training: bool) -> str:
    """Test annotations are seldom published, so validation comes first."""
    if len(splits) == 1 and not spec.split:
        return splits[0]
    return choose(splits, spec.split, TRAINING if training else VALIDATION + TEST, spec.path)[0]


def photo_folder(
    path: Path, names: Sequence[str], spec: DataSpec, training: bool
) -> tuple[Path, str | None, str]:
    """The folder with one of `names`, its split, and what that split's own folder is called."""
    split, called = None, ""
    for _ in range(2):  # the splits may lie above the folder of images, or inside it
        if not split and (splits := split_folders(path, spec.split)):
            path = splits[split := chosen_split(list(splits), spec, training)]
            called = path.name
        inner = child(path, *names)
        path = inner if inner and inner.is_dir() else path
    return path, split, called


def voc_root(path: Path, annotations: str) -> Path | None:
    """The folder with JPEGImages and `annotations`, at most two levels down."""
    inner = [each for each in (path, child(path, "VOCdevkit")) if each and each.is_dir()]
    folders = [
        path,
        *(each for folder in inner for each in entries(folder)[:50] if each.name.upper().startswith("VOC")),
    ]
    found = [each for each in folders if child(each, "JPEGImages") and child(each, annotations)]
    if len(found) > 1:
        raise InputError(f"{path} holds {' and '.join(each.name for each in found)}; give one of them")
    return found[0] if found else None


def voc_listing(
    root: Path, kind: str, annotations: dict[str, Path], spec: DataSpec, training: bool
) -> Listing:
    """The photos of a split in ``ImageSets/kind``, or without any, all that have annotations."""
    folder = child(child(root, "ImageSets") or root, kind)
    lists = {path.stem: path for path in entries(folder) if "_" not in path.stem} if folder else {}
    photos, split, ids = by_stem(child(root, "JPEGImages") or root), None, list(annotations)
    if lists and (spec.split or "").lower() != WHOLE:
        split = chosen_split(list(lists), spec, training)
        ids = list(
            dict.fromkeys(line.split()[0] for line in read_text(lists[split]).splitlines() if line.strip())
        )
    else:
        require_whole(spec.split, root)
    for name in (name for name in ids if name not in photos or name not in annotations):
        raise InputError(f"{root} lacks the {'annotation' if name in photos else 'image'} of {name}")
    listing = of_files(ids, [(photos[name], annotations[name]) for name in ids], root, split=split)

    def finish(saved: Path) -> None:
        if split:
            done = [
                name
                for name, (photo, _) in zip(ids, listing.files, strict=True)
                if inside(photo, root, saved).with_suffix(".png").exists()
            ]
            write_text(inside(lists[split], root, saved), "\n".join(done) + "\n")

    listing.finish_saving = finish
    return listing


def unlabelled(path: Path, spec: DataSpec) -> Listing:
    """A photo, a folder of them or a video."""
    require_whole(spec.split, path)
    if path.suffix.lower() in video.SUFFIXES:
        ids = [f"{number:06d}" for number in range(video.count_frames(path))]
        return Listing(ids, video.Frames(path), is_video=True)
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot read {path} as photos or a video")
    photos = by_stem(path) if path.is_dir() else {path.stem: path}
    return of_files(
        list(photos), [(each,) for each in photos.values()], path if path.is_dir() else path.parent
    )


def of_objects(data: Any, spec: DataSpec) -> Listing:
    """Images, (images, annotations), or a Dataset of such pairs. The annotations stay as they were given."""
    require_whole(spec.split, "the data")
    spec.refuse("labels", because="the data carries its own annotations")
    data = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, tuple) and len(data) == 2 and not _is_image(data[0]):
        if len(data[0]) != len(data[1]):
            raise InputError(f"there are {len(data[0])} images but {len(data[1])} annotations")
        data = list(zip(*data, strict=True))
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")) or isinstance(data, Mapping):
        raise InputError(
            f"data must be a path, (images, annotations) or a Dataset, not {type(data).__name__}"
        )

    def item(position: int) -> Sequence[Any]:
        with seeded("dataset", position):  # its transform may be random
            given = data[position]
        if not (_is_image(given) or (isinstance(given, tuple | list) and _is_image(given[0]))):
            raise InputError(
                "an example must be a PIL image or a (C, H, W) tensor, alone or with its annotation"
            )
        return (given, None) if _is_image(given) else given

    def photo(position: int) -> Photo:
        image = item(position)[0]
        if isinstance(image, Image.Image):
            return as_rgb(image)
        image = torch.as_tensor(image)
        return checked_pixels(image if len(image) in (1, 3) else image.permute(2, 0, 1)).cpu()

    labelled = len(data) and item(0)[1] is not None
    return Listing(list(map(str, range(len(data)))), photo, (lambda at: item(at)[1]) if labelled else None)


def _is_image(thing: Any) -> bool:
    return isinstance(thing, Image.Image) or getattr(thing, "ndim", 0) == 3
