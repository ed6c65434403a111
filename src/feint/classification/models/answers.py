"""What a model behind an API returns, a label or its top few classes, as scores for all classes."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.errors import InputError

USUAL_CLASSES = 1000
HIDDEN = 1000.0  # how far under the others the score of a class lies that was not returned
_LABELS, _SCORES = ("label", "class", "name"), ("score", "confidence", "probability")


def as_scores(output: Any, images: Tensor, classes: Sequence[str] | None) -> Tensor | None:
    """None if `output` is not of that kind. A label is a class's number or, given `classes`, its name."""
    if (answers := _answers(output, images.shape[0])) is None:
        return None
    count, numbers = (
        len(classes or range(USUAL_CLASSES)),
        {str(name).casefold(): n for n, name in enumerate(classes or ())},
    )
    scores = torch.empty(len(images), count)
    for row, answer in zip(scores, answers, strict=True):
        if not answer:
            raise InputError("the model returned no class for an image; return its top class, however unsure")
        values = torch.tensor([float(value) for _, value in answer])
        if values.min() >= 0 and values.sum() <= 1 + 1e-3:
            values = values.clamp_min(1e-30).log()
        # With one score, its own fall is all that a search can follow, so the floor must not move with it.
        row.fill_(-HIDDEN if len(values) == 1 else float(values.min()) - HIDDEN)
        row[[_number(label, numbers, count) for label, _ in answer]] = values
    return scores.to(images.device)


def _number(label: object, numbers: Mapping[str, int], count: int) -> int:
    number = numbers.get(label.casefold(), label) if isinstance(label, str) else label
    if isinstance(number, str) or not 0 <= operator.index(number) < count:  # type: ignore[arg-type]
        raise InputError(
            f"the model answered {label!r}, which is not a known class; list all of them in --classes"
        )
    return int(number)  # type: ignore[call-overload]


def _answers(output: Any, count: int) -> list[list[tuple[Any, Any]]] | None:
    """For each image, pairs of a label and a score."""
    if isinstance(output, Tensor | np.ndarray):
        if not _fractional(output) and math.prod(output.shape) != count:
            raise InputError(
                "the model returns rows of whole numbers, which may be scores or ranked classes; return "
                "scores as floats, or classes with their scores, or only the top class"
            )
        if _fractional(output):
            return None
        output = output.reshape(count).tolist()
    if (
        isinstance(output, tuple)
        and len(output) == 2
        and all(len(getattr(part, "shape", ())) in (1, 2) for part in output)
    ):
        labels, scores = sorted(
            output, key=_fractional
        )  # as `topk` or `max` gives them, or the other way round
        if labels.shape != scores.shape or _fractional(labels) or not _fractional(scores):
            return None
        rows = (each.reshape(len(each), -1).tolist() for each in (labels, scores))
        output = [list(zip(*each, strict=True)) for each in zip(*rows, strict=True)]
    output = list(output) if isinstance(output, Iterator) else output
    items = output if isinstance(output, list) else [output]
    if any(each is None for each in items) and all(isinstance(each, int | str | None) for each in items):
        raise InputError("the model returned None for an image; return its top class, however unsure")
    if isinstance(output, int | str):
        output = [output]
    if not isinstance(output, list | tuple) or len(output) != count:
        return None
    answers = list(map(_answer, output))
    return None if None in answers else answers  # type: ignore[return-value]


def _fractional(array: Tensor | np.ndarray) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"


def _answer(item: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(item, int | str | np.integer):
        return [(item, 1)]
    if isinstance(item, Mapping):
        return [pair] if (pair := _pair(item)) else list(item.items())
    if not isinstance(item, list | tuple):
        return None
    if item and all(isinstance(each, str) for each in item):  # ranked, without scores
        return [(item[0], 1)]
    pairs = [pair] if isinstance(item, tuple) and (pair := _pair(item)) else list(map(_pair, item))
    return None if None in pairs else pairs  # type: ignore[return-value]


def _pair(item: Any) -> tuple[Any, Any] | None:
    if isinstance(item, Mapping):
        label = next((item[key] for key in _LABELS if key in item), None)
        return None if label is None else (label, next((item[key] for key in _SCORES if key in item), 1))
    two = isinstance(item, list | tuple) and len(item) == 2
    return tuple(item) if two and isinstance(item[0], int | str | np.integer) else None
