"""From a MODEL string or a user's module to a `Classifier`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from feint.classification.data.labels import imagenet_classes, read_classes
from feint.classification.models.classifier import Classifier, Statistics
from feint.core.errors import InputError, import_extra, unknown
from feint.core.io.weights import load_weights, read_weights
from feint.core.parts import Settings
from feint.core.specs import IMAGENET, ModelSpec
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
    "hf:": "a transformers image classifier, such as hf:google/vit-base-patch16-224",
    "torchvision:": "a torchvision classifier, such as torchvision:resnet50",
    **{f"fan_{name}": "Fully Attentional Network; needs --weights" for name in _FANS},
}
_NEEDS_NORMALISING = ("timm.models.", "torchvision.models.", "transformers.models.")


class _Options(Settings):
    pretrained: bool = True
    """False starts from random weights, for training from scratch."""


def _pretrained(spec: ModelSpec) -> bool:
    return _Options.parse(spec.options).pretrained


def load_classifier(spec: ModelSpec) -> Classifier:
    """For a named model, `spec.classes` and `spec.size` also set the head's width and the input size."""
    _Options.parse(spec.options, "--model-option")
    classes = read_classes(spec.classes) if isinstance(spec.classes, Path) else spec.classes
    if isinstance(spec.model, str):
        source, colon, name = spec.model.partition(":")
        load = (
            {"timm": _timm, "hf": _transformers, "torchvision": _torchvision}[source.lower()]
            if colon
            else _fan
        )
        model = load(name if colon else source.lower(), spec, classes)
    elif isinstance(spec.model, Path):
        model = _onnx(spec.model)
    elif isinstance(spec.model, Classifier):
        model = spec.model
    else:
        model = _users(spec)
    if spec.normalize is None and spec.size is None and classes is None:
        return model
    statistics: Statistics | None = (
        None if model.mean is None or model.std is None else (model.mean.tolist(), model.std.tolist())
    )
    preprocessing = model.preprocessing
    if spec.size is not None:
        preprocessing = replace(preprocessing or Preprocessing(spec.size), size=spec.size)
    statistics = statistics if spec.normalize is None else spec.normalize or None
    return Classifier(model.network, statistics, preprocessing, classes or model.classes)


def _users(spec: ModelSpec) -> Classifier:
    if not callable(spec.model):
        raise InputError(f"a classifier must be a torch.nn.Module, not {type(spec.model).__name__}")
    if type(spec.model).__module__.startswith(_NEEDS_NORMALISING) and spec.normalize is None:
        raise InputError(
            f"{type(spec.model).__name__} is a bare network, which usually expects normalised input; state "
            "normalize='imagenet' (--normalize imagenet), a mean and std, or False if it takes [0, 1] images"
        )
    return Classifier(spec.model)


def _onnx(path: Path) -> Classifier:
    from feint.core.onnx.graph import load_onnx

    network = load_onnx(path)
    height, width = network.input_shapes[0][-2:]
    return Classifier(network, preprocessing=Preprocessing((height, width)) if height and width else None)


def _with_weights(network: nn.Module, spec: ModelSpec) -> nn.Module:
    if spec.weights is not None:
        load_weights(network, read_weights(spec.weights), spec.weights)
    return network


def _unavailable(spec: ModelSpec, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(
        f"cannot load '{spec.model}' ({cause}); check the name and the connection, or give --weights"
    )


def _timm(name: str, spec: ModelSpec, classes: Sequence[str] | None) -> Classifier:
    import timm

    if ":" not in name and not (
        timm.is_model(name) and name in timm.list_pretrained(f"{name}*") + timm.list_models()
    ):
        raise unknown("timm model", name, timm.list_pretrained() + timm.list_models())
    options: dict[str, object] = {
        "pretrained": spec.weights is None and _pretrained(spec),
        "num_classes": classes and len(classes),
    }
    # Only architectures with a fixed input size take the option.
    if spec.size and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = spec.size
    try:
        network = timm.create_model(name, **options)
    except Exception as error:  # the hub's client has errors of many unrelated types
        raise _unavailable(spec, error) from error
    config = timm.data.resolve_model_data_config(network)
    squash = config["crop_mode"] == "squash"
    preprocessing = Preprocessing(
        tuple(config["input_size"][1:]), config["crop_pct"], config["interpolation"], squash
    )
    names = network.pretrained_cfg.get("label_names") or imagenet_classes(network.num_classes)
    return Classifier(_with_weights(network, spec), (config["mean"], config["std"]), preprocessing, names)


def _torchvision(name: str, spec: ModelSpec, classes: Sequence[str] | None) -> Classifier:
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in (known := models.list_models(models)):
        raise unknown("torchvision model", architecture, known)
    versions = models.get_model_weights(architecture).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise unknown(f"weights for {architecture}:", version, versions)
    count = len(classes or weights.meta["categories"])
    try:
        if spec.weights is None and _pretrained(spec):
            network = models.get_model(architecture, weights=weights)
            resize_head(network, count)
        else:
            network = models.get_model(architecture, num_classes=count)
    except OSError as error:
        raise _unavailable(spec, error) from error
    preset = weights.transforms()
    preprocessing = Preprocessing(
        (preset.crop_size[0],) * 2, preset.crop_size[0] / preset.resize_size[0], preset.interpolation.value
    )
    return Classifier(
        _with_weights(network, spec), (preset.mean, preset.std), preprocessing, imagenet_classes(count)
    )


def resize_head(network: nn.Module, count: int) -> None:
    name, head = [(name, m) for name, m in network.named_modules() if isinstance(m, nn.Linear)][-1]
    if head.out_features != count:
        network.set_submodule(name, nn.Linear(head.in_features, count))


def _transformers(name: str, spec: ModelSpec, classes: Sequence[str] | None) -> Classifier:
    transformers = import_extra("transformers", "hf")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its notes on a new head would only alarm
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        head = {"id2label": dict(enumerate(classes)), "ignore_mismatched_sizes": True} if classes else {}
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **head
        )
    except (OSError, ValueError) as error:
        raise _unavailable(spec, error) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    if not _pretrained(spec):
        network = type(network)(network.config)
    elif loading["missing_keys"] and not classes and spec.weights is None:
        raise InputError(f"'{spec.model}' has no trained classification head; train one with `feint train`")

    size = dict(processor.size)
    scaled = (size["height"], size["width"]) if size.get("height") else (size["shortest_edge"],) * 2
    cropped, fraction = scaled, (getattr(processor, "crop_pct", None) if scaled[0] < 384 else None) or 1.0
    if getattr(processor, "do_center_crop", False):
        cropped = (dict(processor.crop_size)["height"], dict(processor.crop_size)["width"])
        fraction = min(cropped[0] / scaled[0], 1)
    interpolation = {0: "nearest", 1: "lanczos", 2: "bilinear"}.get(int(processor.resample), "bicubic")
    preprocessing = Preprocessing(cropped, fraction, interpolation, squash=bool(size.get("height")))
    if spec.size and spec.size != cropped and hasattr(network.config, "patch_size"):
        network.register_forward_pre_hook(_any_size, with_kwargs=True)
    names = [network.config.id2label[index] for index in range(network.config.num_labels)]
    statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else None
    return Classifier(
        _with_weights(network.float(), spec),
        statistics,
        preprocessing,
        None if names[0] == "LABEL_0" else names,
    )


def _any_size(
    _: nn.Module, args: tuple[object, ...], options: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    return args, options | {"interpolate_pos_encoding": True}


def _fan(name: str, spec: ModelSpec, classes: Sequence[str] | None) -> Classifier:
    from feint.classification.models.fan import create_fan, official_keys

    if spec.weights is None and _pretrained(spec):
        raise InputError(f"'{name}' needs --weights: its authors' checkpoint, or a run of `feint train`")
    weights = official_keys(read_weights(spec.weights)) if spec.weights else {}
    count = len(weights.get("head.bias", range(1000)))
    network = create_fan(name, count)
    if weights:
        load_weights(network, weights, spec.weights)
    if classes:
        resize_head(network, len(classes))
    return Classifier(network, IMAGENET, Preprocessing((224, 224)), imagenet_classes(count))
