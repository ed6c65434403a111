"""Adversarial fine-tuning, one photo at a time."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.attacks.verdict import constrain
from feint.core.errors import InputError
from feint.core.parts import Choice
from feint.core.randomness import Dice
from feint.core.task import Task
from feint.core.training import Recipe, TrainingBatch, TrainingTask
from feint.dense.data import DenseData, Example
from feint.dense.model import DenseModel

STEPS = 3
CROP_SHARE, CROP_MULTIPLE = 7 / 8, 32


class DenseTraining(TrainingTask):
    """The model stays in eval mode: a few attacked photos would spoil BatchNorm's statistics."""

    model: DenseModel
    data: DenseData

    def __init__(self, task: Task, model: DenseModel, data: DenseData, recipe: Recipe) -> None:
        super().__init__(task, model, data, recipe)
        if not data.labelled:
            raise InputError(f"training needs ground truth, and this data has none for {task.name}")
        if recipe.dropout is not None:
            raise InputError(f"{task.name} models are trained in eval mode; leave out --dropout")
        self.trained_module = model.network if isinstance(model.network, nn.Module) else model
        weights = sum(weight.numel() for weight in model.parameters())
        rate = min(0.1 / (weights + 1) ** 0.5, 1e-3)
        self.repeats = max(32 // len(data.ids), 1)
        self.defaults = {
            "attacks": ["pgd"],
            "epochs": 5,
            "batch_size": 4,
            "optimizer": "adamw",
            "lr": float(f"{rate * (100 if recipe.optimizer == 'sgd' else 1):.1e}"),
            "weight_decay": 1e-4,
            "ramp": 0.3,
        }

    @abstractmethod
    def problem(self, batch: TrainingBatch, example: Example, dice: Dice) -> Problem: ...

    @abstractmethod
    def example_loss(self, output: Any, truth: Any) -> Tensor: ...

    def attack(self, choice: Choice) -> Attack:
        attack = self.task.attacks.create(choice)
        unset = "steps" in type(attack).model_fields.keys() - attack.model_fields_set
        return attack.with_options({"steps": STEPS}) if unset else attack

    def validation_attack(self, attacks: Any) -> Attack:
        first = super().validation_attack(attacks)
        return (
            first if first.name == "none" else self.task.attacks.create("pgd", eps=first.eps, norm=first.norm)
        )

    def model_options(self) -> dict[str, Any]:
        return {"classes": list(self.model.classes) if self.model.classes else None}

    def warm_up(self, batch: TrainingBatch) -> None:
        (engine := batch.shard.engine).admit(self.task.sample(self.model, self.data, batch.shard.device))
        if engine.fault:
            raise InputError(f"this model cannot be trained: {engine.fault}")

    def examples(self, batch: TrainingBatch) -> list[Example]:
        shard, examples = batch.shard, []
        for row, position in enumerate(shard.positions):
            example = self._augmented(self.data.read(position, shard.device))
            if row >= batch.clean:
                problem = self.problem(batch, example, shard.dice.take(slice(row, row + 1)))
                example.pixels = constrain(batch.threat, example.pixels, batch.attack.run(problem)).inputs
            examples.append(example)
        return examples

    def _augmented(self, example: Example) -> Example:
        if self.recipe.augment == "none":
            return example
        sides = example.pixels.shape[2:]
        height, width = (int(side * CROP_SHARE) // CROP_MULTIPLE * CROP_MULTIPLE or side for side in sides)
        top, left = (
            int(torch.randint(side - kept + 1, ())) for side, kept in zip(sides, (height, width), strict=True)
        )
        pixels = example.pixels[..., top : top + height, left : left + width].contiguous()
        truth = example.truth.cropped(top, left, height, width)
        if self.recipe.augment == "crop-flip" and torch.rand(()) < 0.5:
            pixels, truth = pixels.flip(-1), truth.mirrored(width)
        return replace(example, pixels=pixels, truth=truth)

    def loss(self, examples: list[Example]) -> Tensor:
        self.model.eval()
        return torch.stack(
            [self.example_loss(self.model(each.pixels), each.truth) for each in examples]
        ).mean()
