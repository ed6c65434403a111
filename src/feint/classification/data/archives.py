"""Data sets kept in a few large files: CIFAR-10, safetensors and npz."""

import pickle
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from feint.classification.data.labels import read_classes
from feint.classification.data.sources import Arrays
from feint.core.errors import InputError
from feint.core.io.files import child, entries, pinned, replacing

CIFAR_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])
_ARRAY_PARTS = {"_reconstruct", "ndarray", "dtype", "_frombuffer", "scalar"}


def cifar_batches(path: Path, training: bool) -> list[Path]:
    """The files of one split in a CIFAR-10 folder, or the one batch file named."""
    if path.is_file():
        return [path] if path.name.lower().startswith(("data_batch", "test_batch")) else []
    return [
        file
        for file in entries(path)
        if file.name.lower().startswith("data_batch" if training else "test_batch")
    ]


def open_cifar(files: Sequence[Path]) -> Arrays:
    parts = [_binary_batch(file) if file.suffix.lower() == ".bin" else _python_batch(file) for file in files]
    labels = np.concatenate([part[1] for part in parts])
    starts = np.cumsum([0] + [len(part[1]) for part in parts])

    def rows(positions: list[int]) -> np.ndarray:
        owners = np.searchsorted(starts, positions, side="right") - 1
        images = np.empty((len(positions), 3, 32, 32), np.uint8)
        for owner in np.unique(owners):
            images[owners == owner] = parts[owner][0](np.array(positions)[owners == owner] - starts[owner])
        return images

    images = Arrays(rows, len(labels), labels, "cifar")
    if meta := child(files[0].parent, "batches.meta.txt"):
        images.names = read_classes(meta)
    elif meta := child(files[0].parent, "batches.meta"):
        images.names = _unpickle(meta).get("label_names")
    if images.names and labels.max(initial=0) >= len(images.names):
        raise InputError(f"{files[0]} has label {labels.max()}, but {meta} names {len(images.names)} classes")
    images.ordered = True
    return images


def _binary_batch(path: Path) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    count, extra = divmod(path.stat().st_size, CIFAR_RECORD.itemsize)
    if extra or not count:
        raise InputError(f"{path} is not a whole number of {CIFAR_RECORD.itemsize}-byte CIFAR-10 records")
    current = pinned(path)
    with path.open("rb") as file:
        labels = [np.fromfile(file, CIFAR_RECORD, 1000)["label"].copy() for _ in range(0, count, 1000)]
    return lambda rows: np.memmap(current(), CIFAR_RECORD, "r")["image"][rows], np.concatenate(labels)


def _python_batch(path: Path) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    batch = _unpickle(path)
    if not {"data", "labels"} <= batch.keys():
        raise InputError(f"{path} is not a CIFAR-10 batch: it needs the entries 'data' and 'labels'")
    return np.asarray(batch["data"]).reshape(-1, 3, 32, 32).__getitem__, np.asarray(batch["labels"])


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
        raise InputError(f"{path} is not a CIFAR-10 batch: {error}") from error


def open_safetensors(path: Path) -> Arrays:
    current = pinned(path)

    def rows(positions: list[int]) -> torch.Tensor:
        with safe_open(current(), "pt") as file:
            images = file.get_slice("images")
            return torch.cat([images[position : position + 1] for position in positions])

    try:
        with safe_open(path, "pt") as file:
            keys = _checked_keys(path, file.keys())
            labels = file.get_tensor("labels") if "labels" in keys else None
            return Arrays(rows, file.get_slice("images").get_shape()[0], labels, "safetensors")
    except SafetensorError as error:
        raise InputError(f"cannot read {path}: {error}") from error


def open_npz(path: Path) -> Arrays:
    scratch = tempfile.TemporaryDirectory()  # an array inside a zip cannot be read by rows

    def mapped() -> np.ndarray:
        return np.load(Path(scratch.name, "images.npy"), mmap_mode="r")

    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            labels = arrays["labels"] if "labels" in _checked_keys(path, arrays) else None
            archive.extract("images.npy", scratch.name)
        return Arrays(lambda positions: mapped()[positions], len(mapped()), labels, "npz")
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _checked_keys(path: Path, keys: Iterable[str]) -> list[str]:
    if "images" not in (keys := list(keys)):
        raise InputError(f"{path} needs the entries 'images' and 'labels', but has {keys[:5]}")
    if "labels" not in keys and (
        named := [key for key in keys if key.lower().startswith(("label", "y", "target"))]
    ):
        raise InputError(f"{path} has no entry 'labels'; rename '{named[0]}'")
    return keys


def write_archive(layout: str, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """Write uint8 (N, C, H, W) images in one of the formats above."""
    with replacing(folder / ("test_batch.bin" if layout == "cifar" else f"images.{layout}")) as path:
        if layout == "cifar":
            np.rec.fromarrays([labels, images], CIFAR_RECORD).tofile(path)
        elif layout == "npz":
            np.savez(path, images=images, labels=labels)
        else:
            safetensors.numpy.save_file({"images": images, "labels": labels}, path)
