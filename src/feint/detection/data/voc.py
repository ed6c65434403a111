"""Pascal VOC's XML files."""

from pathlib import Path
from xml.etree import ElementTree

from feint.core.errors import InputError
from feint.core.io.files import child, entries, read_text
from feint.core.specs import DataSpec
from feint.dense import listing as dense
from feint.dense.classes import VOC
from feint.dense.listing import Listing
from feint.detection.data.annotations import Annotation


def xml_files(folder: Path | None) -> dict[str, Path]:
    return {path.stem: path for path in entries(folder) if path.suffix.lower() == ".xml"} if folder else {}


def open_voc(root: Path, spec: DataSpec, training: bool) -> Listing:
    """The benchmark's folders, or photos with their XML files beside them or in `--labels`."""
    files = xml_files(spec.labels or child(root, "Annotations") or root)
    listing, names = dense.voc_listing(root, "Main", files, spec, training), dict[str, int]()
    annotations = [_annotation(file, names) for _, file in listing.files]
    # A class of the benchmark's that no image shows can still be invented.
    listing.names = [*names, *(name for name in VOC if name not in names and names.keys() <= set(VOC))]
    listing.annotation, listing.ordered = annotations.__getitem__, False
    return listing


def _annotation(file: Path, names: dict[str, int]) -> Annotation:
    try:
        top = ElementTree.fromstring(read_text(file).lstrip("\ufeff \n"))
        objects = top.findall("object")  # a person's parts have boxes too, one level down
        corners = [
            [float(each.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax")]
            for each in objects
        ]
        height, width = (int(float(top.findtext(f"size/{tag}") or 0)) for tag in ("height", "width"))
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{file} is not a Pascal VOC annotation ({error})") from error
    return Annotation(
        [[left - 1, upper - 1, right, lower] for left, upper, right, lower in corners],  # from 1, inclusive
        [names.setdefault(each.findtext("name", "").strip(), len(names)) for each in objects],
        (height, width) if height and width else None,
        difficult=[each.findtext("difficult", "").strip().lower() in ("1", "true") for each in objects],
    )
