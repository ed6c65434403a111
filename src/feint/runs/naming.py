"""A study's sweeps, and the names by which results tell its parts apart."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from feint.core.errors import InputError
from feint.core.grouping import grouped
from feint.core.parts import Choice, Part, split_choice
from feint.core.user_code import state_digest
from feint.runs.study import Study, as_list

_PLAIN_TYPES = {
    *("Sequential", "Classifier", "function", "method", "partial", "RecursiveScriptModule", "GraphModule"),
    *("tuple", "list", "Tensor", "ndarray", "Dataset", "TensorDataset", "Subset", "DataLoader"),
}


@dataclass(frozen=True)
class Naming:
    """What a study says of how a part is called."""

    label: object = None
    swept: Sequence[str] = ()

    def of(self, part: Part) -> str | None:
        """None where the part's own label will do. A swept option is shown even at its default."""
        swept = [key.lower().replace("-", "_") for key in self.swept]
        if self.label is None:
            return part.label_with(swept) if swept else None
        if "none" in (part.name, str(self.label).strip().lower() or "none"):
            raise InputError("'none' takes no label, and is not one")
        own = [part.name] * ("name" in swept) + list(filter(None, [part.typed(swept)]))
        return " ".join([str(self.label), *own, *["(grey)"] * getattr(part, "grey", False)])


def sweep(choices: Sequence[Choice]) -> Iterator[tuple[Choice, Naming]]:
    """A table whose values are lists stands for every combination of them."""
    for choice in choices:
        table = split_choice(choice) if isinstance(choice, str) and "label=" in choice else choice
        if not isinstance(table, dict):
            yield choice, Naming()
            continue
        swept = [
            key
            for key, value in table.items()
            if len(as_list(value)) > 1 and key not in ("label", "eps", "norm")
        ]
        for values in itertools.product(*map(as_list, table.values())):
            one = dict(zip(table, values, strict=True))
            yield one, Naming(one.pop("label", None), swept)


def namesakes(parts: Iterable[Part | None]) -> dict[int, int]:
    """By `id`, a number that tells apart different parts of one name and options. A built-in one is 0."""
    numbers: dict[int, int] = {}
    for group in grouped(filter(None, parts), lambda part: part.key).values():
        ordered = sorted(group, key=lambda part: not part.built_in)
        kinds = grouped(ordered, lambda part: (type(part), part.built_in or state_digest(part)))
        numbers |= {id(part): number for number, alike in enumerate(kinds.values()) for part in alike}
    return numbers


def given_labels(parts: Sequence[tuple[Part | None, Naming]]) -> dict[int, str]:
    """By `id`, the names that a study gives."""
    labelled = [(part, label) for part, naming in parts if part and (label := naming.of(part))]
    everyone = labelled + [(part, part.label) for part, naming in parts if part and not naming.of(part)]
    for label, own in grouped(everyone, lambda pair: pair[1]).items():
        if len({part.key for part, _ in own}) > 1 and any(label == given for _, given in labelled):
            raise InputError(f"several are labelled '{label}'; give each its own label")
    return {id(part): label for part, label in labelled}


def plain_names(study: Study) -> dict[str, str]:
    """An object from Python goes by its type, which may say nothing."""
    return {
        what: f"your {what}"
        for what, (spec, *others) in (("model", study.models), ("data", study.data))
        if not others and not spec.name and spec.label in _PLAIN_TYPES
    }
