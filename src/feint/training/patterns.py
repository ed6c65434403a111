"""Training a patch or a universal change against a model that stays as it is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.attacks.base import Attack
from feint.core.attacks.objective import Decision
from feint.core.attacks.problem import Problem
from feint.core.attacks.surrogates import with_bpda
from feint.core.attacks.trained import Pattern, Trained, TrainedPatch, Universal
from feint.core.batches import l2_norm, scaled_by
from feint.core.engine import Reading
from feint.core.engine.devices import choose_device
from feint.core.errors import Inconclusive, InputError
from feint.core.parts import Choice, Part, split_choice
from feint.core.stats import Estimate
from feint.core.task import Data, Record, Shard, Task
from feint.core.threats import Threat
from feint.core.training import Recipe, TrainingBatch, TrainingTask

UPDATES, EPOCHS = 300, 5
GREY = "grey_"
COVERED, MOST_COPIES = 0.3, 8  # the copies of a patch that training starts with, and their share of the image
ALONE_FROM = 0.6  # the share of the training by which one is left


def pattern_attack(task: Task, recipe: Recipe) -> Trained | None:
    """The attack whose pattern the recipe trains, if it does."""
    attacks = [task.attacks.create(choice) for choice in recipe.attacks if names_pattern(choice)]
    if attacks and (len(recipe.attacks) > 1 or attacks[0].weights is not None):
        raise InputError(
            f"--attack {attacks[0].name} trains a {attacks[0].name} attack and not the model; "
            "give it alone and without weights"
        )
    return next(iter(attacks), None)


def names_pattern(choice: Choice) -> bool:
    if isinstance(choice, Part):
        return isinstance(choice, Trained)
    name = str((split_choice(choice) if isinstance(choice, str) else choice).get("name"))
    return name.lower() in (TrainedPatch.name, Universal.name)


class PatternTraining(TrainingTask):
    """Raises the task's loss, averaged over examples and draws (Athalye et al. 2018, arXiv:1707.07397)."""

    makes_model = False

    def __init__(self, task: Task, model: Any, data: Data, recipe: Recipe, attack: Trained) -> None:
        super().__init__(task, model, data, recipe)
        for option in {"clean_share", "staged", "dropout", "augment", "beta"} & recipe.model_fields_set:
            raise InputError(f"--{option.replace('_', '-')} is for training a model; leave it out")
        device = choose_device(recipe.device)
        (threat,) = task.threats(attack, recipe.norm, [] if recipe.eps is None else [recipe.eps])
        self.pattern = Pattern(
            attack.start(task.whole_input(model, data), threat.eps), threat.eps, attack.key.options
        ).to(device)
        self.trained_module, self.current = (
            nn.ModuleDict({attack.name: self.pattern}),
            attack.using(self.pattern),
        )
        batch_size = recipe.batch_size or min(max(task.shard_size(data, device), 4), 8)
        count = min(len(data.ids), recipe.limit or len(data.ids))
        self.repeats = max(round(UPDATES * batch_size / (EPOCHS * 0.65 * count)), 1)
        self.defaults = {
            "attacks": [attack],
            "epochs": min(EPOCHS, max(2 * UPDATES * batch_size // count, 1)),
            "batch_size": batch_size,
            "optimizer": "adamw",
            "lr": 0.1,
            "weight_decay": 0,
            "clip": 0,
            "ramp": 0,
            "holdout": 0.2,
        }
        self.metrics = dict(task.metrics)
        for name, metric in task.metrics.items():
            worse = "lower" if metric.better == "higher" else "higher"
            self.metrics[name] = metric.model_copy(update={"better": worse})
            self.metrics[GREY + name] = metric.model_copy(update={"label": "under a grey patch"})

    def attack(self, choice: Choice) -> Attack:
        return self.current

    def refresh(self, batch: TrainingBatch) -> None:
        """The model's weights never change."""

    def examples(self, batch: TrainingBatch) -> list[tuple[Tensor, Reading]]:
        """The inputs, which are differentiable in the pattern, and the model's gradient at them."""
        self.pattern.values.data.clamp_(0, 1)
        self.pattern.requires_grad_(True)
        examples = []
        for problem in self.task.problems(batch.shard, self.current, batch.threat):
            copies = self._copies(problem, batch.done)
            with torch.enable_grad():
                shown = self.current.run(problem)
                for copy in range(1, copies):
                    shown = self.current.run(problem.but(clean=shown, dice=problem.dice.child(copy)))
            inputs, engine = shown.detach(), problem.engine
            if engine.fault:
                engine = (with_bpda(problem, None) or problem).engine
            try:
                examples.append((shown, engine.probe(inputs, problem.shared_objective(inputs, copies))))
            except Inconclusive as error:
                raise InputError(f"nothing can be trained against this model: {error}") from error
        return examples

    def _copies(self, problem: Problem, done: float) -> int:
        """A lone patch moves the output too little at first for one wrong answer to prevail; several do."""
        if not isinstance(self.current, TrainedPatch) or not isinstance(problem.objective(), Decision):
            return 1
        most = min(COVERED / max(problem.threat.eps, 1e-9), MOST_COPIES)
        return round(1 + max(most - 1, 0) * max(1 - done / ALONE_FROM, 0))

    def loss(self, examples: list[tuple[Tensor, Reading]]) -> Tensor:
        steering = self.pattern.values.sum() * 0
        for shown, reading in examples:
            gradient = reading.gradient.nan_to_num(0, 0, 0)
            # Each example pulls as hard as any other; otherwise a few would take all the gain.
            steering = steering + (shown * scaled_by(gradient, l2_norm(gradient))).sum()
        value = torch.cat([reading.loss for _, reading in examples]).nan_to_num(0, 0, 0).mean()
        return steering.detach() - steering - value

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        evaluation = self.task.evaluation(shard)
        records = evaluation.attack(attack, threat, keep_inputs=False).records
        if baseline := attack.baseline:
            records += [
                {GREY: each} for each in evaluation.attack(baseline, threat, keep_inputs=False).records
            ]
        return records

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        def figures(some: list[Record]) -> dict[str, Estimate]:
            scored = [record for record in some if "left_out" not in record]
            return self.task.summarise(scored) if scored else {}

        grey = figures([record[GREY] for record in records if GREY in record])
        return figures([r for r in records if GREY not in r]) | {
            GREY + name: each for name, each in grey.items()
        }

    def beside_headline(self, headline: str) -> Sequence[str | None]:
        return [GREY + headline, *super().beside_headline(headline)]

    def export(self, folder: Path) -> None:
        self.current.export(folder)
