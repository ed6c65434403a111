"""A classifier's `--model-option` settings."""

from typing import Annotated

from pydantic import BeforeValidator

from feint.classification.models.outputs import Kind
from feint.core.parts import Settings


class Options(Settings):
    pretrained: bool = True
    """False starts from random weights, for training from scratch."""
    output: Annotated[str, BeforeValidator(str)] | None = None
    """The name or position of the scores, among several outputs."""
    score: Kind | None = None
    """What a single output is."""
    prompt: str | None = None
    """For a zero-shot model: a sentence with ``{}`` for the class."""
    top1: bool = False
    """Judge a multi-label head by its highest score."""
