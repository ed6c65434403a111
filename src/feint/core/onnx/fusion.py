"""Putting back together the layers that exporters spell out as many small operators."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    """An empty name stands for an optional input that is left out."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


Pattern = str | float | tuple[Any, ...]
"""A name for any value, a constant, or an operator followed by its inputs' patterns."""

_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_STANDARD = ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "scalar")))
_STEP = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
_FUSIONS: list[tuple[Pattern, str, tuple[str, ...]]] = [
    (("Add", ("Mul", _STANDARD, "vector"), "bias"), "LayerNormalization", ("x", "vector", "bias")),
    (("Mul", ("Mul", "x", _STEP), 0.5), "Gelu", ("x",)),
    (("Mul", "x", ("Mul", _STEP, 0.5)), "Gelu", ("x",)),
    (("Mul", "x", ("Sigmoid", "x")), "Silu", ("x",)),
    (("Add", ("MatMul", "x", "matrix"), "bias"), "Linear", ("x", "matrix", "bias")),
]
_RANKS = {"scalar": 0, "vector": 1, "bias": 1, "matrix": 2}
"""These names match only stored tensors, of this many dimensions."""


def fuse(nodes: Sequence[Node], stored: Mapping[str, Tensor]) -> Iterator[Node]:
    """The nodes, with each one that ends a known pattern replaced. Those it leaves unused can be dropped."""
    makers = {node.outputs[0]: node for node in nodes}

    def match(pattern: Pattern, name: str, bound: dict[str, str]) -> dict[str, str] | None:
        value, node = stored.get(name), makers.get(name)
        if isinstance(pattern, float):
            return bound if value is not None and not value.ndim and abs(value - pattern) < 1e-6 else None
        if isinstance(pattern, str):
            fits = pattern not in _RANKS or (value is not None and value.ndim == _RANKS[pattern])
            return bound | {pattern: name} if fits and bound.get(pattern, name) == name else None
        operator, *parts = pattern
        if node is None or node.operator != operator or len(node.inputs) != len(parts):
            return None
        if operator == "ReduceMean" and {"keepdims": 1} | node.attributes != {"keepdims": 1, "axes": [-1]}:
            return None
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (operator in ("Add", "Mul"))]:
            found: dict[str, str] | None = bound
            for part, given in zip(parts, inputs, strict=True):
                found = None if found is None else match(part, given, found)
            if found is not None:
                return found
        return None

    for node in nodes:
        for pattern, operator, inputs in _FUSIONS:
            if found := match(pattern, node.outputs[0], {}):
                attributes = {"epsilon": float(stored[found["scalar"]])} if "scalar" in found else {}
                yield Node(operator, tuple(found[name] for name in inputs), node.outputs, attributes)
                break
        else:
            yield node
