"""The ways in which labels can stand for a model's outputs, and which of them the model's answers fit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from feint.classification.data.labels import WITH_BACKGROUND, class_number, match_classes, wordnet_ids
from feint.classification.data.sources import Images
from feint.core.advice import doubtful
from feint.core.errors import InputError

Order = Callable[[int], int]
"""From a data set's label to a model's output, which may be one that the model does not have."""

MEANINGS = {
    "names": "classes are matched by name",
    "index": "label 0 is output 0",
    "from-1": "label 1 is output 0",
    "background": "label 0 is output 1, after a background class",
    "sorted": "classes are sorted as text (0, 1, 10, 11, 2), as ImageFolder sorts them",
}
_SHIFTS = {"index": 0, "from-1": -1, "background": 1}
CONVINCING = 4  # right answers after which an order needs no more checking
SIGNIFICANCE = 1e-3


def label_orders(images: Images, known: Sequence[str] | None, outputs: int) -> dict[str, Order]:
    """Every order that the labels allow. `known` are the model's class names."""
    names, orders = images.names or (), {}
    number = _numbering(images, outputs)
    if number:
        orders = {name: _shifted(number, shift) for name, shift in _SHIFTS.items()}
    if len(names) == outputs:
        orders["sorted"] = _looked_up(_ranks(names))
    elif number and not images.ordered:
        ranks = _looked_up(_ranks(list(map(str, range(outputs)))))
        orders["sorted"] = lambda label: ranks(number(label))
    if names:
        with suppress(InputError):
            orders["names"] = _looked_up(match_classes(names, known, outputs, ordered=False))
    return orders


def usual_order(images: Images, known: Sequence[str] | None, outputs: int) -> Order:
    """The order that is taken unless another is stated."""
    names = images.names or ()
    if images.counts_from_1 and (number := _numbering(images, outputs)):
        return _shifted(number, 0 if outputs == WITH_BACKGROUND else -1)
    numbered = all(class_number(name) is not None for name in names)
    if not names or (numbered and images.ordered):
        return int
    try:
        return _looked_up(match_classes(names, known, outputs, ordered=images.ordered))
    except InputError:
        if not images.from_dataset:
            raise
        return int


def _numbering(images: Images, outputs: int) -> Order | None:
    """From a label to the number that the data gives its class, if it gives one."""
    if not images.names or images.ordered:
        return int
    places = (
        {name: place for place, name in enumerate(wordnet_ids(1000))} if outputs == WITH_BACKGROUND else {}
    )
    numbers = [n for name in images.names if (n := places.get(name, class_number(name))) is not None]
    return _looked_up(numbers) if len(numbers) == len(images.names) else None


def _shifted(order: Order, shift: int) -> Order:
    return lambda label: order(label) + shift


def _looked_up(outputs: Sequence[int]) -> Order:
    return lambda label: outputs[label] if label < len(outputs) else label


def _ranks(names: Sequence[str]) -> list[int]:
    ranks = {name: rank for rank, name in enumerate(sorted(names))}
    return [ranks[name] for name in names]


def compare_orders(
    usual: Order, rivals: Mapping[str, Order], answers: Iterable[tuple[int, int]], outputs: int, meaning: str
) -> list[str]:
    """Refuse the `usual` order if the model's answers plainly fit a rival; if only perhaps, give a note.

    `answers` are pairs of a label and the model's answer, of which no more are drawn than are needed.
    """
    seen, right = [], 0
    for label, answer in answers:
        seen.append((label, answer))
        right += usual(label) == answer and all(order(label) != answer for order in rivals.values())
        if right == CONVINCING:
            return []
    from scipy.stats import binom

    def score(order: Order) -> list[int]:
        return [answer for label, answer in seen if order(label) == answer]

    name = max(rivals, key=lambda name: len(score(rivals[name])))
    finding = (
        f"the model gets {len(score(usual))} of {len(seen)} sampled images right if {meaning}, "
        f"but {len(score(rivals[name]))} if {MEANINGS[name]}"
    )
    seen = [(label, answer) for label, answer in seen if usual(label) != rivals[name](label)]
    wins = score(rivals[name])
    # A model that always gives one answer fits some order by chance.
    if len(wins) <= 3 * len(score(usual)) or len(set(wins)) < 2 or 4 * len(wins) < len(seen):
        return []
    if binom.sf(len(wins) - 1, len(seen), 1 / outputs) < SIGNIFICANCE:
        raise InputError(f"the order of the labels looks wrong: {finding}; give --label-order {name}")
    note = doubtful(f"Check the order of the labels: {finding}.", f"state it, as in --label-order {name}")
    return [note] * (2 * len(wins) > len(seen))
