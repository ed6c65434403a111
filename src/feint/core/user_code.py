"""Telling users' code from libraries', and fingerprinting it."""

import ast
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

MAX_DEPTH = 16
_WRAPPED = "network", "tracker"  # where feint's own wrappers hold a user's function or object
_TORCH_STATE = {"training", "_parameters", "_buffers", "_modules"}  # weights have a fingerprint of their own


@cache
def _libraries() -> list[Path]:
    roots = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return [Path(__file__).parents[1], *map(Path, roots)]


def is_users(file: str | None) -> bool:
    if not (file and file.endswith(".py")) or {"site-packages", "dist-packages"} & {*Path(file).parts}:
        return False
    return not any(map(Path(file).is_relative_to, _libraries()))


def source_files(thing: object) -> list[Path]:
    """The file that defines a user's function or class, then the user's files that it imports."""
    first = inspect.getmodule(thing)
    if first is None or first.__name__.startswith("feint.") or not getattr(first, "__file__", None):
        return []
    files = [Path(str(first.__file__))]
    packages = {files[0]: first.__package__}
    for file in files:  # the list grows as imports are found
        for spec in _imported(file, packages[file]):
            if is_users(spec.origin) and (path := Path(str(spec.origin))) not in packages:
                files.append(path)
                packages[path] = spec.parent
    return [file for file in (files[0], *sorted(files[1:])) if file.is_file()]


def _imported(file: Path, package: str | None) -> Iterator[ModuleSpec]:
    """The modules that a file's import statements name, wherever they stand. None is run to find it."""
    names: list[str] = []
    with suppress(OSError, SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
    for name in names:
        with suppress(ImportError, ValueError):
            parent = name.rpartition(".")[0]
            if (not parent or parent in sys.modules) and (spec := find_spec(name)):
                yield spec


def name_of(function: object) -> str:
    inner = getattr(function, "func", function)
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def source_digest(thing: object) -> str:
    """A fingerprint of a user's function, or of the user's classes in an object and its layers."""
    members: Any = getattr(thing, "modules", list)() if hasattr(thing, "state_dict") else []
    kinds = (
        [thing] if inspect.isroutine(thing) else [k for each in (thing, *members) for k in type(each).__mro__]
    )
    state = xxhash.xxh3_64()
    for kind in dict.fromkeys(kinds):
        with suppress(OSError, TypeError):  # built in, or typed at a prompt
            if is_users(inspect.getsourcefile(kind)):
                state.update(inspect.getsource(kind).encode())
    return state.hexdigest()


def layout_digest(model: object) -> str | None:
    """A fingerprint of a module's printed form, unless that holds an address."""
    stable = hasattr(model, "state_dict") and " at 0x" not in repr(model)
    return xxhash.xxh3_64_hexdigest(repr(model).encode()) if stable else None


def state_digest(thing: object, *, floats_only: bool = False) -> str:
    """A fingerprint of the values that an object holds, and of those that its own code refers to by name.

    Floats outside lists are nearly always settings, where other values may be counters, logs or caches.
    """
    state, seen = xxhash.xxh3_64(), {}

    def visit(value: Any, depth: int) -> None:
        if floats_only and (
            isinstance(value, int | str | bytes | Path | list | None) or hasattr(type(value), "shape")
        ):
            return
        if isinstance(value, bool | int | float | str | bytes | Path | None):
            state.update(repr(value).encode(errors="replace"))
        elif hasattr(type(value), "__array__") and hasattr(value, "shape"):
            with suppress(TypeError, RuntimeError):  # a type that NumPy lacks
                state.update((value.detach().cpu().numpy() if hasattr(value, "detach") else value).tobytes())
        elif id(value) not in seen and depth < MAX_DEPTH:
            seen[id(value)] = value
            for member in _members(value):
                visit(member, depth + 1)

    visit(thing, 0)
    return state.hexdigest()


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that its enclosing function has yet to set
            if is_users(value.__code__.co_filename):
                names = inspect.getclosurevars(value)
                return value.__code__.co_code, value.__code__.co_consts, value.__defaults__, *names[:2]
        return [value.__qualname__]
    if isinstance(value, type | ModuleType):
        return ()
    # Of a library's object only the layers count: its other attributes may be caches, or depend on a mode.
    layers = tuple(value.children()) if hasattr(value, "state_dict") and hasattr(value, "children") else ()
    own = [
        kind for kind in type(value).__mro__ if is_users(getattr(inspect.getmodule(kind), "__file__", None))
    ]
    if not own:
        wrapped = [vars(value).get(name) for name in _WRAPPED] if hasattr(value, "state_dict") else []
        return *layers, *wrapped
    held = {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in _TORCH_STATE}
    methods = tuple(each for kind in own for each in vars(kind).values() if inspect.isfunction(each))
    return layers, held, getattr(value, "__pydantic_private__", None), methods
