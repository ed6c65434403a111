"""Files as people really have them, and writing without losing any."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

import charset_normalizer
import xxhash
from natsort import natsorted, ns

from feint.core.errors import InputError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, numbers in numeric order, without hidden files and systems' clutter."""
    names = [path.name for path in folder.iterdir()]
    kept = [name for name in names if not name.startswith(".") and name.lower() not in _CLUTTER]
    return [folder / name for name in natsorted(sorted(kept), alg=ns.IGNORECASE)]


def child(folder: Path, *names: str) -> Path | None:
    """The first of `names` that a folder holds, in any letter case."""
    held = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    return next((held[name.lower()] for name in names if name.lower() in held), None)


def read_text(path: Path) -> str:
    """A text file saved as UTF-8, UTF-16 or Windows-1252, with newlines as ``\\n``."""
    encodings = ["utf_8", "utf_16", "cp1252"]
    match = charset_normalizer.from_bytes(path.read_bytes(), threshold=1, cp_isolation=encodings).best()
    if match is None:
        raise InputError(f"{path} is not text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", str(match))


def digest(paths: Iterable[Path]) -> str:
    """A fingerprint of the files' contents."""
    state = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**20):
                state.update(block)
    return state.hexdigest()


def pinned(path: Path) -> Callable[[], Path]:
    """Gives `path` for as long as it is the file that it is now, for data that is read piece by piece."""
    version = attrgetter("st_ino", "st_size", "st_mtime_ns")
    first = version(path.stat())

    def current() -> Path:
        if version(path.stat()) != first:
            raise InputError(f"{path} changed during the run; restore it, or start again with another --out")
        return path

    return current


def safe_name(name: str) -> str:
    """A user's name as one path component that cannot leave its folder. Different names stay different."""
    safe = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", name)
    if safe == name and 0 < len(name.encode(errors="replace")) <= 200:
        return name
    return f"{safe[:48]}-{xxhash.xxh3_64_hexdigest(name.encode(errors='replace'))[:8]}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` once written, so a crash leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{path.name}")
    temporary.unlink(missing_ok=True)  # a link left there must not be written through
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
