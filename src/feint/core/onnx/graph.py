"""ONNX files as torch modules, so that they have gradients and take any batch size."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from feint.core.errors import InputError, import_extra
from feint.core.onnx.fusion import Node, fuse
from feint.core.onnx.operators import DTYPES, OPERATORS, flat_softmax

Shape = tuple[int | None, ...]

# The first input of each operator that is a setting or a statistic, which training must leave alone.
_SETTINGS_FROM = {"BatchNormalization": 3, "Clip": 1, "Pad": 1, "Pow": 1, "Range": 0, "Resize": 1}
_SETTINGS_FROM |= {"Upsample": 1}
_FUNCTIONS: dict[str, Callable[..., Any]] = OPERATORS | {
    "FlatSoftmax": flat_softmax,
    "Linear": lambda x, matrix, bias: F.linear(x.to(matrix), matrix.T, bias),
    "Silu": F.silu,
}


class Graph(nn.Module):
    """Takes the file's inputs in order. Returns its one output, or a tuple of several.

    An input with one row is shared by all rows of the others.
    """

    input_types: Sequence[torch.dtype] = ()
    """As the file declares them. The module itself takes float32."""
    has_halves = False
    """Whether the file computes in half precision."""

    def __init__(
        self,
        nodes: list[Node],
        weights: dict[str, Tensor],
        constants: dict[str, Tensor],
        inputs: dict[str, Shape],
        outputs: Sequence[str],
    ) -> None:
        super().__init__()
        self.input_names, self.output_names = list(inputs), list(outputs)
        self._schedule(list(fuse(nodes, weights | constants)))
        self.input_shapes = list(inputs.values())
        """Each input's shape, the batch axis included, with None where any size will do."""
        self.literals = {name: t for name, t in constants.items() if not (t.is_floating_point() and t.ndim)}
        self.keys: dict[str, str] = {}
        for name, tensor in (weights | constants).items():
            if name not in self.literals:
                # Exporters' names may hold dots or clash with a module's own attributes.
                key = self.keys[name] = f"t{len(self.keys)}_{name.replace('.', '_')}"
                if name in weights:
                    self.register_parameter(key, nn.Parameter(tensor))
                else:
                    self.register_buffer(key, tensor)

    def forward(self, *inputs: Tensor) -> Any:
        fixed, count = self.input_shapes[0][0], max(len(tensor) for tensor in inputs)
        if fixed is None or all(len(tensor) == fixed for tensor in inputs):
            return self._run(*(t if len(t) == count else t.expand(count, *t.shape[1:]) for t in inputs))
        # The exporter wrote its batch size into the graph, so map the graph over groups of that size.
        rows = torch.arange(-(-count // fixed) * fixed).clamp_max(count - 1)
        groups = [
            t.expand(fixed, *t.shape[1:])
            if len(t) < count
            else (t if len(rows) == count else t[rows]).unflatten(0, (-1, fixed))
            for t in inputs
        ]
        axes = tuple(None if len(tensor) < count else 0 for tensor in inputs)
        return tree_map(lambda t: t.flatten(0, 1)[:count], torch.vmap(self._run, axes)(*groups))

    def _run(self, *inputs: Tensor) -> Any:
        stored = self._parameters | self._buffers
        values: dict[str, Any] = {name: stored[key] for name, key in self.keys.items()}
        values |= {"": None, **self.literals, **dict(zip(self.input_names, inputs, strict=True))}
        try:
            for node, finished in zip(self.nodes, self._finished, strict=True):
                result = _FUNCTIONS[node.operator](*[values[name] for name in node.inputs], **node.attributes)
                if isinstance(result, tuple):
                    values.update(zip(node.outputs, result, strict=False))
                else:
                    values[node.outputs[0]] = result
                for name in finished:
                    del values[name]
        except NotImplementedError as error:
            raise InputError(f"the ONNX operator {node.operator} is not supported with {error}") from error
        outputs = tuple(values[name] for name in self.output_names)
        return outputs if len(outputs) > 1 else outputs[0]

    def _schedule(self, nodes: Sequence[Node]) -> None:
        self.nodes = needed(nodes, self.output_names)
        last = {name: node for node in self.nodes for name in node.inputs}
        self._finished = [
            {name for name in node.inputs if name and last[name] is node and name not in self.output_names}
            for node in self.nodes
        ]

    def peel(self, *operators: str) -> None:
        """Take these operators, outermost first, off the end of every output that ends with them."""
        for operator in operators:
            for node in [
                n for n in self.nodes if n.operator == operator and n.outputs[0] in self.output_names
            ]:
                self.output_names[self.output_names.index(node.outputs[0])] = node.inputs[0]
        self._schedule(self.nodes)

    def reverse_channels(self) -> None:
        """Take RGB where the file takes BGR, at no cost, by turning round the first kernels."""
        readers = [node for node in self.nodes if set(node.inputs) & set(self.input_names)]
        if any(node.operator != "Conv" or node.inputs[1] not in self.keys for node in readers):
            raise InputError("this ONNX graph does not begin with a convolution, as the tracker's own does")
        for kernel in {getattr(self, self.keys[node.inputs[1]]) for node in readers}:
            kernel.data = kernel.data.flip(1)

    def streamline(self) -> None:
        for node in self.nodes:
            weight = (
                self._parameters.get(self.keys.get(node.inputs[1], "")) if node.operator == "Conv" else None
            )
            if weight is not None and weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)


def needed(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    """The nodes that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]


def load_onnx(path: Path | str) -> Graph:
    """Read an ONNX file. Weights become float32 parameters; nothing in the file is executed."""
    onnx = import_extra("onnx", "onnx")
    path = Path(path)
    if not path.is_file():
        raise InputError(f"no ONNX file at {path}")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.functions:
            model = import_extra("onnx.inliner", "onnx").inline_local_functions(model)
        return _convert(onnx, model, path).eval()
    except InputError:
        raise
    except Exception as error:  # protobuf, NumPy and onnx each have errors of their own for a damaged file
        raise InputError(f"cannot read {path} as an ONNX model: {error}") from error


def _convert(onnx: Any, model: Any, path: Path) -> Graph:
    def tensor(proto: Any) -> Tensor:
        folder = path.parent.resolve()
        for entry in proto.external_data:
            if entry.key == "location" and not (folder / entry.value).resolve().is_relative_to(folder):
                raise InputError(
                    f"{path} refers to '{entry.value}', outside its folder; put its data beside it"
                )
        array = onnx.numpy_helper.to_array(proto, str(folder))
        return torch.from_numpy(np.array(array, None if array.dtype.kind in "iub" else np.float32))

    def attribute(proto: Any) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.TensorProto):
            return tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    graph = model.graph
    if not graph.node:
        raise ValueError("it holds no graph")
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    stored = {proto.name: tensor(proto) for proto in graph.initializer}
    constants: dict[str, Tensor] = {}
    nodes = []
    for proto in graph.node:
        operator = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        attributes = {entry.name: attribute(entry) for entry in proto.attribute}
        if operator == "Constant":
            constants[proto.output[0]] = torch.as_tensor(*attributes.values())
            continue
        if operator == "Split":
            attributes["num_outputs"] = len(proto.output)
        operator = "FlatSoftmax" if operator == "Softmax" and opset < 13 else operator
        operator = "Upsample" if operator == "Resize" and opset < 11 else operator
        nodes.append(Node(operator, tuple(proto.input), tuple(proto.output), attributes))
    outputs = [value.name for value in graph.output]
    nodes = needed(nodes, outputs)
    _check(nodes, path)

    settings = {name for n in nodes for name in n.inputs[_SETTINGS_FROM.get(n.operator, len(n.inputs)) :]}
    weights = {k: t for k, t in stored.items() if t.is_floating_point() and t.ndim and k not in settings}
    constants |= {name: value for name, value in stored.items() if name not in weights}
    inputs = {
        value.name: tuple(
            axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim
        )
        for value in graph.input
        if value.name not in stored
    }
    if not inputs or not all(inputs.values()):
        raise ValueError("its inputs have no shapes")
    module = Graph(nodes, weights, constants, inputs, outputs)
    types = [value.type.tensor_type.elem_type for value in graph.input if value.name in inputs]
    module.input_types = [(DTYPES | {10: torch.float16, 11: torch.float64})[each] for each in types]
    module.has_halves = bool({10, 16} & {*types, *(proto.data_type for proto in graph.initializer)})
    return module


def _check(nodes: Sequence[Node], path: Path) -> None:
    if missing := sorted({node.operator for node in nodes} - _FUNCTIONS.keys()):
        raise InputError(
            f"{path} uses ONNX operators that feint cannot differentiate: {', '.join(missing)}; "
            "export the float model without them, or give the PyTorch model as file.py:function"
        )
    for node in nodes:
        if node.operator == "Attention" and any(node.outputs[1:]):
            raise InputError(f"{path} uses a form of Attention that is not supported: several outputs")
        try:
            inspect.signature(_FUNCTIONS[node.operator]).bind(*node.inputs, **node.attributes)
        except TypeError as error:
            raise InputError(
                f"{path} uses a form of {node.operator} that is not supported: {error}"
            ) from error
