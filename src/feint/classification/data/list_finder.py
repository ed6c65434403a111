"""Finding the list that labels a folder of photos, so that none is passed over."""

import re
from collections.abc import Sequence
from pathlib import Path

from feint.core.io.files import child
from feint.core.io.images import image_files

IMAGENET_LISTS = (
    "LOC_val_solution.csv",
    "imagenet_2012_validation_synset_labels.txt",
    "ILSVRC2012_validation_ground_truth.txt",
)
PHOTO_FOLDERS = ("images", "imgs", "img")
"""Names of a folder that holds all of a data set's photos, and is no class."""
_TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx")
_ABOUT_LABELS = re.compile(
    r"label|annotation|ground.?truth|^metadata\.|^dev_dataset\.|^images\.csv", re.IGNORECASE
)


def usual_list(folder: Path, loose: bool) -> Path | None:
    """A list whose name says that it is this folder's. `loose` photos are not in class folders."""
    table = child(folder, "labels.csv", "labels.tsv", "labels.txt", *IMAGENET_LISTS)
    if not loose:
        return table if table and table.suffix.lower() != ".txt" else None
    beside = (f"{folder.name}.txt", f"{folder.name}.csv", *IMAGENET_LISTS * ("val" in folder.name.lower()))
    return table or child(folder, "val.txt") or child(folder.parent, *beside)


def other_lists(folder: Path, photos: Sequence[str]) -> list[Path]:
    """The tables in a folder, or beside it and named after it, that mention its photos or labels."""
    stems = {photo.rpartition("/")[2].rpartition(".")[0].lower() for photo in photos}

    def mentions(table: Path) -> bool:
        with table.open("rb") as file:
            opening = file.read(2**16).replace(b"\0", b"").decode(errors="replace").lower()
        cells = re.split(r'[\r\n\t,;|"/\\]+', opening) + opening.split()
        # A bare number could be anything, unless a header announces labels.
        found = {cell for cell in cells if Path(cell).stem in stems}
        return any(not re.fullmatch(r"[\d.]+", cell) for cell in found) or bool(found and "label" in opening)

    name, parent = folder.name.lower(), folder.parent
    beside = parent.glob("*.*") if name in PHOTO_FOLDERS else parent.glob(f"{folder.name}[_-]*.*")
    tables = [path for path in (*folder.iterdir(), *beside) if path.suffix.lower() in _TABLES]
    tables = [table for table in sorted(tables) if table.is_file() and not table.name.startswith(".")]
    own = [table for table in tables if table.parent == folder and table.suffix.lower() != ".json"]
    return [table for table in tables if (table in own and about_labels(table)) or mentions(table)]


def about_labels(table: Path) -> bool:
    return bool(_ABOUT_LABELS.search(table.name))


def photos_of(table: Path, folder: Path, *likely: str) -> Path:
    """Where a list's file names start: in `folder`, or in a `likely` subfolder that the list leaves out."""
    names = (*likely, *(() if image_files(folder) else PHOTO_FOLDERS))
    for inner in (child(folder, name) for name in names):
        if inner and inner.is_dir() and image_files(inner):
            text = table.read_bytes().replace(b"\\", b"/").replace(b"\0", b"")
            return (
                folder if re.search(rb"(?<![\w/])(\./)?%b/" % re.escape(inner.name.encode()), text) else inner
            )
    return folder
