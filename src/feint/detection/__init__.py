"""Object detection. `Detector` and `Candidates` are the protocol for a user's own model."""

from feint.detection.models.base import Candidates, Detector

__all__ = ["Candidates", "Detector"]
