"""The models of ptlflow."""

import inspect
import io
import logging
import pickle
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from feint.core.attacks.bpda import Undetached
from feint.core.errors import InputError, import_extra, unknown
from feint.core.io.weights import load_weights, read_weights
from feint.flow.models.base import Approximation, FlowModel
from feint.flow.models.checkpoints import checkpoint_file


def import_ptlflow() -> ModuleType:
    """The package, without its notices about optional kernels and without its logging set-up."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        ptlflow = import_extra("ptlflow", "ptlflow")
    root.setLevel(level)
    root.handlers[:] = handlers
    return ptlflow


def from_ptlflow(name: str, weights: Path | None, options: Mapping[str, Any]) -> nn.Module:
    ptlflow = import_ptlflow()
    if name not in ptlflow.get_model_names():
        raise unknown("ptlflow model", name, ptlflow.get_model_names())
    kind, options = ptlflow.get_model_reference(name), dict(options)
    published = getattr(kind, "pretrained_checkpoints", {})
    checkpoint = str(
        options.pop("checkpoint", "kitti" if "kitti" in published else next(iter(published), ""))
    )
    if "iters" in (declared := inspect.signature(kind).parameters) and name in ("raft", "raft_small"):
        options.setdefault("iters", options.pop("iterations", 12))
    for key, value in options.items():
        if key not in declared:
            raise unknown(f"option of {name}:", key, ["checkpoint", *declared.keys() - {"kwargs"}])
        try:  # the command line gives text
            options[key] = TypeAdapter(declared[key].annotation).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}: {key}: {error.errors()[0]['msg']}") from error
    if name.startswith("vcn") and "maxdisp" in options:  # ptlflow's reaches only the training loss
        options.setdefault("md", [options["maxdisp"] // 64, 4, 4, 4, 4])
    network = kind(**options)
    if path := weights or checkpoint_file(checkpoint, published):
        load_weights(network, read_weights(path), path)
        if path.suffix == ".ckpt":  # ptlflow's own also hold settings, such as the size trained at
            try:
                ptlflow.restore_model(network, str(path))
            except (pickle.UnpicklingError, KeyError) as error:
                raise InputError(
                    f"{path} is no ptlflow checkpoint; save its tensors as a .pth file"
                ) from error
    return network


class Zoo(FlowModel):
    min_side = 128  # on less, HD3's backward pass can crash the interpreter
    sample_size = (128, None)  # coordinates held in bfloat16 only go wrong across a wide frame

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        if type(network).__name__.lower().startswith("vcn"):
            self.min_side = 193

    def estimate(self, first: Tensor, second: Tensor) -> Tensor:
        # One pair at a time: in a batch, VCN and LiteFlowNet silently mix up the frames.
        return torch.cat([self._one(*pair) for pair in zip(first.split(1), second.split(1), strict=True)])

    def approximate(self, first: Tensor, second: Tensor, how: Approximation) -> Tensor:
        # These two detach the flow between their levels, which hides part of the gradient.
        detaches = type(self.network).__name__.lower().startswith(("vcn", "liteflownet"))
        with Undetached() if how.through and detaches else nullcontext():
            return self.estimate(first, second)

    def _one(self, first: Tensor, second: Tensor) -> Tensor:
        return self.network(self.inputs(first, second))["flows"][:, 0]

    @staticmethod
    def inputs(first: Tensor, second: Tensor) -> dict[str, Tensor]:
        return {"images": torch.stack([first, second], dim=1).flip(2)}  # BGR
