"""Optical flow as a task."""

import inspect
from pathlib import Path

from torch import nn

from feint.core import video
from feint.core.specs import DataSpec
from feint.core.task import Task
from feint.flow.layouts import recognise


class FlowTask(Task):
    name = "flow"
    models = dict.fromkeys(
        ["raft_small", "raft_large", "hd3", "vcn", "liteflownet", "ppac", "horn_schunck", "ptlflow:"], ""
    )

    def claims_model(self, model: object) -> bool:
        if not isinstance(model, nn.Module):
            return False
        arguments = inspect.signature(model.forward).parameters.values()
        return sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments) == 2

    def claims_data(self, spec: DataSpec) -> bool:
        if not isinstance(spec.path, Path | str) or spec.box is not None:
            return False
        path = Path(spec.path)
        return recognise(path) is not None if path.is_dir() else path.suffix.lower() in video.SUFFIXES


FlowTask.__abstractmethods__ = frozenset()
TASK = FlowTask()
