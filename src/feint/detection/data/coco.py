"""COCO's JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from PIL import Image

from feint.core.errors import InputError
from feint.core.grouping import grouped
from feint.core.io.files import child, read_text, write_text
from feint.core.io.images import image_size, open_image
from feint.core.io.splits import is_split, require_whole, split_folders
from feint.core.specs import DataSpec
from feint.dense import listing as dense
from feint.dense.listing import Listing
from feint.detection.data.annotations import Annotation

_OTHER_KINDS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")


def _looks_like_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json" or path.name.lower().startswith(_OTHER_KINDS) or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(2**16).replace(b"\0", b"")
    return head.lstrip(b"\xef\xbb\xbf\xff\xfe \r\n\t").startswith(b"{") and bool(
        re.search(rb'"(images|annotations|categories)"\s*:', head)
    )


def coco_files(path: Path) -> dict[str, Path]:
    """The annotation files of a data set, by split."""
    if not path.is_dir():
        return {path.stem: path} if _looks_like_coco(path) else {}
    folders = [child(path, "annotations"), path, *split_folders(path, None).values()]
    found = [
        file for folder in folders if folder and folder.is_dir() for file in folder.glob("*.[jJ][sS][oO][nN]")
    ]
    if beside := child(path.absolute().parent, "annotations"):  # the folder of images itself
        found += [file for file in beside.glob("*.json") if file.stem.endswith(f"_{path.name}")]
    named = grouped(filter(_looks_like_coco, sorted(found)), _split_of)
    return {split if len(same) == 1 else file.stem: file for split, same in named.items() for file in same}


def _split_of(file: Path) -> str:
    words = re.findall("[a-z]+", f"{file.stem} {file.parent.name}".lower())
    return next(filter(is_split, words), file.stem)


def open_coco(files: dict[str, Path], spec: DataSpec, training: bool) -> Listing:
    path, split = (
        Path(spec.path),
        dense.chosen_split(list(files), spec, training) if files.keys() - {""} else "",
    )
    if not split:
        require_whole(spec.split, path)
    file = files[split].absolute()
    try:
        content = json.loads(read_text(file))
        return _listed(content, file, path.absolute(), split if is_split(split) else None)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{file} is not a COCO file of images, categories and annotations ({error!r})"
        ) from error


def _images_folder(file: Path, given: Path, first: str) -> Path:
    """Where the first image is, perhaps as a PNG that was saved in its place."""
    name, tops = (
        re.sub(r"^instances_", "", file.stem),
        dict.fromkeys([given, file.parent, file.parent.parent]),
    )
    inner: tuple[list[str], ...] = (
        [name],
        [],
        ["images", name],
        ["images"],
        [_split_of(file)],
        ["images", _split_of(file)],
        ["data"],
    )
    for folder in (top.joinpath(*parts) for top in tops for parts in inner):
        if (folder / first).is_file():
            return folder
    raise InputError(
        f"cannot find {first}, which {file.name} lists; give its folder as DATA and the file as --labels"
    )


def _listed(content: dict[str, Any], file: Path, given: Path, split: str | None) -> Listing:
    images = sorted(content["images"], key=lambda image: image["id"])  # ties in score go by this order
    categories = sorted(content["categories"], key=lambda category: category["id"])
    places = {category["id"]: place for place, category in enumerate(categories)}
    objects = grouped(content["annotations"], lambda each: str(each["image_id"]))
    names = [image["file_name"].replace("\\", "/") for image in images]
    folder = _images_folder(file, given, names[0]) if names else given
    for name in (name for name in names if not (folder / name).is_file()):
        raise InputError(f"{file.name} lists {name}, which is not in {folder}")
    annotations = [_annotation(image, objects.get(str(image["id"]), []), places) for image in images]
    root = next(each for each in (file.parent, *file.parents) if folder.is_relative_to(each))

    def photo(position: int) -> Image.Image:
        # Boxes are drawn on the stored pixels, unless the stated size is that of the photo turned upright.
        path, size = folder / names[position], annotations[position].size
        stored = image_size(path)
        return open_image(path, upright=stored != size and stored[::-1] == size)

    def finish_saving(saved: Path) -> None:
        renamed = [
            image | {"file_name": Path(name).with_suffix(".png").as_posix()}
            for image, name in zip(images, names, strict=True)
        ]
        done = [each for each in renamed if dense.inside(folder / each["file_name"], root, saved).exists()]
        kept = {
            "images": done,
            "annotations": [each for image in done for each in objects.get(str(image["id"]), [])],
        }
        write_text(dense.inside(file, root, saved), json.dumps(content | kept))

    listing = Listing(names, photo, annotations.__getitem__, [str(each["name"]) for each in categories])
    listing.files, listing.root, listing.split = [(folder / name,) for name in names], root, split
    listing.finish_saving, listing.class_ids = finish_saving, list(places)
    return listing


def _annotation(image: dict[str, Any], objects: list[dict[str, Any]], places: dict[Any, int]) -> Annotation:
    boxes = [list(map(float, each["bbox"])) for each in objects]
    return Annotation(
        [[left, top, left + width, top + height] for left, top, width, height in boxes],
        [places[each["category_id"]] for each in objects],
        (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None,
        crowds=[bool(int(each.get("iscrowd") or 0)) for each in objects],
        areas=[float(each.get("area") or box[2] * box[3]) for each, box in zip(objects, boxes, strict=True)],
        image_id=image["id"],
    )
