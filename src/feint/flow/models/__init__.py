"""Flow models by name, and a user's own."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import nn

from feint.core.errors import InputError
from feint.core.io.weights import load_weights, read_weights
from feint.core.onnx.graph import load_onnx
from feint.core.onnx.reference import compare_with_onnxruntime
from feint.core.parts import Number, Settings
from feint.core.specs import ModelSpec
from feint.core.vision.preprocessing import probe_photo
from feint.flow.models.base import FlowModel
from feint.flow.models.checkpoints import UNTRAINED, checkpoint_file
from feint.flow.models.lucas_kanade import LucasKanade
from feint.flow.models.own import Own
from feint.flow.models.ppac import Ppac, Refiner
from feint.flow.models.raft import Raft, torchvision_keys
from feint.flow.models.zoo import Zoo, from_ptlflow

MODELS = {
    "raft_small": "RAFT-small, with torchvision's or the authors' weights; options: iterations, checkpoint",
    "raft_large": "RAFT, with torchvision's or the authors' weights; options: iterations, checkpoint",
    "hd3": "HD3, as ptlflow:hd3",
    "vcn": "VCN, as ptlflow:vcn",
    "liteflownet": "LiteFlowNet, as ptlflow:liteflownet",
    "ppac": "The PPAC refiner (--weights) on ptlflow's hd3_ctxt; option: checkpoint",
    "lucas_kanade": "A Lucas-Kanade pyramid, which needs no weights; options: iterations, window, damping",
    "ptlflow:": "Any model of ptlflow (the ptlflow extra); options: checkpoint, and the model's own",
}
PROBE_SIZE = (128, 192)


class _OwnOptions(Settings):
    multiple: PositiveInt = 1


class _RaftOptions(Settings):
    iterations: PositiveInt = 12
    checkpoint: str = "default"


class _LucasKanadeOptions(Settings):
    iterations: PositiveInt = 2
    window: int = Field(9, ge=3)
    damping: Number = Field(1e-4, gt=0)


def is_flow_model(model: object) -> bool:
    """Whether it is a module that needs two inputs, or one of ptlflow's."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):  # it has no signature
        return False
    arguments = inspect.signature(model.forward).parameters.values()
    needed = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in arguments)
    return needed == 2 or _is_a(model, "ptlflow", "BaseModel")


def load(spec: ModelSpec) -> FlowModel:
    if isinstance(spec.model, FlowModel):
        if spec.options or spec.size or spec.normalize:
            raise InputError("this flow model is loaded already; give its options to `load_model`")
        return spec.model
    model = _named(spec.model.lower(), spec) if isinstance(spec.model, str) else _wrapped(spec)
    if spec.normalize and not isinstance(model, Own):
        raise InputError(f"'{spec.label}' normalises its frames itself; leave --normalize out")
    model.size = spec.size or model.size
    return model


def _is_a(model: object, module: str, name: str) -> bool:
    """`isinstance` without an import: an instance's module is loaded already."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _options(kind: Any, spec: ModelSpec) -> Any:
    return kind.parse(spec.options, where=f"model '{spec.label}'")


def _wrapped(spec: ModelSpec) -> FlowModel:
    network, size = spec.model, None
    if type(network).__module__ == "torchvision.models.optical_flow.raft":  # a subclass is the user's own
        return Raft(network, _options(_RaftOptions, spec).iterations)
    if _is_a(network, "ptlflow", "BaseModel"):
        _options(Settings, spec)
        return Zoo(network)
    if isinstance(network, Path):
        network = load_onnx(network)
        if [each.is_floating_point for each in network.input_types] != [True, True]:
            raise InputError(f"{spec.model} must take two float frames, each (batch, 3, height, width)")
        size = sides if all(sides := network.input_shapes[0][2:]) else None
        frame = probe_photo(*(size or PROBE_SIZE))[None]  # type: ignore[arg-type]
        compare_with_onnxruntime(network, spec.model, frame, frame.roll(2, dims=3))
        if spec.weights is not None:
            load_weights(network, read_weights(spec.weights), spec.weights)
    if not isinstance(network, nn.Module):
        raise InputError(
            f"a flow model is a torch.nn.Module that takes two frames, not a {type(network).__name__}"
        )
    model = Own(network, spec.normalize, _options(_OwnOptions, spec).multiple)
    model.size = size  # type: ignore[assignment]
    return model


def _named(name: str, spec: ModelSpec) -> FlowModel:
    if name in ("raft_small", "raft_large"):
        return _raft(name, spec)
    if name == "ppac":
        return _ppac(spec)
    if name == "lucas_kanade":
        if spec.weights is not None:
            raise InputError("lucas_kanade has no weights; leave --weights out")
        return Own(LucasKanade(**dict(_options(_LucasKanadeOptions, spec))), None, 1)
    return Zoo(from_ptlflow(name.removeprefix("ptlflow:"), spec.weights, spec.options))


def _raft(name: str, spec: ModelSpec) -> Raft:
    from torchvision.models import get_model, get_model_weights

    options, network = _options(_RaftOptions, spec), get_model(name)
    published = {key: each.url for key, each in get_model_weights(name).__members__.items()}
    if path := spec.weights or checkpoint_file(options.checkpoint, published):
        load_weights(network, torchvision_keys(read_weights(path)), path)
    return Raft(network, options.iterations)


def _ppac(spec: ModelSpec) -> Ppac:
    if spec.weights is None:
        raise InputError("ppac needs --weights: the authors' flow_refinement_kitti.pth or another refiner")
    weights = read_weights(spec.weights)
    whole = any(key.startswith("hd3.") for key in weights)  # as training saves it
    options = spec.options | ({"checkpoint": UNTRAINED} if whole else {})
    model = Ppac(from_ptlflow("hd3_ctxt", None, options), Refiner())
    load_weights(
        model.network if whole else nn.ModuleDict({"refinement_net": model.network.refinement_net}),
        weights,
        spec.weights,
    )
    return model
