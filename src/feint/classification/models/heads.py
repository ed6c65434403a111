"""Fitting a named model's head to the classes that it is about to learn."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from feint.classification.data.labels import match_classes
from feint.classification.data.layouts import open_images
from feint.classification.data.sources import Images
from feint.classification.models.classifier import Classifier
from feint.classification.models.loading import load_classifier
from feint.classification.models.named import resize_head
from feint.core.errors import InputError
from feint.core.specs import DataSpec, ModelSpec


def load_for(spec: ModelSpec, data: DataSpec) -> Classifier:
    """A named model, with a new head unless its own has the data's classes."""
    if spec.classes is not None and spec.weights is None:
        return load_classifier(spec, training=True)
    images = open_images(data, training=True)
    present = _classes_in(images)
    if len(present) < 2:
        return load_classifier(spec, training=True)
    numbered = all(name.isdecimal() for name in present)
    names = [str(number) for number in range(max(map(int, present)) + 1)] if numbered else list(present)
    try:
        model = load_classifier(spec, training=True)
    except InputError:  # it has no head, or the weights have one for these classes
        return load_classifier(spec.model_copy(update={"classes": spec.classes or names}), training=True)

    head = head_of(model)
    outputs = len(model.classes) if model.classes else head.out_features if head else 0
    if numbered:  # numbers with wide gaps are some of the model's own classes; 0 to 9 are a set of their own
        fits = len(names) == outputs or 2 * len(present) < len(names) < outputs
    else:
        fits = _has_classes(model, names, outputs, images.ordered)
    if not fits:
        network: Any = model.network
        if hasattr(network, "reset_classifier"):
            network.reset_classifier(len(names))
        else:
            resize_head(network, len(names))
        model.classes = names
    return model


def head_of(model: nn.Module) -> nn.Linear | None:
    return next((layer for layer in reversed(list(model.modules())) if isinstance(layer, nn.Linear)), None)


def _classes_in(images: Images) -> Sequence[str]:
    if images.names:
        return images.names
    labels = getattr(images, "labels", None) or (images.read([at])[0][1] for at in range(len(images.ids)))
    return [str(label) for label in set(labels)]


def _has_classes(model: Classifier, names: Sequence[str], outputs: int, ordered: bool) -> bool:
    try:
        match_classes(names, model.classes, outputs, ordered=ordered)
    except InputError:
        return False
    return True
