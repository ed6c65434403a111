"""Reading checkpoints without running anything in them."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from feint.core.errors import InputError

TRAINED_WEIGHTS = "model.safetensors"
"""The weights' name inside the folder of a training run."""

_WRAPPERS = ("state_dict", "model", "net", "model_state_dict")
_TENSOR_PARTS = {
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class _Inert(dict[Any, Any]):
    """Stands in for whatever else a trainer pickled; it takes any arguments and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_Inert":
        return self

    append = extend = __setstate__


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if (module, name) in _TENSOR_PARTS else _Inert


# `weights_only=True` refuses the published checkpoints that hold their trainer's settings.
_TENSOR_PICKLE = SimpleNamespace(
    __name__="tensors_only", Unpickler=_TensorsOnly, load=lambda file, **kw: _TensorsOnly(file, **kw).load()
)


def read_weights(path: Path | str) -> dict[str, Tensor]:
    """The tensors of a safetensors file, a `torch.save` file or a training run, without ``module.``."""
    path = Path(path)
    if path.is_dir():
        path = path / TRAINED_WEIGHTS
    if not path.is_file():
        raise InputError(f"no weights at {path}")
    try:
        content = (
            safetensors.torch.load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle(path)
        )
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"cannot read weights from {path}: {error}") from error
    while isinstance(content, Mapping) and (key := _wrapper(content)):
        content = content[key]
    tensors = content.items() if isinstance(content, Mapping) else ()
    weights = {str(k).removeprefix("module."): v for k, v in tensors if isinstance(v, Tensor)}
    if not weights:
        raise InputError(
            f"{path} holds no state dict, and pickled code is never run; save `model.state_dict()`"
        )
    return weights


def _wrapper(content: Mapping[Any, Any]) -> str | None:
    return next((key for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)


def _unpickle(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                # torch.load would hand it to the TorchScript loader, which runs its code.
                raise ValueError("it is a TorchScript program; save `model.state_dict()` instead")
    return torch.load(path, map_location="cpu", pickle_module=_TENSOR_PICKLE, weights_only=False)


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load strictly; a mismatch is an error that names the first tensors at fault."""
    expected = {k: v for k, v in network.state_dict().items() if not k.endswith("num_batches_tracked")}
    given = {k: v for k, v in weights.items() if not k.endswith("num_batches_tracked")}
    problems = {
        "missing": [key for key in expected if key not in given],
        "unexpected": [key for key in given if key not in expected],
        "of another shape": [
            key for key in given if key in expected and given[key].shape != expected[key].shape
        ],
    }
    if found := [f"{len(keys)} {kind} (such as {keys[0]})" for kind, keys in problems.items() if keys]:
        raise InputError(f"the weights in {source} do not fit this architecture: {', '.join(found)}")
    network.load_state_dict(weights, strict=False)


def weights_digest(model: nn.Module) -> str:
    state = xxhash.xxh3_64()
    for tensor in (*model.parameters(), *model.buffers()):
        state.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
