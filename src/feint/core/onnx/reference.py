"""Checking a graph against onnxruntime."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from feint.core.advice import doubtful
from feint.core.errors import InputError, import_extra
from feint.core.notes import add_note
from feint.core.onnx.graph import Graph

TOLERANCE, HALF_TOLERANCE = 2e-3, 5e-2  # of the largest output


def compare_with_onnxruntime(graph: Graph, path: Path, *probes: Tensor) -> None:
    """Refuse a graph that feint runs differently. Each probe is one row of an input."""
    runtime = import_extra("onnxruntime", "onnx")
    inputs = [probe.expand(graph.input_shapes[0][0] or 1, *probe.shape[1:]) for probe in probes]
    settings = runtime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    typed = [values.to(dtype) for values, dtype in zip(inputs, graph.input_types, strict=True)]
    try:
        session = runtime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        expected = session.run(None, {k: v.numpy() for k, v in zip(graph.input_names, typed, strict=True)})
    except Exception as error:  # its errors share no base class
        reason = " ".join(str(error).split())[:200]
        fact = f"{path.name} was not compared with onnxruntime, which failed on a probe: {reason}"
        add_note(graph, doubtful(fact, "first check the clean figure against your own runtime's"))
        return
    try:
        with torch.no_grad():
            outputs = tree_leaves(graph(*(values.float() for values in typed)))
    except (RuntimeError, IndexError, TypeError) as error:
        raise _differs(path, f"it fails with: {error}") from error
    for name, ours, values in zip(graph.output_names, outputs, expected, strict=True):
        theirs = torch.tensor(values).float()
        if ours.shape != theirs.shape:
            raise _differs(path, f"'{name}' is shaped {tuple(ours.shape)}, not {tuple(theirs.shape)}")
        slack = (HALF_TOLERANCE if graph.has_halves else TOLERANCE) * float(
            theirs.nan_to_num(0, 0, 0).abs().max()
        )
        close = torch.isclose(ours.float(), theirs, 0, slack + 1e-6, equal_nan=True)
        if ours.ndim > 2 and any(node.operator == "TopK" for node in graph.nodes):
            close = (
                close.flatten(0, -2).all(dim=0).any()
            )  # rounding reorders rows that nearly tie, but not scores
        if ours.is_floating_point() and not close.all():
            raise _differs(path, f"'{name}' is off by {float((ours - theirs).abs().max()):.3g}")


def _differs(path: Path, how: str) -> InputError:
    return InputError(
        f"feint does not run {path} as onnxruntime does ({how}); give the PyTorch model as file.py:function"
    )
