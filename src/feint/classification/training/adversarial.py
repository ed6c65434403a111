"""Training a classifier: the Madry and TRADES losses, on examples from the attacks that evaluation uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.classification.attacks import ClassifierAttack
from feint.classification.attacks.base import ClassificationProblem
from feint.classification.attacks.batch import ImageBatch
from feint.classification.attacks.cw import Cw
from feint.classification.attacks.masking import logarithm
from feint.classification.attacks.standard import Ifgsm, Mim, Pgd
from feint.classification.data.augmentation import augment, label_preserving_augmentation
from feint.classification.data.examples import Examples
from feint.classification.data.sources import UNLABELLED
from feint.classification.models.classifier import Classifier
from feint.classification.models.heads import head_of
from feint.classification.smoothed import GaussianNoise
from feint.core.attacks.base import Attack
from feint.core.attacks.objective import Objective
from feint.core.attacks.search import SearchResult
from feint.core.attacks.verdict import constrain
from feint.core.engine.cuda_graphs import CudaGraphed
from feint.core.errors import InputError
from feint.core.parts import Choice
from feint.core.randomness import Dice
from feint.core.steps import Steepest, StepRule
from feint.core.task import Shard, Task
from feint.core.training import Recipe, TrainingBatch, TrainingTask

FASTEST_RATE = 3e-3
SMALL_NETWORK = 2_000_000  # weights
SCRATCH_UPDATES = 1500
# Evaluation's defaults take hundreds of passes. With any confidence, CW skips refining towards the boundary.
_CHEAPER: dict[str, dict[str, float]] = {
    "cw": {"rounds": 1, "steps": 20, "confidence": 0.01},
    "apgd": {"steps": 10},
}


class _Quick(ClassifierAttack):
    """A few steps from a random start, the first `longest` times the budget and the rest ever shorter."""

    steps: ClassVar[int]
    longest: ClassVar[float]

    def run(self, problem: ClassificationProblem) -> SearchResult:
        rule = Steepest(lambda done: self.longest * problem.threat.eps * (1 - done))
        options = {"start": problem.random_start(), "keep": "last", "stop_early": self.stop_early}
        return problem.search(problem.objective("ce"), rule, steps=self.steps, **options)


class FastFgsm(_Quick):
    """Wong et al. 2020, arXiv:2001.03994. Without the random start, a model soon overfits to the step."""

    name, steps, longest = "fgsm", 1, 1.25


class QuickPgd(_Quick):
    """Raises a hardened model's loss as far as ten steps of a quarter of the budget do."""

    name, steps, longest = "pgd", 5, 1.0

    @property
    def label(self) -> str:
        return f"{super().label} (5 shrinking steps)"


_PLAIN = (_Quick, Ifgsm, Pgd, Mim)  # these raise any loss they are given, and return their last point


@dataclass
class _KlDivergence(Objective):
    """TRADES's inner loss: the KL divergence from the clean answer."""

    scores: Tensor

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        return _divergence(self.scores, output)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    logs = attacked.log_softmax(dim=1), clean.log_softmax(dim=1)
    return F.kl_div(*logs, reduction="none", log_target=True).sum(dim=1)


@dataclass
class _TrainingProblem(ClassificationProblem):
    """A problem for the plain attacks that skips scoring the last point: the update is about to run it."""

    diverge: bool = False

    def search(self, objective: Objective, rule: StepRule, **options: Any) -> SearchResult:
        goal = _KlDivergence(self.engine.fast(self.clean)) if self.diverge else objective
        if self.diverge and options.get("start") is None:  # the divergence is flat at the clean image
            options["start"] = self.random_start()
        return super().search(goal, rule, judge_last=False, **options)


class ClassifierTraining(TrainingTask):
    losses: ClassVar[Sequence[str]] = ("madry", "trades")
    takes_noise = True
    model: Classifier
    data: Examples

    def __init__(self, task: Task, model: Classifier, data: Examples, recipe: Recipe) -> None:
        super().__init__(task, model, data, recipe)
        if not isinstance(model.network, nn.Module) or type(model.network).__module__.startswith(
            "feint.core"
        ):
            raise InputError("only a torch.nn.Module can be trained, not a function or an ONNX file")
        if data.load([0])[1][0] == UNLABELLED:
            raise InputError("training needs labels: use class folders, a CSV of file and label, or --labels")
        if recipe.noise:
            model.defence = GaussianNoise(sigma=recipe.noise)
        self.trained_module, self.head = model.network, head_of(model)
        if self.head is not None and not self.head.weight.any():
            # A head of zeros would hide every gradient from the attack.
            nn.init.normal_(self.head.weight, std=0.01)
        self.size = sum(weight.numel() for weight in model.parameters())
        # Large networks are nearly always fine-tuned and need small steps; small ones tolerate large steps.
        self.rate = min((self.size + 1) ** -0.5, FASTEST_RATE)
        self.defaults = self._defaults()

    def _defaults(self) -> dict[str, Any]:
        recipe, sgd = self.recipe, self.recipe.optimizer == "sgd"
        side = max(self.model.preprocessing.size if self.model.preprocessing else self.data.shape[1:])
        count = min(len(self.data.ids), recipe.limit or len(self.data.ids))
        batch_size = recipe.batch_size or (32 if count < 10_000 else 128 if side <= 64 else 64)
        from_scratch = min(SCRATCH_UPDATES * batch_size // count, 60) if self.size < SMALL_NETWORK else 0
        chosen = "augment" in recipe.model_fields_set
        return {
            "attacks": ["none" if recipe.noise else "pgd"],
            "epochs": max(from_scratch, 10),
            "batch_size": batch_size,
            "optimizer": "adamw",
            "lr": float(f"{min(self.rate * 100, 0.1) if sgd else self.rate:.1e}"),
            "weight_decay": 5e-4 if sgd else 0.05,
            "ramp": 0.3,
            "augment": recipe.augment if chosen else label_preserving_augmentation(self.data),
        }

    def lr_multipliers(self) -> Mapping[nn.Parameter, float]:
        """A head is often new, and then has furthest to go."""
        factor = min(FASTEST_RATE / self.rate, 10)
        return {} if self.head is None else dict.fromkeys(self.head.parameters(), factor)

    def attack(self, choice: Choice) -> Attack:
        attack = self.task.attacks.create(choice)
        given = attack.model_dump(exclude_unset=True)
        quick = {"fgsm": FastFgsm, "pgd": QuickPgd}.get(attack.name)
        if not attack.built_in:
            return attack
        kind = quick if quick and given.keys() <= quick.model_fields.keys() else type(attack)
        return kind.parse(_CHEAPER.get(attack.name, {}) | given)

    def validation_attack(self, attacks: Sequence[Attack]) -> Attack:
        first = super().validation_attack(attacks)
        if first.name == "none":
            return first
        return Pgd(eps=first.eps, norm=first.norm or self.recipe.norm or first.norms[0])

    def multi_step_attack(self, attack: Attack) -> Attack | None:
        single = isinstance(attack, _PLAIN) and getattr(attack, "steps", 1) == 1
        return QuickPgd() if single else None

    def model_options(self) -> dict[str, Any]:
        names = self.data.class_names
        return {"classes": [names[i] for i in range(len(names))] if len(names) == self.data.outputs else None}

    def warm_up(self, batch: TrainingBatch) -> None:
        shard = batch.shard
        clean, labels = self._load(shard)
        first = ImageBatch(shard.engine, clean, labels, shard.dice, shard.seed, clean_pass=False)
        self.engine, self.gives_probabilities = first.engine, first.gives_probabilities
        if self.engine.fault and batch.attack.name != "none":
            raise InputError(f"this model cannot be attacked, so it cannot be hardened: {self.engine.fault}")
        graphed = CudaGraphed(self._live_pass)
        self.graphed = self.engine.through(lambda _: graphed)

    def _live_pass(self, images: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, self.engine.plan == "bf16", cache_enabled=False):
            return self.engine.in_float32().search_pass(images).float()

    def _replays(self, batch: TrainingBatch) -> bool:
        """On a GPU, replaying the model itself beats rebuilding a fast copy of it for every update."""
        return batch.shard.device.type == "cuda" and isinstance(batch.attack, (*_PLAIN, Cw))

    def refresh(self, batch: TrainingBatch) -> None:
        if not self._replays(batch):
            super().refresh(batch)

    def examples(self, batch: TrainingBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The clean images, their labels, and attacked versions of the last of them."""
        clean, labels = self._load(batch.shard)
        dice = batch.shard.dice
        clean = augment(clean, dice, self.recipe.augment)
        if batch.clean == len(clean):
            return clean, labels, clean[:0]
        rows = slice(batch.clean, None)
        return clean, labels, self._attacked(batch, clean[rows], labels[rows], dice.take(rows))

    def _attacked(self, batch: TrainingBatch, clean: Tensor, labels: Tensor, dice: Dice) -> Tensor:
        assert isinstance(batch.attack, ClassifierAttack)
        attack = batch.attack.for_transfer()
        plain = isinstance(attack, _PLAIN) and attack.target is None
        engine = self.graphed if self._replays(batch) else self.engine
        problem = ClassificationProblem(engine, clean, batch.threat, dice, labels, seed=batch.shard.seed)
        if plain:
            problem = _TrainingProblem(**vars(problem), diverge=self.recipe.loss == "trades")
        problem.targets = attack.targets(problem, self.data.outputs)
        found = attack.run(problem)
        return (
            found if plain and isinstance(found, SearchResult) else constrain(batch.threat, clean, found)
        ).inputs

    def loss(self, examples: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        clean, labels, attacked = examples
        count, kept = len(clean), len(clean) - len(attacked)
        trades = self.recipe.loss == "trades"
        # One pass for both kinds, so that batch norms see the mixture that their running statistics record.
        scores = self.model(torch.cat([clean if trades else clean[:kept], attacked])).float()
        if self.gives_probabilities:
            scores = logarithm(scores)
        loss = F.cross_entropy(scores[:count], labels)
        if trades:
            loss = loss + self.recipe.beta * _divergence(scores[kept:count], scores[count:]).sum() / count
        return loss

    def _load(self, shard: Shard) -> tuple[Tensor, Tensor]:
        images, labels = self.data.load(shard.positions)
        if len({image.shape for image in images}) > 1:
            if (preprocessing := self.model.preprocessing) is None:
                raise InputError("the training images differ in size; give --size")
            images = [
                i if i.shape[1:] == preprocessing.size else preprocessing.batch(i[None])[0] for i in images
            ]
        return torch.stack(images).to(shard.device), labels.to(shard.device)
