"""Finding a data set's splits, and choosing among them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from feint.core.errors import InputError, unknown

TRAINING, VALIDATION, TEST = ("train", "training"), ("val", "valid", "validation"), ("test", "testing")
WHOLE = "none"
"""As a split, this takes the data as one part, whatever its folders are called."""


def is_split(name: str) -> bool:
    return name.lower() in TRAINING + VALIDATION + TEST


def split_folders(
    folder: Path, stated: str | None, is_class: Callable[[Path], bool] = lambda path: False
) -> dict[str, Path]:
    """The subfolders that are splits, by name. `is_class` tells a class that is only called like one."""
    stated = (stated or "").lower()
    named = {path.name.lower(): path for path in folder.iterdir() if stated != WHOLE}
    found = {
        name: path for name, path in named.items() if (is_split(name) or name == stated) and path.is_dir()
    }
    usual = [path for name, path in found.items() if is_split(name)]
    return {} if usual and all(map(is_class, usual)) else dict(sorted(found.items()))


def choose(splits: Iterable[str], stated: str | None, usual: Sequence[str], where: object) -> list[str]:
    """Those of `splits` that are the one stated or else one of the `usual`, best first."""
    named = {name.lower(): name for name in splits}
    if stated:
        usual = [stated.lower(), *next((same for same in (TRAINING, TEST) if stated.lower() in same), ())]
    if found := [named[name] for name in dict.fromkeys(usual) if name in named]:
        return found
    if not named:
        raise InputError(f"{where} has no '{usual[0]}' split, only one part; leave out --split")
    if stated:
        raise InputError(f"{where}: {unknown('split', stated, named)}")
    raise InputError(
        f"{where} has no '{usual[0]}' split, only {', '.join(named)}; choose with --split, or give "
        "--split none to read all of it as one part"
    )


def require_whole(stated: str | None, where: object) -> None:
    """Refuse a split of data that has one part. Calling that part `train` scores what trained the model."""
    if stated and stated.lower() not in (WHOLE, *TRAINING):
        choose((), stated, (), where)
