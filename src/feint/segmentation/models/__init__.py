"""From a MODEL string, a file or a user's module to a `Segmenter`."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, PositiveInt

from feint.core.engine.wrappers import source_class
from feint.core.errors import InputError
from feint.core.io.weights import read_weights
from feint.core.parts import Settings
from feint.core.specs import ModelSpec
from feint.dense import libraries
from feint.dense.model import STATE_NORMALISATION, Size
from feint.segmentation.models.base import Score, Segmenter

MODELS = {
    "hf:": "a transformers segmenter, such as SegFormer, UPerNet or Mask2Former",
    "torchvision:": "FCN, DeepLabV3 or LR-ASPP, such as torchvision:deeplabv3_resnet50",
}
_KINDS = {
    "ForSemanticSegmentation": "AutoModelForSemanticSegmentation",
    "ForUniversalSegmentation": "AutoModelForUniversalSegmentation",
}


class Options(Settings):
    pretrained: bool = True
    """False starts from random weights."""
    multiple: PositiveInt | None = None
    """Pad the input's sides to a multiple of this."""
    output: Annotated[str, BeforeValidator(str)] | None = None
    """The name or position of the scores, among several outputs."""
    score: Score | None = None


@dataclass
class _ShortSide:
    side: int

    def __call__(self, size: Size) -> Size:
        return self.side * size[0] // min(size), self.side * size[1] // min(size)


def is_segmenter(model: object) -> bool:
    if isinstance(model, str):
        return libraries.names_one(model, _KINDS, "segmentation")
    kind = source_class(model)
    stock = kind.startswith("torchvision.models.segmentation") or kind.endswith(tuple(_KINDS))
    return stock or isinstance(model, Segmenter) or libraries.onnx_signature(model)[0] == 4


def load_segmenter(spec: ModelSpec) -> Segmenter:
    options = Options.parse(spec.options, "--model-option")
    model = copy.copy(spec.model) if isinstance(spec.model, Segmenter) else Segmenter()
    kind = str(spec.model).lower() if isinstance(spec.model, str) else source_class(spec.model)
    if kind.startswith(("hf:", "transformers.")):
        libraries.from_transformers(model, spec, _KINDS, options.pretrained)
    elif isinstance(spec.model, str):
        _from_torchvision(model, spec, options)
    elif isinstance(spec.model, Path):
        libraries.from_onnx(model, spec, known_input=False)
        if isinstance(names := libraries.onnx_signature(spec.model)[1].get("names"), dict | list):
            model.classes = [str(names[index]) for index in range(len(names))]
    elif not isinstance(spec.model, Segmenter):
        if not callable(spec.model):
            raise InputError(f"a segmenter must be a torch.nn.Module, not {type(spec.model).__name__}")
        if spec.normalize is None and kind.startswith(("torchvision.", "segmentation_models_pytorch.")):
            raise InputError(
                f"{kind.rpartition('.')[2]} usually needs normalised input; {STATE_NORMALISATION}"
            )
        model.network = spec.model
    model.configure(spec)
    for name in options.model_fields_set - {"pretrained"}:
        setattr(model, name, getattr(options, name))
    return model


def _from_torchvision(model: Segmenter, spec: ModelSpec, options: Options) -> None:
    auxiliary = spec.weights and any("aux_classifier." in key for key in read_weights(spec.weights))
    model.network, weights = libraries.from_torchvision(
        spec, options.pretrained, **({"aux_loss": True} if auxiliary else {})
    )
    preset = weights.transforms()
    model.classes, model.statistics = weights.meta["categories"], (preset.mean, preset.std)
    model.input_size = _ShortSide(preset.resize_size[0])
