"""Files that give each photo its label: CSV in its everyday dialects, and ImageNet's validation lists."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from feint.classification.data.columns import is_answer, label_title, label_titles, squeezed
from feint.classification.data.labels import WORDNET_ID, class_number
from feint.classification.data.sources import Photos, Request
from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io.files import child, read_text
from feint.core.io.images import SUFFIXES, image_files
from feint.core.io.splits import WHOLE, is_split

_SPLIT_TITLES = ("split", "set", "subset", "partition", "dataset", "usage", "phase")
_MISSING = re.compile(r"nan?|n/a|null|inf|-1(\.0+)?|#[\w/]+[!?]?|[-?]", re.IGNORECASE)
_OPENING_ROWS = 50
_DEVKIT = "validation_ground_truth"

Row = tuple[int, list[str]]
"""A line's number and its cells."""


class _Files:
    """The photos under a folder, as a list may spell them."""

    def __init__(self, root: Path) -> None:
        self.root, self.beside = root, image_files(root)
        self.spellings = {_loose(name): path.name for path in self.beside for name in (path.stem, path.name)}

    def find(self, cell: str) -> str | None:
        name = cell.replace("\\", "/")
        # macOS decomposes accents in file names.
        forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        there = (form for form in forms if _like_a_photo(form) and os.path.isfile(self.root / form))  # noqa: PTH113
        return next(there, None) or self.spellings.get(_loose(name))

    def is_comment(self, cells: Sequence[str]) -> bool:
        if not cells[0].startswith("#") or self.find(cells[0]):
            return False
        return bool(re.match(r"#(\s|$)", cells[0])) or not any(map(self.find, filter(_like_a_photo, cells)))

    def in_row(self, cells: Sequence[str]) -> bool:
        named = any(_like_a_photo(cell) or self.find(cell) for cell in cells)
        return named and len(cells) > 1 and not self.is_comment(cells)


def open_listed(table: Path, root: Path, request: Request) -> Photos:
    """The photos under `root` that `table` lists."""
    text, files = read_text(table), _Files(root)
    lines = [line.strip() for line in text.split("\n") if line.strip(' \t,;|"\xa0') and line[0] != "#"]
    single = not any("," in line for line in lines)  # 7,0 is a file and its label
    if (
        lines
        and single
        and all(WORDNET_ID.fullmatch(each) or class_number(each) is not None for each in lines)
    ):
        return _one_label_a_line(table, root, files.beside, _spelt_alike(table, lines))

    header, rows = _header_and_rows(table, text, files)
    samples = [cells for _, cells in rows[:_OPENING_ROWS] if files.in_row(cells)]
    titled = label_title(filter(None, header), request.column, table)
    label_column = header.index(titled) if titled else None
    file_column = _file_column(samples, files.find, label_column)
    split_column = next((at for at, title in enumerate(header) if squeezed(title) in _SPLIT_TITLES), None)
    if label_column is None:
        answers = [at for at, title in enumerate(header) if is_answer(title)]
        label_column = _untitled_label_column(table, samples[0], {file_column, split_column, *answers})
    width = max(len(header), *map(len, samples))
    rows = [(number, cells + [""] * (width - len(cells))) for number, cells in rows]
    split, parts = None, set[str]()
    if split_column not in (None, label_column, file_column):
        parts = {cells[split_column or 0].lower() for _, cells in rows}
        split, rows = _of_split(table, rows, split_column or 0, label_column, request)

    names, labels = [], []
    for number, cells in rows:
        if (name := files.find(cells[file_column])) is None:
            raise InputError(f"{table}, line {number}: there is no image '{cells[file_column]}' under {root}")
        if not cells[label_column]:
            raise InputError(f"{table}, line {number}: '{name}' has no label")
        names.append(os.path.normpath(name).replace(os.sep, "/"))
        labels.append(cells[label_column])
    if (twice := Counter(names).most_common(1)[0])[1] > 1:
        raise InputError(f"{table} lists '{twice[0]}' {twice[1]} times; keep one row for each image")
    photos = Photos(root, names, _spelt_alike(table, labels), "csv")
    photos.split, photos.column = split, titled
    if split and (odd := sorted(part for part in parts - {split} if not is_split(part))):
        fact = f"Only the {split} rows of {table.name} were read, not those of {odd[:5]}."
        photos.notes = [assumed(fact, "give --split none")]
    photos.counts_from_1 = titled in ("TrueLabel", "TargetClass") and "ImageId" in header  # NIPS 2017's
    return photos


def _rows(table: Path, text: str, separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = enumerate(text.split("\n"), 1)
        yield from ((number, line.strip().rsplit(maxsplit=1)) for number, line in lines if line.strip())
        return
    reader, start = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cell.strip(' \t,;|"\xa0') for cell in cells):
                yield start, [cell.strip() for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{table}, line {start}: {error}; is a quotation mark left open?") from error


def _header_and_rows(table: Path, text: str, files: _Files) -> tuple[list[str], list[Row]]:
    for separator in "\t;,| ":
        opening = [cells for _, cells in islice(_rows(table, text, separator), _OPENING_ROWS)]
        if (first := next((at for at, cells in enumerate(opening) if files.in_row(cells)), None)) is not None:
            break
    else:
        raise InputError(f"{table} has no row with an image file and a label, such as: cats/01.jpg,cat")
    # Lines above are a title or a header, unless they follow the header or name an image: then a faulty row.
    above = list(enumerate(opening[:first]))
    headers = [at for at, cells in above if len(cells) > 1 and label_titles(cells)]
    faulty = [at for at, cells in above if _like_a_photo(cells[-1]) and not files.is_comment(cells)]
    if not (headers or faulty) and first and len(opening[first - 1]) == len(opening[first]):
        headers = [first - 1]
    header = opening[headers[-1]] if headers else []
    rows = islice(
        _rows(table, text, separator), headers[-1] + 1 if headers else min(faulty, default=first), None
    )
    return header, [(n, cells) for n, cells in rows if cells != header and not files.is_comment(cells)]


def _like_a_photo(cell: str) -> bool:
    return Path(cell).suffix.lower() in SUFFIXES and "://" not in cell


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _file_column(samples: list[list[str]], find: Callable[[str], str | None], label: int | None) -> int:
    def evidence(column: int) -> tuple[bool, bool, int]:
        cells = [row[column] for row in samples if column < len(row)]
        return any(map(find, cells)), any(map(_like_a_photo, cells)), -column

    return max((column for column in range(len(samples[0])) if column != label), key=evidence)


def _untitled_label_column(table: Path, sample: list[str], taken: set[int | None]) -> int:
    others = [column for column, cell in enumerate(sample) if cell and column not in taken]
    others = [column for column in others if WORDNET_ID.fullmatch(sample[column])] or others
    if len(others) != 1:
        raise InputError(
            f"{table}: cannot tell which column holds the labels; "
            "call it 'label' in a header, or give its title as --label-column"
        )
    return others[0]


def _of_split(
    table: Path, rows: list[Row], column: int, label_column: int, request: Request
) -> tuple[str | None, list[Row]]:
    """The split that is wanted and its rows; all rows if the column turns out to be about something else."""
    splits: dict[str, list[Row]] = {}
    for row in rows:
        splits.setdefault(row[1][column].lower(), []).append(row)
    stated = (request.split or "").lower()
    if stated == WHOLE or (request.found and len(splits) == 1):
        return None, rows
    if not any(map(is_split, splits)) and (request.found or not stated):
        return None, rows
    names = request.splits(splits, table)
    name = next((name for name in names if splits[name][0][1][label_column]), names[0])
    return name, splits[name]


def _spelt_alike(table: Path, labels: Sequence[str]) -> list[str]:
    """One spelling for each class, whatever its letter case or number format."""
    counts = Counter(labels)
    if any(label.isdecimal() for label in counts):
        for label in (label for label in counts if re.fullmatch(r"[1-9][.,]\d{3}", label)):
            raise InputError(
                f"{table}: the label {label} may have a thousands separator; write plain numbers"
            )

    words = [label for label in counts if class_number(label) is None]
    if words and len(counts) > len(words) + 1 and all(map(_MISSING.fullmatch, words)):
        raise InputError(f"{table}: among numbers, '{words[0]}' is no class; label those rows or remove them")

    def plain(label: str) -> str:
        number = None if label.isdecimal() else class_number(label)
        # Kaggle's ImageNet list follows the id with boxes.
        return re.sub(r"^(n\d{8}) \d.*", r"\1", label) if number is None else str(number)

    labels = list(map(plain, labels))
    spelling = {_loose(label): label for label, _ in reversed(Counter(labels).most_common())}
    return [spelling[_loose(label)] for label in labels]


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
