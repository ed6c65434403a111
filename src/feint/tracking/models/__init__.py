"""The built-in trackers."""

import importlib
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.core.specs import ModelSpec
from feint.tracking.models.interfaces import has_tracker_methods
from feint.tracking.models.stateful import Stateful
from feint.tracking.models.tracker import Tracker

MODELS = {
    "transt": "TransT, a transformer with per-token boxes; needs the authors' checkpoint",
    "mixformer": "MixFormer-CvT, online, with its score head; needs the authors' checkpoint",
    "vittrack": "OpenCV's VitTrack, a small transformer; needs its ONNX file",
    "nanotrack": "NanoTrack v2 or v3, Siamese; needs the head's ONNX file with the backbone's beside it",
    "correlation": "template matching on a timm backbone's features, without training",
}


def is_tracker(model: Any) -> bool:
    return isinstance(model, Tracker) or has_tracker_methods(model)


def load_tracker(spec: ModelSpec) -> Tracker:
    for option in ("size", "classes", "normalize"):
        if getattr(spec, option) is not None:
            raise InputError(f"{option} is for classifiers; a tracker cuts and normalises its own crops")
    model = spec.model
    if isinstance(model, str) and model.lower() in MODELS:
        return importlib.import_module(f"{__name__}.{model.lower()}").load(spec).eval()
    if isinstance(model, Tracker):
        if spec.options:
            raise InputError(f"{spec.label} takes no options; set them where it is built")
        return model
    if has_tracker_methods(model):
        return Stateful(model, spec.options)
    if isinstance(model, Path):
        raise InputError(
            f"an ONNX file does not say how to track; use vittrack or nanotrack with --weights {model}"
        )
    raise InputError(
        f"'{spec.label}' is not a tracker: give it init(image, box) or initialize(image, info), "
        "and update(image) or track(image)"
    )
