"""Weights and resumable state on disk. Each is one safetensors file, replaced whole or not at all."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.files import replacing
from feint.training.manifest import MANIFEST_FILE, Progress

STATE_FILE = "state.safetensors"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    # Copies, since tied weights must be stored under each of their names.
    stored = {name: values.to("cpu", copy=True).contiguous() for name, values in tensors.items()}
    try:
        with replacing(path) as temporary:
            save_file(stored, temporary, {"format": "pt", **metadata})
            shutil.copymode(path.with_name(MANIFEST_FILE), temporary)  # safetensors makes its files private
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {path} ({error}); make room, then run the command again") from error


def write_state(folder: Path, tensors: Mapping[str, Tensor], progress: Progress) -> None:
    write_tensors(folder / STATE_FILE, tensors, progress=progress.model_dump_json())


def read_state(folder: Path) -> tuple[dict[str, Tensor], Progress] | None:
    if not (path := folder / STATE_FILE).is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            progress = Progress.model_validate_json(file.metadata()["progress"])
            return {name: file.get_tensor(name) for name in file.keys()}, progress  # noqa: SIM118
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it to train from the start") from error
