"""Files that name a model's classes."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feint.core.errors import InputError
from feint.core.io.files import read_text

_NUMBERED = re.compile(r"\{?\s*(\d+)(?:\.0+)?(?:[\s,;:|]|[.)]\s)[\s:-]*(.*?)[,}]?")


def read_classes(path: Path) -> list[str]:
    """Class names in the order of a model's outputs: one a line, perhaps after its number, or JSON."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            names = _from_json(json.loads(text))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} must hold a list of class names, or a map between 0, 1, ... and names"
            ) from error
    else:
        lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
        names = _from_table(lines) or lines
    if not names:
        raise InputError(f"{path} names no classes; list them one a line, in the order of the outputs")
    return names


def stated_classes(given: Path | list[str] | None) -> list[str] | None:
    """`--classes`, which is a file or the names themselves."""
    return read_classes(given) if isinstance(given, Path) else given


def _from_table(lines: list[str]) -> list[str] | None:
    """The names beside a column of numbers, which may be under a title and a header."""
    for start in range(min(len(lines) - 1, 5)):
        if start and not re.search("[,;\t]", lines[start - 1]):
            continue
        rows = [line.replace('"', "") for line in lines[start:]]
        turned = [re.sub(r"(.*)[,;\t]\s*(\d+)$", r"\2,\1", row) for row in rows]
        # Numbers from 1 under a line that could be number 0 are not a table of their own.
        if (numbered := numbered_names(rows) or numbered_names(turned)) and not (
            start and re.search(r"^0\b|\b0$", lines[start - 1])
        ):
            return [name for _, name in sorted(numbered)]
    return None


def numbered_names(lines: Sequence[str]) -> list[tuple[int, str]] | None:
    """Lines such as ``0 cat`` as numbers and names, if the numbers count them from 0 or 1."""
    pairs = [(int(match[1]), match[2].strip("'")) for line in lines if (match := _NUMBERED.fullmatch(line))]
    counted = sorted(number for number, _ in pairs) in (list(range(n, n + len(lines))) for n in (0, 1))
    # In "1 star, 2 stars, 3 stars" the numbers belong to the names. ImageNet has a few namesakes.
    return pairs if counted and len({name for _, name in pairs}) > 0.9 * len(lines) else None


def _from_json(content: Any) -> list[str]:
    if isinstance(content, dict):
        content = content.get("id2label", content)
        if all(isinstance(value, int) for value in content.values()):  # as in class_to_idx
            content = {str(number): name for name, number in content.items()}
        content = [content[str(number)] for number in range(len(content))]
    if not isinstance(content, list) or any(isinstance(name, dict) for name in content):
        raise TypeError
    # Keras pairs each WordNet id with a name; the last is the one to show.
    return [", ".join(map(str, reversed(name))) if isinstance(name, list) else str(name) for name in content]
