"""A tracking data set: a benchmark's folder, one of its sequences, or a user's video with a first box."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import xxhash

from feint.core.errors import InputError, unknown
from feint.core.io import video
from feint.core.io.files import child, digest, read_text
from feint.core.specs import DataSpec
from feint.core.task import Data
from feint.tracking.data.annotations import read_attributes
from feint.tracking.data.clips import Clip, numbered_images
from feint.tracking.data.layouts import Target, find_targets, holds_sequences, read_clip

NO_TRUTH = (
    "There is no ground truth after the first frame, so the tracker's own clean track is the reference: "
    "the figures say how far an attack moves it, not how well it tracks."
)
_LASOT_LISTS = {"train": "training_set.txt", "test": "testing_set.txt"}


class Clips(Data):
    """Annotations are checked at once and read again when needed, so memory stays flat."""

    def __init__(self, sources: Sequence[Target | Clip], attributes: dict[str, list[str]]) -> None:
        self.sources, self.attributes = sources, attributes
        self.ids = [source.name for source in sources]
        if twins := [name for name, count in Counter(self.ids).items() if count > 1]:
            raise InputError(f"there are two sequences called {twins[0]}; rename one, or give one data set")
        kinds = {(clip.resets, clip.labelled) for clip in map(self.clip, range(len(sources)))}
        if len({resets for resets, _ in kinds}) > 1:
            raise InputError(
                "VOT sequences are scored with resets and the others without; evaluate them apart"
            )
        self.labelled = all(labelled for _, labelled in kinds)
        self.notes = [] if self.labelled else [NO_TRUTH]

    def clip(self, position: int) -> Clip:
        source = self.sources[position]
        if isinstance(source, Clip):
            return source
        if own := child(source.truth.parent, "attrs.txt"):
            return read_clip(source, re.findall(r"\w+", read_text(own).upper()))
        names = source.name.lower(), source.truth.parent.name.lower()
        return read_clip(
            source, next((self.attributes[name] for name in names if name in self.attributes), ())
        )

    def digest(self, positions: Sequence[int]) -> str:
        state = xxhash.xxh3_64()
        for clip in map(self.clip, positions):
            labels = (
                clip.benchmark,
                clip.regions,
                {k: v.tolist() for k, v in clip.flags.items()},
                clip.attributes,
            )
            pixels = digest(_files(clip))
            state.update(repr((labels, pixels)).encode())
        return state.hexdigest()

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        return [[digest([path]) for path in _files(clip)] for clip in map(self.clip, positions)]


def _files(clip: Clip) -> Sequence[Path]:
    return [clip.source] if isinstance(clip.source, Path) else clip.source


def is_tracking_data(spec: DataSpec) -> bool:
    if spec.box is not None:
        return True
    return isinstance(spec.path, str | Path) and Path(spec.path).is_dir() and holds_sequences(Path(spec.path))


def open_clips(spec: DataSpec, *, training: bool = False) -> Clips:
    if not isinstance(spec.path, str | Path):
        raise InputError("tracking data is a path: a folder of sequences, or a video with a box")
    path = Path(spec.path)
    if not path.exists():
        raise InputError(f"no data at {path}")
    if spec.box is not None:
        return Clips([_own_clip(path, spec.box)], {})
    targets = _split(path, spec.split, training) if path.is_dir() else []
    if not targets:
        raise InputError(
            f"{path} holds no OTB, VOT, GOT-10k or LaSOT sequence; "
            "for a video or a folder of frames, give the target with --box left,top,width,height"
        )
    names = "attributes.tsv", "attributes.txt", "tb_100.txt"
    table = spec.labels or child(path, *names) or child(targets[0].truth.resolve().parents[1], *names)
    if table and not table.is_file():
        raise InputError(f"no attribute table at {table}")
    return Clips(targets, read_attributes(table) if table else {})


def _own_clip(path: Path, box: Sequence[float]) -> Clip:
    if min(box[2:]) <= 0:
        raise InputError("the box is left,top,width,height, and its width and height must be positive")
    if path.is_dir():
        if holds_sequences(path):
            raise InputError(f"{path} has annotations of its own; leave out the box")
        return Clip(path.resolve().name, "own", numbered_images(path), [list(box)])
    if path.suffix.lower() not in video.SUFFIXES:
        raise InputError(f"{path} is not a video ({', '.join(sorted(video.SUFFIXES))}) or a folder of frames")
    return Clip(path.stem, "own", path, [list(box)])


def _split(path: Path, split: str | None, training: bool) -> list[Target]:
    # GOT-10k's test split cannot be scored here, so its validation split comes first.
    wanted = [split.lower()] if split else ["train"] if training else ["val", "test"]
    folders = {name: folder for name in ("train", "val", "test", *wanted) if (folder := child(path, name))}
    lists = {name: file for name, listing in _LASOT_LISTS.items() if (file := child(path, listing))}
    if chosen := next((folders[name] for name in wanted if name in folders), None):
        return find_targets(chosen)
    if listing := next((lists[name] for name in wanted if name in lists), None):
        return [target for target in find_targets(path) if target.name.lower() in _names(listing)]
    if training and not split and "test" in lists:
        return [target for target in find_targets(path) if target.name.lower() not in _names(lists["test"])]
    if split and not (folders or lists):
        raise InputError(f"{path} has no splits; leave out the split")
    if split or len(folders) > 1 or (folders and training):
        raise unknown("split", wanted[0], [*folders, *lists])
    return find_targets(path)


def _names(listing: Path) -> set[str]:
    return set(read_text(listing).lower().split())
