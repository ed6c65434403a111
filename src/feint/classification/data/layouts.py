"""Recognising a classification data set by its layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from feint.classification.data import archives, list_finder
from feint.classification.data.datasets import Buffered, Indexed, declared_classes
from feint.classification.data.label_files import open_listed
from feint.classification.data.parquet import Parquet, parquet_files
from feint.classification.data.sources import Arrays, Images, Photos, Request
from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io.files import entries
from feint.core.io.images import SUFFIXES, image_files, is_photo
from feint.core.io.splits import is_split, require_whole, split_folders
from feint.core.specs import DataSpec

NO_LABELS = "none"
_HAS_LABELS = "the data carries its own labels; it is for a folder of photos"


def open_images(spec: DataSpec, training: bool = False) -> Images:
    spec.refuse("box", because="a classifier has no target to track")
    request = Request(spec.split, training, spec.label_column)
    if isinstance(spec.path, str | Path):
        where, images = str(spec.path), _open_path(Path(spec.path), spec, request)
    else:
        spec.refuse("labels", because=_HAS_LABELS)
        where, images = "the data", _open_object(spec.path, request)
    if not images.ids:
        saved = Path(where, "state.json").exists() or Path(where, "dataset_dict.json").exists()
        advice = "; open it with datasets.load_from_disk and give that to feint.evaluate" * saved
        raise InputError(f"there are no images in {where}{advice}")
    if images.split is None:
        require_whole(spec.split, where)
    if images.layout in ("folder", "folders", "mnist") or (isinstance(images, Arrays) and not images.keyed):
        spec.refuse("label_column", because=f"{where} has no columns")
    return images


def _open_object(data: Any, request: Request) -> Images:
    if isinstance(data, Mapping) and data and all(isinstance(key, str) for key in data):
        if not any(map(is_split, data)) and not request.split:
            return archives.open_entries(data, request)
        return _labelled_split((name, _open_object(data[name], request)) for name in request.splits(data))
    if isinstance(data, Tensor | np.ndarray):
        data = (data, None)
    if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) >= 3:
        return Arrays(data[0].__getitem__, len(data[0]), data[1])
    images: Images
    if isinstance(data, IterableDataset):
        images = Buffered(data, request.column, batched=False)
    elif hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        images = Indexed(data, request.column)
    elif isinstance(data, Iterable):
        images = Buffered(data, request.column, batched=True)
    else:
        raise InputError(
            f"data must be a path, (images, labels), a Dataset or a DataLoader, not {type(data).__name__}"
        )
    # A model learns a Dataset's labels as they are.
    if not request.training and (names := declared_classes(data, request.column)):
        images.names, images.ordered, images.from_dataset = names, True, True
    return images


def _labelled_split(splits: Iterable[tuple[str, Images]]) -> Images:
    """The first split that has labels, which a test split often lacks."""
    first = None
    for name, images in splits:
        images.split, first = name, first or images
        if images.ids and images.labelled:
            return images
    assert first is not None
    return first


def _open_path(path: Path, spec: DataSpec, request: Request) -> Images:
    images = archives.open_benchmark(path, request) or (_open_file(path, request) if path.is_file() else None)
    if images is None and (tables := parquet_files(path)) and not image_files(path):
        names = [""] if list(tables) == [""] else request.splits(tables, path)
        images = _labelled_split((name, Parquet(tables[name], request.column)) for name in names)
        images.split = images.split or None
    if images is not None:
        spec.refuse("labels", because=_HAS_LABELS)
        return images

    splits = split_folders(path, spec.split, _is_class)
    if not splits:
        images = _open_folder(path, spec.labels, request)
        if images.split is None and not request.whole:
            request.splits((), path)
        return images
    images = _labelled_split(
        (splits[name].name, _open_split(splits[name], spec.labels, request))
        for name in request.splits(splits, path)
    )
    if len(splits) == 1 and (others := _other_folders(path)):
        note = assumed(
            f"Only {images.split} was read, as a split and not as a class like {others[0].name}.",
            "give --split none",
        )
        images.notes = [*images.notes, note]
    return images


def _open_split(folder: Path, labels: Path | None, request: Request) -> Images:
    if labels is None and (tables := parquet_files(folder)) and not image_files(folder):
        return Parquet([path for paths in tables.values() for path in paths], request.column)
    return _open_folder(folder, labels, request._replace(split=folder.name, found=True))


def _other_folders(root: Path) -> list[Path]:
    """The folders of photos that are not called like splits."""
    others = (path for path in entries(root) if path.is_dir() and not is_split(path.name))
    return [path for path in others if _shows_photos(path)]


def _shows_photos(folder: Path) -> bool:
    return any(path.suffix.lower() in SUFFIXES for depth in ("*", "*/*") for path in folder.glob(depth))


def _is_class(folder: Path) -> bool:
    """Whether a folder that is called like a split holds bare photos, as others beside it do."""
    if not any(map(image_files, _other_folders(folder.parent))) or not (photos := image_files(folder)):
        return False
    lists = list_finder.other_lists(folder, [photo.name for photo in photos])
    return not (lists or list_finder.usual_list(folder, loose=True))


def _open_file(path: Path, request: Request) -> Images:
    match path.suffix.lower():
        case ".safetensors":
            return archives.open_safetensors(path, request)
        case ".npz":
            return archives.open_npz(path, request)
        case ".parquet":
            return Parquet([path], request.column)
        case ".csv" | ".tsv" | ".txt":
            likely = [path.stem, *["val"] * (path.name in list_finder.IMAGENET_LISTS)]
            return open_listed(path, list_finder.photos_of(path, path.parent, *likely), request)
        case suffix if suffix in SUFFIXES:
            return Photos(path.parent, [path.name], None, "folder")
    raise InputError(
        f"cannot read {path} as images: use class folders, a CSV, CIFAR, MNIST, Parquet, safetensors or npz"
    )


def _open_folder(folder: Path, labels: Path | None, request: Request) -> Photos:
    def listed(table: Path) -> Photos:
        return open_listed(table, list_finder.photos_of(table, folder), request)

    unlisted = labels is not None and labels.name == NO_LABELS and not labels.exists()
    if labels is not None and not unlisted:
        return listed(labels)
    held = entries(folder)
    loose = [path.name for path in held if is_photo(path)]
    classes = {path.name: list(_walk(path, folder)) for path in held if path.is_dir()}
    files = [file for members in classes.values() for file in members]
    if not unlisted and (table := list_finder.usual_list(folder, bool(loose))):
        return listed(table)
    if files and loose:
        raise InputError(
            f"{folder} holds both class folders and loose images, such as {loose[0]}; move those"
        )
    if files and not (len(classes) == 1 and next(iter(classes)).lower() in list_finder.PHOTO_FOLDERS):
        photos = Photos(folder, files, [file.partition("/")[0] for file in files], "folders", classes)
    else:
        photos = Photos(folder, loose or files, None, "folder")

    found = {}
    for table in [] if unlisted else list_finder.other_lists(folder, photos.ids):
        try:
            found[table] = listed(table)
        except InputError as error:
            if not photos.labelled:
                if list_finder.about_labels(table) and table.suffix.lower() != ".txt":  # or class names
                    raise InputError(f"{error}; to go without it, give --labels none") from error
                fact = f"{table.name} could not be read as labels ({error})."
                photos.notes = [*photos.notes, assumed(fact, "mend it")]
    if len(found) == 1 and not photos.labelled and list_finder.about_labels(*found):
        return next(iter(found.values()))
    if rivals := [table for table, other in found.items() if not _agree(photos, other)]:
        raise InputError(
            f"{' or '.join(table.name for table in rivals)} may hold the labels of {folder}; "
            f"give --labels {rivals[0]}, or --labels none to read the folder without a list"
        )
    return photos


def _agree(folders: Photos, listed: Photos) -> bool:
    """Whether a list groups the photos as their class folders do, whatever it calls the classes."""
    own = {folders.root / name: label for name, label in zip(folders.ids, folders.labels, strict=True)}
    pairs = {
        (own.get(listed.root / name), label) for name, label in zip(listed.ids, listed.labels, strict=True)
    }
    sides: Sequence[set[int | None]] = [set(side) for side in zip(*pairs, strict=True)]
    return folders.labelled and all(len(side) == len(pairs) for side in sides)


def _walk(folder: Path, root: Path) -> Iterator[str]:
    prefix = folder.relative_to(root).as_posix()
    for path in entries(folder):
        if is_photo(path):
            yield f"{prefix}/{path.name}"
        elif path.is_dir():
            yield from _walk(path, root)
