"""Classifiers by name from timm and torchvision, and FAN."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from feint.classification.data.labels import imagenet_classes
from feint.classification.models.classifier import Classifier
from feint.classification.models.options import Options
from feint.classification.models.pipeline import Pipeline
from feint.core.errors import InputError, unknown
from feint.core.io.published import fetching, torchvision_weights, unavailable
from feint.core.io.weights import load_weights, read_weights, with_weights
from feint.core.specs import IMAGENET, ModelSpec
from feint.core.vision.preprocessing import Preprocessing

_AUXILIARY = re.compile(r"(^|\.)(aux[12]|AuxLogits)\.")
_EMBEDDING_WIDTHS = (384, 512, 640, 768, 1024, 1152, 1280, 1536)
"""timm counts the image embedding of a CLIP-like model as its classes."""


@dataclass(frozen=True)
class Request:
    spec: ModelSpec
    options: Options
    classes: Sequence[str] | None
    training: bool
    """Whether a new head is about to be trained."""
    data_classes: Callable[[], Sequence[str] | None]

    @property
    def published(self) -> bool:
        """Whether the library's own weights are wanted."""
        return self.spec.weights is None and self.options.pretrained

    def require_head(self, trained: int) -> None:
        """Refuse to score with a head that has no trained weights; the checkpoint's has `trained` outputs."""
        if self.training and self.classes:
            return
        if not trained:
            raise InputError(
                f"'{self.spec.model}' has no trained classification head; train one with `feint train`"
            )
        if self.classes and len(self.classes) != trained:
            raise InputError(
                f"'{self.spec.model}' has a head for {trained} classes, and one for the {len(self.classes)} "
                "in --classes would be untrained; leave --classes out, or train it with `feint train`"
            )


def from_timm(name: str, request: Request) -> Classifier:
    import timm

    if ":" not in name and not (
        timm.is_model(name) and name in timm.list_pretrained(f"{name}*") + timm.list_models()
    ):
        raise unknown("timm model", name, timm.list_pretrained() + timm.list_models())
    size, classes = request.spec.size, request.classes
    options: dict[str, object] = {"pretrained": request.published, "num_classes": classes and len(classes)}
    # Only architectures with a fixed input size take the option.
    if size and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    try:
        network = timm.create_model(name, **options)
    except Exception as error:  # the hub's client has errors of many unrelated types
        raise unavailable(request.spec.model, error, or_weights=True) from error
    names, trained = network.pretrained_cfg.get("label_names"), network.pretrained_cfg["num_classes"]
    if request.published:
        embeds = ":" not in name and not names and trained in _EMBEDDING_WIDTHS
        request.require_head(0 if embeds else trained)
    elif not network.num_classes:
        raise InputError(f"'{request.spec.model}' has no classification head; give --classes for one")
    config = timm.data.resolve_model_data_config(network)
    geometry = Preprocessing(
        tuple(config["input_size"][1:]),
        config["crop_pct"],
        config["interpolation"],
        squash=config["crop_mode"] == "squash",
    )
    pipeline = Pipeline(timm.data.create_transform(**config), (config["mean"], config["std"]))
    model = pipeline.classifier(with_weights(network, request.spec.weights), geometry, request.spec.model)
    model.classes = names or imagenet_classes(network.num_classes)
    return model


def from_torchvision(name: str, request: Request) -> Classifier:
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise unknown("torchvision model", architecture, known)
    weights = torchvision_weights(architecture, version)
    preset, count = weights.transforms(), len(request.classes or weights.meta["categories"])
    if request.published:
        request.require_head(len(weights.meta["categories"]))
        with fetching(request.spec.model, or_weights=True):
            network = models.get_model(architecture, weights=weights)
        resize_head(network, count)
    else:
        network = _torchvision_architecture(architecture, count, preset.crop_size[0], request)
    geometry = Preprocessing(
        (preset.crop_size[0],) * 2, preset.crop_size[0] / preset.resize_size[0], preset.interpolation.value
    )
    model = Pipeline(preset, (preset.mean, preset.std)).classifier(network, geometry, request.spec.model)
    model.classes = imagenet_classes(count)
    return model


def _torchvision_architecture(name: str, count: int, side: int, request: Request) -> nn.Module:
    """With the settings that torchvision's builders add only beside their own weights."""
    from torchvision import models

    path, options = request.spec.weights, dict[str, Any]()
    if name.startswith("vit_"):
        options["image_size"] = side
    if name in ("googlenet", "inception_v3") and path:
        options = {"transform_input": request.options.pretrained, "aux_logits": False, "init_weights": False}
    network = models.get_model(name, num_classes=count, **options)
    if path:
        weights = read_weights(path)
        load_weights(
            network, weights.but({k: v for k, v in weights.items() if not _AUXILIARY.search(k)}), path
        )
    return network


def resize_head(network: nn.Module, count: int) -> None:
    layers = list(network.named_modules())
    # SqueezeNet ends in a convolution.
    name, head = [each for kind in (nn.Conv2d, nn.Linear) for each in layers if isinstance(each[1], kind)][-1]
    outputs, inputs = head.weight.shape[:2]
    if outputs != count:
        linear = isinstance(head, nn.Linear)
        network.set_submodule(name, nn.Linear(inputs, count) if linear else nn.Conv2d(inputs, count, 1))


def from_fan(name: str, request: Request) -> Classifier:
    from feint.classification.models.fan import create_fan, official_keys

    if request.published:
        raise InputError(f"'{name}' needs --weights: its authors' checkpoint, or a run of `feint train`")
    if (path := request.spec.weights) is None:
        network = create_fan(name, count := 1000)
    else:
        weights = read_weights(path)
        count = next((len(bias) for key, bias in weights.items() if f".{key}".endswith(".head.bias")), 1000)
        load_weights(network := create_fan(name, count), weights.but(official_keys(weights)), path)
        request.require_head(count)
    if request.classes:
        resize_head(network, len(request.classes))
    return Classifier(network, IMAGENET, Preprocessing((224, 224)), imagenet_classes(count))
