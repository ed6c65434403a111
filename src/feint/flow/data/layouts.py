"""Where the optical flow data sets keep their files."""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io.files import child, entries, read_text
from feint.core.io.images import SUFFIXES, image_files
from feint.core.io.splits import TEST, TRAINING, VALIDATION, WHOLE, choose, require_whole, split_folders

KITTI_FRAMES = ("image_2", "colored_0", "image_0")
SINTEL_PASSES = ("clean", "final", "albedo")
MIDDLEBURY_FRAMES = {f"frame{number:02d}" for number in range(7, 15)}
FLOW_SUFFIXES = {".flo", ".pfm"}
TRUTH_SUFFIXES = {*FLOW_SUFFIXES, ".png"}
CHAIRS_ENDINGS = (("_img1", "_img2", "_flow"), ("-img_0", "-img_1", "-flow_01"))
"""Of the two frames and the flow, in FlyingChairs and in FlyingChairs2."""
CHAIRS_SPLITS = {"train": "1", "val": "2"}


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
    split: str | None = None
    """The split that a list or a folder's name selected."""
    notes: list[str] = field(default_factory=list)


def by_stem(folder: Path | None, suffixes: set[str] = SUFFIXES) -> dict[str, Path]:
    paths = entries(folder) if folder is not None and folder.is_dir() else []
    return {path.stem.lower(): path for path in paths if path.suffix.lower() in suffixes}


def recognise(folder: Path, split: str | None = None, training: bool = False) -> Layout | None:
    """A known data set, from its top folder or from any folder of it with frames."""
    words = re.split(r"[/\\\s,]+", split.lower()) if split else []
    rendering = next((word for word in words if word in SINTEL_PASSES), None)
    part = next((word for word in words if word not in SINTEL_PASSES), None)

    def within(root: Path, part: str | None) -> Layout | None:
        return _chairs(root, part, training) or _kitti(root) or _sintel(root, rendering) or _middlebury(root)

    splits = {
        name: layout for name, root in split_folders(folder, part).items() if (layout := within(root, WHOLE))
    }
    if splits:
        # KITTI and Sintel publish ground truth for the training split only, so results are reported on it.
        usual = TRAINING if training else ("training", *VALIDATION, *TRAINING)
        name = choose(splits, part, usual + TEST, folder)[0]
        layout = replace(splits[name], split=name)
    else:
        part = WHOLE if part and folder.name.lower().startswith(part) else part
        layout = within(folder, part)
        if layout and not layout.split:
            require_whole(part, folder)
    if layout and rendering and layout.pairs[0].first.parent.parent.name.lower() != rendering:
        raise InputError(f"{folder} has no Sintel pass '{rendering}'; leave it out of --split")
    return layout


def frame_folder(folder: Path) -> Layout:
    """Each frame with the next. ``NAME.flo`` beside a frame, or in ``flow``, is its ground truth."""
    truths = by_stem(child(folder, "flow"), TRUTH_SUFFIXES) | by_stem(folder, FLOW_SUFFIXES)
    pairs = [
        PairFiles(first.stem, first, second, truths.get(first.stem.lower()), (first.stem,))
        for first, second in pairwise(image_files(folder))
    ]
    if pairs and not any(pair.truth for pair in pairs):
        for stray in (path for path in truths.values() if path.suffix.lower() in FLOW_SUFFIXES):
            raise InputError(
                f"{stray} is named like no first frame; call it {pairs[0].id}{stray.suffix} if it is that "
                "frame's flow, or move it away"
            )
    return Layout(pairs, folder)


def _chairs(folder: Path, part: str | None, training: bool) -> Layout | None:
    inner = child(folder, "data") or folder
    for first, second, flow in CHAIRS_ENDINGS:
        if not any(inner.glob(f"*[0-9]{first}.*")):
            continue
        frames, truths = by_stem(inner), by_stem(inner, FLOW_SUFFIXES)
        names = [stem.removesuffix(first) for stem in frames if stem.endswith(first)]
        if not all(map(str.isdecimal, names)) or not any(name + second in frames for name in names):
            return None
        for name in (name for name in names if name + second not in frames):
            raise InputError(f"{frames[name + first]} has no second frame; add {name}{second} or remove it")
        names, split = _chairs_split(inner, names, part, training)
        pairs = [
            PairFiles(n, frames[n + first], frames[n + second], truths.get(n + flow), (n + first, n))
            for n in names
        ]
        return Layout(
            pairs,
            folder,
            split=split,
            notes=[assumed(f"This is FlyingChairs' {split} split.", "give --split")] if split else [],
        )
    return None


def _chairs_split(
    folder: Path, names: list[str], part: str | None, training: bool
) -> tuple[list[str], str | None]:
    """The pairs of the wanted split, by the authors' list of a mark for each pair from 1."""
    name = "FlyingChairs_train_val.txt"
    if part == WHOLE or not (listing := child(folder, name) or child(folder.resolve().parent, name)):
        return names, None
    marks = dict(enumerate(read_text(listing).split(), 1))
    splits = {key: [n for n in names if marks.get(int(n)) == mark] for key, mark in CHAIRS_SPLITS.items()}
    if sum(map(len, splits.values())) < len(names):
        raise InputError(f"{listing} must mark every pair with 1 or 2; to read them all, give --split none")
    usual = TRAINING if training else VALIDATION + TRAINING
    split = choose(filter(splits.get, splits), part, usual, folder)[0]
    return splits[split], split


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
        truths = by_stem(flow and child(flow, scene.name), FLOW_SUFFIXES)
        for first, second in pairwise(frames):
            if int(second.stem[6:]) == int(first.stem[6:]) + 1:
                name = f"{scene.name}/{first.stem}"
                names = (name, first.stem) if len(scenes) == 1 else (name,)
                pairs.append(PairFiles(name, first, second, truths.get(first.stem.lower()), names))
    if not pairs:
        return None
    return Layout(
        pairs,
        root,
        notes=[assumed(f"This is Sintel's {scenes[0].parent.name} pass.", "give the other one's folder")],
    )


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
        truths = by_stem(truth_tree and child(truth_tree, name), FLOW_SUFFIXES) | by_stem(
            scene, FLOW_SUFFIXES
        )
        names = (f"{name}/frame10", name, *(["frame10"] if len(scenes) == 1 else []))
        pairs.append(PairFiles(name, frames["frame10"], frames["frame11"], truths.get("flow10"), names))
    return Layout(pairs, folder) if pairs else None


def _folders(folder: Path | None) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()] if folder and folder.is_dir() else []
