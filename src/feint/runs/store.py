"""The per-example records of a run. One writer; a shard's part of a job is stored whole or not at all."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from feint.core.figures import Strip
from feint.core.summary import STORE_FILE, Cost
from feint.core.task import Record

KEPT_TEXT = 4 * 2**20  # of records that stay decoded, which then take about ten times as much memory
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    job TEXT, example TEXT, position INTEGER, record TEXT, PRIMARY KEY (job, example)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS parts (
    job TEXT, first INTEGER, examples TEXT, digest TEXT, warnings TEXT, strips TEXT,
    inconclusive TEXT, seconds REAL, forward INTEGER, backward INTEGER, precision TEXT
);
CREATE INDEX IF NOT EXISTS parts_by_job ON parts (job, first);
"""


@dataclass
class ShardResult:
    """What one job did to one shard."""

    job: str
    examples: list[str]
    positions: list[int]
    digest: str
    records: list[Record]
    warnings: list[str]
    strips: list[Strip]
    inconclusive: str | None
    cost: Cost
    precision: str | None


@dataclass
class Totals:
    """A job's parts taken together."""

    cost: Cost = field(default_factory=Cost)
    warnings: list[str] = field(default_factory=list)
    strips: list[Strip] = field(default_factory=list)
    inconclusive: str | None = None
    precision: str | None = None


class Store:
    def __init__(self, folder: Path | None) -> None:
        self._database = sqlite3.connect(folder / STORE_FILE if folder else "")  # "" is a temporary file
        self._database.executescript(_SCHEMA)
        self._decoded: dict[str, list[Record]] = {}
        self._room = KEPT_TEXT

    @classmethod
    def copy_of(cls, folder: Path) -> Self:
        """A temporary copy, which a run that is still going on does not disturb."""
        store = cls(None)
        with closing(sqlite3.connect(folder / STORE_FILE)) as original:
            original.backup(store._database)
        return store

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._decoded, self._room = {}, KEPT_TEXT
        with self._database:
            yield

    def add(self, part: ShardResult) -> None:
        strips = [strip.model_dump() for strip in part.strips]
        texts = json.dumps(part.examples), part.digest, json.dumps(part.warnings), json.dumps(strips)
        cost = part.cost.seconds, part.cost.forward, part.cost.backward
        rows = zip(part.examples, part.positions, part.records, strict=not part.inconclusive)
        with self._writing():
            self._database.execute(
                "INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (part.job, part.positions[0], *texts, part.inconclusive, *cost, part.precision),
            )
            self._database.executemany(
                "INSERT INTO records VALUES (?, ?, ?, ?)",
                [
                    (part.job, json.dumps(example), position, json.dumps(record))
                    for example, position, record in rows
                ],
            )

    def rewrite(self, job: str, change: Callable[[Record], Record], warning: str) -> None:
        """Change each of a job's records, and give the job a warning."""
        rows = [
            (json.dumps(change(record)), job, json.dumps(record["example"])) for record in self.records(job)
        ]
        with self._writing():
            self._database.executemany("UPDATE records SET record = ? WHERE job = ? AND example = ?", rows)
            update = "UPDATE parts SET warnings = json_insert(warnings, '$[#]', ?) WHERE job = ?"
            self._database.execute(update, (warning, job))

    def forget(self, job: str) -> None:
        with self._writing():
            for table in ("records", "parts"):
                self._database.execute(f"DELETE FROM {table} WHERE job = ?", (job,))

    def is_empty(self) -> bool:
        return not self._database.execute("SELECT 1 FROM parts LIMIT 1").fetchone()

    def records(self, job: str) -> Iterator[Record]:
        """Jobs that fit are decoded once. Each reader gets its own records, but not their nested values."""
        if job not in self._decoded:
            query = "SELECT total(length(record)) FROM records WHERE job = ?"
            (size,) = self._database.execute(query, (job,)).fetchone()
            if size > self._room:
                return self._read(job)
            self._decoded[job], self._room = list(self._read(job)), self._room - size
        return map(dict, self._decoded[job])

    def _read(self, job: str) -> Iterator[Record]:
        query = "SELECT record FROM records WHERE job = ? ORDER BY position"
        return (json.loads(text) for (text,) in self._database.execute(query, (job,)))

    def shards(self, job: str) -> list[tuple[list[str], str]]:
        """The examples and the data's digest of each stored part."""
        query = "SELECT examples, digest FROM parts WHERE job = ?"
        return [(json.loads(examples), digest) for examples, digest in self._database.execute(query, (job,))]

    def totals(self, job: str) -> Totals:
        totals = Totals()
        query = "SELECT warnings, strips, inconclusive, precision, seconds, forward, backward FROM parts"
        for warnings, strips, reason, precision, *work in self._database.execute(
            f"{query} WHERE job = ? ORDER BY first", (job,)
        ):
            totals.warnings = list(dict.fromkeys(totals.warnings + json.loads(warnings)))
            totals.strips += map(Strip.model_validate, json.loads(strips))
            totals.inconclusive, totals.precision = (
                totals.inconclusive or reason,
                totals.precision or precision,
            )
            totals.cost += Cost(seconds=work[0], forward=work[1], backward=work[2])
        totals.strips.sort(key=lambda strip: strip.rank)
        return totals
