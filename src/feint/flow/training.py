"""Adversarial fine-tuning of a flow model."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from feint.core.attacks.base import Attack
from feint.core.attacks.verdict import constrain
from feint.core.errors import InputError
from feint.core.parts import Choice
from feint.core.randomness import Dice
from feint.core.stats import Estimate
from feint.core.task import Record, Shard, Task
from feint.core.threats import Threat
from feint.core.training import Recipe, TrainingBatch, TrainingTask
from feint.flow.attacks.base import FlowAttack
from feint.flow.attacks.objectives import EndPointError
from feint.flow.attacks.problem import LeftOut, PairFlows
from feint.flow.attacks.standard import Pgd
from feint.flow.data.pairs import Pair, Pairs
from feint.flow.data.regions import Labelled, check_available, region
from feint.flow.evaluation import PairEvaluation, sample_of
from feint.flow.models.base import THROUGH, FlowModel

CROP = (256, 384)
_IN_TRAINING = {"steps": 3, "away_from": "truth", "effort": "low", "detect": False}


class FlowTraining(TrainingTask):
    """Lowers the EPE on attacked crops. Without ground truth, the starting model's clean flow stands in."""

    losses = ("madry", "trades")
    model: FlowModel
    data: Pairs

    def __init__(self, task: Task, model: FlowModel, data: Pairs, recipe: Recipe) -> None:
        super().__init__(task, model, data, recipe)
        if not list(model.parameters()):
            raise InputError("this flow model has no weights to train; try a defence instead")
        self.trained_module, self.teacher = model.network, copy.deepcopy(model).eval().requires_grad_(False)
        self.repeats = max(32 // len(data.ids), 1)  # a few pairs still hold many crops
        self.defaults = {
            "attacks": ["pgd"],
            "epochs": 5,
            "batch_size": 4,
            "optimizer": "adamw",
            "lr": 1e-2 if recipe.optimizer == "sgd" else 1e-4,
            "weight_decay": 1e-5,
            "ramp": 0,
            "beta": 1,
        }

    def attack(self, choice: Choice) -> Attack:
        attack = self.task.attacks.create(choice)
        for name in {attack.target, attack.perturb} - {"all", "target"}:
            if not isinstance(region(name), Labelled):
                raise InputError(f"training crops the frames, so name a category in place of '{name}'")
            check_available(name, self.data)
        unset = type(attack).model_fields.keys() - attack.model_fields_set
        if attack.name == "consistent":  # it needs all its steps to spend the budget
            unset -= {"steps"}
        return self.task.attacks.create(attack, **{k: v for k, v in _IN_TRAINING.items() if k in unset})

    def validation_attack(self, attacks: Sequence[Attack]) -> Attack:
        first = super().validation_attack(attacks)
        if first.name not in ("fgsm", "pgd", "cospgd"):
            return first
        return Pgd.parse(first.model_dump(exclude_unset=True, exclude={"steps", "step"}))

    def warm_up(self, batch: TrainingBatch) -> None:
        shard = batch.shard
        shard.engine.admit(sample_of(self.model, self.data.read(shard.positions[0], shard.device)))
        if shard.engine.fault:
            raise InputError(f"this model cannot be trained: {shard.engine.fault}")

    def examples(self, batch: TrainingBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The clean frames, the attacked frames and the true flow."""
        shard = batch.shard
        pairs = [self.data.read(position, shard.device) for position in shard.positions]
        size = [min(most, *(pair.size[axis] for pair in pairs)) for axis, most in enumerate(CROP)]
        crops = [self._with_truth(self.crop(pair, size)) for pair in pairs]
        attacked = [
            crop.frames
            if row < batch.clean
            else self._attacked(batch, crop, shard.dice.take(slice(row, row + 1)))
            for row, crop in enumerate(crops)
        ]
        truth = torch.cat([crop.truth for crop in crops if crop.truth is not None])
        return torch.cat([crop.frames for crop in crops]), torch.cat(attacked), truth

    def crop(self, pair: Pair, size: Sequence[int]) -> Pair:
        still = self.recipe.augment == "none"
        top, left = (
            (side - kept) // 2 if still else int(torch.randint(side - kept + 1, ()))
            for side, kept in zip(pair.size, size, strict=True)
        )
        mirror = self.recipe.augment == "crop-flip" and bool(torch.rand(()) < 0.5)

        def cut(values: Tensor) -> Tensor:
            values = values[..., top : top + size[0], left : left + size[1]]
            return values.flip(-1) if mirror else values.contiguous()

        truth, labels = (None if each is None else cut(each) for each in (pair.truth, pair.labels))
        if mirror and truth is not None:
            truth[:, 0] *= -1
        return replace(pair, frames=cut(pair.frames), truth=truth, labels=labels)

    def _with_truth(self, pair: Pair) -> Pair:
        if pair.truth is not None and pair.truth.isfinite().any():
            return pair
        return replace(pair, truth=self.teacher(*pair.frames.unbind(1)))

    def _attacked(self, batch: TrainingBatch, pair: Pair, dice: Dice) -> Tensor:
        assert isinstance(batch.attack, FlowAttack)
        try:
            problem = batch.attack.problem(PairFlows(batch.shard.engine, pair, dice), batch.threat)
            return problem.completed(
                constrain(problem.threat, problem.clean, batch.attack.run(problem)).inputs
            )
        except LeftOut:  # the crop misses the target
            return pair.frames

    def loss(self, examples: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        clean, attacked, truth = examples
        for module in self.trained_module.modules():
            if isinstance(module, nn.BatchNorm2d):  # a few attacked crops would spoil its statistics
                module.eval()
        supervised = EndPointError(truth.nan_to_num(0), truth.isfinite().all(dim=1))
        flow = self.model(attacked[:, 0], attacked[:, 1], THROUGH)
        if self.recipe.loss == "madry":
            return supervised.loss(flow, attacked).mean()
        clean_flow = self.model(clean[:, 0], clean[:, 1], THROUGH)
        divergence = EndPointError(clean_flow, torch.ones_like(supervised.mask)).loss(flow, attacked)
        return (supervised.loss(clean_flow, clean) + self.recipe.beta * divergence).mean()

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        assert isinstance(attack, FlowAttack)
        evaluation = PairEvaluation(shard)
        evaluation.pair.truth = self._with_truth(evaluation.pair).truth
        return evaluation.attack(attack, threat, keep_inputs=False).records

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        """EPE chooses the epoch: a model that ignored its frames would have no shift at all."""
        figures = self.task.summarise(records)
        return {name: figures[name] for name in ("epe", "clean_epe") if name in figures}


training_task = FlowTraining
