"""A user's own module, function or ONNX file as a classifier."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint.classification.models.classifier import Classifier
from feint.core.advice import doubtful
from feint.core.engine.devices import device_of, frozen_eval
from feint.core.engine.wrappers import FixedBatch, exported_shape, source_class
from feint.core.errors import InputError
from feint.core.notes import add_note
from feint.core.onnx.graph import load_onnx
from feint.core.onnx.images import ImageGraph
from feint.core.onnx.reference import compare_with_onnxruntime
from feint.core.randomness import seeded
from feint.core.specs import ModelSpec
from feint.core.vision.preprocessing import Preprocessing, probe_photo

PROBE_SIZE = (224, 224)
_LIBRARIES = ("timm.models.", "torchvision.models.", "transformers.models.")
_STATE_IT = (
    "state normalize='imagenet' (--normalize imagenet), a mean and std, or False if it takes [0, 1] images"
)


def from_callable(spec: ModelSpec) -> Classifier:
    network = spec.model
    if not callable(network):
        raise InputError(f"a classifier must be a torch.nn.Module, not {type(network).__name__}")
    if spec.normalize is None and (name := source_class(network)).startswith(_LIBRARIES):
        raise InputError(
            f"{name.rpartition('.')[2]} is a bare network, which usually needs normalised input; {_STATE_IT}"
        )
    shape = exported_shape(network)
    size: Any = shape[2:] if len(shape) == 4 and all(shape[2:]) else None
    model = Classifier(
        FixedBatch(network, shape[0]) if shape and shape[0] else network, None, size and Preprocessing(size)
    )
    if spec.normalize is None and (inner := _fed_raw_pixels(model, spec.size or PROBE_SIZE)):
        fact = f"The {inner} inside the model is given pixels that are not normalised."
        add_note(model, doubtful(fact, _STATE_IT))
    return model


def _stock_modules(model: nn.Module) -> list[nn.Module]:
    eager = (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule))
    return [each for each in eager if str(getattr(each.forward, "__module__", "")).startswith(_LIBRARIES)]


def _fed_raw_pixels(model: Classifier, size: tuple[int, int]) -> str | None:
    """The name of a library's network that the model, such as a Lightning module, hands its images to."""
    if not _stock_modules(model):
        return None
    found: list[str] = []

    def stop(module: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        given = next(each for each in (*args, *named.values()) if isinstance(each, Tensor))
        if given.shape[1] == 3 and given.min() > -0.05 and 0.9 < given.max() < 1.05:
            found.append(type(module).__name__)
        raise StopIteration

    device = device_of(model)
    with frozen_eval(model, device) as frozen, ExitStack() as hooks, seeded("probe"), torch.no_grad():
        for module in _stock_modules(frozen):
            hooks.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True))
        with suppress(Exception):  # the probe may not suit it; real images will show any fault
            frozen(probe_photo(*size)[None].to(device))
    return next(iter(found), None)


def from_onnx(path: Path, spec: ModelSpec) -> Classifier:
    if spec.weights is not None:
        raise InputError(f"{path} has its own weights; leave out --weights")
    network = ImageGraph(load_onnx(path), path)
    if not network.takes_bytes and spec.normalize is None:
        raise InputError(
            f"an ONNX file does not say how its input is normalised; {_STATE_IT}. "
            "For 0 to 255, as in many Keras models, give --normalize 0,0.003921569"
        )
    network.require_suited(spec)
    model = Classifier(network, spec.normalize or None, network.size and Preprocessing(network.size))
    probe = probe_photo(*(network.size or spec.size or PROBE_SIZE))[None, : network.in_channels]
    compare_with_onnxruntime(network.graph, path, network.arranged(model.network_input(probe)))
    return model
