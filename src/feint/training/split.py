"""Dividing data into training, validation and test examples that have no image in common."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from feint.core.randomness import derive_seed
from feint.core.task import Data
from feint.core.training import Recipe

MOST_HELD_OUT = 1000
_TRAINING, _VALIDATION, _TEST = range(3)

Content = tuple[str, ...]


class Fingerprints(NamedTuple):
    example: str
    """With its ground truth."""
    images: Content


def fingerprints(data: Data, positions: Sequence[int]) -> dict[int, Fingerprints]:
    found, positions = {}, sorted(positions)  # in order, a video is decoded once
    for start in range(0, len(positions), 256):
        batch = positions[start : start + 256]
        for position, example, images in zip(batch, data.digests(batch), data.contents(batch), strict=True):
            found[position] = Fingerprints(example, tuple(sorted(set(images))))
    return found


@dataclass(frozen=True)
class Split:
    """Positions in the data."""

    training: list[int]
    validation: list[int]
    test: list[int]

    @classmethod
    def random(cls, count: int, recipe: Recipe, *, needs_test: bool) -> Self:
        def share(total: int) -> int:
            return min(math.ceil(recipe.holdout * total), MOST_HELD_OUT, total - 1)

        order = np.random.default_rng(derive_seed(recipe.seed, "split")).permutation(count).tolist()
        test = order[: share(count) if needs_test else 0]
        used = order[len(test) :][: recipe.limit]
        held = share(len(used))
        return cls(sorted(used[held:]), sorted(used[:held]), sorted(test))

    def disjoint(self, marks: Mapping[int, Fingerprints], seed: int) -> "Split":
        """This split if its parts share no image; otherwise its examples in parts of about the same sizes.

        Sequences fill the parts in contiguous blocks, so only the example at each boundary is lost.
        """
        before = self.training, self.validation, self.test
        shown = [{image for position in part for image in marks[position].images} for part in before]
        if sum(map(len, shown)) == len(set().union(*shown)):
            return self
        copies: defaultdict[Content, list[int]] = defaultdict(list)
        for position in sorted(marks):
            copies[marks[position].images].append(position)
        groups = _connected(list(copies))
        shuffled = np.random.default_rng(derive_seed(seed, "groups")).permutation(len(groups))
        order = [content for index in shuffled for content in groups[index]]

        parts: list[list[int]] = [[], [], []]
        owner = dict.fromkeys(order[-1], _TRAINING)  # so that something is always left to train on
        for content in order:
            owners = {owner[image] for image in content if image in owner}
            for part in (_TEST, _VALIDATION, _TRAINING):
                # An image with very many copies would swamp a held-out part.
                fits = len(parts[part]) < len(before[part]) and len(copies[content]) <= 2 * len(before[part])
                if owners <= {part} and (fits or part == _TRAINING):
                    parts[part] += copies[content]
                    owner |= dict.fromkeys(content, part)
                    break
        return Split(*map(sorted, parts))


def _connected(contents: Sequence[Content]) -> list[list[Content]]:
    """The groups that shared images link, each in depth-first order, which keeps neighbours together."""
    holders = defaultdict(list)
    for content in contents:
        for image in content:
            holders[image].append(content)
    groups, placed = [], set()
    for first in contents:
        group, stack = [], [first]
        while stack:
            if (content := stack.pop()) not in placed:
                placed.add(content)
                group.append(content)
                stack += [other for image in content for other in holders.pop(image, ())]
        if group:
            groups.append(group)
    return groups
