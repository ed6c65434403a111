"""A data set as one model meets it: its pixels, and labels that are its outputs."""

import csv
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from feint.classification.data.archives import write_archive
from feint.classification.data.labels import match_classes
from feint.classification.data.sources import UNLABELLED, Images, Photos
from feint.classification.models.classifier import Classifier
from feint.core.engine.devices import device_of, frozen_eval
from feint.core.errors import InputError
from feint.core.io.files import digest, entries, replacing, safe_name
from feint.core.io.images import image_files, open_image, write_png
from feint.core.randomness import seeded
from feint.core.task import Data

_ABOUT_INPUT = re.compile("shape|size|dimension|channel|height|width|device|cpu", re.IGNORECASE)


class Examples(Data):
    def __init__(self, images: Images, model: Classifier) -> None:
        self.images, self.model, self.ids = images, model, images.ids
        self.channels, self.shape, self.outputs = self._try_model()
        self.to_output = images.names and match_classes(
            images.names, model.classes, self.outputs, ordered=images.ordered
        )
        self._check_labels(self.to_output or getattr(images, "labels", []))
        self.class_names = dict(enumerate(model.classes or ())) or dict(
            zip(self.to_output or (), images.names or (), strict=True)
        )
        if self.load([0])[1][0] == UNLABELLED:
            self.labelled = False
            self.notes = ["The data has no labels: the model's own clean answers are the reference."]

    def _try_model(self) -> tuple[int, torch.Size, int]:
        """The channels that the model takes, and the shape and number of outputs of the first image."""
        image = self.images.read([0])[0][0]
        device = device_of(self.model)
        errors: list[str] = []
        for channels in (1, 3) if self.model.channels == 1 else (3, 1):
            pixels = self.model.pixels(image, channels)
            try:
                with frozen_eval(self.model, device) as model, torch.no_grad(), seeded("first image"):
                    return channels, pixels.shape, model(pixels[None].to(device, copy=True)).shape[1]
            except (RuntimeError, AssertionError, TypeError) as error:
                if not errors and not _ABOUT_INPUT.search(str(error)):
                    raise
                errors.append(f"the model fails on an image shaped {tuple(pixels.shape)}: {error}")
        elsewhere = ", and if it only runs on the CPU, --device cpu" if device.type != "cpu" else ""
        raise InputError(f"{errors[0]}; if it needs another input size, give --size{elsewhere}")

    def _check_labels(self, labels: Sequence[int]) -> None:
        if (highest := max(labels, default=0)) >= self.outputs:
            raise InputError(
                f"label {highest} is beyond the model's {self.outputs} classes (0 to {self.outputs - 1}); "
                "check that the labels start at 0 and belong to this model"
            )

    def load(self, positions: Sequence[int]) -> tuple[list[Tensor], Tensor]:
        """Images, which may differ in size, and their labels; `UNLABELLED` where there is none."""

        def fetch(some: Sequence[int]) -> list[tuple[Tensor, int]]:
            return [
                (self.model.pixels(image, self.channels), label) for image, label in self.images.read(some)
            ]

        if isinstance(self.images, Photos):  # decoding releases the GIL; each photo shrinks before the next
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                items = [item for (item,) in pool.map(fetch, [[position] for position in positions])]
        else:
            items = fetch(positions)
        labels = [self.to_output[label] if self.to_output else label for _, label in items]
        self._check_labels(labels)
        return [image for image, _ in items], torch.tensor(labels)

    def digest(self, positions: Sequence[int]) -> str:
        return xxhash.xxh3_64_hexdigest("".join(self.digests(positions)).encode())

    def digests(self, positions: Sequence[int]) -> list[str]:
        return self.images.digests(positions)

    def contents(self, positions: Sequence[int]) -> list[list[str]]:
        if isinstance(self.images, Photos):  # reading a file is far quicker than decoding it
            return [[digest([self.images.root / self.ids[position]])] for position in positions]
        items = self.images.read(positions)
        return [[xxhash.xxh3_64_hexdigest(np.asarray(image).tobytes())] for image, _ in items]

    def class_name(self, output: int) -> str:
        return self.class_names.get(output, str(output)).partition(",")[0]

    def save(self, position: int, pixels: Tensor, label: int, folder: Path) -> None:
        """Write one image where reading `folder` as a data set gives it the same label."""
        parts = self.ids[position].split("/")
        if self.images.layout != "folders":
            parts = [str(label), "_".join(parts)]
        # Any other suffix stays in the name, since a.jpg and a.png may both exist.
        name = parts[-1] if parts[-1].count(".") > 1 else parts[-1].removesuffix(".png")
        write_png(folder.joinpath(*map(safe_name, parts[:-1]), f"{safe_name(name)}.png"), pixels)

    def finish_saving(self, folder: Path) -> None:
        if self.images.layout == "folders":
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
