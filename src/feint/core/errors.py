"""Errors that a user can act on."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits with 2."""


class Inconclusive(RuntimeError):
    """An attack cannot work on this model, so its failure says nothing about robustness."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that does not exist, offering the nearest ones that do."""
    names = {option.lower(): option for option in known}
    nearest = [names[match] for match in difflib.get_close_matches(name.lower(), names, n=3, cutoff=0.5)]
    if nearest:
        return InputError(f"unknown {kind} '{name}'; did you mean {' or '.join(nearest)}?")
    choices = f"choose from {', '.join(names.values())}" if 0 < len(names) <= 24 else "see `feint list`"
    return InputError(f"unknown {kind} '{name}'; {choices}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that comes with one of feint's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the '{extra}' extra ({error}); in feint's checkout, run: pip install '.[{extra}]'"
        ) from error
