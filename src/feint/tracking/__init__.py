"""Single-object tracking. These are the names that a user's own tracker or attack needs."""

from feint.core.vision.boxes import Box
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.view import View
from feint.tracking.data.frames import Frame
from feint.tracking.models.tracker import Candidates, CropTracker, Tracker

__all__ = ["Box", "Candidates", "CropTracker", "Frame", "Tracker", "TrackerAttack", "View"]
