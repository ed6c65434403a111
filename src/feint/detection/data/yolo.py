"""YOLO's folders of text files, and the data.yaml that describes them. Its download entry is never read."""

import os
from pathlib import Path
from typing import Any

import yaml

from feint.core.errors import InputError
from feint.core.io.class_files import read_classes
from feint.core.io.files import child, read_text, write_text
from feint.core.io.splits import is_split, require_whole, split_folders
from feint.core.specs import DataSpec
from feint.dense import listing as dense
from feint.dense.listing import Listing
from feint.detection.data.annotations import Annotation

_DESCRIPTIONS = ("data.yaml", "dataset.yaml", "data.yml")
SLACK = 0.01  # by which a fraction may leave [0, 1], as Ultralytics allows


def description(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix.lower() in (".yaml", ".yml") else None
    # In a folder, one that only names the classes says nothing of the layout.
    return file if (file := child(path, *_DESCRIPTIONS)) and any(map(is_split, _content(file))) else None


def _labels_of(path: Path) -> Path:
    """The path with its last ``images`` made ``labels``; without one, labels lie beside the images."""
    parts = list(path.parts)
    if places := [at for at, part in enumerate(parts) if part.lower() == "images"]:
        parts[places[-1]] = (child(Path(*parts[: places[-1]]), "labels") or Path("labels")).name
    return Path(*parts)


def has_labels(path: Path) -> bool:
    if not path.is_dir():
        return False
    folders = [
        (child(each, "images") or each).absolute() for each in (path, *split_folders(path, None).values())
    ]
    firsts = (
        next(dense.photos_under(each), None)
        for each in folders
        if "images" in map(str.lower, each.parts[-2:])
    )
    return any(
        next(_labels_of(first).parent.glob("*.txt"), None) and _labels_of(first) != first
        for first in firsts
        if first
    )


def open_yolo(path: Path, spec: DataSpec, training: bool) -> Listing:
    path, split, content = Path(os.path.abspath(path)), None, {}  # noqa: PTH100
    if file := description(path):
        photos, split = _described(file, content := _content(file), spec, training)
        root, names = file.parent, _names(content, file)
    else:
        folder, split, _ = dense.photo_folder(path, ["images"], spec, training)
        if not split:
            require_whole(spec.split, path)
        photos = list(dense.photos_under(folder))
        root = Path(os.path.commonpath([path, spec.labels.absolute() if spec.labels else _labels_of(folder)]))
        nearby = (
            child(each, *_DESCRIPTIONS, "classes.txt", "obj.names")
            for each in (spec.labels or _labels_of(folder), root, root.parent)
        )
        if (named := next(filter(None, nearby), None)) and description(named):
            names = _names(content := _content(named), named)
        else:
            names = read_classes(named) if named else None
    pose = {key: value for key, value in content.items() if key == "kpt_shape"}
    labels = [
        (spec.labels / photo.name if spec.labels else _labels_of(photo)).with_suffix(".txt").absolute()
        for photo in photos
    ]
    if photos and not any(map(Path.is_file, labels)):
        raise InputError(f"none of the images has a label file such as {labels[0]}")
    top = Path(os.path.commonpath([photo.parent for photo in photos] or [root]))
    ids = [photo.relative_to(top).with_suffix("").as_posix() for photo in photos]
    if len(set(labels)) < len(labels):
        raise InputError(f"{top} has two images of one name, which would share their labels; rename one")
    files = [
        (photo, label) if label.is_file() else (photo,) for photo, label in zip(photos, labels, strict=True)
    ]
    listing = dense.of_files(ids, files, root, names=names, split=split)
    listing.annotation = lambda position: _annotation(labels[position], len(names or ()), bool(pose))

    def finish_saving(saved: Path) -> None:
        folder = dense.inside(top / "image", root, saved).parent.relative_to(saved).as_posix()
        write_text(
            saved / _DESCRIPTIONS[0],
            yaml.safe_dump({split or "val": folder} | ({"names": list(names)} if names else {}) | pose),
        )

    listing.finish_saving = finish_saving
    return listing


def _content(file: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold entries such as val and names")
    return {str(key).lower(): value for key, value in content.items()}


def _names(content: dict[str, Any], file: Path) -> list[str] | None:
    names = content.get("names")
    if isinstance(names, dict):
        if not names or not all(str(key).isdecimal() for key in names):
            raise InputError(f"{file}: names must be a list, or a map from 0, 1, ... to names")
        numbered = {int(key): name for key, name in names.items()}
        names = [numbered.get(index, "N/A") for index in range(max(numbered) + 1)]
    return list(map(str, names)) if isinstance(names, list) else None


def _described(file: Path, content: dict[str, Any], spec: DataSpec, training: bool) -> tuple[list[Path], str]:
    photos: list[Path] = []
    if not (splits := [key for key, value in content.items() if is_split(key) and value]):
        raise InputError(f"{file} has no train, val or test entry")
    split = dense.chosen_split(splits, spec, training)
    for entry in map(str, content[split] if isinstance(content[split], list) else [content[split]]):
        # Roboflow writes ../valid/images for valid/images, and `path` often names another machine's folder.
        tops = (file.parent / str(content.get("path") or ""), file.parent)
        tried = [top / each for top in tops for each in (entry, entry.removeprefix("../"))]
        if (found := next(filter(Path.exists, tried), None)) is None:
            raise InputError(f"{file} gives {entry} as its {split} split, but there is no {tried[0]}")
        listed = (
            dense.photos_under(found)
            if found.is_dir()
            else (found.parent / line.strip() for line in read_text(found).splitlines() if line.strip())
        )
        photos += [Path(os.path.abspath(each)) for each in listed]  # noqa: PTH100
    return photos, split


def _annotation(file: Path, classes: int, keypoints: bool) -> Annotation:
    found = Annotation(fractions=True)
    for number, line in enumerate(
        read_text(file).splitlines() if file.is_file() and file.stat().st_size else (), 1
    ):
        fields = (
            line.replace(",", ".").split()
            if len(line.split()) > 4 and ", " not in line
            else line.replace(",", " ").replace(";", " ").split()
        )
        if not fields or line.lstrip().startswith("#"):
            continue
        try:
            label, *values = map(float, fields[:5] if keypoints else fields)
        except ValueError:
            label, values = -1.0, []
        shaped = len(values) == 4 or (len(values) >= 6 and len(values) % 2 == 0)
        if not (
            shaped
            and label.is_integer()
            and label >= 0
            and all(-SLACK <= each <= 1 + SLACK for each in values)
        ):
            raise InputError(
                f"{file}, line {number}: expected a class from 0, then a centre, width and height or a "
                f"polygon, as shares of the image, not '{line:.80}'"
            )
        if classes and label >= classes:
            raise InputError(f"{file}, line {number}: class {label:g} is beyond the data's {classes} names")
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
        found.boxes.append([min(xs), min(ys), max(xs), max(ys)])
        found.classes.append(int(label))
    return found
