"""Adversarial training for every task, and using its folders as models."""

from feint.training.manifest import Manifest, read_manifest
from feint.training.run import train
from feint.training.trained import trained_spec, unseen

__all__ = ["Manifest", "read_manifest", "train", "trained_spec", "unseen"]
