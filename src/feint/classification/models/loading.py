"""From a MODEL string or a user's module to a `Classifier`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from feint.classification.models.classifier import Classifier, Statistics
from feint.classification.models.hugging_face import from_transformers
from feint.classification.models.named import Request, from_fan, from_timm, from_torchvision
from feint.classification.models.options import Options
from feint.classification.models.outputs import Outputs
from feint.classification.models.own import from_callable, from_onnx
from feint.classification.models.zero_shot import ZeroShot
from feint.core.errors import InputError
from feint.core.io.class_files import stated_classes
from feint.core.notes import add_note, notes_of
from feint.core.specs import ModelSpec
from feint.core.vision.preprocessing import Preprocessing

# Their sizes are in `fan`, which takes seconds to import.
_FANS = (
    "tiny_12_p16_224",
    "small_12_p16_224",
    "base_18_p16_224",
    "tiny_8_p4_hybrid",
    "small_12_p4_hybrid",
    "base_16_p4_hybrid",
)
MODELS = {
    "timm:": "any timm model, such as timm:resnet18.a1_in1k",
    "hf:": "a transformers classifier, such as hf:google/vit-base-patch16-224; or CLIP or SigLIP, zero-shot",
    "torchvision:": "a torchvision classifier, such as torchvision:resnet50",
    **{f"fan_{name}": "Fully Attentional Network; needs --weights" for name in _FANS},
}
_LIBRARIES = {"timm": from_timm, "hf": from_transformers, "torchvision": from_torchvision}


def load_classifier(
    spec: ModelSpec,
    *,
    training: bool = False,
    data_classes: Callable[[], Sequence[str] | None] = lambda: None,
) -> Classifier:
    """For a named model, `spec.classes` and `spec.size` also set the head's width and the input size.

    Only for `training` may that head be new. A zero-shot model without classes asks for `data_classes`.
    """
    options = Options.parse(spec.options, "--model-option")
    classes = stated_classes(spec.classes)
    if isinstance(spec.model, str):
        source, colon, name = spec.model.partition(":")
        request = Request(spec, options, classes, training, data_classes)
        model = _LIBRARIES[source.lower()](name, request) if colon else from_fan(source.lower(), request)
    elif isinstance(spec.model, Path):
        model = from_onnx(spec.model, spec)
    else:
        model = spec.model if isinstance(spec.model, Classifier) else from_callable(spec)
    if options.prompt is not None and (model is spec.model or not isinstance(model.network, ZeroShot)):
        raise InputError(
            "a prompt is only for loading an hf: CLIP or SigLIP checkpoint to classify zero-shot"
        )
    if all(each is None for each in (spec.normalize, spec.size, classes, options.output, options.score)):
        return model
    return _with_settings(model, spec, options, classes)


def _with_settings(
    model: Classifier, spec: ModelSpec, options: Options, classes: Sequence[str] | None
) -> Classifier:
    """A new classifier, since `model` may be the caller's."""
    statistics: Statistics | None = (
        None if model.mean is None or model.std is None else (model.mean.tolist(), model.std.tolist())
    )
    statistics = statistics if spec.normalize is None else spec.normalize or None
    preprocessing = model.preprocessing
    if spec.size is not None:
        preprocessing = (preprocessing or Preprocessing(spec.size)).at(spec.size)
    outputs = Outputs(options.output or model.outputs.key, options.score or model.outputs.kind)
    changed = Classifier(
        model.network, statistics, preprocessing, classes or model.classes, bgr=model.bgr, outputs=outputs
    )
    for note in notes_of(model) if spec.normalize is None else ():
        add_note(changed, note)
    return changed
