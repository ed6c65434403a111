"""What `feint train` does with a tracker: train CSA's generator against it, or harden it."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.attacks.base import Attack
from feint.core.errors import InputError
from feint.core.parts import Choice
from feint.core.summary import Metric
from feint.core.task import Record, Shard, Task
from feint.core.threats import Threat
from feint.core.training import Recipe, TrainingBatch, TrainingTask
from feint.core.vision.boxes import Box, from_centres
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.csa import Csa
from feint.tracking.attacks.generator import Generator
from feint.tracking.attacks.hooks import confined
from feint.tracking.attacks.sampling import jittered
from feint.tracking.attacks.view import Attacker, View
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Frame
from feint.tracking.data.sequences import Clips
from feint.tracking.models.layers import GraphTracker
from feint.tracking.models.tracker import Candidates, CropTracker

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
        return self.model.encode(template.crop(pixels), _fractions([template]))

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        """One pass over the start of each clip."""
        short = replace(self.data.clip(*shard.positions).beginning(VALIDATION_FRAMES), benchmark="own")
        return super().validate(replace(shard, data=Clips([short], {}), positions=[0]), attack, threat)


class GeneratorTraining(ClipTraining):
    makes_model = scored_on_test = False
    trained_module: Generator

    def __init__(self, task: Task, model: Any, data: Clips, recipe: Recipe, csa: Csa) -> None:
        super().__init__(task, model, data, recipe)
        self.csa = csa
        eps = next(eps for eps in (csa.eps, recipe.eps, task.default_eps["linf"]) if eps is not None)
        self.trained_module = Generator(csa.width, csa.levels, eps).to(next(model.parameters()).device)
        self.metrics = {
            **task.metrics,
            "success": Metric(label="Success under the generator", better="lower", unit="score"),
        }
        self.defaults = {
            "attacks": [csa],
            "epochs": -(-1000 // (self.repeats * len(data.ids))),
            "batch_size": 1,
            "optimizer": "adamw",
            "lr": 2e-3,
            "momentum": 0.5,
            "weight_decay": 0,
            "ramp": 0,
        }

    def examples(self, batch: TrainingBatch) -> list[Visit]:
        return self.visits(batch)

    def loss(self, examples: list[Visit]) -> Tensor:
        return torch.stack([self._loss(*visit) for visit in examples]).mean()

    def _loss(self, template: View, searches: list[View]) -> Tensor:
        memory, crops = searches[0].state.memory, torch.cat([view.crop(view.clean) for view in searches])
        with torch.no_grad():
            clean = self.model.detect(crops, memory)
        changes = []
        if self.csa.mode != "search":
            changes.append(self.trained_module(template.crop(template.clean)))
            memory = self.encoded(template, template.plus(changes[-1]))
        if self.csa.mode != "template":
            changes.append(self.trained_module(crops))
            crops = torch.cat(
                [
                    view.crop(view.plus(change[None]))
                    for change, view in zip(changes[-1], searches, strict=True)
                ]
            )
        change = torch.cat([change.flatten() for change in changes])
        return self.csa.loss(self.model, clean, self.model.detect(crops, memory), change)

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        return super().validate(shard, self.csa.using(self.trained_module), threat)


class TrackerTraining(ClipTraining):
    def __init__(self, task: Task, model: Any, data: Clips, recipe: Recipe) -> None:
        super().__init__(task, model, data, recipe)
        self.trained_module = model
        self.defaults = {
            "attacks": ["rtaa:steps=2"],
            "epochs": 5,
            "batch_size": 2,
            "optimizer": "adamw",
            "lr": 1e-4,
            "weight_decay": 1e-4,
            "ramp": 0.3,
        }

    def attack(self, choice: Choice) -> Attack:
        attack = super().attack(choice)
        if isinstance(attack, Csa) and attack.weights is None:
            raise InputError("csa without weights trains a generator; give it alone, or give it weights")
        return attack

    def examples(self, batch: TrainingBatch) -> list[tuple[View, Tensor, Tensor]]:
        assert isinstance(batch.attack, TrackerAttack)
        examples = []
        for row, (template, searches) in enumerate(self.visits(batch)):
            attacked = [None if row < batch.clean else confined(batch.attack, view) for view in searches]
            crops = [
                view.crop(view.clean if found is None else found.inputs)
                for view, found in zip(searches, attacked, strict=True)
            ]
            examples.append((template, torch.cat(crops), _fractions(searches)))
        return examples

    def loss(self, examples: list[tuple[View, Tensor, Tensor]]) -> Tensor:
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()  # a few crops of one clip would ruin the statistics
        losses = [
            tracking_loss(self.model, self.model.detect(crops, self.encoded(template, template.clean)), truth)
            for template, crops, truth in examples
        ]
        return torch.stack(losses).mean()

    def export(self, folder: Path) -> None:
        for name, source in self.model.sources.items() if isinstance(self.model, GraphTracker) else ():
            shutil.copyfile(source, folder / name)


def tracking_loss(tracker: CropTracker, found: Candidates, truth: Tensor) -> Tensor:
    """For any head: candidates near the true centre should claim the target's box, and no others."""
    from torchvision.ops import generalized_box_iou_loss

    cells = tracker.cells(found.scores.shape[1]).to(truth.device)
    distances = ((cells - truth[:, None, :2]) / truth[:, None, 2:]).norm(dim=2)
    positive = distances <= distances.amin(dim=1, keepdim=True).clamp_min(0.25)
    negative = (distances > 0.5) & ~positive
    margins = tracker.margins(found, truth)
    hardest = margins.masked_fill(~negative, -1e4).logsumexp(
        dim=1
    )  # one strong distractor is enough to lose the target
    scores = F.softplus(-margins[positive]).mean() + F.softplus(hardest).mean()
    boxes, wanted = found.boxes[positive], truth[:, None].expand_as(found.boxes)[positive]
    return (
        scores
        + 5 * F.l1_loss(boxes, wanted)
        + 2 * generalized_box_iou_loss(_corners(boxes), _corners(wanted), "mean")
    )


def _corners(boxes: Tensor) -> Tensor:
    first = from_centres(boxes)[:, :2]
    return torch.cat([first, first + boxes[:, 2:].clamp_min(1e-3)], dim=1)


def _truth(view: View) -> Box:
    assert view.unattacked is not None
    return view.unattacked


def _fractions(views: Sequence[View]) -> Tensor:
    return torch.tensor([view.window.fractions(_truth(view)) for view in views], device=views[0].frame.device)


def training_task(task: Task, model: Any, data: Clips, recipe: Recipe) -> TrainingTask:
    match [task.attacks.create(choice) for choice in recipe.attacks]:
        case [Csa(weights=None) as csa]:
            return GeneratorTraining(task, model, data, recipe, csa)
    return TrackerTraining(task, model, data, recipe)
