"""Templates and search regions cut from clips, for either kind of training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.errors import InputError
from feint.core.task import Record, Shard, Task
from feint.core.threats import Threat
from feint.core.training import Recipe, TrainingBatch, TrainingTask
from feint.core.vision.boxes import Box
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.sampling import jittered
from feint.tracking.attacks.view import Attacker, View
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Frame
from feint.tracking.data.sequences import Clips
from feint.tracking.models.tracker import CropTracker

SEARCHES = 4
"""Search regions cut for each template."""
EPOCH_VISITS = 10_000  # a large data set's clips are visited once an epoch, a small one's many times
VALIDATION_FRAMES = 60


class Visit(NamedTuple):
    """Views of one clip. Each view's `unattacked` is the true box."""

    template: View
    searches: list[View]


class ClipTraining(TrainingTask):
    model: CropTracker
    data: Clips

    def __init__(self, task: Task, model: Any, data: Clips, recipe: Recipe) -> None:
        super().__init__(task, model, data, recipe)
        if not isinstance(model, CropTracker):
            raise InputError("training needs gradients; subclass feint.tracking.CropTracker")
        if not data.labelled:
            raise InputError("training needs a box for every frame; give annotated sequences")
        lengths = [len(data.clip(position).regions) for position in range(min(len(data.ids), 100))]
        self.repeats = max(min(int(np.mean(lengths)) // SEARCHES, EPOCH_VISITS // len(data.ids)), 1)

    def visits(self, batch: TrainingBatch) -> list[Visit]:
        assert isinstance(batch.attack, TrackerAttack)
        shard, visits = batch.shard, []
        for row, position in enumerate(shard.positions):
            dice = shard.dice.take(slice(row, row + 1)).child(row)
            attacker = Attacker(self.model, shard.engine, batch.threat, dice, batch.attack.where == "crop")
            random = np.random.default_rng(dice.seeds.tolist())
            visits.append(self._visit(self.data.clip(position), attacker, random, shard.device))
        return visits

    def _visit(
        self, clip: Clip, attacker: Attacker, random: np.random.Generator, device: torch.device
    ) -> Visit:
        mirror = self.recipe.augment == "crop-flip" and random.random() < 0.5
        seen = clip.sightings()

        def view(number: int) -> View:
            index, box = seen[random.integers(len(seen))]
            frame = clip.frame(index, device)
            if mirror:
                frame = Frame(frame.pixels[:, ::-1], device)
                box = box._replace(left=frame.size[0] - box.left - box.width)
            return View(replace(attacker, notes={}), frame, number, None, box)

        template, searches = view(0), [view(number + 1) for number in range(SEARCHES)]
        with torch.no_grad():
            state = self.model.start(template.frame, _truth(template))
        for search in searches:
            draws = random.normal(size=3) * (self.recipe.augment != "none")
            search.state = replace(state, box=jittered(_truth(search), draws))
        return Visit(template, searches)

    def encoded(self, template: View, pixels: Tensor) -> Any:
        return self.model.encode(template.crop(pixels), true_fractions([template]))

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        """One pass over the start of each clip."""
        short = replace(self.data.clip(*shard.positions).beginning(VALIDATION_FRAMES), benchmark="own")
        return super().validate(replace(shard, data=Clips([short], {}), positions=[0]), attack, threat)


def _truth(view: View) -> Box:
    assert view.unattacked is not None
    return view.unattacked


def true_fractions(views: Sequence[View]) -> Tensor:
    return torch.tensor([view.window.fractions(_truth(view)) for view in views], device=views[0].frame.device)
