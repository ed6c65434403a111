"""Parquet files of encoded images, as Hugging Face keeps its data sets."""

import io
import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from feint.classification.data.columns import image_and_label, unread
from feint.classification.data.sources import UNLABELLED, Images, Item
from feint.core.errors import InputError, import_extra
from feint.core.io.files import child, entries, pinned
from feint.core.io.images import open_image
from feint.core.io.splits import is_split


def parquet_files(folder: Path) -> dict[str, list[Path]]:
    """The files in a folder or its ``data``, by split; under "" if their names give none."""
    splits: dict[str, list[Path]] = {}
    for inner in filter(None, (folder, child(folder, "data"))):
        if inner.is_dir() and any(inner.glob("*.parquet")):
            for path in (path for path in entries(inner) if path.suffix == ".parquet"):
                shard = re.match(r"(\w+)-\d{5}-of-\d{5}", path.stem)
                words = [shard[1]] if shard else filter(is_split, re.findall("[a-z]+", path.stem.lower()))
                splits.setdefault(next(iter(words), ""), []).append(path)
    return splits


class Parquet(Images):
    """Holds one row group in memory at a time."""

    layout = "parquet"

    def __init__(self, paths: Sequence[Path], column: str | None) -> None:
        self.paths, self.groups = list(map(pinned, paths)), list[tuple[int, int]]()
        self._held: tuple[int, Any] = -1, None
        reader = import_extra("pyarrow.parquet", "hf")
        sizes, labels = [], list[Any]()
        for index, path in enumerate(paths):
            try:
                with reader.ParquetFile(path) as file:
                    schema = file.schema_arrow
                    self.image, label = image_and_label(schema.names, column, path)
                    labels += file.read([label])[label].to_pylist() if label else []
                    self.groups += [(index, group) for group in range(file.num_row_groups)]
                    sizes += [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            except InputError:
                raise
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {path}: {error}") from error
        self.starts = [0, *accumulate(sizes)]
        self.ids = [str(position) for position in range(self.starts[-1])]
        self.notes = unread(schema.names, self.image, label)
        hidden = all(value in (UNLABELLED, None) for value in labels)  # as in most test splits
        self.set_labels(None if hidden else labels)
        features = (
            json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
        )
        if not hidden and (names := (features or {}).get(label, {}).get("names")):
            self.set_names(names, paths[0])

    def read(self, positions: Sequence[int]) -> list[Item]:
        assert self.labels is not None
        return [(self._photo(position), self.labels[position]) for position in positions]

    def _photo(self, position: int) -> Any:
        number = bisect_right(self.starts, position) - 1
        index, group = self.groups[number]
        path = self.paths[index]()
        if self._held[0] != number:
            with import_extra("pyarrow.parquet", "hf").ParquetFile(path) as file:
                self._held = number, file.read_row_group(group, [self.image])[self.image]
        cell = self._held[1][position - self.starts[number]].as_py()
        content = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(content, bytes):
            raise InputError(f"{path}: '{self.image}' of example {position} is not an image file's bytes")
        return open_image(io.BytesIO(content), f"{position} of {path}")
