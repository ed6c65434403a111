"""Training CSA's generator against a frozen tracker."""

from typing import Any

import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.summary import Metric
from feint.core.task import Record, Shard, Task
from feint.core.threats import Threat
from feint.core.training import Recipe, TrainingBatch
from feint.tracking.attacks.csa import Csa
from feint.tracking.attacks.generator import Generator
from feint.tracking.attacks.view import View
from feint.tracking.data.sequences import Clips
from feint.tracking.training.visits import ClipTraining, Visit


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
