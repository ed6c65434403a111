"""Fine-tuning a tracker on attacked search regions."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.attacks.base import Attack
from feint.core.errors import InputError
from feint.core.parts import Choice
from feint.core.task import Task
from feint.core.training import Recipe, TrainingBatch
from feint.core.vision.boxes import from_centres
from feint.tracking.attacks import TrackerAttack
from feint.tracking.attacks.csa import Csa
from feint.tracking.attacks.hooks import confined
from feint.tracking.attacks.view import View
from feint.tracking.data.sequences import Clips
from feint.tracking.models.loading import GraphTracker
from feint.tracking.models.tracker import Candidates, CropTracker
from feint.tracking.training.visits import ClipTraining, true_fractions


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
            examples.append((template, torch.cat(crops), true_fractions(searches)))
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
    # One strong distractor is enough to lose the target.
    hardest = margins.masked_fill(~negative, -1e4).logsumexp(dim=1)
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
