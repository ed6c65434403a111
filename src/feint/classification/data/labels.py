"""Matching a data set's classes to a model's outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from feint.core.errors import InputError, unknown
from feint.core.io.class_files import numbered_names

WITH_BACKGROUND = 1001
"""TensorFlow's ImageNet models have this many outputs: a background class, and then the usual ones."""
WORDNET_ID = re.compile(r"n\d{8}", re.IGNORECASE)
_IMAGENET_SETS = {
    1000: "imagenet-1k",
    11221: "imagenet-21k-miil",
    11821: "imagenet-12k",
    21841: "imagenet-22k",
    21842: "imagenet-22k-ms",
    21843: "imagenet-21k-goog",
}


def imagenet_classes(count: int) -> list[str] | None:
    """ImageNet's class names, synonyms joined by commas, if it has a set of this size."""
    from timm.data import ImageNetInfo

    if count == WITH_BACKGROUND:
        return ["background", *ImageNetInfo().label_descriptions()]
    return list(ImageNetInfo(_IMAGENET_SETS[count]).label_descriptions()) if count in _IMAGENET_SETS else None


def wordnet_ids(count: int) -> list[str]:
    """The ids of ImageNet's set of this size, if it has one."""
    if count == WITH_BACKGROUND:
        return ["background", *wordnet_ids(count - 1)]
    if count not in _IMAGENET_SETS:
        return []
    from timm.data import ImageNetInfo

    return list(ImageNetInfo(_IMAGENET_SETS[count]).label_names())


def class_number(name: str) -> int | None:
    """The whole number that a label spells, also as a float was saved: 3.0, 3,00 or 3.000e+00."""
    if name.isdecimal():
        return int(name)
    if not re.fullmatch(r"\+?\d+([.,]\d*)?([eE][+-]\d\d)?", name):
        return None
    return int(value) if (value := float(name.replace(",", "."))).is_integer() else None


def match_classes(
    names: Sequence[str], known: Sequence[str] | None, outputs: int, *, ordered: bool
) -> list[int]:
    """The output that stands for each of a data set's class `names`.

    `known` are the model's names, if it has any. `ordered` says that the data set numbers its own classes.
    """
    if known is not None and len(known) != outputs:
        raise InputError(f"the model has {outputs} outputs but {len(known)} class names; check --classes")
    lookup = _lookup(known or ())
    for spelling in (names, [name for _, name in numbered_names(names) or ()]):
        if spelling and all(len(lookup[_plain(name)]) == 1 for name in spelling):
            return [lookup[_plain(name)][0] for name in spelling]
    if len(numbers := [n for n in map(class_number, names) if n is not None]) == len(names):
        return numbers
    if all(WORDNET_ID.fullmatch(name) for name in names) and (ids := wordnet_ids(outputs)):
        lookup = _lookup(ids)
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
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()
