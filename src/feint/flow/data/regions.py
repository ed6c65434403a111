"""The parts of a frame that `target` and `perturb` can name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator
from torch import Tensor

from feint.core.errors import InputError, unknown
from feint.core.io.images import SUFFIXES
from feint.core.vision.boxes import Box
from feint.core.vision.label_maps import CATEGORIES, INSTANCES, NamedLikeFrames, classes, read_mask
from feint.flow.data.pairs import Pair, Pairs

_BOX = re.compile(r"[(\[]?\s*" + r"[,;\s]+".join([r"(-?\d+(?:\.\d*)?)"] * 4) + r"\s*[)\]]?")
_TERM = re.compile(r"\s*([a-z][a-z _-]*?)\s*(?:#\s*(\d+|largest))?\s*")


class Rectangle(Box):
    def select(self, pair: Pair) -> Tensor:
        mask = pair.everywhere.logical_not()
        spans = ((self.top, self.height), (self.left, self.width))
        rows, columns = (slice(max(round(start), 0), max(round(start + side), 0)) for start, side in spans)
        mask[:, rows, columns] = True
        return mask


@dataclass(frozen=True)
class Labelled:
    """Categories, classes or instances: each term is some label ids and, perhaps, which instance."""

    terms: tuple[tuple[Sequence[int], str | None], ...]

    def select(self, pair: Pair) -> Tensor:
        mask = pair.everywhere.logical_not()
        if pair.labels is None:
            return mask
        for ids, instance in self.terms:
            chosen = pair.showing(ids)
            if instance == "largest":
                numbered = pair.labels[chosen & (pair.labels % INSTANCES > 0)]
                chosen &= pair.labels == (numbered.bincount().argmax() if len(numbered) else -1)
            elif instance:
                chosen &= pair.labels % INSTANCES == int(instance)
            mask |= chosen
        return mask


@dataclass(frozen=True)
class Masks:
    """One mask for all pairs, or a folder of masks named like the first frames."""

    path: Path

    def select(self, pair: Pair) -> Tensor:
        if not self.path.exists():
            raise InputError(f"no mask at {self.path}")
        path = (
            self.path
            if self.path.is_file()
            else _listing(self.path, self.path.stat().st_mtime_ns).find(pair.names)
        )
        return read_mask(path, pair.size).to(pair.frames.device) if path else pair.everywhere.logical_not()


@lru_cache(maxsize=4)
def _listing(folder: Path, modified: int) -> NamedLikeFrames:
    return NamedLikeFrames(folder)


def region(text: str) -> Rectangle | Labelled | Masks:
    """``vehicle``, ``car+rider``, ``car#2``, ``vehicle#largest``, ``x,y,w,h``, or a mask file or folder."""
    if box := _BOX.fullmatch(text):
        left, top, width, height = map(float, box.groups())
        if min(width, height) <= 0:
            raise InputError(f"the box {text} is empty; give left, top, width and height")
        return Rectangle(left, top, width, height)
    terms = [_TERM.fullmatch(term) for term in text.lower().split("+")]
    names = [re.sub("[_-]", " ", term[1]) if term else "" for term in terms]
    ids: dict[str, Sequence[int]] = dict(CATEGORIES)
    if all(terms) and not ids.keys() >= set(names):
        ids = {each.name: [each.id] for each in classes()} | ids
    if ids.keys() >= set(names):
        return Labelled(tuple((ids[name], term[2]) for name, term in zip(names, terms, strict=True) if term))
    if re.search(r"[/\\]", text) or Path(text).suffix.lower() in SUFFIXES or (text and Path(text).is_dir()):
        return Masks(Path(text).expanduser())
    if text.lower() in ("zero", "negated"):
        raise InputError(f"this names a part of the frame; to aim at a flow, write towards={text.lower()}")
    raise unknown("category or class", next((name for name in names if name not in ids), "") or text, ids)


def check_available(name: str, data: Pairs) -> None:
    """Refuse a category, class or instance if no pair has labels."""
    if name in ("all", "target") or not isinstance(region(name), Labelled):
        return
    if not data.label_kinds:
        raise InputError(
            f"finding '{name}' needs label maps, and this data has none; give a folder of them as --labels, "
            "or name a box (x,y,w,h) or a mask file instead"
        )


def _spelled(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
    if text.lower() in ("all", "target"):
        return text.lower()
    return text if isinstance(region(text), Masks) else text.lower()


RegionName = Annotated[str, BeforeValidator(_spelled)]
"""What `region` reads, or ``all`` or ``target``."""
