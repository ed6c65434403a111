"""Telling users' code from libraries', and fingerprinting it."""

import ast
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash


@cache
def _libraries() -> list[Path]:
    roots = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return [Path(__file__).parents[1], *map(Path, roots)]


def is_users(file: str | None) -> bool:
    return bool(file and file.endswith(".py") and not any(map(Path(file).is_relative_to, _libraries())))


def source_files(thing: object) -> list[Path]:
    """The file that defines a user's function or class, then the user's files that it imports."""
    first = inspect.getmodule(thing)
    if first is None or first.__name__.startswith("feint.") or not getattr(first, "__file__", None):
        return []
    found, waiting = {first.__name__: first}, [first]
    while waiting:
        for module in _imported(waiting.pop()):
            if module.__name__ not in found and is_users(vars(module).get("__file__")):
                waiting.append(found.setdefault(module.__name__, module))
    files = [Path(str(module.__file__)) for module in found.values()]
    return [file for file in (files[0], *sorted(files[1:])) if file.is_file()]


def _imported(module: ModuleType) -> Iterator[ModuleType]:
    """The modules that its import statements name, wherever they stand, so far as they are loaded."""
    with suppress(OSError, SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(Path(str(module.__file__)).read_bytes())):
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), module.__package__)
                names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            yield from filter(None, map(sys.modules.get, names))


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
