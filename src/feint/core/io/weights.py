"""Reading checkpoints without running anything in them."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.notes import add_note

EXPORT_KEY = "feint"
TRAINED_WEIGHTS = "model.safetensors"
"""The weights' name inside the folder of a training run."""

# timm's loader prefers the moving average under either name, and so does torchvision's training script.
_ENTRIES = ("state_dict_ema", "model_ema", "state_dict", "model", "net", "model_state_dict")
_WRAPPED = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # by DataParallel, DDP and torch.compile
_COUNTERS = ("num_batches_tracked", "n_averaged")
_LOSSES = re.compile(r"\w*(loss|criterion)", re.IGNORECASE)  # Lightning saves their class weights too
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


class Weights(dict[str, Tensor]):
    """A state dict, and where in its checkpoint it was."""

    selector = ""
    """The `--weights` value that selects it, up to the point where a key prefix may follow."""
    note: str | None = None

    def but(self, tensors: Mapping[str, Tensor]) -> "Weights":
        changed = Weights(tensors)
        vars(changed).update(vars(self))
        return changed


def export_metadata(path: Path) -> dict[str, Any] | None:
    """What `feint export` wrote beside the tensors, if it made this file. The tensors are not read."""
    with suppress(Exception):  # `read_weights` says what is wrong with a file
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                return dict(json.loads(file.metadata()[EXPORT_KEY]))
        state = torch.load(path, "meta", weights_only=True, mmap=True)
        return dict(json.loads(state._metadata[EXPORT_KEY]))
    return None


def read_weights(path: Path | str) -> Weights:
    """The tensors of a safetensors file, a `torch.save` file or a training run, without ``module.``.

    ``FILE:KEY`` takes those under a dotted key, such as ``last.ckpt:state_dict.student``.
    """
    path, key = Path(path), ""
    if not path.exists() and ":" in path.name:
        name, _, key = path.name.rpartition(":")
        path = path.parent / name
    if path.is_dir():
        path = path / TRAINED_WEIGHTS
    if not path.is_file():
        raise InputError(f"no weights at {path}")
    try:
        content = (
            safetensors.torch.load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle(path)
        )
        entries = _state_dicts(content)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"cannot read weights from {path}: {error}") from error
    if not entries:
        raise InputError(
            f"{path} holds no state dict, and pickled code is never run; save `model.state_dict()`"
        )
    taken = f"{key}." if key else _usual_entry(entries, path)
    flat = {entry + name: tensor for entry, tensors in entries.items() for name, tensor in tensors.items()}
    tensors = entries.get(taken) or _under(taken, flat)
    if not tensors:
        raise InputError(f"{path} has no tensors under '{key}'; its keys begin like {next(iter(flat))}")
    weights = Weights({name.removeprefix("module."): tensor for name, tensor in tensors.items()})
    wrapped = all(name.startswith("module.") for name in tensors)
    weights.selector = f"{path}:{taken}{'module.' * wrapped}"
    others = [entry for entry in entries if entry and not taken.startswith(entry)]
    if key or others:
        rest = f" It also holds {_listed(others)}." if others else ""
        fact = f"The weights are {_listed([taken]) if taken else 'the top level'} of {path.name}.{rest}"
        weights.note = assumed(fact, "choose with --weights FILE:KEY")
    if not key and _has_shadow(content):
        fact = f"{path.name} also holds a moving average as a list without names, which was not used."
        shadow = assumed(fact, "copy that into the model and save its state dict")
        weights.note = f"{weights.note or ''} {shadow}".strip()
    return weights


def _has_shadow(content: Any) -> bool:
    """torch-ema and diffusers save the average as `shadow_params`."""
    return isinstance(content, Mapping) and (
        "shadow_params" in content or any(map(_has_shadow, content.values()))
    )


def _state_dicts(content: Any, prefix: str = "") -> dict[str, dict[str, Tensor]]:
    """Each table of tensors in a checkpoint, by its dotted key. An optimiser's state is none."""
    if not isinstance(content, Mapping) or "param_groups" in content:
        return {}
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    found = {prefix: tensors} if any(tensor.ndim for tensor in tensors.values()) else {}
    for key, value in content.items():
        found |= _state_dicts(value, f"{prefix}{key}.")
    return found or ({prefix: tensors} if tensors and not prefix else {})


def _usual_entry(entries: Mapping[str, object], path: Path) -> str:
    prefix = ""
    while name := next((n for n in _ENTRIES if any(e.startswith(f"{prefix}{n}.") for e in entries)), None):
        prefix += f"{name}."
    inside = [entry for entry in entries if entry.startswith(prefix)]
    if prefix not in inside and len(inside) > 1:
        raise InputError(
            f"{path} holds several sets of weights, {_listed(inside)}; choose one, as in "
            f"--weights {path}:{inside[0][:-1]}"
        )
    return prefix if prefix in inside else inside[0]


def _listed(prefixes: Iterable[str]) -> str:
    return " and ".join(f"'{prefix[:-1]}'" for prefix in prefixes)


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _unpickle(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                # torch.load would hand it to the TorchScript loader, which runs its code.
                raise ValueError("it is a TorchScript program; save `model.state_dict()` instead")
    return torch.load(path, map_location="cpu", pickle_module=_TENSOR_PICKLE, weights_only=False)


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load strictly, whatever prefix the keys share; a mismatch names the first tensors at fault."""
    state = network.state_dict()  # it carries the layers' versions, without which MNASNet loads nothing
    expected = {k: v for k, v in state.items() if isinstance(v, Tensor) and not k.endswith(_COUNTERS)}
    given = {k: v for k, v in weights.items() if k in state or not k.endswith(_COUNTERS)}
    if not expected.keys() <= given.keys():
        given = _renamed(given, expected, getattr(weights, "selector", f"{source}:"))
    problems = {
        "missing": [key for key in expected if key not in given],
        "unexpected": [key for key in given if key not in state and not _LOSSES.match(key)],
        "of another shape": [
            key for key in given if key in expected and given[key].shape != expected[key].shape
        ],
    }
    if found := [f"{len(keys)} {kind} (such as {keys[0]})" for kind, keys in problems.items() if keys]:
        raise InputError(f"the weights in {source} do not fit this architecture: {', '.join(found)}")
    state.update(given)
    network.load_state_dict(state, strict=False)
    if note := getattr(weights, "note", None):
        add_note(network, note)


def with_weights(network: nn.Module, path: Path | None) -> nn.Module:
    if path is not None:
        load_weights(network, read_weights(path), path)
    return network


def _renamed(given: dict[str, Tensor], expected: Iterable[str], selector: str) -> dict[str, Tensor]:
    """`given` under the network's own keys, if one prefix of its keys leads to all of those."""
    plain = {key: _WRAPPED.sub("", key) for key in expected}
    shared = os.path.commonprefix(list(plain.values())).rfind(".") + 1  # noqa: RUF071
    wanted = {name[shared:]: key for key, name in plain.items()}
    prefixes = {key[: dot.end()] for key in given for dot in re.finditer(r"^|\.", key)}
    first, fitting = next(iter(wanted)), {}
    ends = {_WRAPPED.sub("", key).removesuffix(first) for key in given}
    for prefix in sorted(each for each in prefixes if _WRAPPED.sub("", each) in ends):
        under = {_WRAPPED.sub("", key): tensor for key, tensor in _under(prefix, given).items()}
        if wanted.keys() <= under.keys() and not prefix.endswith(("module.", "_orig_mod.")):
            fitting[prefix] = under
    if not fitting or len(wanted) < len(plain):
        return given
    prefix, under = next(iter(fitting.items()))
    outside = [key for key in given if not key.startswith(prefix) and not _LOSSES.match(key)]
    if outside or len(fitting) > 1:
        beside = f", beside other tensors such as {outside[0]}" if len(fitting) == 1 else ""
        raise InputError(
            f"the checkpoint holds this architecture under {_listed(fitting)}{beside}; give the model that "
            f"it was saved from, or take that part alone with --weights {selector}{prefix[:-1]}"
        )
    return {wanted.get(key, key): tensor for key, tensor in under.items()}


def weights_digest(model: nn.Module) -> str:
    state = xxhash.xxh3_64()
    for tensor in (*model.parameters(), *model.buffers()):
        state.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
