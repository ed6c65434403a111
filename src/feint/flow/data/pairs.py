"""Pairs of frames from files, a video or tensors, each read when it is needed."""

import shutil
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils.data import DataLoader

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.io import files, video
from feint.core.io.images import checked_pixels, read_image, write_png
from feint.core.io.splits import require_whole
from feint.core.specs import DataSpec
from feint.core.task import Data
from feint.core.vision.label_maps import INSTANCES, Labels
from feint.flow.data.formats import read_flow, write_flo
from feint.flow.data.layouts import Layout, frame_folder, recognise

MAX_FRAME_PIXELS = 3_000_000  # HD1K's fit; an attack works on whole frames, whatever size the model takes
NO_TRUTH = assumed(
    "There is no ground truth: the model's own clean flow is the reference.", "add the true flow"
)


@dataclass
class Pair:
    id: str
    names: Sequence[str]
    """What its label maps and masks may be called."""
    frames: Tensor
    """(1, 2, 3, H, W) in [0, 1]."""
    truth: Tensor | None = None
    """(1, 2, H, W), NaN where it is unknown."""
    labels: Tensor | None = None
    """(1, H, W), as `label_maps.INSTANCES` describes."""

    @property
    def size(self) -> Sequence[int]:
        return self.frames.shape[-2:]

    @property
    def everywhere(self) -> Tensor:
        return self.frames.new_ones((1, *self.size), dtype=torch.bool)

    def showing(self, ids: Sequence[int]) -> Tensor:
        """Where the first frame shows a class in a run of label ids, (1, H, W)."""
        assert self.labels is not None
        return (self.labels >= ids[0] * INSTANCES) & (self.labels < (ids[-1] + 1) * INSTANCES)


class Pairs(Data):
    crop: tuple[int, int] | None = None
    """The height and width of the central part to read, if not all."""

    def __init__(self, ids: Sequence[str], labels: Labels, *, truth: bool) -> None:
        self.ids, self.labels = ids, labels
        self.notes = [] if truth else [NO_TRUTH]

    @abstractmethod
    def _load(self, position: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Two frames, (3, H, W), and the true flow if there is any."""

    @abstractmethod
    def _content(self, position: int) -> str:
        """A fingerprint of what `_load` gives."""

    def names(self, position: int) -> Sequence[str]:
        return (self.ids[position],)

    @cached_property
    def label_kinds(self) -> set[str]:
        """Which of ``semantic`` and ``instance`` any pair has."""
        return {kind for position in range(len(self.ids)) for kind in self.labels.files(self.names(position))}

    def digest(self, positions: Sequence[int]) -> str:
        maps = (path for position in positions for path in self.labels.files(self.names(position)).values())
        return "".join(map(self._content, positions)) + files.digest(maps)

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        pairs = (self._load(position)[:2] for position in positions)
        return [[xxhash.xxh3_64_hexdigest(frame.cpu().numpy().tobytes()) for frame in pair] for pair in pairs]

    def read(self, position: int, device: torch.device | str = "cpu") -> Pair:
        first, second, truth = self._load(position)
        if first[0].numel() > MAX_FRAME_PIXELS:
            raise InputError(
                f"pair {self.ids[position]} is {first.shape[2]} x {first.shape[1]}, over the limit of "
                f"{MAX_FRAME_PIXELS:,} pixels for flow; scale the frames down first, which --size does not do"
            )
        for what, other in (("second frame", second), ("ground truth", truth)):
            if other is not None and other.shape[1:] != first.shape[1:]:
                raise InputError(
                    f"in pair {self.ids[position]}, the first frame is {first.shape[2]} x {first.shape[1]} "
                    f"but the {what} is {other.shape[2]} x {other.shape[1]}; they must have the same size"
                )
        labels = self.labels.read(self.names(position), first.shape[1:])
        if self.crop:
            margins = [
                max(side - kept, 0) // 2 for side, kept in zip(first.shape[1:], self.crop, strict=True)
            ]
            window: Any = (..., *(slice(at, at + kept) for at, kept in zip(margins, self.crop, strict=True)))
            first, second = first[window], second[window]
            truth, labels = (each if each is None else each[window] for each in (truth, labels))
        return Pair(
            self.ids[position],
            self.names(position),
            torch.stack([first, second])[None].to(device),
            truth[None].to(device) if truth is not None and truth.isfinite().any() else None,
            None if labels is None else labels.to(device),
        )

    def save(self, position: int, pair: Pair, folder: Path) -> None:
        """Add `pair` in Middlebury's layout: a video's neighbouring pairs each change their common frame."""
        scene = files.safe_name(pair.id)
        for name, frame in zip(("frame10", "frame11"), pair.frames[0], strict=True):
            write_png(folder / scene / f"{name}.png", frame)
        if pair.truth is not None:
            write_flo(folder / scene / "flow10.flo", pair.truth[0])
        for kind, path in self.labels.files(self.names(position)).items():
            _copy(path, folder / kind / f"{scene}{path.suffix}")


class FilePairs(Pairs):
    def __init__(self, layout: Layout, labels: Path | None) -> None:
        ids, truth = [pair.id for pair in layout.pairs], any(pair.truth for pair in layout.pairs)
        super().__init__(ids, Labels(layout.root, labels), truth=truth)
        self.layout, self.split = layout, layout.split
        self.is_video = all(one.second == following.first for one, following in pairwise(layout.pairs))
        self.notes = [*layout.notes, *self.notes]

    def names(self, position: int) -> Sequence[str]:
        return self.layout.pairs[position].names

    def _load(self, position: int) -> tuple[Tensor, Tensor, Tensor | None]:
        pair = self.layout.pairs[position]
        return read_image(pair.first), read_image(pair.second), read_flow(pair.truth) if pair.truth else None

    def _content(self, position: int) -> str:
        pair = self.layout.pairs[position]
        return files.digest(filter(None, (pair.first, pair.second, pair.truth)))

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        pairs = (self.layout.pairs[position] for position in positions)
        return [[files.digest([pair.first]), files.digest([pair.second])] for pair in pairs]

    def save(self, position: int, pair: Pair, folder: Path) -> None:
        if not self.layout.kitti:
            return super().save(position, pair, folder)
        source, root = self.layout.pairs[position], folder / self.layout.root.resolve().name
        root = root if root.name.lower() in ("training", "testing") else folder
        for path, frame in zip((source.first, source.second), pair.frames[0], strict=True):
            write_png(root / path.resolve().parent.name / f"{path.stem}.png", frame)
        if source.truth:
            _copy(source.truth, root / source.truth.parent.name / source.truth.name)
        for kind, path in self.labels.files(source.names).items():
            _copy(path, root / kind / f"{source.first.stem}{path.suffix}")
        return None


class VideoPairs(Pairs):
    """Each frame with the next, named by the first one's number from 0. Reading in order decodes once."""

    is_video = holds_file = True

    def __init__(self, path: Path, labels: Path | None) -> None:
        ids = [f"{number:06d}" for number in range(video.count_frames(path) - 1)]
        super().__init__(ids, Labels(None, labels), truth=False)
        self.path, self._fingerprint = path, files.digest([path])
        self._frames = video.Frames(path)

    def _load(self, position: int) -> tuple[Tensor, Tensor, None]:
        return checked_pixels(self._frames(position)), checked_pixels(self._frames(position + 1)), None

    def _content(self, position: int) -> str:
        return self._fingerprint


class TensorPairs(Pairs):
    """Items of two frames and perhaps a flow and where it is valid, as torchvision's flow data sets give."""

    def __init__(self, items: Any, labels: Path | None) -> None:
        self.items = items
        truth = len(items) > 0 and self._load(0)[2] is not None
        super().__init__([str(number) for number in range(len(items))], Labels(None, labels), truth=truth)

    def _load(self, position: int) -> tuple[Tensor, Tensor, Tensor | None]:
        from torchvision.transforms.v2.functional import to_image

        first, second, truth, valid = [*self.items[position], None, None, None][:4]
        if second is None or any(getattr(frame, "ndim", 3) not in (2, 3) for frame in (first, second)):
            raise InputError("each item of flow data must hold two frames, and then perhaps the true flow")
        frames = [checked_pixels(to_image(frame).data, "frames") for frame in (first, second)]
        if any(len(frame) not in (1, 3) for frame in frames):
            raise InputError(f"a frame must be shaped (3, H, W) or (1, H, W), not {tuple(frames[0].shape)}")
        if truth is not None:
            truth = torch.as_tensor(truth).detach().float()
            if truth.ndim != 3 or len(truth) != 2:
                raise InputError(f"a true flow must be shaped (2, H, W), not {tuple(truth.shape)}")
            truth = truth if valid is None else truth.where(torch.as_tensor(valid).bool(), torch.nan)
        return frames[0].expand(3, -1, -1), frames[1].expand(3, -1, -1), truth

    def _content(self, position: int) -> str:
        parts = (part.cpu().numpy().tobytes() for part in self._load(position) if part is not None)
        return xxhash.xxh3_64_hexdigest(b"".join(parts))


def open_pairs(spec: DataSpec, *, training: bool = False) -> Pairs:
    spec.refuse("box", "label_column", "label_order", because="optical flow has no use for it")
    pairs = _open(spec.path, spec, training)
    if not pairs.ids:
        raise InputError(
            f"{spec.label} holds no pair of frames; give KITTI, Sintel, Middlebury, FlyingChairs, "
            "a video, or a folder with at least two frames"
        )
    if spec.labels is not None and not pairs.label_kinds:
        raise InputError(
            f"no map in {spec.labels} is named like a first frame, such as {pairs.names(0)[0]}.png"
        )
    return pairs


def _open(source: Any, spec: DataSpec, training: bool) -> Pairs:
    folder = isinstance(source, Path | str) and Path(source).is_dir()
    if folder and (layout := recognise(Path(source), spec.split, training)):
        return FilePairs(layout, spec.labels)
    require_whole(spec.split, spec.label)
    if isinstance(source, Path | str):
        path = Path(source)
        if folder:
            return FilePairs(frame_folder(path), spec.labels)
        if not path.is_file():
            raise InputError(f"no data at {path}")
        if path.suffix.lower() not in video.SUFFIXES:
            raise InputError(f"{path} is not a video; for two frames, give the folder that holds them")
        return VideoPairs(path, spec.labels)
    if isinstance(source, DataLoader):
        source = source.dataset
    elif isinstance(source, tuple | list) and source and all(hasattr(part, "ndim") for part in source):
        parts = [part[None] if source[0].ndim < 4 else part for part in source]
        if len({len(part) for part in parts}) > 1:
            raise InputError("the batches of first frames, second frames and flow differ in length")
        source = list(zip(*parts, strict=True))
    return TensorPairs(source, spec.labels)


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)  # it may be a link
    shutil.copyfile(source, destination)
