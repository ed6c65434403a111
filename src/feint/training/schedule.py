"""What happens at each update. All of it follows from the update's number, which makes resuming exact."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feint.core.attacks.base import Attack
from feint.core.errors import InputError
from feint.core.keys import show_budget
from feint.core.randomness import derive_seed
from feint.core.threats import Threat
from feint.core.threats.base import Selection
from feint.core.training import TrainingTask
from feint.training.split import Split

LR_WARM_UP = 0.1  # the share of the updates over which the learning rate rises


@dataclass(frozen=True)
class AttackConfig:
    attack: Attack
    threat: Threat

    @classmethod
    def of(cls, attack: Attack, training_task: TrainingTask) -> Self:
        recipe = training_task.recipe
        (threat,) = training_task.task.threats(
            attack, recipe.norm, [] if recipe.eps is None else [recipe.eps]
        )
        if training_task.makes_model and isinstance(threat, Selection):
            raise InputError(f"a model cannot be hardened in {threat.norm}; train in linf, l2 or l1")
        return cls(attack, threat)

    @property
    def perturbs(self) -> bool:
        return self.attack.name != "none"

    @property
    def label(self) -> str:
        budget = show_budget(self.threat.norm, self.threat.eps)
        return f"{self.attack.label} at {budget}" if self.perturbs else "no attack"


class TrainingSchedule:
    def __init__(self, training_task: TrainingTask, split: Split, processes: int) -> None:
        self.recipe = recipe = training_task.recipe
        assert recipe.epochs and recipe.batch_size and recipe.lr and recipe.ramp is not None
        self.split, self.peak_rate, self.ramp = split, recipe.lr, recipe.ramp
        self.given = [
            AttackConfig.of(training_task.attack(choice), training_task) for choice in recipe.attacks
        ]
        self.mix = [config for config in self.given if config.perturbs] or self.given[:1]
        self.validation_attack = AttackConfig.of(
            training_task.validation_attack([config.attack for config in self.given]), training_task
        )
        if not self.mix[0].perturbs:
            self.clean_share = 1.0
        elif recipe.clean_share is None:
            self.clean_share = 1 - len(self.mix) / len(self.given)
        else:
            self.clean_share = recipe.clean_share

        self.samples = np.repeat(split.training, training_task.repeats)
        if min(recipe.batch_size, len(self.samples)) < processes:
            raise InputError(
                f"{processes} processes need a batch of at least {processes} examples; "
                "raise --batch-size, or use fewer processes"
            )
        self.per_epoch = min(math.ceil(len(self.samples) / recipe.batch_size), len(self.samples) // processes)
        self.updates = self.per_epoch * recipe.epochs
        if self.updates < len(self.mix):
            raise InputError(
                f"{self.updates} updates are too few for {len(self.mix)} attacks; raise --epochs"
            )

    def batches(self, epoch: int) -> list[np.ndarray]:
        """One epoch's batches, all of nearly one size: a tiny last one would distort batch norms."""
        order = np.random.default_rng(derive_seed(self.recipe.seed, "order", epoch)).permutation(self.samples)
        return np.array_split(order, self.per_epoch)

    def active(self, update: int) -> Sequence[AttackConfig]:
        return self.mix[: 1 + update * len(self.mix) // self.updates] if self.recipe.staged else self.mix

    def attack_at(self, update: int) -> AttackConfig:
        active = self.active(update)
        turn = active[update % len(active)]
        return replace(turn, threat=replace(turn.threat, eps=turn.threat.eps * self.budget_share(update)))

    def budget_share(self, update: int) -> float:
        return min((update + 1) / max(self.ramp * self.updates, 1), 1)

    def clean_count(self, update: int, count: int) -> int:
        """Rounded at random, so that batches of one example get their share too."""
        chance = derive_seed(self.recipe.seed, "clean", update) % 1000 / 1000
        return int(count * self.clean_share + chance)

    def rate(self, update: int) -> float:
        if self.recipe.schedule == "constant":
            return self.peak_rate
        rise = min((update + 1) / (LR_WARM_UP * self.updates), 1)
        fall = max(update / self.updates - LR_WARM_UP, 0) / (1 - LR_WARM_UP)
        return self.peak_rate * rise * (1 + math.cos(math.pi * fall)) / 2
