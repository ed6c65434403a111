"""feint against each library's own pipeline, from photo to logits, on random weights.

It covers every image processor that transformers lists for classification, and one model of each
torchvision and timm family. Arguments select the rows whose name contains one of them.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import skimage.data
import timm
import torch
import torchvision
from PIL import Image
from torch import Tensor

import feint
from benchmarks.timing import show

TOLERANCE = 1e-4
RANDOM = {"pretrained": False}
NEEDED = {"ImageGPTImageProcessor": {"clusters": [[-1, -1, -1], [1, 1, 1]]}}
SMALLEST_FIRST = ("atto", "femto", "pico", "nano", "xxs", "tiny", "xs", "small", "_s", "b0", "base", "")


def processors() -> list[str]:
    from transformers.models.auto import image_processing_auto, modeling_auto

    listed = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    kinds = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    names = {listed[kind].get("torchvision") or listed[kind]["pil"] for kind in kinds if kind in listed}
    return [f"hf:{name}" for name in sorted(names)]


def torchvision_families() -> Iterator[str]:
    models, families = torchvision.models, {}
    for name in models.list_models(models):
        weights = models.get_model_weights(name).DEFAULT
        families.setdefault(type(weights).__module__, []).append((weights.meta["num_params"], name))
    return (f"torchvision:{min(members)[1]}" for members in families.values())


def timm_families() -> Iterator[str]:
    """A small member of each, going by its name."""
    for family in timm.list_modules():
        names = timm.list_models(module=family, pretrained=True, include_tags=True)
        names = [name for name in names if timm.get_pretrained_cfg(name).num_classes] or names
        if name := next((name for size in SMALLEST_FIRST for name in names if size in name), None):
            yield f"timm:{name}"


def _from_processor(name: str, folder: str) -> tuple[Any, Callable[[Image.Image], Tensor]]:
    import transformers

    if name.startswith("TimmWrapper"):
        config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
        network = transformers.TimmWrapperForImageClassification(config)
        config.pretrained_cfg = network.timm_model.pretrained_cfg
        network.save_pretrained(folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
    else:
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
        transformers.ResNetForImageClassification(config).save_pretrained(folder)
        processor = getattr(transformers, name)(**NEEDED.get(name, {}))
        processor.save_pretrained(folder)
    model = feint.load_model(f"hf:{folder}")
    return model, lambda photo: processor(photo, return_tensors="pt")["pixel_values"][0]


def _load(name: str, folder: str) -> tuple[Any, Callable[[Image.Image], Tensor]]:
    library, _, member = name.partition(":")
    if library == "hf":
        return _from_processor(member, folder)
    model: Any = feint.load_model(name, options=RANDOM)
    if library == "timm":
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    return model, torchvision.models.get_model_weights(member).DEFAULT.transforms()


def compare(name: str) -> dict[str, Any]:
    """The largest relative difference in the network's input and in its logits, or why it was refused."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            model, transform = _load(name, folder)
        except feint.InputError as error:
            return {"model": name, "verdict": f"refused: {error}".replace(f"hf:{folder}", name)}
        photo = Image.fromarray(skimage.data.astronaut()).resize((1001, 750))
        pixels, theirs = model.pixels(photo, 3)[None], transform(photo)[None]
        logits = model.network(theirs)
        pairs = (model.network_input(pixels), theirs), (model(pixels), getattr(logits, "logits", logits))
        gap = max(float((a - b).abs().max() / b.abs().max().clamp_min(1e-12)) for a, b in pairs)
    return {"model": name, "verdict": "matches" if gap < TOLERANCE else f"DIFFERS by {gap:.2g}"}


if __name__ == "__main__":
    names = [*processors(), *torchvision_families(), *timm_families()]
    rows = [compare(name) for name in names if any(part in name for part in sys.argv[1:] or [""])]
    show(rows)
    sys.exit(any(row["verdict"].startswith("DIFFERS") for row in rows))
