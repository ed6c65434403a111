"""Recognising a detection data set by its layout."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from feint.core.errors import InputError
from feint.core.io.files import child
from feint.core.specs import DataSpec
from feint.dense import listing as dense
from feint.dense.listing import Listing
from feint.detection.data import coco, voc, yolo
from feint.detection.data.annotations import Annotation


def has_boxes(spec: DataSpec) -> bool:
    """VOC's folders may hold masks too, and are then a segmenter's unless the model says otherwise."""
    if not isinstance(spec.path, str | Path):
        return False
    path = Path(spec.path)
    if spec.labels is not None:
        return bool(coco.coco_files(spec.labels)) and spec.labels.is_file()
    only_boxes = (
        path.is_dir()
        and dense.voc_root(path, "Annotations")
        and not dense.voc_root(path, "SegmentationClass")
    )
    return bool(only_boxes or yolo.description(path) or coco.coco_files(path) or yolo.has_labels(path))


def open_boxes(spec: DataSpec, training: bool) -> Listing:
    if not isinstance(spec.path, str | Path):
        listing = dense.of_objects(spec.path, spec)
        if given := listing.annotation:
            listing.annotation = lambda position: _of_target(given(position))
        return listing
    if not (path := Path(spec.path)).exists():
        raise InputError(f"no data at {path}")
    if spec.labels is not None:
        if not (spec.labels.exists() and path.is_dir()):
            raise InputError(
                "--labels must be a COCO file, or a folder of YOLO or VOC files, for a folder of images"
            )
        if spec.labels.is_file():
            return coco.open_coco({"": spec.labels}, spec, training)
        return (voc.open_voc if voc.xml_files(spec.labels) else yolo.open_yolo)(path, spec, training)
    if path.is_dir() and (root := dense.voc_root(path, "Annotations")):
        return voc.open_voc(root, spec, training)
    if not (described := yolo.description(path)) and (files := coco.coco_files(path)):
        return coco.open_coco(files, spec, training)
    if described or yolo.has_labels(path):
        return yolo.open_yolo(path, spec, training)
    listing = dense.unlabelled(path, spec)
    for stray in (each.with_suffix(suffix) for (each,) in listing.files[:50] for suffix in (".xml", ".txt")):
        if stray.is_file():
            return (voc.open_voc if stray.suffix == ".xml" else yolo.open_yolo)(path, spec, training)
    beside = path.name.lower() == "images" and child(path.absolute().parent, "annotations")
    nearby = chain(path.glob("**/*"), beside.glob("*") if beside else ())
    for stray in (each for each in nearby if each.suffix.lower() in (".xml", ".json")):
        raise InputError(f"{stray} may hold boxes; give the images as DATA and the annotations as --labels")
    return listing


def _of_target(target: Any) -> Annotation:
    """torchvision's: boxes as corners in pixels, and labels that are the model's outputs."""
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        raise InputError(
            "an image's annotation must be a dict of 'boxes' (left, top, right, bottom) and 'labels'"
        )
    if (form := getattr(getattr(target["boxes"], "format", None), "name", "XYXY")) != "XYXY":
        raise InputError(f"the boxes are in the format {form}; convert them to XYXY")
    boxes, labels = (torch.as_tensor(target[key]).cpu() for key in ("boxes", "labels"))
    if boxes.numel() != 4 * labels.numel() or (labels != labels.long()).any():
        raise InputError("each box needs four numbers and one whole label")
    crowds = torch.as_tensor(target["iscrowd"]).bool().tolist() if "iscrowd" in target else None
    return Annotation(boxes.reshape(-1, 4).tolist(), labels.long().flatten().tolist(), crowds=crowds)
