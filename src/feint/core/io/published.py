"""Fetching the weights that a library publishes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feint.core.errors import InputError, unknown


def unavailable(name: object, error: Exception, *, or_weights: bool = False) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    advice = "check the name and the connection" + ", or give --weights" * or_weights
    return InputError(f"cannot load '{name}' ({cause}); {advice}")


@contextmanager
def fetching(name: object, *, or_weights: bool = False) -> Iterator[None]:
    """A library's failure becomes a refusal. With `or_weights` it says that a local file would do."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise unavailable(name, error, or_weights=or_weights) from error


def torchvision_weights(architecture: str, version: str) -> Any:
    """torchvision's description of them; without a version, of its default ones."""
    from torchvision import models

    versions = models.get_model_weights(architecture).__members__
    if (weights := versions.get(version.upper() or "DEFAULT")) is None:
        raise unknown(f"weights for {architecture}:", version, versions)
    return weights
