"""Where the optical flow data sets keep their files."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from feint.core.errors import InputError, unknown
from feint.core.io.files import child, entries
from feint.core.io.images import SUFFIXES, image_files

KITTI_FRAMES = ("image_2", "colored_0", "image_0")
SINTEL_PASSES = ("clean", "final", "albedo")
MIDDLEBURY_FRAMES = {f"frame{number:02d}" for number in range(7, 15)}
TRUTH_SUFFIXES = {".flo", ".png"}


@dataclass(frozen=True)
class PairFiles:
    id: str
    first: Path
    second: Path
    truth: Path | None
    names: tuple[str, ...]
    """What a label map or mask of this pair may be called inside its folder, without a suffix."""


@dataclass(frozen=True)
class Layout:
    pairs: list[PairFiles]
    root: Path
    """The folder that holds ``semantic`` and ``instance``, if there are labels."""
    kitti: bool = False
    notes: list[str] = field(default_factory=list)


def by_stem(folder: Path | None, suffixes: set[str] = SUFFIXES) -> dict[str, Path]:
    paths = entries(folder) if folder is not None and folder.is_dir() else []
    return {path.stem.lower(): path for path in paths if path.suffix.lower() in suffixes}


def recognise(folder: Path, split: str | None = None) -> Layout | None:
    """KITTI, Sintel or Middlebury, from the data set's top folder or from any folder of it with frames."""
    words = re.split(r"[/\\\s,]+", split.lower()) if split else []
    rendering = next((word for word in words if word in SINTEL_PASSES), None)
    part = next((word for word in words if word not in SINTEL_PASSES), None)
    # Only the training split has public ground truth, so it is the one that results are reported on.
    spellings = {"train": ["training"], "test": ["testing"], None: ["training", "testing", "test"]}
    chosen = child(folder, *([part] if part else []), *spellings.get(part, []))
    for root in filter(None, (chosen, folder)):
        if layout := _kitti(root) or _sintel(root, rendering) or _middlebury(root):
            if part and root is folder and not folder.name.lower().startswith(part):
                raise InputError(f"{folder} has no split '{part}'; leave the split out")
            return layout
    if part and recognise(folder):
        raise unknown("split", part, [path.name for path in entries(folder) if path.is_dir()])
    return None


def frame_folder(folder: Path) -> Layout:
    """Each frame with the next. ``NAME.flo`` beside a frame, or in ``flow``, is its ground truth."""
    truths = by_stem(child(folder, "flow"), TRUTH_SUFFIXES) | by_stem(folder, {".flo"})
    pairs = [
        PairFiles(first.stem, first, second, truths.get(first.stem.lower()), (first.stem,))
        for first, second in pairwise(image_files(folder))
    ]
    return Layout(pairs, folder)


def _kitti(folder: Path) -> Layout | None:
    frames = by_stem(child(folder, *KITTI_FRAMES))
    if not frames and folder.name.lower() in KITTI_FRAMES:
        frames, folder = by_stem(folder), folder.parent
    scenes = [stem.removesuffix("_10") for stem in frames if stem.endswith("_10")]
    if not scenes:
        return None
    truths = by_stem(child(folder, "flow_occ", "flow_noc"), TRUTH_SUFFIXES)
    pairs = []
    for scene in scenes:
        first, second = f"{scene}_10", f"{scene}_11"
        if second not in frames:
            raise InputError(f"{frames[first]} has no second frame; add {second}.png or remove it")
        pairs.append(PairFiles(scene, frames[first], frames[second], truths.get(first), (first, scene)))
    return Layout(pairs, folder, kitti=True)


def _sintel(folder: Path, rendering: str | None) -> Layout | None:
    if folder.name.lower() in SINTEL_PASSES:
        root, scenes = folder.parent, _folders(folder)
    elif folder.parent.name.lower() in SINTEL_PASSES:
        root, scenes = folder.parent.parent, [folder]
    else:
        root, scenes = folder, _folders(child(folder, *([rendering] if rendering else SINTEL_PASSES)))
    flow = child(root, "flow")
    pairs = []
    for scene in scenes:
        frames = [path for stem, path in by_stem(scene).items() if re.fullmatch(r"frame_\d+", stem)]
        truths = by_stem(flow and child(flow, scene.name), {".flo"})
        for first, second in pairwise(frames):
            if int(second.stem[6:]) == int(first.stem[6:]) + 1:
                name = f"{scene.name}/{first.stem}"
                names = (name, first.stem) if len(scenes) == 1 else (name,)
                pairs.append(PairFiles(name, first, second, truths.get(first.stem.lower()), names))
    if not pairs:
        return None
    return Layout(pairs, root, notes=[f"Sintel's {scenes[0].parent.name} pass."])


def _middlebury(folder: Path) -> Layout | None:
    """A folder per scene; as downloaded, frames and ground truth are in trees of their own."""
    inner = child(folder, "other-data", "other-data-gray", "eval-data", "eval-data-gray") or folder
    scenes = [inner] if "frame10" in by_stem(inner) else _folders(inner)
    scenes = [scene for scene in scenes if scene.name.lower() not in ("semantic", "instance")]
    truth_tree = child(folder, "other-gt-flow") or child(folder.resolve().parent, "other-gt-flow")
    pairs: list[PairFiles] = []
    for scene in scenes:
        frames, name = by_stem(scene), scene.resolve().name
        # A longer run of frames is a video or a class of photos that happens to have these two names.
        numbered = {stem for stem in frames if re.fullmatch(r"frame\d+", stem)}
        if not {"frame10", "frame11"} <= numbered <= MIDDLEBURY_FRAMES:
            if frames and not pairs:
                return None
            continue
        truths = by_stem(truth_tree and child(truth_tree, name), {".flo"}) | by_stem(scene, {".flo"})
        names = (f"{name}/frame10", name, *(["frame10"] if len(scenes) == 1 else []))
        pairs.append(PairFiles(name, frames["frame10"], frames["frame11"], truths.get("flow10"), names))
    return Layout(pairs, folder) if pairs else None


def _folders(folder: Path | None) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()] if folder and folder.is_dir() else []
