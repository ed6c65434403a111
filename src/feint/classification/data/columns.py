"""Which column of a list, or entry of an example, holds the label."""

import re
from collections.abc import Iterable

from feint.core.advice import assumed
from feint.core.errors import InputError, unknown

_LABELS = ("label", "labels", "truelabel")
# The titles in a group are spellings of one thing. Titles of two groups may well mean two things.
_OTHERS = (
    ("class", "classname", "classid", "cls", "wnid", "synset", "predictionstring"),
    ("target", "targets"),
    ("category",),
    ("groundtruth", "truth", "gt", "actual"),
    ("y",),
)
_IMAGES = ("image", "images", "img", "pixel_values", "x")


def squeezed(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def label_titles(titles: Iterable[str]) -> list[str]:
    """The titles that could be the label's, from among those that are not the image's."""
    spelt = {squeezed(title): title for title in reversed(list(titles))}
    if "x" in spelt:  # then y is a coordinate
        spelt.pop("y", None)
    for groups in ([_LABELS], _OTHERS):
        firsts = (next((spelt[name] for name in group if name in spelt), None) for group in groups)
        if found := list(filter(None, firsts)):
            return found
    alike = [title for name, title in reversed(spelt.items()) if re.search("label|class|target", name)]
    return [title for title in alike if not is_answer(title)]


def is_answer(title: str) -> bool:
    """Whether a column holds what some model said, and so cannot be the truth."""
    return bool(re.search("pred|guess|output|score|conf|prob|pseudo|top[0-9]", squeezed(title)))


def label_title(titles: Iterable[str], stated: str | None, where: object) -> str | None:
    if stated is not None:
        if (title := (spelt := {squeezed(title): title for title in titles}).get(squeezed(stated))) is None:
            raise InputError(f"{where}: {unknown('label column', stated, spelt.values())}")
        return title
    if len(found := label_titles(titles)) > 1:
        raise InputError(f"{where}: the labels could be {' or '.join(found)}; choose with --label-column")
    return found[0] if found else None


def image_and_label(keys: Iterable[str], stated: str | None, where: object) -> tuple[str, str | None]:
    """The keys of the image and the label, in a record or an archive."""
    keys = list(keys)
    spelt = {key.lower(): key for key in keys}
    if (image := next((spelt[name] for name in _IMAGES if name in spelt), None)) is None:
        raise InputError(f"{where} needs the entries 'images' and 'labels' (or 'image'), but has {keys[:8]}")
    if image.lower() != "pixel_values" and "pixel_values" in spelt:
        raise InputError(
            f"{where} has both '{image}' and 'pixel_values'; keep one: the photo, or pixel_values in [0, 1]"
        )
    return image, label_title([key for key in keys if key != image], stated, where)


def unread(keys: Iterable[str], image: str, label: str | None) -> list[str]:
    """A note on the entries of unlabelled data, any of which might be its labels."""
    others = [key for key in keys if key != image and label is None]
    return (
        [assumed(f"No labels were read from {' or '.join(others)}.", "name one with --label-column")]
        if others
        else []
    )
