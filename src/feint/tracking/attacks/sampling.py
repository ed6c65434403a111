"""Random frames of a clip as problems, on which a patch or a universal change is trained."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.problem import Problem
from feint.core.attacks.transform import Scene, Transform
from feint.core.engine.precision import Network
from feint.core.errors import Inconclusive, InputError
from feint.core.randomness import Dice
from feint.core.task import Shard
from feint.core.threats import LEVELS, Linf, Threat
from feint.core.vision.boxes import Box
from feint.tracking import protocol
from feint.tracking.attacks.hooks import transformed
from feint.tracking.attacks.traced.problem import traced_problem
from feint.tracking.attacks.view import Attacker, View, corners
from feint.tracking.models.tracker import Candidates, CropTracker, Tracker

SHIFT, STRETCH = 0.25, 0.15  # the jitter of the last box, in units of its scale


def jittered(box: Box, draws: np.ndarray) -> Box:
    """Where a tracker may have left its box, for three standard normal `draws`."""
    centre, sides = box.centre + draws[:2] * SHIFT * box.scale, np.exp(draws[2] * STRETCH) * np.array(box[2:])
    return Box.around(*centre.tolist(), *sides.tolist())


def frame_problems(shard: Shard, transform: Transform, threat: Threat) -> Iterator[Problem]:
    """Each has a whole frame as its input."""
    assert isinstance(shard.model, Tracker)
    for row, position in enumerate(shard.positions):
        clip, dice = shard.data.clip(position), Dice.of(shard.seed, [row], shard.device)
        tracker, random = shard.model.suited(clip.benchmark), np.random.default_rng(dice.seeds.tolist())
        seen = clip.sightings()
        if len(seen) < 2:
            raise InputError("training needs a box for every frame; give annotated sequences")
        place, crops = int(random.integers(1, len(seen))), isinstance(tracker, CropTracker)
        # A tracker that keeps its state to itself has to start on the frame before.
        (began, first), (index, box) = seen[int(random.integers(place)) if crops else place - 1], seen[place]
        template = clip.frame(began, shard.device)
        if getattr(transform, "first_frame", True):
            template = transformed(
                transform, threat, template, Scene(dice, threat.eps, began, corners(first))
            )
        state = protocol.start(tracker, template, first)
        state = replace(state, box=jittered(box, random.normal(size=3) / 2)) if crops else state
        view = View(
            Attacker(tracker, shard.engine, threat, dice), clip.frame(index, shard.device), index, state, box
        )
        try:
            yield (
                _on_whole_frame(view)
                if crops
                else traced_problem(
                    replace(view, attacker=replace(view.attacker, threat=Linf(8 / LEVELS)))
                ).but(threat=threat)
            )
        except Inconclusive as error:
            raise InputError(f"nothing can be trained against this tracker: {error}") from error


def _on_whole_frame(view: View) -> Problem:
    (width, height), window = view.frame.size, view.window
    margins = -window.left, window.left + window.side - width, -window.top, window.top + window.side - height
    frame, crop = view.frame.image()[None], view.frame.crop(window, view.size)

    def call(network: Network, pixels: Tensor) -> Candidates:
        change = view.crop(F.pad(pixels - frame, margins))
        return network((crop + change).clamp(0, 1), view.state)

    return view.problem.but(engine=view.engine.calling(call), clean=frame, threat=view.attacker.threat)
