"""What every task's loading from transformers shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_load_report(transformers: Any) -> Iterator[None]:
    """Its notes on new or unused layers would only alarm: the callers check the layers themselves."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
