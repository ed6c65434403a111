"""A tracking data set: a benchmark's folder, one of its sequences, or a user's video with a first box."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io import video
from feint.core.io.files import child, digest, read_text
from feint.core.io.images import checked_pixels
from feint.core.io.splits import TEST, TRAINING, VALIDATION, WHOLE, choose, require_whole, split_folders
from feint.core.specs import DataSpec
from feint.core.task import Data
from feint.core.threats.base import LEVELS
from feint.tracking.data.annotations import read_attributes
from feint.tracking.data.clips import Clip
from feint.tracking.data.layouts import Target, find_targets, frames_in, holds_sequences, read_clip

NO_TRUTH = assumed(
    "There is no ground truth after the first frame, so the tracker's own clean track is the reference: "
    "the figures say how far an attack moves it, not how well it tracks.",
    "give sequences with a box for each frame",
)
WHOLE_TIGER = assumed(
    "Tiger1 is scored on all 354 frames, as got10k scores it.",
    "delete the first five lines of its annotations, to start where pysot-toolkit does",
)
EAO_LENGTHS = {"2016": (108, 371), "2019": (46, 291)}
"""By VOT's year, as pysot-toolkit has them."""
_LASOT_LISTS = {"train": "training_set.txt", "test": "testing_set.txt"}


class Clips(Data):
    """Annotations are checked at once and read again when needed, so memory stays flat."""

    is_video = True

    def __init__(
        self, sources: Sequence[Target | Clip], attributes: dict[str, list[str]], year: str = ""
    ) -> None:
        self.sources, self.attributes, self.year = sources, attributes, year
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
        if lengths := self.clip(0).eao_lengths:
            self.notes.append(
                assumed(
                    f"EAO is averaged over VOT{year}'s lengths, {lengths[0]} to {lengths[1]} frames.",
                    "take the year out of the folder's name",
                )
            )
        if "Tiger1" in self.ids and len(self.clip(self.ids.index("Tiger1")).regions) == 354:
            self.notes.append(WHOLE_TIGER)

    def clip(self, position: int) -> Clip:
        source = self.sources[position]
        if isinstance(source, Clip):
            return source
        clip = read_clip(source, self._attributes_of(source))
        return replace(clip, eao_lengths=EAO_LENGTHS.get(self.year)) if clip.resets else clip

    def _attributes_of(self, target: Target) -> Sequence[str]:
        if own := child(target.truth.parent, "attrs.txt"):
            return re.findall(r"\w+", read_text(own).upper())
        names = target.name.lower(), target.truth.parent.name.lower()
        return next((self.attributes[name] for name in names if name in self.attributes), ())

    def digest(self, positions: Sequence[int]) -> str:
        state = xxhash.xxh3_64()
        for clip in map(self.clip, positions):
            labels = (
                clip.benchmark,
                clip.regions,
                {k: v.tolist() for k, v in clip.flags.items()},
                clip.attributes,
                *(clip.eao_lengths or ()),
            )
            pixels = "".join(_digests(clip)) if isinstance(clip.source, np.ndarray) else digest(_files(clip))
            state.update(repr((labels, pixels)).encode())
        return state.hexdigest()

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        return [_digests(self.clip(position)) for position in positions]


def _files(clip: Clip) -> Sequence[Path]:
    return [clip.source] if isinstance(clip.source, Path) else list(clip.source)


def _digests(clip: Clip) -> list[str]:
    if isinstance(clip.source, np.ndarray):
        return [xxhash.xxh3_64_hexdigest(frame.tobytes()) for frame in clip.source]
    return [digest([path]) for path in _files(clip)]


def is_tracking_data(spec: DataSpec) -> bool:
    if spec.box is not None:
        return True
    return isinstance(spec.path, str | Path) and Path(spec.path).is_dir() and holds_sequences(Path(spec.path))


def open_clips(spec: DataSpec, *, training: bool = False) -> Clips:
    if not isinstance(spec.path, str | Path):
        return Clips([_of_tensors(spec)], {})
    path = Path(spec.path)
    if not path.exists():
        raise InputError(f"no data at {path}")
    spec.refuse("label_column", "label_order", because="it is for a classifier's labels")
    if spec.box is not None:
        spec.refuse("labels", because="with --box there is no ground truth and no table of attributes")
        require_whole(spec.split, path)
        return Clips([_own_clip(path, spec.box)], {})
    targets, split = _split(path, spec.split, training) if path.is_dir() else ([], None)
    if not targets:
        raise InputError(
            f"{path} holds no OTB, VOT, GOT-10k or LaSOT sequence; "
            "for a video or a folder of frames, give the target with --box left,top,width,height"
        )
    names = "attributes.tsv", "attributes.txt", "tb_100.txt"
    table = spec.labels or child(path, *names) or child(targets[0].truth.resolve().parents[1], *names)
    if table and not table.is_file():
        raise InputError(f"no attribute table at {table}")
    years = re.findall(r"(?<![a-z])vot[-_ a-z]{0,4}(20\d\d)", f"{path.resolve()} {spec.name}".lower())
    clips = Clips(targets, read_attributes(table) if table else {}, years[-1] if years else "")
    clips.split = split
    return clips


def _of_tensors(spec: DataSpec) -> Clip:
    frames, boxes = (
        spec.path if isinstance(spec.path, tuple) and len(spec.path) == 2 else (spec.path, spec.box)
    )
    if not isinstance(frames, Tensor) or frames.ndim != 4 or frames.shape[1] != 3 or boxes is None:
        raise InputError(
            "tracking data is a path, or (frames, boxes): a (T, 3, H, W) tensor with its first box or all"
        )
    regions = torch.as_tensor(boxes).double()
    if regions.shape not in ((4,), (1, 4), (len(frames), 4)) or not regions.view(-1, 4)[0, 2:].min() > 0:
        raise InputError("give the first box, or one for each frame, as left, top, width and height")
    spec.refuse(
        "labels",
        "split",
        "label_column",
        "label_order",
        *["box"] * isinstance(spec.path, tuple),
        because="the frames come with their boxes",
    )
    levels = (checked_pixels(frames, "frames") * LEVELS).round().byte().permute(0, 2, 3, 1).contiguous()
    return Clip("frames", "own", levels.cpu().numpy(), regions.view(-1, 4).tolist())


def _own_clip(path: Path, box: Sequence[float]) -> Clip:
    if min(box[2:]) <= 0:
        raise InputError("the box is left,top,width,height, and its width and height must be positive")
    if path.is_dir():
        if holds_sequences(path):
            raise InputError(f"{path} has annotations of its own; leave out the box")
        return Clip(path.resolve().name, "own", frames_in(path), [list(box)])
    if path.suffix.lower() not in video.SUFFIXES:
        raise InputError(f"{path} is not a video ({', '.join(sorted(video.SUFFIXES))}) or a folder of frames")
    return Clip(path.stem, "own", path, [list(box)])


def _split(path: Path, split: str | None, training: bool) -> tuple[list[Target], str | None]:
    folders = split_folders(path, split, _is_category_or_sequence)
    lists = {name: file for name, listing in _LASOT_LISTS.items() if (file := child(path, listing))}
    if (split or "").lower() == WHOLE or not (split or folders or lists):
        return find_targets(path), None
    if not split and not folders and list(lists) == ["test" if training else "train"]:
        others = _names(*lists.values())
        targets = [target for target in find_targets(path) if target.name.lower() not in others]
        return targets, "train" if training else "test"
    if not split and not training and not lists and len(folders) == 1:
        ((name, folder),) = folders.items()
        return (find_targets(path), None) if name in TRAINING else (find_targets(folder), name)
    # GOT-10k's test split cannot be scored here, so its validation split comes first.
    name = choose([*folders, *lists], split, TRAINING if training else VALIDATION + TEST, path)[0]
    if name in folders:
        return find_targets(folders[name]), name
    return [target for target in find_targets(path) if target.name.lower() in _names(lists[name])], name


def _is_category_or_sequence(folder: Path) -> bool:
    """LaSOT has a category called train, which holds train-1 to train-20."""
    return holds_sequences(folder, 0) or any(folder.glob(f"{folder.name}-[0-9]*/img"))


def _names(listing: Path) -> set[str]:
    return set(read_text(listing).lower().split())
