"""Recording one forward pass as a graph. It sees PyTorch's core operators, so any form of module will do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from feint.certify.graph import Node, Selection, Softmax, in_order
from feint.certify.operators import Operator
from feint.core.errors import InputError

_EXPORTS = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"}
_SHAPE_ONLY |= {"new_empty"}


class Unsupported(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"bounds cannot pass through {what}. Randomised smoothing certifies any model: "
            "--certify smoothing:sigma=0.25 --norm l2"
        )


@dataclass(eq=False)
class _Call:
    """An output of an operator, with the calls that made its arguments."""

    func: Any
    args: Any
    kwargs: Any
    output: Tensor
    place: int | None = None
    used: Tensor | None = None
    """The output as later calls were given it, with its place in autograd's graph."""


def trace(model: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Node, Tensor]:
    """The node of the model's scores, before any final softmax, and the model's output.

    With gradients enabled, the graph's weights have them too.
    """
    recorder = _Recorder(inputs := inputs.clone())
    with _NoExports(recorder), recorder:
        output = model(inputs)
    if not isinstance(last := recorder.source(output), _Call):
        raise Unsupported("a model whose output does not follow from its input in PyTorch")
    return _scores(_translated(recorder.calls, last)), output


def _translated(calls: list[_Call], last: _Call) -> Node:
    needed = {last}
    for call in reversed(calls):
        if call in needed:
            needed.update(each for each in tree_leaves((call.args, call.kwargs)) if isinstance(each, _Call))
    nodes = {calls[0]: Node((), calls[0].output.shape)}
    values = {nodes[calls[0]]: calls[0].output}
    for call in (call for call in calls[1:] if call in needed):
        args, kwargs = tree_map_only(_Call, nodes.__getitem__, (call.args, call.kwargs))
        operator = Operator(call.func, args, kwargs, values)
        if (node := operator.node(call.output, call.place)) is None:
            name = operator.name.strip("_").removeprefix("native_")
            raise Unsupported(name + " of two values that depend on the input" * (len(operator.inputs) > 1))
        nodes[call], values[node] = node, call.output if call.used is None else call.used
    return nodes[last]


def _scores(output: Node) -> Node:
    inner = output
    while isinstance(inner, Selection) and inner.reshapes:
        inner = inner.inputs[0]
    if isinstance(inner, Softmax):
        output = Selection(inner.inputs, (shape := output.shape), lambda values: values.reshape(shape), False)
    if any(isinstance(node, Softmax) for node in in_order(output)):
        raise Unsupported("a softmax before the model's end")
    return output


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.calls: list[_Call] = []  # they keep their outputs alive, so no id is used twice
        self.current: dict[int, dict[int, _Call]] = {}
        """By storage and then by tensor, the call that gave it its present values."""
        self._add(_Call(None, (), {}, inputs))

    def _add(self, call: _Call) -> None:
        self.calls.append(call)
        self.current.setdefault(_storage(call.output), {})[id(call.output)] = call

    def depends_on_input(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and _storage(tensor) in self.current

    def source(self, tensor: Tensor) -> _Call | Tensor:
        if not self.depends_on_input(tensor):
            return tensor
        known = self.current[_storage(tensor)]
        twins = (call for call in known.values() if _layout(call.output) == _layout(tensor))
        if (call := known.get(id(tensor)) or next(twins, None)) is None:
            raise Unsupported("a change in place to part of a tensor, or through a view of it")
        call.used = tensor
        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name in _SHAPE_ONLY or not any(map(self.depends_on_input, given)):
            return func(*args, **kwargs)
        if func._schema.is_mutable and not (name.endswith("_") or "batch_norm" in name):
            raise Unsupported(f"{name} with an out= tensor")
        if func._schema.is_mutable and not isinstance(args[0], Tensor):
            raise Unsupported(name.strip("_"))
        sources, named = tree_map_only(Tensor, self.source, (args, kwargs))
        overwrites = name.endswith("_") and torch.Tag.inplace_view not in func.tags
        if overwrites:
            if sources[0] is args[0]:
                sources = (args[0].clone(), *sources[1:])
            self.current[_storage(args[0])] = {}
        output = func(*args, **kwargs)
        several = isinstance(output, tuple | list)
        for place, each in enumerate(output if several else [output]):
            if isinstance(each, Tensor):
                self._add(_Call(func, sources, named, each, place if several else None))
            elif each is not None:
                raise Unsupported("a Python decision or number that depends on the input")
        return output


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class _NoExports(TorchFunctionMode):
    """Values that leave PyTorch would come back looking like constants."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS and self.recorder.depends_on_input(args[0]):
            raise Unsupported("a step outside PyTorch, such as in NumPy")
        return func(*args, **(kwargs or {}))
