"""A shard of images under attack, as records."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from feint.classification.attacks import ClassifierAttack
from feint.classification.attacks.batch import Attacked, ImageBatch
from feint.classification.attacks.label_only import gives_labels
from feint.classification.certifiers import ClassifierCertifier
from feint.classification.data.examples import Examples
from feint.core.attacks.transform import Transform
from feint.core.batches import l2_norm, max_abs
from feint.core.errors import InputError
from feint.core.figures import Picture, Strip
from feint.core.io.images import magnified, on_grid, thumbnail
from feint.core.summary import least_access
from feint.core.task import Outcome, Record, Shard, ShardEvaluation
from feint.core.threats import Threat

_NAMED = ("label", "clean_answer", "answer", "target")
_CLEAN_FIELDS = (
    "example",
    "classes",
    "label",
    "label_name",
    "clean_answer",
    "clean_answer_name",
    "clean",
    "clean_margin",
)


@dataclass
class _SizeGroup:
    """The attacked images of one size, and where they stand in the shard."""

    rows: list[int]
    batch: ImageBatch
    attacked: Attacked


@dataclass
class _Crafted:
    groups: list[_SizeGroup]
    attack: object
    threat: Threat


class ImageEvaluation(ShardEvaluation):
    def __init__(self, shard: Shard) -> None:
        self.shard, self.ids = shard, shard.ids
        self.data: Examples = shard.data
        images, self.labels = self.data.load(shard.positions)
        by_size = defaultdict(list)
        for row, image in enumerate(images):
            by_size[image.shape].append(row)
        self.dice = shard.dice
        self._saved: dict[object, tuple[float, Tensor]] = {}
        self.batches = [
            (rows, self._batch(rows, torch.stack([images[row] for row in rows]))) for rows in by_size.values()
        ]

    def _batch(self, rows: list[int], images: Tensor) -> ImageBatch:
        device = self.shard.device
        images = (on_grid(images) if self.shard.quantize else images).to(device)
        dice, names = self.dice.take(torch.tensor(rows)), [self.ids[row] for row in rows]
        try:
            labels = self.labels[rows].to(device)
            batch = ImageBatch(self.shard.engine, images, labels, dice, self.shard.seed, False, names, True)
            if not (batch.engine.remembers_search and self.data.labelled):
                batch.run_clean()
            return batch
        except RuntimeError as error:
            if images.shape[1:] == self.data.shape:
                raise
            raise InputError(
                f"the model fails on {self.ids[rows[0]]}, whose size differs ({error}); give --size"
            ) from error

    def _run_clean(self) -> None:
        with self.shard.aside():
            for _, batch in self.batches:
                batch.run_clean()

    def attack(self, attack: ClassifierAttack | Transform, threat: Threat, *, keep_inputs: bool) -> Outcome:
        # Where the search's first step is the clean pass, that need not be made beforehand.
        early = isinstance(attack, ClassifierAttack) and attack.built_in and attack.stop_early
        if not (
            early and getattr(attack, "starts_at_clean", False) and threat.eps and threat.norm in attack.norms
        ):
            self._run_clean()
        groups = [
            _SizeGroup(rows, batch, batch.attack(attack, threat.fitted(batch.clean)))
            for rows, batch in self.batches
        ]
        self._run_clean()
        outcome = self._outcome(groups, attacked=attack.name != "none")
        outcome.inputs = _Crafted(groups, (id(attack), type(threat)), threat)
        return outcome

    def prove(self, certifier: ClassifierCertifier, threat: Threat, broken: Container[str]) -> Outcome:
        self._run_clean()
        records, notes = {}, []
        for rows, batch in self.batches:
            right = _share(batch.answers, batch.labels) > 0.5
            open_ = right & torch.tensor([self.ids[row] not in broken for row in rows])
            proofs = certifier.prove(
                batch.problem(fitted := threat.fitted(batch.clean)), open_.to(self.shard.device)
            )
            judged = self._records(
                _SizeGroup(rows, batch, batch.settled(proofs.found, fitted)), attacked=True
            )
            for row, record, details in zip(rows, judged, proofs.details, strict=True):
                if record["state"] != "broken":  # nothing was attacked, so nothing is said to stand
                    record = {name: value for name, value in record.items() if name in _CLEAN_FIELDS}
                records[row] = record | details
            notes += proofs.notes
        return Outcome([records[row] for row in range(len(records))], warnings=notes)

    def receive(self, outcome: Outcome) -> Outcome:
        groups = []
        foreign: list[int] = []
        for group in outcome.inputs.groups:
            # This model meets the source's pixels, which its own resizing may not have produced.
            same = (
                batch
                for rows, batch in self.batches
                if rows == group.rows and torch.equal(batch.clean, group.batch.clean)
            )
            if (batch := next(same, None)) is None:
                batch, foreign = self._batch(group.rows, group.batch.clean), foreign + group.rows
            with self.shard.aside():
                batch.run_clean()
            groups.append(
                _SizeGroup(group.rows, batch, batch.receive(group.attacked.images, outcome.inputs.threat))
            )
        received = self._outcome(groups, attacked=True)
        for record, source in zip(received.records, outcome.records, strict=True):
            record["fooled_source"] = source["clean"] > 0.5 and source["state"] == "broken"
        for row in foreign:
            received.records[row]["other_input"] = True
        return received

    def save(self, outcome: Outcome, folder: Path) -> None:
        """A result counts what its attack broke under smaller budgets, so those images are saved with it."""
        for group in outcome.inputs.groups:
            for row, image, label in zip(
                group.rows, group.attacked.images, group.batch.labels.tolist(), strict=True
            ):
                key, robust = (outcome.inputs.attack, row), outcome.records[row]["robust"]
                if key not in self._saved or robust <= self._saved[key][0]:
                    self._saved[key] = robust, image
                self.data.save(self.shard.positions[row], self._saved[key][1], label, folder)

    def inputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        for group in outcome.inputs.groups:
            yield from zip((self.ids[row] for row in group.rows), group.attacked.images, strict=True)

    def _outcome(self, groups: list[_SizeGroup], attacked: bool) -> Outcome:
        records = {
            row: record
            for group in groups
            for row, record in zip(group.rows, self._records(group, attacked), strict=True)
        }
        logs = [group.attacked.log for group in groups if attacked]
        notes, access = [note for log in logs for note in log.notes], least_access(log.access for log in logs)
        outcome = Outcome([records[row] for row in range(len(records))], None, notes, access=access)
        outcome.drawable = [
            (
                _rank(records[row]) if group.attacked.adversarial else 0,
                partial(self._strip, group, index, records[row]),
            )
            for group in groups
            for index, row in enumerate(group.rows)
            if attacked and records[row]["clean"] > 0.5 and "unknown" not in records[row]
        ]
        return outcome

    def _records(self, group: _SizeGroup, attacked: bool) -> list[Record]:
        batch, result = group.batch, group.attacked
        clean = _share(batch.answers, batch.labels)
        columns = {"label": batch.labels, "clean_answer": batch.answers.mode().values, "clean": clean}
        # A label alone has no margin, and a query budget has none to spare.
        has_margins = self.shard.stored and not gives_labels(batch.known["scores"])
        if has_margins:
            columns["clean_margin"] = batch.margins()
        if attacked:
            change = result.images - batch.clean
            # Leaving the image alone is always open to the attacker.
            robust = _share(result.answers, batch.labels)
            robust = robust.minimum(clean) if result.adversarial else robust
            columns |= {
                "answer": result.answers.mode().values,
                "robust": robust,
                "l2": l2_norm(change),
                "linf": max_abs(change),
            }
            if has_margins and not result.counts_queries:
                with self.shard.aside():
                    columns["margin"] = batch.margins(result.images)
            if result.targets is not None:
                columns |= {
                    "target": result.targets,
                    "on_target": _share(result.answers, result.targets),
                }
            if result.distance is not None:
                columns["distance"] = result.distance.nan_to_num(posinf=-1)
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        records = [
            {"example": self.ids[row], "classes": self.data.outputs, **dict(zip(columns, each, strict=True))}
            for row, each in zip(group.rows, values, strict=True)
        ]
        for record, unknown, seed in zip(records, result.unknown, batch.dice.seeds.tolist(), strict=True):
            if unknown:
                record.update(robust=0.0, state="unknown", unknown=unknown)
            elif attacked:
                record["state"] = "broken" if record["robust"] < 0.5 else "standing"
                if record["state"] == "standing" and seed in result.log.chances:
                    record["break_chance"] = round(result.log.chances[seed], 3)
            if result.counts_queries:
                record["queries"] = 1 + result.log.queries[seed]
            if record.get("distance") == -1:
                record["distance"] = None
            record |= {
                key: None for key in ("margin", "clean_margin") if not math.isfinite(record.get(key, 0))
            }
            record |= {f"{key}_name": self.data.class_name(record[key]) for key in _NAMED if key in record}
        return records

    def _strip(self, group: _SizeGroup, index: int, record: Record) -> Strip:
        clean, image = group.batch.clean[index], group.attacked.images[index]
        change, factor = magnified(image - clean)
        shown = [
            (clean, f"clean: {record['clean_answer_name']}"),
            (change, f"change \N{MULTIPLICATION SIGN} {factor:.0f}"),
            (image, f"attacked: {record['answer_name']}"),
        ]
        return Strip(
            title=record["example"], pictures=[Picture(image=thumbnail(p), caption=c) for p, c in shown]
        )


def _rank(record: Record) -> float:
    """Broken images first, by their distance or clean margin; then the others, by the margin left."""
    if record["state"] == "broken":
        return -1 / (1 + (record.get("distance") or record.get("clean_margin") or 0))
    return max(record.get("margin") or 0, 0)


def _share(answers: Tensor, classes: Tensor) -> Tensor:
    """The share of each image's passes that gave its class."""
    return (answers == classes[:, None]).cpu().double().mean(dim=1)
