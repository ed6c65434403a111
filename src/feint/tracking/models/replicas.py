"""Copies of a user's tracker that share its weights, and can never change them."""

import copy
import io
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# Neither copied nor part of the state. Functions and classes are here because local ones have no name.
_BY_REFERENCE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    weakref.ref,
    io.IOBase,
    type(threading.Lock()),
    type(threading.RLock()),
    torch.jit.ScriptFunction,
)
_CLONED = Tensor, torch.jit.ScriptModule


@dataclass
class Replica:
    """A tracker. Modules are copied, since trackers keep templates in them, but not their parameters."""

    tracker: Any
    originals: dict[int, Tensor] | None = None
    """The values of the user's parameters, by address. None for the user's own tracker."""
    borrowed: list[nn.Parameter] = field(default_factory=list)
    """This copy's parameters that lie in the user's memory."""

    def copier(self) -> Callable[[], "Replica"] | None:
        """Makes copies for as long as this one does not advance. None if it cannot be copied."""
        for method in (self._unpickler, self._deep_copier):
            try:
                return method()
            except Exception:  # native objects, and users' own pickling, fail in any way
                continue
        return None

    @contextmanager
    def running(self) -> Iterator[Any]:
        """The tracker. A parameter that it learns meanwhile becomes its own, and the user's is put back."""
        try:
            with torch.enable_grad():
                yield self.tracker
        finally:
            originals = self.originals or {}
            self.borrowed = [weight for weight in self.borrowed if weight.data_ptr() in originals]
            learnt = [(w, w.data) for w in self.borrowed if not torch.equal(w, originals[w.data_ptr()])]
            for weight, users in learnt:
                weight.data = users.clone()
            for _, users in learnt:
                users.copy_(originals[users.data_ptr()])

    def _deep_copier(self) -> Callable[[], "Replica"]:
        kept = copy.deepcopy(self.tracker)
        return lambda: Replica(copy.deepcopy(kept), {})

    def _unpickler(self) -> Callable[[], "Replica"]:
        """Pickling is several times quicker than `deepcopy`, and copes with tensors of an autograd graph."""
        outside: dict[int, Any] = {}

        class Writer(pickle.Pickler):
            def persistent_id(self, thing: Any) -> int | None:
                if not _stays_outside(thing.__class__):
                    return None
                outside[id(thing)] = thing
                return id(thing)

        (writer := Writer(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)).dump(self.tracker)
        closures = _closures_over(outside, writer)
        writer.dump(list(closures.values()))
        weights = {key: each for key, each in outside.items() if type(each) is nn.Parameter and each.numel()}
        originals = self.originals
        if originals is None:
            originals = {weight.data_ptr(): weight.detach().clone() for weight in weights.values()}

        def replicate() -> Replica:
            made = outside | {key: _cloned(each) for key, each in cloned.items()}
            made |= {key: nn.Parameter(each.data, each.requires_grad) for key, each in shared.items()}
            made |= {key: _unbound(outside[key], held) for key, held in closures.items()}
            reader = _Reader(io.BytesIO(stream.getvalue()))
            reader.made = made
            tracker = reader.load()
            for key, held in zip(closures, reader.load(), strict=True):
                _bind(made[key], held)
            return Replica(tracker, originals, [made[key] for key in shared])

        shared = {key: weight for key, weight in weights.items() if weight.data_ptr() in originals}
        cloned = {k: each for k, each in outside.items() if isinstance(each, _CLONED) and k not in shared}
        replicate()  # some objects fail only when they are read back
        return replicate


def _captured(function: Any) -> list[Any]:
    return [*(cell.cell_contents for cell in function.__closure__ or ()), *(function.__defaults__ or ())]


def _closures_over(outside: dict[int, Any], writer: Any) -> dict[int, dict[int, Any]]:
    """The functions that captured part of the tracker, as a lambda hook does, and those parts by place.

    Left as they are, they would write into the user's tracker while its copy reads stale values.
    """
    functions = {
        key: f
        for key, f in outside.items()
        if isinstance(f, types.FunctionType) and "<locals>" in f.__qualname__
    }
    copied = writer.memo.copy() if functions else {}
    parts = {
        key: {
            at: each
            for at, each in enumerate(_captured(function))
            if id(each) in copied and not isinstance(each, str | bytes | tuple)
        }
        for key, function in functions.items()
    }
    return {key: held for key, held in parts.items() if held}


def _unbound(function: Any, held: dict[int, Any]) -> types.FunctionType:
    cells = tuple(
        types.CellType() if at in held else cell for at, cell in enumerate(function.__closure__ or ())
    )
    twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _bind(function: Any, held: dict[int, Any]) -> None:
    cells, defaults = function.__closure__ or (), list(function.__defaults__ or ())
    for at, part in held.items():
        if at < len(cells):
            cells[at].cell_contents = part
        else:
            defaults[at - len(cells)] = part
    function.__defaults__ = tuple(defaults)


class _Reader(pickle.Unpickler):
    made: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.made[key]


@cache
def _stays_outside(kind: type) -> bool:
    return issubclass(kind, (*_CLONED, *_BY_REFERENCE))


def _cloned(thing: Any) -> Any:
    if isinstance(thing, nn.Parameter | nn.Module):
        return copy.deepcopy(thing)
    return thing.detach().clone().requires_grad_(thing.requires_grad and thing.is_leaf)
