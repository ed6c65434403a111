"""A model as a file for use without feint, with its normalisation inside."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from feint import tasks
from feint.core.engine.admission import agree
from feint.core.engine.devices import frozen_eval
from feint.core.errors import InputError, import_extra
from feint.core.io.files import replacing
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
        if suffix == ".safetensors":
            return save_file({key: each.clone().contiguous() for key, each in _state(model).items()}, path)
        if suffix in (".pt", ".pth"):
            return torch.save(_state(model), path)
        if task.name not in _INPUTS:
            raise InputError(f"a {task.name} model has steps outside its network; export it as .safetensors")
        shape, preprocessing = manifest and manifest.input_shape, getattr(model, "preprocessing", None)
        if not (sides := spec.size or (shape and shape[1:]) or (preprocessing and preprocessing.size)):
            raise InputError("the size of the model's input is not known; give --size")
        channels = shape[0] if shape else getattr(model, "channels", None) or 3
        return _write_graph(model, _INPUTS[task.name], (channels, *sides), path)


def _state(model: nn.Module) -> dict[str, Tensor]:
    """The plain architecture under ``network.``, beside the ``mean`` and ``std`` that its input needs."""
    network = getattr(model, "network", model)
    if not isinstance(network, nn.Module):
        raise InputError("this model is not a module, so it has no weights to export")
    held = getattr(model, "mean", None), getattr(model, "std", None)
    statistics = getattr(model, "statistics", None) or (held if held[0] is not None else (0.0, 1.0))
    mean, std = (torch.as_tensor(each).view(1, -1, 1, 1) for each in statistics)
    if getattr(model, "bgr", False):
        raise InputError(
            "this model also reverses its colours, which a state dict cannot say; export it as .onnx"
        )
    return {"mean": mean, "std": std} | {f"network.{key}": each for key, each in network.state_dict().items()}


def _write_graph(model: nn.Module, names: Sequence[str], shape: Sequence[int], path: Path) -> None:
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
                converted.save(path, external_data=False)
                feeds = {name: each.numpy() for name, each in zip(names, probes, strict=True)}
                given = torch.from_numpy(
                    runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)[0]
                )
            else:
                torch.export.save(program, path)
                given = program.module()(*probes)
    except Exception as error:  # the exporters' errors share no base class
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"torch cannot export this model ({reason}); export it as .safetensors") from None
    if not agree(expected, given):
        raise InputError("the exported model answers differently; export it as .safetensors")
