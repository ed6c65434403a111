"""Matching a data set's classes to a model's outputs."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from feint.core.errors import InputError, unknown
from feint.core.io.files import read_text

WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)
_IMAGENET_SETS = {
    1000: "imagenet-1k",
    11821: "imagenet-12k",
    21841: "imagenet-22k",
    21843: "imagenet-21k-goog",
}


def imagenet_classes(count: int) -> list[str] | None:
    """ImageNet's class names, synonyms joined by commas, if it has a set of this size."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo(_IMAGENET_SETS[count]).label_descriptions()) if count in _IMAGENET_SETS else None


def read_classes(path: Path) -> list[str]:
    """Class names in the order of a model's outputs: one a line, or a JSON list."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return [line.strip() for line in text.splitlines() if line.strip()]
    try:
        names = json.loads(text)
        return (
            [str(names[str(i)]) for i in range(len(names))]
            if isinstance(names, dict)
            else list(map(str, names))
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} must hold a list of class names, or a map from 0, 1, ... to names"
        ) from error


def match_classes(
    names: Sequence[str], known: Sequence[str] | None, outputs: int, *, ordered: bool
) -> list[int]:
    """The output that stands for each of a data set's class `names`.

    `known` are the model's names, if it has any. `ordered` says that the data set numbers its own classes.
    """
    if known is not None and len(known) != outputs:
        raise InputError(f"the model has {outputs} outputs but {len(known)} class names; check --classes")
    lookup = _lookup(known or ())
    if all(len(lookup[_plain(name)]) == 1 for name in names):
        return [lookup[_plain(name)][0] for name in names]
    if all(name.isdecimal() for name in names):
        return [int(name) for name in names]
    if all(WORDNET_ID.fullmatch(name) for name in names) and outputs in _IMAGENET_SETS:
        from timm.data import ImageNetInfo

        lookup = _lookup(ImageNetInfo(_IMAGENET_SETS[outputs]).label_names())
    elif len(names) == outputs and (known is None or ordered):
        return list(range(outputs))
    elif known is None:
        raise InputError(
            f"the data has {len(names)} classes and the model {outputs} outputs, so their order is unclear; "
            "list the model's class names in a file and give it as --classes"
        )
    for name in names:
        if not (matches := lookup[_plain(name)]):
            hint = str(unknown("class", name, [key for key, found in lookup.items() if found]))
            raise InputError(
                f"{hint.replace('see `feint list`', 'the model has none like it')} (see --classes)"
            )
        if len(matches) > 1:
            raise InputError(
                f"class '{name}' could be any of outputs {matches}; name it by its index or WordNet id"
            )
    return [lookup[_plain(name)][0] for name in names]


def _lookup(known: Sequence[str]) -> defaultdict[str, list[int]]:
    """The outputs that answer to each name. A whole name outranks a first synonym, and that the others."""
    lookup: defaultdict[str, list[int]] = defaultdict(list)
    for depth in (None, slice(1), slice(1, None)):
        level = defaultdict(list)
        for index, name in enumerate(known):
            synonyms = [name] if depth is None else re.split(r",|(?<=^n\d{8})\s", name)[depth]
            for synonym in {_plain(synonym) for synonym in synonyms}:
                level[synonym].append(index)
        lookup.update({key: found for key, found in level.items() if key not in lookup})
    return lookup


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
