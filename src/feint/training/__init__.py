"""Adversarial training for every task, and using its folders as models."""

from feint.training.manifest import TrainingManifest, read_manifest
from feint.training.run import train
from feint.training.seen import remember_seen, unseen
from feint.training.trained import trained_spec

__all__ = ["TrainingManifest", "read_manifest", "remember_seen", "train", "trained_spec", "unseen"]
