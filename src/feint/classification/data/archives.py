"""Data sets kept in a few large files: CIFAR, MNIST, safetensors and npz."""

import gzip
import math
import pickle
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from feint.classification.data.columns import image_and_label, label_title, unread
from feint.classification.data.sources import Arrays, Request
from feint.core.errors import InputError
from feint.core.io.class_files import read_classes
from feint.core.io.files import child, entries, pinned, replacing
from feint.core.io.splits import TRAINING, is_split

CIFAR_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])
CIFAR100_RECORD = np.dtype([("coarse_label", "u1"), ("fine_label", "u1"), ("image", "u1", (3, 32, 32))])
_UNPACKED = ("cifar-10-batches-bin", "cifar-10-batches-py", "cifar-100-binary", "cifar-100-python")
_CIFAR100 = re.compile(r"(train|test)(\.bin)?", re.IGNORECASE)
_IDX_IMAGES = re.compile(r"(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)
_ARRAY_PARTS = {"_reconstruct", "ndarray", "dtype", "_frombuffer", "scalar"}


def open_benchmark(path: Path, request: Request) -> Arrays | None:
    """CIFAR-10, CIFAR-100 or MNIST, from its folder or from one of its files."""
    if path.is_dir():
        inner = child(path, *_UNPACKED) or child(child(path, "MNIST", "FashionMNIST") or path, "raw")
        for folder in filter(None, (inner, path)):
            if not any(map(_split_of, folder.iterdir() if folder.is_dir() else ())):
                continue
            splits: dict[str, list[Path]] = {}
            for file in entries(folder):
                if split := _split_of(file):
                    splits.setdefault(split, []).append(file)
            split = request.splits(splits, folder)[0]
            images = _open_files(splits[split], request.column)
            images.split = split
            return images
    return _open_files([path], request.column) if _split_of(path) else None


def _split_of(path: Path) -> str | None:
    name = path.name.lower()
    known = name.startswith(("data_batch", "test_batch")) or _IDX_IMAGES.fullmatch(name)
    if not ((known or _CIFAR100.fullmatch(name)) and path.is_file()):
        return None
    with path.open("rb") as file:
        if not (known or path.suffix or file.read(1) == pickle.PROTO):  # any file may be called "test"
            return None
    return "train" if name.startswith(("data", *TRAINING)) else "test"


def _open_files(files: Sequence[Path], column: str | None) -> Arrays:
    if not _IDX_IMAGES.fullmatch(files[0].name):
        return _open_cifar(files, column)
    stems = [f"{files[0].name.partition('-')[0]}-labels{mark}idx1-ubyte" for mark in "-."]
    if (labels := child(files[0].parent, *stems, *(f"{stem}.gz" for stem in stems))) is None:
        raise InputError(f"{files[0]} needs {stems[0]} beside it")
    pixels = _idx(files[0], 3)  # torchvision keeps each file both packed and unpacked
    return Arrays(pixels.__getitem__, len(pixels), _idx(labels, 1).copy(), "mnist")


def _idx(path: Path, axes: int) -> np.ndarray:
    """MNIST's format: two zeros, 8 for bytes, the number of axes, their lengths and the values."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{axes + 1}I", file.read(4 * axes + 4))
            if magic != 0x800 + axes or math.prod(shape) > 2**31:
                raise ValueError("its header is not that of an MNIST file")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _open_cifar(files: Sequence[Path], column: str | None) -> Arrays:
    hundred = bool(_CIFAR100.fullmatch(files[0].name))
    titles = ["fine_label", "coarse_label"] if hundred else ["label"]
    title = label_title(titles, column or titles[0], files[0]) or titles[0]
    record = CIFAR100_RECORD if hundred else CIFAR_RECORD
    parts = [
        _binary_batch(file, record, title) if file.suffix.lower() == ".bin" else _python_batch(file, title)
        for file in files
    ]
    labels = np.concatenate([part[1] for part in parts])
    starts = np.cumsum([0] + [len(part[1]) for part in parts])

    def rows(positions: list[int]) -> np.ndarray:
        owners = np.searchsorted(starts, positions, side="right") - 1
        images = np.empty((len(positions), 3, 32, 32), np.uint8)
        for owner in np.unique(owners):
            images[owners == owner] = parts[owner][0](np.array(positions)[owners == owner] - starts[owner])
        return images

    images = Arrays(rows, len(labels), labels, "cifar-100" if hundred else "cifar")
    images.keyed = images.ordered = True
    if meta := child(files[0].parent, f"{title}_names.txt" if hundred else "batches.meta.txt"):
        images.set_names(read_classes(meta), meta)
    elif meta := child(files[0].parent, "meta" if hundred else "batches.meta"):
        names = [n.decode() if isinstance(n, bytes) else n for n in _unpickle(meta).get(f"{title}_names", ())]
        if names:
            images.set_names(names, meta)
    return images


_Batch = tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]


def _binary_batch(path: Path, record: np.dtype, title: str) -> _Batch:
    count, extra = divmod(path.stat().st_size, record.itemsize)
    if extra or not count:
        raise InputError(f"{path} is not a whole number of {record.itemsize}-byte CIFAR records")
    current = pinned(path)
    with path.open("rb") as file:
        labels = [np.fromfile(file, record, 1000)[title].copy() for _ in range(0, count, 1000)]
    return lambda rows: np.memmap(current(), record, "r")["image"][rows], np.concatenate(labels)


def _python_batch(path: Path, title: str) -> _Batch:
    batch, key = _unpickle(path), f"{title}s"
    if not {"data", key} <= batch.keys():
        raise InputError(f"{path} is not a CIFAR batch: it needs the entries 'data' and '{key}'")
    return np.asarray(batch["data"]).reshape(-1, 3, 32, 32).__getitem__, np.asarray(batch[key])


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        numpy = module.replace("._core", ".core") in ("numpy", "numpy.core.multiarray", "numpy.core.numeric")
        if (numpy and name in _ARRAY_PARTS) or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = _ArraysOnly(file, encoding="latin1").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is not a CIFAR batch: {error}") from error


def open_safetensors(path: Path, request: Request) -> Arrays:
    current = pinned(path)

    def rows(positions: list[int]) -> torch.Tensor:
        with safe_open(current(), "pt") as file:
            images = file.get_slice(keys.image)
            return torch.cat([images[position : position + 1] for position in positions])

    try:
        with safe_open(path, "pt") as file:
            keys = _Keys(file.keys(), request, path)
            return keys.arrays(
                rows, file.get_slice(keys.image).get_shape()[0], file.get_tensor, "safetensors"
            )
    except SafetensorError as error:
        raise InputError(f"cannot read {path}: {error}") from error


def open_npz(path: Path, request: Request) -> Arrays:
    scratch = tempfile.TemporaryDirectory()  # an array inside a zip cannot be read by rows

    def mapped() -> np.ndarray:
        return np.load(Path(scratch.name, f"{keys.image}.npy"), mmap_mode="r")

    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            keys = _Keys(arrays, request, path)
            archive.extract(f"{keys.image}.npy", scratch.name)
            return keys.arrays(lambda positions: mapped()[positions], len(mapped()), arrays.get, "npz")
    except InputError:
        raise
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def open_entries(arrays: Mapping[str, Any], request: Request) -> Arrays:
    keys = _Keys(arrays, request, "the data")
    return keys.arrays(arrays[keys.image].__getitem__, len(arrays[keys.image]), arrays.get, "tensors")


class _Keys:
    """The entries to read. Their names may carry a split, as in ``x_test`` or ``test_images``."""

    def __init__(self, keys: Iterable[str], request: Request, where: object) -> None:
        splits: dict[str, dict[str, str]] = {}
        for key in keys:
            words = key.split("_")
            split = next(filter(is_split, words), "")
            splits.setdefault(split, {})["_".join(word for word in words if word != split)] = key
        whole = splits.pop("", {})
        self.split = request.splits(splits, where)[0] if splits and "images" not in whole else None
        named = splits[self.split] if self.split else whole
        image, label = image_and_label(named, request.column, where)
        self.image, self.label, self.notes = named[image], label and named[label], unread(named, image, label)

    def arrays(
        self, rows: Callable[[list[int]], Any], count: int, read: Callable[[str], Any], layout: str
    ) -> Arrays:
        images = Arrays(rows, count, read(self.label) if self.label else None, layout)
        images.split, images.notes, images.keyed = self.split, self.notes, True
        return images


def write_archive(layout: str, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """Write uint8 (N, C, H, W) images in one of the formats above."""
    with replacing(folder / ("test_batch.bin" if layout == "cifar" else f"images.{layout}")) as path:
        if layout == "cifar":
            np.rec.fromarrays([labels, images], CIFAR_RECORD).tofile(path)
        elif layout == "npz":
            np.savez(path, images=images, labels=labels)
        else:
            safetensors.numpy.save_file({"images": images, "labels": labels}, path)
