"""What `feint train` does with a tracker: train CSA's generator against it, or harden it."""

from typing import Any

from feint.core.task import Task
from feint.core.training import Recipe, TrainingTask
from feint.tracking.attacks.csa import Csa
from feint.tracking.data.sequences import Clips
from feint.tracking.training.csa import GeneratorTraining
from feint.tracking.training.hardening import TrackerTraining


def training_task(task: Task, model: Any, data: Clips, recipe: Recipe) -> TrainingTask:
    match [task.attacks.create(choice) for choice in recipe.attacks]:
        case [Csa(weights=None) as csa]:
            return GeneratorTraining(task, model, data, recipe, csa)
    return TrackerTraining(task, model, data, recipe)
