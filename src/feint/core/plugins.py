"""Users' own code, named as ``file.py:name`` or ``package.module:name``."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import xxhash

from feint.core.errors import InputError, unknown

_PREFIX = "feint_user_"
REFERENCE = re.compile(r"(?P<module>.+?\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")


def resolve(reference: str) -> Any:
    """The object that a reference names. This runs the module's code, as importing it would."""
    where, _, name = reference.rpartition(":")
    try:
        with _searching_here(reference):
            module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (ImportError, FileNotFoundError, SyntaxError) as error:
        raise InputError(f"cannot import '{where}': {error}") from error
    if not hasattr(module, name):
        raise unknown(f"name in {where}:", name, [key for key in vars(module) if not key.startswith("_")])
    return getattr(module, name)


def build(reference: str, built: type) -> Any:
    """What a reference names if that is `built` already, and otherwise what calling it returns."""
    named = resolve(reference)
    with _searching_here(reference):
        return named if isinstance(named, built) else named()


@contextmanager
def _searching_here(reference: str) -> Iterator[None]:
    """``package.module:name`` may be in the current folder. No other import may: it can hold anything."""
    here = [] if ".py:" in reference or str(Path.cwd()) in sys.path else [str(Path.cwd())]
    sys.path.extend(here)
    try:
        yield
    finally:
        for path in here:
            sys.path.remove(path)


def is_onnx(model: object) -> TypeGuard[str | Path]:
    return isinstance(model, str | Path) and str(model).lower().endswith(".onnx")


def loaded_modules() -> list[ModuleType]:
    """The users' files read so far. No other process can import them by name."""
    return [module for name, module in sys.modules.items() if name.startswith(_PREFIX)]


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    # The content is part of the name, so that an edited file is read again.
    name = f"{_PREFIX}{xxhash.xxh3_64_hexdigest(bytes(path) + path.read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # the file may import its neighbours, as a script can
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
