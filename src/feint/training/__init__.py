"""Adversarial training for every task, and using its folders as models."""

from feint.training.manifest import TrainingManifest, read_manifest
from feint.training.run import train
from feint.training.trained import trained_spec, unseen

__all__ = ["TrainingManifest", "read_manifest", "train", "trained_spec", "unseen"]
