"""Single-object tracking. These are the names that a user's own tracker or attack needs."""

from feint.tracking.attacks import TrackerAttack
from feint.tracking.boxes import Box
from feint.tracking.frames import Frame
from feint.tracking.tracker import Candidates, CropTracker, Tracker
from feint.tracking.view import View

__all__ = ["Box", "Candidates", "CropTracker", "Frame", "Tracker", "TrackerAttack", "View"]
