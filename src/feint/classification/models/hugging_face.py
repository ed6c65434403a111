"""Classifiers from transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from feint.classification.data.labels import imagenet_classes
from feint.classification.models.classifier import Classifier
from feint.classification.models.named import Request
from feint.classification.models.pipeline import measured, measured_geometry
from feint.classification.models.zero_shot import ZeroShot, prompts_for
from feint.core.errors import InputError, import_extra
from feint.core.hugging_face import without_load_report
from feint.core.io.published import fetching
from feint.core.io.weights import with_weights

_ZERO_SHOT = ("clip", "metaclip_2", "siglip", "siglip2")


@dataclass(frozen=True)
class _Processor:
    processor: Any

    def __call__(self, image: Image.Image) -> Tensor:
        output = self.processor(image, return_tensors="pt")
        if list(output) != ["pixel_values"]:
            raise InputError(
                f"{type(self.processor).__name__} gives its network {', '.join(output)}, not just an image, "
                "which feint cannot reproduce"
            )
        return torch.as_tensor(output["pixel_values"][0])


def from_transformers(name: str, request: Request) -> Classifier:
    transformers, spec = import_extra("transformers", "hf"), request.spec
    with fetching(spec.model, or_weights=True), without_load_report(transformers):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        declared = getattr(processor, "image_mean", ()), getattr(processor, "image_std", ())
        pipeline = measured(_Processor(processor), declared, spec.model)
        bilinear = getattr(processor, "resample", None) == Image.Resampling.BILINEAR
        geometry = measured_geometry(pipeline, "bilinear" if bilinear else "bicubic")
        has_head = any("Classification" in each for each in config.architectures or ())
        if config.model_type in _ZERO_SHOT and not has_head and request.published and not request.training:
            names, prompts = prompts_for(request)
            model = pipeline.classifier(
                _zero_shot(transformers, name, prompts, request), geometry, spec.model
            )
            model.classes = names
        else:
            network = _with_head(transformers, name, config, request)
            model = pipeline.classifier(with_weights(network, spec.weights), geometry, spec.model)
            model.classes = _class_names(network.config)
    patches = hasattr(getattr(config, "vision_config", config), "patch_size")
    if spec.size and geometry and spec.size != geometry.size and patches:
        assert isinstance(model.network, nn.Module)
        model.network.register_forward_pre_hook(_any_size, with_kwargs=True)
    return model


def _zero_shot(transformers: Any, name: str, prompts: list[str], request: Request) -> ZeroShot:
    network, loading = transformers.AutoModel.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"'{request.spec.model}' has untrained layers, such as {missing[0]}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ImportError:  # SigLIP's needs sentencepiece, but the checkpoint's tokenizer.json does not
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    return ZeroShot(network.float().eval(), tokenizer, prompts)


def _with_head(transformers: Any, name: str, config: Any, request: Request) -> Any:
    classes, trained = request.classes, config.num_labels
    # Two names for one logit leave the head as it is.
    replaces = classes and (request.training or request.spec.weights or trained != 1)
    head = {"id2label": dict(enumerate(classes or ())), "ignore_mismatched_sizes": True} if replaces else {}
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True, **head
    )
    if not request.options.pretrained:
        return type(network)(network.config).float()
    if request.published:
        request.require_head(0 if loading["missing_keys"] else trained if replaces else max(trained, 2))
        kind = config.problem_type
        independent = kind == "regression" or (kind == "multi_label_classification" and trained > 1)
        if independent and not (request.options.top1 or request.training):
            raise InputError(
                f"'{request.spec.model}' was trained for {kind.replace('multi_label_', 'multi-label ')}, but "
                "feint judges one class an image; to judge its highest score, give --model-option top1=true"
            )
    return network.float()


def _class_names(config: Any) -> list[str] | None:
    names = [config.id2label[index] for index in range(config.num_labels)]
    if len(names) > 1 and names[0] != "LABEL_0":
        return names
    return imagenet_classes(len(names)) if config.model_type == "timm_wrapper" else None


def _any_size(
    _: nn.Module, args: tuple[object, ...], options: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    return args, options | {"interpolate_pos_encoding": True}
