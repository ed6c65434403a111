"""A shard of images under attack, as records."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from feint.classification.attacks import ClassifierAttack
from feint.classification.attacks.batch import Attacked, ImageBatch
from feint.classification.data.examples import Examples
from feint.core.batches import l2_norm, max_abs
from feint.core.errors import InputError
from feint.core.figures import Picture, Strip
from feint.core.io.images import magnified, on_grid, thumbnail
from feint.core.task import Outcome, Record, Shard, ShardEvaluation
from feint.core.threats.base import Threat

STRIPS = 4


@dataclass
class _Part:
    """The attacked images of one size, and where they stand in the shard."""

    rows: list[int]
    batch: ImageBatch
    attacked: Attacked


class ImageEvaluation(ShardEvaluation):
    def __init__(self, shard: Shard) -> None:
        self.shard, self.ids = shard, shard.ids
        self.data: Examples = shard.data
        images, self.labels = self.data.load(shard.positions)
        by_size = defaultdict(list)
        for row, image in enumerate(images):
            by_size[image.shape].append(row)
        self.dice = shard.dice
        self.batches = [
            (rows, self._batch(rows, torch.stack([images[row] for row in rows]))) for rows in by_size.values()
        ]
        self.latest: tuple[tuple[str, str], list[_Part]] | None = None

    def _batch(self, rows: list[int], images: Tensor) -> ImageBatch:
        device = self.shard.device
        images = (on_grid(images) if self.shard.quantize else images).to(device)
        dice = self.dice.take(torch.tensor(rows))
        try:
            return ImageBatch(self.shard.engine, images, self.labels[rows].to(device), dice, self.shard.seed)
        except RuntimeError as error:
            if images.shape[1:] == self.data.shape:
                raise
            raise InputError(
                f"the model fails on {self.ids[rows[0]]}, whose size differs ({error}); give --size"
            ) from error

    def attack(self, attack: ClassifierAttack, threat: Threat, *, keep_inputs: bool) -> Outcome:
        key = (attack.label, threat.norm)
        earlier = self.latest[1] if self.latest and self.latest[0] == key else None
        parts = []
        for index, (rows, batch) in enumerate(self.batches):
            attacked = batch.attack(attack, threat, earlier=earlier[index].attacked if earlier else None)
            parts.append(_Part(rows, batch, attacked))
        self.latest = key, parts
        return self._outcome(parts, attacked=attack.name != "none")

    def receive(self, outcome: Outcome) -> Outcome:
        parts = []
        for part in outcome.inputs:
            # This model meets the source's pixels, which its own resizing may not have produced.
            same = (
                batch
                for rows, batch in self.batches
                if rows == part.rows and torch.equal(batch.clean, part.batch.clean)
            )
            batch = next(same, None) or self._batch(part.rows, part.batch.clean)
            parts.append(
                _Part(part.rows, batch, Attacked(part.attacked.images, batch.answer(part.attacked.images)))
            )
        received = self._outcome(parts, attacked=True)
        for record, source in zip(received.records, outcome.records, strict=True):
            record["fooled_source"] = source["clean"] > 0.5 and source["robust"] < 0.5
        return received

    def save(self, outcome: Outcome, folder: Path) -> None:
        for part in outcome.inputs:
            for row, image, label in zip(
                part.rows, part.attacked.images, part.batch.labels.tolist(), strict=True
            ):
                self.data.save(self.shard.positions[row], image, label, folder)

    def _outcome(self, parts: list[_Part], attacked: bool) -> Outcome:
        records = {
            row: record
            for part in parts
            for row, record in zip(part.rows, self._records(part, attacked), strict=True)
        }
        notes = [note for part in parts for note in part.batch.notes] if attacked else []
        strips = self._strips(parts[0], records) if attacked and self.shard.illustrate else []
        return Outcome([records[row] for row in range(len(records))], parts, notes, strips)

    def _records(self, part: _Part, attacked: bool) -> list[Record]:
        batch, result = part.batch, part.attacked
        right = batch.labels[:, None]
        clean = (batch.answers == right).double().mean(dim=1)
        columns = {"label": batch.labels, "clean_answer": batch.answers.mode().values, "clean": clean}
        if attacked:
            change = result.images - batch.clean
            # Leaving the image alone is always open to the attacker.
            robust = (result.answers == right).double().mean(dim=1).minimum(clean)
            columns |= {
                "answer": result.answers.mode().values,
                "robust": robust,
                "l2": l2_norm(change),
                "linf": max_abs(change),
            }
            if result.targets is not None:
                columns |= {
                    "target": result.targets,
                    "on_target": (result.answers == result.targets[:, None]).double().mean(dim=1),
                }
            if result.zero_gradient is not None and result.zero_gradient.any():
                columns["zero_gradient"] = result.zero_gradient
            if result.distance is not None:
                columns["distance"] = result.distance.nan_to_num(posinf=-1)
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        records = [
            {"example": self.ids[row], "classes": self.data.outputs, **dict(zip(columns, each, strict=True))}
            for row, each in zip(part.rows, values, strict=True)
        ]
        for record in records:
            if record.get("distance") == -1:
                record["distance"] = None
        return records

    def _strips(self, part: _Part, records: dict[int, Record]) -> list[Strip]:
        right = [(index, records[row]) for index, row in enumerate(part.rows) if records[row]["clean"] > 0.5]
        fooled = [item for item in right if item[1]["robust"] < 0.5] or right
        strips = []
        for index, record in fooled[:: max(len(fooled) // STRIPS, 1)][:STRIPS]:
            clean, image = part.batch.clean[index], part.attacked.images[index]
            change, factor = magnified(image - clean)
            shown = [
                (clean, f"clean: {self.data.class_name(record['clean_answer'])}"),
                (change, f"change \N{MULTIPLICATION SIGN} {factor:.0f}"),
                (image, f"attacked: {self.data.class_name(record['answer'])}"),
            ]
            strips.append(
                Strip(
                    title=record["example"],
                    pictures=[Picture(image=thumbnail(p), caption=c) for p, c in shown],
                )
            )
        return strips
