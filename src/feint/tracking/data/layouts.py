"""The folder layouts of OTB, VOT, GOT-10k and LaSOT: recognising, reading and writing them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feint.core.errors import InputError
from feint.core.io.files import child, entries, write_text
from feint.tracking.data.annotations import read_flags, read_regions
from feint.tracking.data.clips import Benchmark, Clip, numbered_images, polygon_box

TAGS = ("camera_motion", "illum_change", "motion_change", "occlusion", "size_change")
PROBED = 6  # folders looked at on each level when only the layout is in question

# OTB has more images than annotations for these; the annotated ones, counted from 1.
ANNOTATED = {
    "david": (300, 770),
    "diving": (1, 215),
    "football1": (1, 74),
    "freeman3": (1, 460),
    "freeman4": (1, 283),
    "tiger1": (6, 354),
}
_TRUTH = re.compile(r"groundtruth(?P<rect>_rect)?(\.(?P<target>\d+))?\.(txt|csv)", re.IGNORECASE)


class Layout(NamedTuple):
    frames: str
    truth: str
    flags: tuple[str, ...] = ()


LAYOUTS: dict[Benchmark, Layout] = {
    "otb": Layout("img", "groundtruth_rect.txt"),
    "vot": Layout("color", "groundtruth.txt", tuple(f"{tag}.tag" for tag in TAGS)),
    "got10k": Layout("", "groundtruth.txt", ("cover.label", "absence.label")),
    "lasot": Layout("img", "groundtruth.txt", ("full_occlusion.txt", "out_of_view.txt")),
    "own": Layout("", "groundtruth.txt"),
}


class Target(NamedTuple):
    name: str
    truth: Path


def _truth_files(folder: Path) -> list[Path]:
    return (
        [path for path in entries(folder) if _TRUTH.fullmatch(path.name)] if _may_hold_truth(folder) else []
    )


def _may_hold_truth(folder: Path) -> bool:
    return any(_TRUTH.fullmatch(path.name) for path in folder.iterdir())  # sorting thousands of names is slow


def _folders(folder: Path) -> Iterator[Path]:
    return (path for path in entries(folder) if path.is_dir())


def holds_sequences(folder: Path, depth: int = 2) -> bool:
    if _may_hold_truth(folder):
        return True
    inner = (path for path in folder.iterdir() if path.is_dir())
    return depth > 0 and any(holds_sequences(path, depth - 1) for path in islice(inner, PROBED))


def find_targets(folder: Path, depth: int = 2) -> list[Target]:
    """Every annotated target in a sequence's folder, or in a folder of such folders."""
    if files := _truth_files(folder):
        filled = [
            path for path in files if len(files) == 1 or path.read_bytes().strip()
        ]  # Human4's first is empty
        numbers = [match["target"] for path in filled if (match := _TRUTH.fullmatch(path.name))]
        if len(set(numbers)) < len(numbers) or not filled:
            raise InputError(f"sequence {folder.name}: keep one annotation file for each target")
        name = folder.resolve().name
        return [Target(f"{name}-{n}" if n else name, path) for n, path in zip(numbers, filled, strict=True)]
    found = {inner: find_targets(inner, depth - 1) for inner in _folders(folder)} if depth else {}
    if any(target.truth.parent == inner for inner, targets in found.items() for target in targets):
        for inner in (inner for inner, targets in found.items() if not targets and len(frames_in(inner)) > 1):
            raise InputError(
                f"sequence {inner.name} has frames but no groundtruth.txt or groundtruth_rect.txt"
            )
    return [target for targets in found.values() for target in targets]


def frames_in(folder: Path) -> list[Path]:
    return numbered_images(child(folder, "img", "color", "imgs", "images", "frames") or folder)


def _benchmark(truth: Path) -> Benchmark:
    folder = truth.parent
    if "_rect" in truth.name.lower():
        return "otb"
    if child(folder, "meta_info.ini", *LAYOUTS["got10k"].flags) or folder.name.lower().startswith("got-10k_"):
        return "got10k"
    if child(folder, *LAYOUTS["lasot"].flags):
        return "lasot"
    return (
        "vot" if child(folder, "color", *LAYOUTS["vot"].flags, *(f"{tag}.label" for tag in TAGS)) else "own"
    )


def read_clip(target: Target, attributes: Sequence[str] = ()) -> Clip:
    name, folder, benchmark = target.name, target.truth.parent, _benchmark(target.truth)
    regions = read_regions(target.truth, polygons=benchmark in ("vot", "own"))
    benchmark = "vot" if any(len(region) == 8 for region in regions) else benchmark
    if benchmark == "vot" and len(regions) == 1:  # resets need the truth in every frame
        benchmark, regions = "own", [list(polygon_box(regions[0])) if len(regions[0]) == 8 else regions[0]]
    frames = frames_in(folder)
    if len(frames) > len(regions) > 1 and name.lower() in ANNOTATED:
        first, last = ANNOTATED[name.lower()]
        frames = frames[first - 1 : last] or frames
    if len(frames) != len(regions) and not (len(regions) == 1 and frames):
        raise InputError(
            f"sequence {name} has {len(frames)} frames but {len(regions)} boxes in {target.truth.name}; "
            "give one line for each frame, with zeros where the target is absent, or only the first"
        )
    clip = Clip(name, benchmark, frames, regions, attributes=attributes)
    for file in LAYOUTS[benchmark].flags if clip.labelled else ():
        if path := child(folder, file, file.replace(".tag", ".label")):
            flags = read_flags(path)
            if len(flags) > len(frames) or (len(flags) < len(frames) and benchmark != "vot"):
                raise InputError(
                    f"sequence {name} has {len(frames)} frames but {len(flags)} values in {path.name}"
                )
            clip.flags[file] = np.pad(flags, (0, len(frames) - len(flags)))  # VOT's tag files stop early
    if not regions or clip.box(0) is None:
        raise InputError(f"sequence {name} has no target in its first frame, so a tracker cannot start")
    return clip


def frame_path(clip: Clip, folder: Path, index: int) -> Path:
    return folder / LAYOUTS[clip.benchmark].frames / f"{index + 1:08d}.png"


def write_annotations(clip: Clip, folder: Path) -> None:
    """Write what `read_clip` needs beside the frames."""
    lines = (",".join(repr(float(value)).removesuffix(".0") for value in region) for region in clip.regions)
    write_text(folder / LAYOUTS[clip.benchmark].truth, "\n".join(lines) + "\n")
    for name, flags in clip.flags.items():
        write_text(folder / name, ("," if clip.benchmark == "lasot" else "\n").join(map(str, flags)) + "\n")
    if clip.attributes:
        write_text(folder / "attrs.txt", ", ".join(clip.attributes) + "\n")
