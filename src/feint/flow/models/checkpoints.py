"""Finding a published checkpoint by its name."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlparse

import torch

from feint.core.errors import InputError, unknown

UNTRAINED = "none"
"""As `checkpoint`, asks for random weights."""


def checkpoint_file(checkpoint: str, urls: Mapping[str, str]) -> Path | None:
    """The file of a checkpoint, given as a path or by a name; that is downloaded once into torch's cache."""
    if checkpoint.lower() == UNTRAINED:
        return None
    url = {name.lower(): url for name, url in urls.items()}.get(checkpoint.lower())
    if url is None:
        if Path(checkpoint).is_file():
            return Path(checkpoint)
        raise unknown("checkpoint", checkpoint, urls) if urls else InputError("this model needs --weights")
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        fingerprint = torch.hub.HASH_REGEX.search(path.name)
        try:
            torch.hub.download_url_to_file(url, str(path), fingerprint and fingerprint[1])
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot download {url} ({error}); fetch it and pass it as --weights") from error
    return path
