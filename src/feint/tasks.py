"""Which task a model and a data set belong to. Tasks are imported only when they are needed."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from feint.core import plugins
from feint.core.engine.wrappers import unwrapped
from feint.core.errors import InputError, unknown
from feint.core.io.weights import load_weights, read_weights
from feint.core.parts import Registry
from feint.core.specs import DataSpec, ModelSpec
from feint.core.task import Defence, Task

NAMES = ("classification", "tracking", "flow", "detection", "segmentation")
_LIBRARIES = ("hf:", "torchvision:")
"""Their names are classifiers unless another task claims them."""


def get_task(name: str) -> Task:
    if name not in NAMES:
        raise unknown("task", name, NAMES)
    return importlib.import_module(f"feint.{name}.task").TASK


def all_tasks() -> Iterator[Task]:
    return map(get_task, NAMES)


def defences_of(task: Task) -> Registry[Defence]:
    from feint.defences import DEFENCES, FOR_CLASSIFIERS

    shifting = FOR_CLASSIFIERS if task.name == "classification" else ()  # these would move boxes and flow
    return Registry("defence", Defence, *DEFENCES, *shifting, *task.defences)


def named_task(model: object) -> Task | None:
    """The task that has a model of this name."""
    if not isinstance(model, str):
        return None
    prefix, colon, _ = model.partition(":")
    owners = (task for task in all_tasks() if (prefix + colon).lower() in task.models)
    first = next(owners, None)
    shared = (prefix + colon).lower() in _LIBRARIES
    return next((task for task in owners if task.claims_model(model)), first) if shared else first


def load(spec: ModelSpec, data: DataSpec | None = None, task: str | None = None) -> tuple[Task, nn.Module]:
    """Load a model and settle its task: the one stated, else the model's, else the data's."""
    found = named_task(spec.model)
    if found is None:
        spec = spec.model_copy(update={"model": _users_model(spec)})
        found = next((each for each in all_tasks() if each.claims_model(spec.model)), None)
    if task is not None:
        guessed = isinstance(spec.model, Path)  # from the shape of an ONNX file's output
        if found is not None and found is not get_task(task) and not guessed:
            raise InputError(f"'{spec.label}' is a {found.name} model, but the task is {task}")
        found = get_task(task)
    if found is None and data is not None:
        found = next((each for each in all_tasks() if each.claims_data(data)), None)
    found = found or get_task("classification")
    return found, found.load_model_for(spec, data)


def _users_model(spec: ModelSpec) -> Any:
    model = spec.model
    if isinstance(model, str | Path):
        if plugins.is_onnx(model):
            return Path(model)
        if not plugins.REFERENCE.fullmatch(str(model)):
            if Path(model).is_file():
                raise InputError(
                    f"{model} cannot be a MODEL, since loading it could run code. Give file.py:function, "
                    "which builds the model or returns torch.jit.load(...) or torch.export.load(...), "
                    "and a checkpoint as --weights"
                )
            error = unknown("model", str(model), [name for task in all_tasks() for name in task.models])
            hint = "" if ":" in str(model) or "did you mean" in str(error) else f"; or is it timm:{model}?"
            raise InputError(f"{error}{hint}")
        model = plugins.build(str(model), nn.Module)
    built, model = model is not spec.model, unwrapped(model)
    if spec.weights is not None:
        if not built or not isinstance(model, nn.Module):
            raise InputError(
                "weights can only be loaded into a named model, or a module that a function returns"
            )
        load_weights(model, read_weights(spec.weights), spec.weights)
    return model
