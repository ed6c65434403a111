"""Finding the images and masks of a data set."""

import os
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from feint.core.errors import InputError
from feint.core.io.class_files import read_classes
from feint.core.io.files import child, entries
from feint.core.io.images import image_size
from feint.core.io.splits import WHOLE, require_whole, split_folders
from feint.core.specs import DataSpec
from feint.core.vision import label_maps
from feint.dense import listing as dense
from feint.dense.classes import VOC
from feint.dense.listing import Listing

IGNORED = label_maps.IGNORED
_IMAGES = ("images", "imgs", "img", "image", "leftImg8bit", "img_dir")
_MASKS = ("masks", "annotations", "labels", "mask", "gtFine", "ann_dir", "gt")
_MASK_ENDING = re.compile(r"[_-](masks?|labels?|gt|seg)$")
_ENDINGS = re.compile(rf"[_-](leftimg8bit|gtfine_label(train)?ids|l)$|{_MASK_ENDING.pattern}")


def read_mask(path: Path) -> np.ndarray:
    """The numbers that a mask holds. A palette is only a way to show them."""
    image_size(path)  # refuses a file that is damaged or too large
    with Image.open(path) as file:
        if file.format == "JPEG":
            raise InputError(f"the mask {path} is a JPEG, which blurs class numbers; save masks as PNG")
        values = np.asarray(ImageOps.exif_transpose(file)).astype(np.int64)
        if file.mode in ("RGBA", "LA"):
            values, alpha = values[..., :-1], values[..., -1]
            if np.ptp(alpha) and not np.ptp(values):
                raise InputError(f"the mask {path} is drawn in its alpha channel; save that channel alone")
    if values.ndim == 3 and (values != values[..., :1]).any():
        raise InputError(f"the mask {path} holds colours; save it with a class number for each pixel")
    return values[..., 0] if values.ndim == 3 else values


def _beside(images: Path) -> Path | None:
    """The masks that a folder of images has by convention, such as CamVid's testannot for test."""
    path = Path(os.path.abspath(images))  # noqa: PTH100
    named = [f"{path.name}{ending}" for ending in ("annot", "_masks", "_labels")]
    found = child(path.parent, *named, *(_MASKS if path.name.lower() in map(str.lower, _IMAGES) else ()))
    if not found and path.parent.name.lower() in map(str.lower, _IMAGES):  # images/val
        found = child(child(path.parent.parent, *_MASKS) or path, path.name)
    return found if found and found.is_dir() and next(dense.photos_under(found), None) else None


def _folders(path: Path, spec: DataSpec, training: bool) -> tuple[Path, Path | None, str | None]:
    """The images, their masks if there are any, and the split."""
    path, split, called = dense.photo_folder(path, _IMAGES, spec, training)
    masks = (split and spec.labels and child(spec.labels, called)) or spec.labels
    if not split and (spec.split or WHOLE).lower() not in (WHOLE, path.name.lower()):
        require_whole(spec.split, path)
    return path, masks or _beside(path), split


def has_masks(spec: DataSpec) -> bool:
    if not isinstance(spec.path, str | Path) or not (path := Path(spec.path)).is_dir():
        return False
    if spec.labels is not None:
        return spec.labels.is_dir()
    if dense.voc_root(path, "SegmentationClass") or _beside(path):
        return True
    inner = [path, *split_folders(path, None).values()]
    folders = [child(each, *_IMAGES) or each for each in inner]
    # A classifier's classes may be called images and masks, but would not hold files of the same names.
    return any((masks := _beside(each)) and _keyed(each).keys() & _keyed(masks).keys() for each in folders)


def _keyed(folder: Path) -> dict[str, Path]:
    """By the name that an image and its mask share. Cityscapes' train ids come after its label ids."""
    found = {stem.lower(): path for stem, path in dense.by_stem(folder).items()}
    return {_ENDINGS.sub("", stem): found[stem] for stem in sorted(found)}


def open_masks(spec: DataSpec, training: bool) -> Listing:
    if not isinstance(spec.path, str | Path):
        return dense.of_objects(spec.path, spec)
    if not (path := Path(spec.path)).exists():
        raise InputError(f"no data at {path}")
    if spec.labels is not None and not (spec.labels.is_dir() and path.is_dir()):
        raise InputError(
            f"--labels must be a folder of masks for a folder of images, and {spec.labels} is not"
        )
    if not path.is_dir():
        return dense.unlabelled(path, spec)
    if spec.labels is None and (root := dense.voc_root(path, "SegmentationClass")):
        masks = dense.by_stem(child(root, "SegmentationClass") or root)
        listing = _with_masks(dense.voc_listing(root, "Segmentation", masks, spec, training), root)
        listing.names = listing.names or ["background", *VOC]
        return listing
    images, folder, split = _folders(path, spec, training)
    if folder is None:
        for stray in (each for each in entries(path) if _named_as_masks(each)):
            raise InputError(f"{stray} may hold masks; give the images as DATA and the masks as --labels")
        listing = dense.unlabelled(images, spec.model_copy(update={"split": None}))
    else:
        listing = _paired(images, folder)
    if split and listing.files:  # saved images keep the split's folder
        listing.root = Path(os.path.commonpath([listing.root or path, os.path.abspath(path)]))  # noqa: PTH100
    listing.split = split
    return listing


def _named_as_masks(path: Path) -> bool:
    name = path.stem.lower()
    return bool(_MASK_ENDING.search(name)) or (path.is_dir() and name in map(str.lower, _MASKS))


def _paired(images: Path, folder: Path) -> Listing:
    images, folder = (Path(os.path.abspath(each)) for each in (images, folder))  # noqa: PTH100
    photos, masks = dense.by_stem(images), _keyed(folder)
    if folder.is_relative_to(images):  # the masks lie among the photos
        taken = set(masks.values())
        if not (photos := {name: path for name, path in photos.items() if path not in taken}):
            raise InputError(f"no masks in {folder}; beside photos, they need names that end in _mask")
    keys = {name: _ENDINGS.sub("", name.lower()) for name in photos}
    for name in (name for name, key in keys.items() if key not in masks):
        raise InputError(f"{folder} has no mask for the image {name}; give each image one of the same name")
    root = Path(os.path.commonpath([images.parent, folder.parent]))
    listing = _with_masks(
        dense.of_files(list(photos), [(photos[name], masks[keys[name]]) for name in photos], root), root
    )
    first = listing.files[0][1] if listing.files else folder
    if "_gtfine_label" in first.name.lower():
        return _as_cityscapes(listing)
    if folder.parent.name.lower() == "annotations" and first.name.upper().startswith("ADE_"):
        listing.counts_from_1 = True
    return listing


def _with_masks(listing: Listing, root: Path) -> Listing:
    listing.annotation = lambda position: read_mask(listing.files[position][1])
    if file := child(root, "classes.txt", "class_names.txt"):
        listing.names, finish = read_classes(file), listing.finish_saving

        def finish_saving(folder: Path) -> None:
            finish(folder)
            dense.copy_files([file], root, folder)

        listing.finish_saving = finish_saving
    return listing


def _as_cityscapes(listing: Listing) -> Listing:
    scored = [each for each in label_maps.classes() if each.train_id != IGNORED]
    train_ids = np.full(256, IGNORED)
    train_ids[[each.id for each in scored]] = [each.train_id for each in scored]

    def annotation(position: int) -> np.ndarray:
        values = read_mask(path := listing.files[position][1])
        return values if "trainids" in path.name.lower() else train_ids[values.clip(0, IGNORED)]

    listing.annotation, listing.names = annotation, [each.name for each in scored]
    return listing
