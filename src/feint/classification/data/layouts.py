"""Recognising a classification data set by its layout."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from feint.classification.data import archives
from feint.classification.data.label_files import open_listed
from feint.classification.data.sources import Arrays, Buffered, Images, Indexed, Photos
from feint.core.errors import InputError
from feint.core.io.files import child, entries
from feint.core.io.images import SUFFIXES, image_files
from feint.core.specs import DataSpec

_TRAINING, _TESTING = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_IMAGENET_LISTS = (
    "LOC_val_solution.csv",
    "imagenet_2012_validation_synset_labels.txt",
    "ILSVRC2012_validation_ground_truth.txt",
)


def open_images(spec: DataSpec, training: bool = False) -> Images:
    if isinstance(spec.path, str | Path):
        images = _open_path(Path(spec.path), spec, training)
    else:
        images = _open_object(spec.path)
    if not images.ids:
        raise InputError(
            f"there are no images in {spec.path if isinstance(spec.path, str | Path) else 'the data'}"
        )
    return images


def _open_object(data: Any) -> Images:
    if isinstance(data, Tensor | np.ndarray):
        data = (data, None)
    if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) >= 3:
        return Arrays(data[0].__getitem__, len(data[0]), data[1])
    if isinstance(data, IterableDataset):
        return Buffered(DataLoader(data))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return Indexed(data)
    if isinstance(data, Iterable):
        return Buffered(data)
    raise InputError(
        f"data must be a path, (images, labels), a Dataset or a DataLoader, not {type(data).__name__}"
    )


def _open_path(path: Path, spec: DataSpec, training: bool) -> Images:
    split = spec.split.lower() if spec.split else None
    training = split in _TRAINING if split else training
    if path.is_dir():
        path = child(path, "cifar-10-batches-bin", "cifar-10-batches-py") or path
    if batches := archives.cifar_batches(path, training):
        images: Images = archives.open_cifar(batches)
        images.split = None if path.is_file() else "train" if training else "test"
        return images
    if path.is_file():
        return _open_file(path)

    splits = [
        folder.name
        for folder in entries(path)
        if folder.name.lower() in _TRAINING + _TESTING and folder.is_dir()
    ]
    if not splits and not split:
        return _open_folder(path, spec.labels)
    wanted = [split] if split else _TRAINING if training else _TESTING
    found = [_open_folder(folder, spec.labels) for name in wanted if (folder := child(path, name))]
    if not found:
        raise InputError(
            f"{path} has no '{wanted[0]}' split, only {splits or 'one part'}; choose with --split"
        )
    images = next((each for each in found if each.names), found[0])  # a test split often has no labels
    images.split = images.root.name
    return images


def _open_file(path: Path) -> Images:
    match path.suffix.lower():
        case ".safetensors":
            return archives.open_safetensors(path)
        case ".npz":
            return archives.open_npz(path)
        case ".csv" | ".tsv" | ".txt":
            return open_listed(path, _photos_of(path))
        case suffix if suffix in SUFFIXES:
            return Photos(path.parent, [path.name], None, "folder")
    raise InputError(
        f"cannot read {path} as images: use class folders, a CSV, CIFAR-10, .safetensors or .npz"
    )


def _photos_of(table: Path) -> Path:
    """Where a list's bare file names are: beside it, or in the folder named like it (val.txt, val/)."""
    folder = child(table.parent, table.stem, *(["val"] if table.name in _IMAGENET_LISTS else []))
    return (
        folder
        if folder
        and folder.is_dir()
        and image_files(folder)
        and f"{folder.name}/".encode() not in table.read_bytes().replace(b"\\", b"/")
        else table.parent
    )


def _open_folder(folder: Path, labels: Path | None) -> Photos:
    if labels is not None:
        return open_listed(labels, folder)
    loose = image_files(folder)
    classes = {path.name: list(_walk(path, folder)) for path in entries(folder) if path.is_dir()}
    files = [file for members in classes.values() for file in members]
    table = child(folder, "labels.csv", "labels.tsv", "labels.txt", *_IMAGENET_LISTS)
    if loose:
        table = (
            table
            or child(folder, "val.txt")
            or child(folder.parent, f"{folder.name}.txt", f"{folder.name}.csv")
        )
        table = table or (child(folder.parent, *_IMAGENET_LISTS) if "val" in folder.name.lower() else None)
    if table and (loose or table.suffix.lower() != ".txt"):
        return open_listed(table, folder)
    if files and loose:
        raise InputError(
            f"{folder} holds both class folders and loose images, such as {loose[0].name}; move those"
        )
    if files:
        return Photos(folder, files, [file.partition("/")[0] for file in files], "folders", classes)
    return Photos(folder, [path.name for path in loose], None, "folder")


def _walk(folder: Path, root: Path) -> Iterator[str]:
    prefix = folder.relative_to(root).as_posix()
    for path in entries(folder):
        if path.suffix.lower() in SUFFIXES:
            yield f"{prefix}/{path.name}"
        elif path.is_dir():
            yield from _walk(path, root)
        elif path.suffix.lower() in (".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef"):
            raise InputError(f"cannot read the image {path}; convert it to PNG or JPEG")
