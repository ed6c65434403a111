"""Loading from transformers, torchvision and ONNX files."""

import ast
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from feint.core.errors import InputError, import_extra
from feint.core.hugging_face import without_load_report
from feint.core.io.class_files import stated_classes
from feint.core.io.images import to_image, to_tensor
from feint.core.io.published import fetching, torchvision_weights
from feint.core.io.weights import with_weights
from feint.core.onnx.graph import load_onnx
from feint.core.onnx.images import ImageGraph
from feint.core.onnx.reference import compare_with_onnxruntime
from feint.core.specs import ModelSpec
from feint.core.threats import LEVELS
from feint.core.vision.preprocessing import probe_photo
from feint.dense.model import STATE_NORMALISATION, DenseModel, FixedSize, Size

PROBE_SIZE = (320, 480)


@cache
def architecture(name: str) -> str:
    """The class that a transformers checkpoint was saved from; empty if it cannot be read."""
    with suppress(Exception):  # the classifier's loader, which comes next, says what is wrong
        config = import_extra("transformers", "hf").PretrainedConfig.get_config_dict(name)[0]
        return str(config["architectures"][0])
    return ""


@dataclass
class ProcessorSize:
    """The size that an image processor gives an image, found by running it."""

    processor: Any
    known: dict[Size, Size] = field(default_factory=dict)

    def __call__(self, size: Size) -> Size:
        if size not in self.known:
            with torch._C.DisableTorchFunction():
                self.known[size] = tuple(self.values(Image.new("RGB", size[::-1])).shape[1:])
        return self.known[size]

    def values(self, photo: Image.Image) -> Any:
        return self.processor(photo, return_tensors="pt")["pixel_values"][0]


def from_transformers(model: DenseModel, spec: ModelSpec, kinds: dict[str, str], pretrained: bool) -> Any:
    """Give `model` a checkpoint's network and preprocessing, and return its processor.

    `kinds` holds the automatic class for each ending of an architecture's name.
    """
    transformers, named = import_extra("transformers", "hf"), isinstance(spec.model, str)
    name = spec.model.partition(":")[2] if named else spec.model.name_or_path
    if not name:
        raise InputError(
            "a transformers model needs its processor: save both in a folder, and give hf:FOLDER"
        )
    with fetching(spec.label), without_load_report(transformers):
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        if named:
            automatic = next(kind for ending, kind in kinds.items() if architecture(name).endswith(ending))
            network, loading = getattr(transformers, automatic).from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
            if loading["missing_keys"] and pretrained and spec.weights is None:
                raise InputError(
                    f"'{spec.label}' has untrained layers, such as {min(loading['missing_keys'])}"
                )
            model.network = with_weights(
                (network if pretrained else type(network)(network.config)).float(), spec.weights
            )
        else:
            model.network = spec.model
    names = [model.network.config.id2label[index] for index in range(model.network.config.num_labels)]
    model.classes, model.input_size = (
        None if names[0] == "LABEL_0" else names,
        (sizes := ProcessorSize(processor)),
    )
    if getattr(processor, "do_normalize", False):
        model.statistics = processor.image_mean, processor.image_std
    photo = to_image(probe_photo(*PROBE_SIZE))
    ours, theirs = model.normalised(model.resized(to_tensor(photo)[None]))[0], sizes.values(photo)
    if (ours - theirs).abs().mean() > 2 / LEVELS * (ours.max() - ours.min()):
        raise InputError(
            f"feint cannot reproduce the preprocessing of '{spec.label}', which does more than resize and "
            "normalise; put the network and its preprocessing in a module of your own"
        )
    return processor


def names_one(model: str, kinds: dict[str, str], package: str) -> bool:
    """Whether a MODEL string is a checkpoint of one of `kinds`, or a model in torchvision's `package`."""
    source, _, name = model.partition(":")
    if source.lower() == "hf":
        return architecture(name).endswith(tuple(kinds))
    from torchvision import models

    return name.partition(".")[0] in models.list_models(getattr(models, package))


def from_torchvision(spec: ModelSpec, pretrained: bool, **options: Any) -> tuple[Any, Any]:
    """The network, and the published weights' description."""
    from torchvision import models

    name, _, version = spec.model.partition(":")[2].partition(".")
    weights = torchvision_weights(name, version)
    count = len(stated_classes(spec.classes) or weights.meta["categories"])
    if pretrained and spec.weights is None:
        if count != len(weights.meta["categories"]):
            raise InputError(f"'{spec.label}' has no trained head for the {count} classes in --classes")
        with fetching(spec.label):
            return models.get_model(name, weights=weights), weights
    network = models.get_model(name, weights_backbone=None, num_classes=count, **options)
    return with_weights(network, spec.weights), weights


def onnx_signature(model: object) -> tuple[int, dict[str, Any]]:
    """For an ONNX file that takes one image, its first output's rank and its metadata.

    The rank is 0 for anything else, and for a file with an output that could be a classifier's.
    """
    if not isinstance(model, Path):
        return 0, {}
    try:
        file = import_extra("onnx", "onnx").load(model, format="protobuf", load_external_data=False)
        shapes = [[axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in file.graph.output]
    except Exception:  # the loader says what is wrong with the file
        return 0, {}
    metadata = {each.key: each.value for each in file.metadata_props}
    for key, text in metadata.items():
        with suppress(ValueError, SyntaxError):  # Ultralytics writes Python literals, and plain text
            metadata[key] = ast.literal_eval(text)
    inputs = {each.name for each in file.graph.input} - {each.name for each in file.graph.initializer}
    dense = shapes and all(sum(side != 1 for side in shape[1:]) > 1 for shape in shapes)
    return len(shapes[0]) if dense and len(inputs) == 1 else 0, metadata


def from_onnx(model: DenseModel, spec: ModelSpec, *, known_input: bool) -> ImageGraph:
    """Give `model` the file's graph. With `known_input` it takes [0, 1] unless the user says otherwise."""
    network = model.network = ImageGraph(load_onnx(spec.model), spec.model)
    if spec.normalize is None and not (known_input or network.takes_bytes):
        raise InputError(f"an ONNX file does not say how its input is normalised; {STATE_NORMALISATION}")
    network.require_suited(spec)
    model.statistics, model.input_size = spec.normalize or None, network.size and FixedSize(network.size)
    probe = probe_photo(*(network.size or spec.size or (256, 256)))[None, : network.in_channels]
    compare_with_onnxruntime(network.graph, spec.model, network.arranged(model.normalised(probe)))
    with_weights(network, spec.weights)
    return network
