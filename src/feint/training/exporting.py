"""A model as a file for use without feint, with its normalisation inside."""

import json
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from feint import tasks
from feint.core.engine.admission import agree
from feint.core.engine.devices import frozen_eval
from feint.core.errors import InputError, import_extra
from feint.core.io.files import replacing
from feint.core.io.weights import EXPORT_KEY
from feint.core.randomness import Dice, seeded
from feint.core.specs import ModelSpec
from feint.training.manifest import read_manifest
from feint.training.trained import trained_spec, training_folder

SUFFIXES = (".onnx", ".pt2", ".safetensors", ".pt", ".pth")
_INPUTS = {"classification": ["images"], "segmentation": ["images"], "flow": ["first", "second"]}


def export_model(spec: ModelSpec, out: Path, task_name: str | None) -> None:
    suffix, folder = out.suffix.lower(), training_folder(spec)
    if suffix not in SUFFIXES:
        raise InputError(f"cannot write {out}; give --out a name that ends in {', '.join(SUFFIXES)}")
    if out.exists():
        raise InputError(f"{out} exists; remove it, or give --out another name")
    manifest = read_manifest(folder) if folder else None
    with seeded("loading"):
        task, loaded = tasks.load(trained_spec(spec), task=task_name or (manifest.task if manifest else None))
    with frozen_eval(loaded, torch.device("cpu")) as model, replacing(out) as path:
        classes = getattr(model, "classes", None)
        about: dict[str, Any] = {"classes": list(classes) if classes else None}
        if suffix not in (".onnx", ".pt2"):
            return _write_state(model, about, path)
        if task.name not in _INPUTS:
            raise InputError(f"a {task.name} model has steps outside its network; export it as .safetensors")
        shape, preprocessing = manifest and manifest.input_shape, getattr(model, "preprocessing", None)
        if not (sides := spec.size or (shape and shape[1:]) or (preprocessing and preprocessing.size)):
            raise InputError("the size of the model's input is not known; give --size")
        channels = shape[0] if shape else getattr(model, "channels", None) or 3
        return _write_graph(model, _INPUTS[task.name], (channels, *sides), json.dumps(about), path)


def _write_state(model: nn.Module, about: dict[str, Any], path: Path) -> None:
    """The plain architecture under ``network.``, beside the ``mean`` and ``std`` that its input needs."""
    network = getattr(model, "network", model)
    if not isinstance(network, nn.Module):
        raise InputError("this model is not a module, so it has no weights to export")
    held = getattr(model, "mean", None), getattr(model, "std", None)
    statistics = getattr(model, "statistics", None) or (held if held[0] is not None else None)
    mean, std = (torch.as_tensor(each).view(1, -1, 1, 1) for each in statistics or (0.0, 1.0))
    if getattr(model, "bgr", False):
        raise InputError(
            "this model also reverses its colours, which a state dict cannot say; export it as .onnx"
        )
    state = OrderedDict(mean=mean, std=std) | network.state_dict(prefix="network.")
    text = json.dumps(about | {"normalize": statistics and [mean.flatten().tolist(), std.flatten().tolist()]})
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(
            save({key: each.clone().contiguous() for key, each in state.items()}, {EXPORT_KEY: text})
        )
    else:
        vars(state)["_metadata"] = {EXPORT_KEY: text}
        torch.save(state, path)


def _write_graph(
    model: nn.Module, names: Sequence[str], shape: Sequence[int], about: str, path: Path
) -> None:
    """For any batch size. The file is then run on other inputs, and must agree with the model."""
    traced, probes = (
        [Dice.of(0, range(count)).child(name).uniform(*shape) for name in names] for count in (2, 3)
    )
    with torch.no_grad():
        expected = model(*(each.clone() for each in probes))
    batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in names)
    runtime = (
        path.suffix.lower() == ".onnx"
        and import_extra("onnxscript", "onnx")
        and import_extra("onnxruntime", "onnx")
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(model, tuple(traced), dynamic_shapes=batch)
            if runtime:
                converted = torch.onnx.export(
                    program, input_names=names, output_names=["output"], verbose=False
                )
                assert converted is not None
                converted.model.metadata_props[EXPORT_KEY] = about
                converted.save(path, external_data=False)
                feeds = {name: each.numpy() for name, each in zip(names, probes, strict=True)}
                given = torch.from_numpy(
                    runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)[0]
                )
            else:
                torch.export.save(program, path, extra_files={EXPORT_KEY: about})
                given = program.module()(*probes)
    except Exception as error:  # the exporters' errors share no base class
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"torch cannot export this model ({reason}); export it as .safetensors") from None
    if not agree(expected, given):
        raise InputError("the exported model answers differently; export it as .safetensors")
