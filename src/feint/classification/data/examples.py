"""A data set as one model meets it: its pixels, and labels that are its outputs."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from feint.classification.data.archives import write_archive
from feint.classification.data.label_order import MEANINGS, Order, compare_orders, label_orders, usual_order
from feint.classification.data.sources import UNLABELLED, Images, Item, Photos
from feint.classification.models.classifier import Classifier
from feint.core.advice import assumed
from feint.core.engine.devices import device_of, frozen_eval
from feint.core.errors import InputError
from feint.core.io.files import digest, entries, replacing, safe_name
from feint.core.io.images import MAX_ATTACKED_PIXELS, MAX_PIXELS, image_files, open_image, size_of, write_png
from feint.core.notes import notes_of
from feint.core.randomness import seeded
from feint.core.task import Data

_ABOUT_INPUT = re.compile("shape|size|dimension|channel|height|width|device|cpu", re.IGNORECASE)


MAX_LOADED_VALUES = 500_000_000
ORDER_SAMPLE = 48
NO_LABELS = assumed(
    "The data has no labels: the model's own clean answers are the reference.", "give --labels"
)


class Examples(Data):
    def __init__(
        self, images: Images, model: Classifier, order: str | None = None, *, training: bool = False
    ) -> None:
        """`order` is the stated order of the labels. A model in `training` need not fit them yet."""
        self.images, self.model, self.ids, self.order = images, model, images.ids, order
        self.channels, self.shape, self.outputs = self._try_model()
        self.labelled, self.split = images.labelled, images.split
        self.notes = [*[NO_LABELS] * (not self.labelled), *images.notes]
        self.to_output: Order = int
        self._ahead: dict[tuple[int, ...], Iterator[tuple[Tensor, int]]] = {}
        if self.labelled:
            self._settle_order(training)
        elif order:
            raise InputError("--label-order does not apply: the data has no labels")
        names = () if images.from_dataset else images.names or ()
        self.class_names = dict(enumerate(model.classes or ())) or {
            self.to_output(label): name for label, name in enumerate(names)
        }

    def _try_model(self) -> tuple[int, torch.Size, int]:
        """The channels that the model takes, and the shape and number of outputs of the first image."""
        image = self.images.read([0])[0][0]
        self._attacked_pixels(0, size_of(image))
        errors: list[str] = []
        for channels in (1, 3) if self.model.channels == 1 else (3, 1):
            pixels = self.model.pixels(image, channels)
            try:
                # A model that flattens with view(-1, 784) takes three colours for three images.
                if len(scores := self._scores(pixels)) != 1:
                    raise RuntimeError(f"it returns scores shaped {tuple(scores.shape)} for one image")
                return channels, pixels.shape, scores.shape[1]
            except (RuntimeError, AssertionError, TypeError) as error:
                if re.search("Half|BFloat16", str(error)):
                    raise InputError(
                        "the model holds half-precision constants that cannot be converted, as a frozen "
                        "TorchScript model does; give it unfrozen, or freeze it in float32"
                    ) from error
                if not errors and not _ABOUT_INPUT.search(str(error)):
                    raise
                errors.append(f"the model fails on an image shaped {tuple(pixels.shape)}: {error}")
        if isinstance(image, Tensor) and self.model.channels not in (None, len(image)):
            raise InputError(
                f"{errors[0]}; the model takes {self.model.channels} channels and the data has {len(image)}, "
                "so convert the data, or do that inside the model"
            )
        on_cpu = device_of(self.model).type == "cpu"
        elsewhere = "" if on_cpu else ", and if it only runs on the CPU, --device cpu"
        raise InputError(f"{errors[0]}; if it needs another input size, give --size{elsewhere}")

    def _scores(self, pixels: Tensor) -> Tensor:
        device = device_of(self.model)
        with frozen_eval(self.model, device) as model, torch.no_grad(), seeded("first image"):
            return model(pixels[None].to(device, copy=True))

    def _settle_order(self, training: bool) -> None:
        images, known = self.images, self.model.classes
        orders = label_orders(images, known, self.outputs)
        if self.order and self.order not in orders:
            choices = f"choose from {', '.join(orders)}" if orders else "give the model's names as --classes"
            raise InputError(f"--label-order {self.order} does not suit these labels and outputs; {choices}")
        self.to_output = orders[self.order] if self.order else usual_order(images, known, self.outputs)
        sample = images.spread(ORDER_SAMPLE)
        labels = {at: images.labels[at] if images.labels else images.read([at])[0][1] for at in sample}
        named = range(0 if images.from_dataset else len(images.names or ()))
        present = sorted({*(images.labels or labels.values()), *named})
        mapped = {name: list(map(order, present)) for name, order in orders.items()}
        usual = list(map(self.to_output, present))
        rivals = {
            name: orders[name]
            for name, outputs in mapped.items()
            if outputs != usual and min(outputs) >= 0 and max(outputs) < self.outputs and not self.order
        }
        if rivals and not training:
            meaning = next((MEANINGS[name] for name in mapped if mapped[name] == usual), MEANINGS["names"])
            answers = self._answers(labels, list(rivals.values()))
            self.notes = [
                *self.notes,
                *compare_orders(self.to_output, rivals, answers, self.outputs, meaning),
            ]
        self._check_labels(usual, "".join(f", or if {MEANINGS[n]}, give --label-order {n}" for n in rivals))
        if images.from_dataset and usual != present:
            self.order = self.order or "names"

    def _answers(self, labels: dict[int, int], rivals: Sequence[Order]) -> Iterator[tuple[int, int]]:
        """Labels on which the orders differ, each with the model's answer, from all over the data."""
        for position in np.random.default_rng(0).permutation(list(labels)).tolist():
            if any(order(labels[position]) != self.to_output(labels[position]) for order in rivals):
                try:
                    answer = int(self._scores(self._prepared(position)[0]).argmax())
                except (InputError, RuntimeError):  # the run names such an image if it comes to it
                    continue
                yield labels[position], answer

    def _check_labels(self, labels: Sequence[int], hint: str = "") -> None:
        for label in (label for label in (max(labels), min(labels)) if not 0 <= label < self.outputs):
            raise InputError(
                f"label {label} is beyond the model's {self.outputs} classes (0 to {self.outputs - 1}); "
                f"check that the labels start at 0 and belong to this model{hint}"
                + "".join(f". {note[:-1]}" for note in notes_of(self.model) if "output=" in note)
            )

    def _attacked_pixels(self, position: int, size: tuple[int, int]) -> int:
        """How many pixels an image of this size has once the model has prepared it, if memory allows."""
        pixels, preprocessing = math.prod(size), self.model.preprocessing
        image = f"image {self.ids[position]} is {size[1]} x {size[0]}"
        if preprocessing is not None:
            pixels = math.prod(preprocessing.size) if preprocessing.is_larger(*size) else pixels
            if math.prod(preprocessing.size) * max(size) > MAX_PIXELS * min(size):
                raise InputError(
                    f"{image}: scaled to the model's input, it would be over the limit of {MAX_PIXELS:,} "
                    "pixels; crop or remove it"
                )
        if pixels > MAX_ATTACKED_PIXELS:
            raise InputError(
                f"{image}, over the limit of {MAX_ATTACKED_PIXELS:,} pixels for a model's input; give --size"
            )
        return pixels

    @cached_property
    def largest(self) -> int:
        """The number of values in the largest image that could be found quickly."""
        pixels = (self._attacked_pixels(position, size) for position, size in self.images.sizes())
        return max(self.shape.numel(), self.shape[0] * max(pixels, default=0))

    def _prepared(self, position: int, item: Item | None = None) -> tuple[Tensor, int]:
        image, label = item or self.images.read([position])[0]
        self._attacked_pixels(position, size_of(image))
        return self.model.pixels(image, self.channels), label

    def _decoding(self, positions: Sequence[int]) -> Iterator[tuple[Tensor, int]]:
        """Starts at once. Decoding releases the GIL, and each photo shrinks before the next is read."""
        pool = ThreadPoolExecutor(torch.get_num_threads())
        prepared = pool.map(self._prepared, positions)  # dropping it cancels those that have not begun
        pool.shutdown(wait=False)
        return prepared

    def prefetch(self, positions: Sequence[int]) -> None:
        if isinstance(self.images, Photos) and len(positions) * self.largest <= MAX_LOADED_VALUES:
            self._ahead = dict(
                [*list(self._ahead.items())[-1:], (tuple(positions), self._decoding(positions))]
            )

    def load(self, positions: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """Images, which may differ in size, and their labels; `UNLABELLED` where there is none."""
        items, values = [], 0
        if isinstance(self.images, Photos):
            prepared = self._ahead.pop(tuple(positions), None) or self._decoding(positions)
        else:
            prepared = map(self._prepared, positions, self.images.each(positions))
        for item in prepared:
            items.append(item)
            if (values := values + item[0].numel()) > MAX_LOADED_VALUES:
                del prepared
                raise InputError(
                    f"the images from {self.ids[positions[0]]} on are over the limit of "
                    f"{MAX_LOADED_VALUES:,} values in memory at once; give --size"
                )
        labels = [label if label == UNLABELLED else self.to_output(label) for _, label in items]
        if self.labelled:
            self._check_labels(labels)
        return [image for image, _ in items], torch.tensor(labels)

    def digest(self, positions: Sequence[int]) -> str:
        return self.fingerprints(positions)[0]

    def fingerprints(self, positions: Sequence[int]) -> tuple[str, list[str]]:
        each = self.digests(positions)
        return xxhash.xxh3_64_hexdigest("".join([*each, self.order or ""]).encode()), each

    def digests(self, positions: Sequence[int]) -> list[str]:
        return self.images.digests(positions)

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        if isinstance(self.images, Photos):  # reading a file is far quicker than decoding it
            return [[digest([self.images.root / self.ids[position]])] for position in positions]
        items = self.images.each(positions)
        return [[xxhash.xxh3_64_hexdigest(np.asarray(image).tobytes())] for image, _ in items]

    def class_name(self, output: int) -> str:
        """Its first synonym, with its number where another class has the same."""
        name = self.class_names.get(output, str(output)).partition(",")[0]
        return f"{name} ({output})" if self._namesakes[name] > 1 else name

    @cached_property
    def _namesakes(self) -> Counter[str]:
        return Counter(name.partition(",")[0] for name in self.class_names.values())

    @property
    def _keeps_folders(self) -> bool:
        """Otherwise saved images are labelled by output, so that reading them needs no option."""
        return self.images.layout == "folders" and not self.order

    def save(self, position: int, pixels: Tensor, label: int, folder: Path) -> None:
        """Write one image where reading `folder` as a data set gives it the same label."""
        parts = self.ids[position].split("/")
        if not self._keeps_folders:
            parts = [str(label), "_".join(parts)]
        # Any other suffix stays in the name, since a.jpg and a.png may both exist.
        name = parts[-1] if parts[-1].count(".") > 1 else parts[-1].removesuffix(".png")
        write_png(folder.joinpath(*map(safe_name, parts[:-1]), f"{safe_name(name)}.png"), pixels)

    def finish_saving(self, folder: Path) -> None:
        if self._keeps_folders:
            for name in self.images.names or ():  # absent classes still hold their place in the order
                (folder / safe_name(name)).mkdir(exist_ok=True)
            return
        saved = [file for path in entries(folder) if path.is_dir() for file in image_files(path)]
        if self.images.layout == "csv":
            with (
                replacing(folder / "labels.csv") as path,
                path.open("w", newline="", encoding="utf-8") as file,
            ):
                rows = [(f"{png.parent.name}/{png.name}", png.parent.name) for png in saved]
                csv.writer(file).writerows([("file", "label"), *rows])
        elif self.images.layout in ("cifar", "safetensors", "npz"):
            saved.sort(key=lambda png: int(png.stem))
            pixels = np.stack(
                [np.asarray(open_image(png)).transpose(2, 0, 1)[: self.shape[0]] for png in saved]
            )
            write_archive(
                self.images.layout, folder, pixels, np.array([int(png.parent.name) for png in saved])
            )
