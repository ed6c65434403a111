"""Annotation files, however they were saved."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from feint.core.errors import InputError
from feint.core.io.files import read_text
from feint.tracking.data.regions import ToBox, declared_form, mask_box

_DECIMAL = re.compile(r"[-+]?\d+([,.]\d+)?|nan", re.IGNORECASE)


def read_regions(path: Path, *, polygons: bool) -> list[list[float]]:
    """A row per frame: left, top, width, height or, with `polygons`, possibly four corners."""
    rows: list[list[float]] = []
    marks: set[str] = set()
    to_box: ToBox | None = None
    for number, line in _lines(path, remarks=True):
        where = f"{path}, line {number}"
        if line.startswith("#"):  # NumPy writes its header as a remark
            to_box = to_box if rows else declared_form(line.strip("# "), where, remark=True) or to_box
            continue
        if re.match(r"m-?\d+[\s,;]+-?\d", line):
            rows.append(list(mask_box(_numbers(re.split(r"[\s,;]+", line[1:])), where)))
            continue
        fields, used = _fields(line, polygons, where)
        row = _numbers(fields)
        if row is None and not rows and not _numbers(fields[:1]):  # a title or a header
            to_box = declared_form(line, where) or to_box
            continue
        if len(marks := marks | used) > 1:
            raise InputError(f"{where}: the file has both 1.5 and 1,5; use plain decimal points throughout")
        if row is not None and len(row) == 1 and not row[0] > 0:  # a lone NaN or 0 marks an absent target
            row = [0.0] * 4
        if row is None or len(row) not in ((4, 8) if polygons else (4,)):
            corners = ", or the eight numbers of four corners" if polygons else ""
            raise InputError(f"{where}: expected x, y, width, height{corners}, not '{line:.80}'")
        if to_box and len(row) == 4 and min((row := list(to_box(row)))[2:]) < 0 < max(row[:2]):
            raise InputError(f"{where}: read as its header says, '{line:.80}' has a negative size")
        rows.append(row if np.isfinite(row).all() else [0.0] * 4)
    return rows


def read_flags(path: Path) -> np.ndarray:
    """One whole number per frame, on one line or on many."""
    values: list[float] = []
    for number, line in _lines(path):
        row = _numbers(re.split(r"[\s,;]+", line))
        if row is None and (values or line[0].isdigit()):
            raise InputError(f"{path}, line {number}: expected one number per frame, not '{line:.80}'")
        values += row or ()
    return np.nan_to_num(values).astype(int)


def read_attributes(path: Path) -> dict[str, list[str]]:
    """Lines of a sequence's name and its attributes, such as ``Car4  IV, SV``. Names are lowered."""
    rows = [re.split(r"[\s,;]+", line) for _, line in _lines(path)]
    return {name.lower().replace(".", "-"): [word.upper() for word in words] for name, *words in rows}


def _lines(path: Path, *, remarks: bool = False) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(unicodedata.normalize("NFKC", read_text(path)).split("\n"), start=1):
        if ";" not in line and re.search(r'"-?\d+,\d+"', line):  # a spreadsheet quotes decimal commas
            line = ";".join(next(csv.reader([line])))
        line = re.sub(r"""["'`()\[\]\ufeff]""", "", line).replace("|", ";").replace("\u2212", "-")
        kept = line if remarks and line.lstrip().startswith("#") else line.partition("#")[0]
        if line := re.sub(r"^[\s,;]+|[\s,;]+$", "", kept):
            yield number, line


def _fields(line: str, polygons: bool, where: str) -> tuple[list[str], set[str]]:
    """A line's numbers as Python spells them, and the decimal marks that it uses."""
    wide, marks = re.split(r"[\s;]+", line), set(re.findall(r"(?<=\d)\.(?=\d)", line))
    if not ("," in line and len(wide) in (4, 8) and all(map(_DECIMAL.fullmatch, wide))):
        return re.split(r"[\s,;]+", line), marks
    if polygons and ";" not in line and line.count(",") == len(wide) == 4:
        raise InputError(f"{where}: '{line}' may be four corners or have decimal commas; use only commas")
    if any(re.fullmatch(r"[1-9],\d{3}", field) for field in wide):
        raise InputError(f"{where}: '{line}' may have a thousands separator; use plain decimal points")
    return [field.replace(",", ".") for field in wide], marks | {","}


def _numbers(fields: list[str]) -> list[float] | None:
    try:
        return [float(field) for field in fields]
    except ValueError:
        return None
