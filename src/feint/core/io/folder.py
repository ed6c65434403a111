"""Taking an output folder without harming anything that is not ours."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from feint.core.errors import InputError
from feint.core.io.files import entries, replacing


@contextmanager
def claim(folder: Path, marker: str) -> Iterator[None]:
    """Lock a folder that is new, empty or ours. Ours holds `marker`, which must be the first file written."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out needs a folder")
    if folder.exists() and not (folder / marker).exists() and (held := entries(folder)):
        raise InputError(
            f"{folder} holds other files (such as {held[0].name}); give --out a new or empty folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    if link := next((path for path in folder.rglob("*") if path.is_symlink()), None):
        raise InputError(f"{link} is a link, and nothing is written through one; put a copy in its place")
    for name in (marker, ".lock"):  # these are written in place, which a hard link would share
        if (path := folder / name).is_file() and path.stat().st_nlink > 1:
            with replacing(path) as copy:
                shutil.copyfile(path, copy)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another feint process is using {folder}; wait for it or choose another --out"
        ) from None
    try:
        yield
    finally:
        lock.release()
