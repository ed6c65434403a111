"""The images that a model was trained on, which evaluation leaves out."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash
from torch import nn

from feint.core.errors import InputError
from feint.core.specs import ModelSpec
from feint.core.task import Data
from feint.training.manifest import read_manifest
from feint.training.split import fingerprints
from feint.training.trained import training_folder

SEEN_FILE = "seen.txt"
"""A fingerprint a line, of every image that shaped or chose the weights."""
_ATTRIBUTE = "_feint_seen"


def seen_text(marks: Iterable[str]) -> str:
    return "".join(f"{mark}\n" for mark in sorted(marks))


def checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def read_seen(folder: Path) -> str:
    try:
        text = (folder / SEEN_FILE).read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
    else:
        expected = read_manifest(folder).seen_checksum
        # Format 1 has no checksum, so only its shape can be checked.
        if checksum(text) == expected if expected else re.fullmatch(r"(?:(?:[0-9a-f]{16})++\n)++", text):
            return text
        fault = "is damaged" if text.strip() else "is empty"
    raise InputError(
        f"{folder / SEEN_FILE} {fault}, so the model's training examples cannot be left out of its scores; "
        "restore the file, or run the folder's `feint train` command again to rewrite it"
    )


def remember_seen(model: nn.Module, spec: ModelSpec) -> None:
    """Record on a model that was loaded from a training folder what it was trained on."""
    if folder := training_folder(spec):
        # A plain string survives copying and pickling, and on each layer it also survives rewrapping.
        text = read_seen(folder)
        for module in model.modules():
            if module is model or list(module.parameters(recurse=False)):
                setattr(module, _ATTRIBUTE, text)


def seen_by(spec: ModelSpec, model: object = None) -> set[str]:
    """Fingerprints of what feint trained a model, or any part of it, on."""
    roots = [root for root in (spec.model, model) if isinstance(root, nn.Module)]
    texts = {getattr(module, _ATTRIBUTE, "") for root in roots for module in root.modules()}
    if folder := training_folder(spec):
        texts.add(read_seen(folder))
    return {mark for text in texts for mark in text.split()}


def unseen(spec: ModelSpec, data: Data, model: object = None) -> Sequence[int] | None:
    """The positions in `data` that the model may be scored on; None when that is all of them.

    `model` is what `spec` loaded, which matters where a user's function itself loads a training folder.
    """
    if not (seen := seen_by(spec, model)):
        return None
    marks = fingerprints(data, range(len(data.ids)))
    # Format 1 lists whole examples, and runs that continue from it inherit them.
    seen |= {image for mark in marks.values() if mark.example in seen for image in mark.images}
    positions = [position for position, mark in marks.items() if seen.isdisjoint(mark.images)]
    return None if len(positions) == len(data.ids) else positions
