"""From a MODEL string, a file or a user's module to a `Detector`."""

import copy
import re
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from feint.core.engine.wrappers import source_class
from feint.core.errors import InputError
from feint.core.parts import Number, Settings
from feint.core.specs import ModelSpec
from feint.dense import libraries
from feint.detection.models.base import Detector
from feint.detection.models.library_detectors import TorchvisionDetector, TransformersDetector
from feint.detection.models.yolo import Layout, Yolo

MODELS = {
    "hf:": "a transformers detector, such as hf:facebook/detr-resnet-50",
    "torchvision:": "Faster R-CNN, RetinaNet, FCOS or SSD, such as torchvision:retinanet_resnet50_fpn",
}
_KINDS = {"ForObjectDetection": "AutoModelForObjectDetection"}
_YOLO_SOURCES = ("ultralytics.", "models.yolo.")
_OWN_SELECTION = {"min_score", "nms", "max_detections", "layout"}


class Options(Settings):
    pretrained: bool = True
    """False starts from random weights."""
    threshold: Number = Field(0.25, gt=0, lt=1)
    min_score: Number = Field(0.001, ge=0, lt=1)
    nms: Number = Field(0.7, gt=0, le=1)
    max_detections: PositiveInt = 300
    layout: Layout | None = None


def is_detector(model: object) -> bool:
    if isinstance(model, str):
        return libraries.names_one(model, _KINDS, "detection")
    kind = source_class(model)
    stock = kind.startswith(("torchvision.models.detection", *_YOLO_SOURCES)) or kind.endswith(tuple(_KINDS))
    stock = stock and "Classif" not in kind and getattr(model, "task", None) != "classify"
    return stock or isinstance(model, Detector) or libraries.onnx_signature(model)[0] == 3


def load_detector(spec: ModelSpec) -> Detector:
    options = Options.parse(spec.options, "--model-option")
    kind = str(spec.model).lower() if isinstance(spec.model, str) else source_class(spec.model)
    model: Detector
    if isinstance(spec.model, Detector):
        _refuse(spec, "a Detector prepares its own input")
        model = copy.copy(spec.model)
    elif kind.startswith(("hf:", "transformers.")):
        model = TransformersDetector()
        model.processor = libraries.from_transformers(model, spec, _KINDS, options.pretrained)
    elif kind.startswith("torchvision"):
        _refuse(spec, "torchvision's detectors resize and normalise by themselves")
        model = _from_torchvision(spec, options)
    else:
        model = _as_yolo(spec)
    model.configure(spec.model_copy(update={"size": None}) if isinstance(model, Yolo) else spec)
    given = options.model_fields_set - {"pretrained"}
    for name in (
        given & _OWN_SELECTION if isinstance(model, TorchvisionDetector | TransformersDetector) else ()
    ):
        raise InputError(f"--model-option {name} does not apply: the model's library chooses its detections")
    for name in given:
        setattr(model, name, getattr(options, name))
    return model


def _refuse(spec: ModelSpec, because: str) -> None:
    if spec.size or spec.normalize:
        raise InputError(f"--{'size' if spec.size else 'normalize'} does not apply: {because}")


def _from_torchvision(spec: ModelSpec, options: Options) -> Detector:
    if not isinstance(spec.model, str):
        return TorchvisionDetector(spec.model)
    network, weights = libraries.from_torchvision(spec, options.pretrained)
    model = TorchvisionDetector(network)
    model.classes = weights.meta["categories"]
    return model


def _as_yolo(spec: ModelSpec) -> Yolo:
    model, about = Yolo(), dict[str, Any]()
    if isinstance(spec.model, Path):
        about = libraries.onnx_signature(spec.model)[1]
        graph = libraries.from_onnx(model, spec, known_input="names" in about)
        model.input_size, model.fixed = None, graph.size is not None
        about["imgsz"] = graph.size or about.get("imgsz")
    elif source_class(spec.model).startswith(_YOLO_SOURCES):
        wrapped = hasattr(spec.model, "predictor")
        network = spec.model.model if wrapped else spec.model
        about = {"names": network.names, "end2end": getattr(network, "end2end", None)}
        about |= {
            "task": getattr(spec.model, "task", None) or "detect",
            "head": type(network.model[-1]).__name__,
        }
        # The head caches its grid, perhaps in inference mode, and would go on writing to the user's model.
        model.network, model.fixed = copy.deepcopy(network), False
        for layer in (layer for layer in model.network.modules() if hasattr(layer, "anchors")):
            layer.shape = None
    elif callable(spec.model):
        model.network = spec.model
    else:
        raise InputError(f"a detector must be a torch.nn.Module, not {type(spec.model).__name__}")
    kind = f"{about.get('task')} {about.get('head')}"
    if other := re.search("pose|obb|rt-?detr", kind, re.IGNORECASE):  # their rows mean something else
        raise InputError(
            f"'{spec.label}' is an Ultralytics {other[0]} model, whose output feint does not read"
        )
    names = about.get("names")
    if isinstance(names, dict | list) and str(names[0]) != "0":
        model.classes = [str(names[index]) for index in range(len(names))]
    elif names:
        model.count = len(names)
    height, width = spec.size or about.get("imgsz") or model.size
    model.size = height, width
    model.layout = "end-to-end" if about.get("end2end") else None
    return model
