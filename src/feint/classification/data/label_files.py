"""Files that give each photo its label: CSV in its everyday dialects, and ImageNet's validation lists."""

import csv
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from feint.classification.data.labels import WORDNET_ID
from feint.classification.data.sources import Photos
from feint.core.errors import InputError
from feint.core.io.files import child, read_text
from feint.core.io.images import SUFFIXES, image_files

_LABEL_HEADERS = (
    "label",
    "labels",
    "class",
    "classname",
    "classid",
    "target",
    "category",
    "wnid",
    "synset",
    "y",
    "predictionstring",
)
_OPENING_LINES = 50
_DEVKIT = "validation_ground_truth"


def open_listed(table: Path, root: Path) -> Photos:
    """The photos under `root` that `table` lists."""
    lines = [(n, line) for n, line in enumerate(read_text(table).split("\n"), 1) if line.strip(' \t,;|"\xa0')]
    lines = [(n, line) for n, line in lines if not line.startswith("#")]
    beside = image_files(root)
    if lines and all(WORDNET_ID.fullmatch(line.strip()) or line.strip().isdecimal() for _, line in lines):
        return _one_label_a_line(table, root, beside, [line.strip() for _, line in lines])

    spellings = {_loose(name): path.name for path in beside for name in (path.stem, path.name)}

    def file_named(cell: str) -> str | None:
        name = cell.replace("\\", "/")
        if Path(name).suffix.lower() in SUFFIXES and (root / name).is_file():
            return name
        return spellings.get(_loose(name)) or (name if Path(name).suffix.lower() in SUFFIXES else None)

    def is_row(line: str, separator: str) -> bool:
        return len(cells := _cells(line, separator)) > 1 and any(map(file_named, cells))

    opening = [line for _, line in lines[:_OPENING_LINES]]
    separator = next((mark for mark in "\t;,| " if any(is_row(line, mark) for line in opening)), None)
    if separator is None:
        raise InputError(f"{table} has no row with an image file and a label, such as: cats/01.jpg,cat")
    first = next(index for index, line in enumerate(opening) if is_row(line, separator))
    sample = _cells(opening[first], separator)
    file_column = max(
        range(len(sample)),
        key=lambda i: (Path(sample[i]).suffix.lower() in SUFFIXES, bool(file_named(sample[i])), -i),
    )
    # Lines above are a title or a header, unless they follow the header or name an image: then a faulty row.
    above = [_cells(line, separator) for line in opening[:first]]
    headers = [index for index, cells in enumerate(above) if _label_title(cells) is not None]
    header = above[headers[-1]] if headers else []
    faulty = [
        index for index, line in enumerate(opening[:first]) if Path(line.strip()).suffix.lower() in SUFFIXES
    ]
    first = headers[-1] + 1 if headers else min(faulty, default=first)
    label_column = _label_column(table, header, sample, file_column)

    files, labels = [], []
    for number, line in lines[first:]:
        cells = _cells(line, separator) + [""] * max(len(sample), len(header))
        if header and cells[: len(header)] == header:
            continue
        name, label = file_named(cells[file_column]), cells[label_column]
        if name is None or not (root / name).is_file():
            raise InputError(f"{table}, line {number}: there is no image '{cells[file_column]}' under {root}")
        if not label:
            raise InputError(f"{table}, line {number}: '{name}' has no label")
        files.append(os.path.normpath(name).replace(os.sep, "/"))
        # Kaggle's list follows the id with boxes; spreadsheets write 3 as 3.0.
        labels.append(re.sub(r"^(n\d{8}) \d.*|^(\d+)[.,]0{1,2}$", r"\1\2", label))
    if (twice := Counter(files).most_common(1)[0])[1] > 1:
        raise InputError(f"{table} lists '{twice[0]}' {twice[1]} times; keep one row for each image")
    spelling = {_loose(label): label for label, _ in reversed(Counter(labels).most_common())}
    return Photos(root, files, [spelling[_loose(label)] for label in labels], "csv")


def _cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.strip().rsplit(maxsplit=1)
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _label_title(header: list[str]) -> int | None:
    titles = [re.sub(r"[\W_]", "", title).lower() for title in header]
    return next(
        (titles.index(title) for title in _LABEL_HEADERS if title in titles and len(titles) > 1), None
    )


def _label_column(table: Path, header: list[str], sample: list[str], file_column: int) -> int:
    if (titled := _label_title(header)) is not None:
        return titled
    others = [index for index, cell in enumerate(sample) if cell and index != file_column]
    if len(others) != 1:
        raise InputError(
            f"{table}: cannot tell which column holds the labels; add a header that calls it 'label'"
        )
    return others[0]


def _one_label_a_line(table: Path, root: Path, photos: list[Path], labels: list[str]) -> Photos:
    if len(labels) != len(photos):
        raise InputError(f"{table} has {len(labels)} labels, but {root} holds {len(photos)} images")
    if _DEVKIT in table.name.lower() and labels[0].isdecimal():
        # The development kit numbers the classes in an order that no model uses.
        from scipy.io import loadmat

        if (meta := child(table.parent, "meta.mat")) is None:
            raise InputError(
                f"{table} uses the development kit's own class numbers; put its meta.mat beside it"
            )
        synsets = {
            str(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in loadmat(meta, squeeze_me=True)["synsets"]
        }
        labels = [synsets[label] for label in labels]
    return Photos(root, [photo.name for photo in photos], labels, "csv")
