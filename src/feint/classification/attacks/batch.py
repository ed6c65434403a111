"""Attacking one batch and judging the result. Nothing an attack claims is taken on trust."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.classification.attacks.base import LOG_FLOOR, ClassifierAttack, Problem
from feint.classification.attacks.objectives import Misclassify, predictions
from feint.classification.data.sources import UNLABELLED
from feint.core.attacks.search import SearchResult
from feint.core.batches import spread
from feint.core.engine import FRESH_PASSES, UNVERIFIED, Engine
from feint.core.errors import InputError
from feint.core.randomness import Dice
from feint.core.threats.base import Threat


@dataclass
class Attacked:
    images: Tensor
    answers: Tensor
    """(B, passes): one pass, or 20 for a random model."""
    targets: Tensor | None = None
    zero_gradient: Tensor | None = None
    distance: Tensor | None = None
    """The smallest breaking change found, infinite where there is none."""


def logarithm(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(math.exp(LOG_FLOOR)).log()


class ImageBatch:
    """Clean images of one size, and the model's answers to them.

    Without `clean_pass` the answers are taken to be the labels, for callers who want only attacked images.
    """

    def __init__(
        self, engine: Engine, clean: Tensor, labels: Tensor, dice: Dice, seed: int, clean_pass: bool = True
    ) -> None:
        self.clean, self.dice, self.seed = clean, dice, seed
        self.notes: list[str] = []
        first = engine.exact(clean[:1])
        if first.isnan().any():
            raise InputError("the model returns NaN for a clean image; check its weights and preprocessing")
        if (highest := int(labels.max())) >= first.shape[1]:
            raise InputError(
                f"label {highest} is beyond the model's {first.shape[1]} classes; labels start at 0"
            )
        self.gives_probabilities = bool(first.min() >= 0 and abs(first.sum() - 1) < 1e-3)
        if self.gives_probabilities:
            self.notes.append("The model returns probabilities; attacks used their logarithms.")
            engine = engine.calling(lambda network, images: logarithm(network(images)))
            first = logarithm(first)
        engine.tune(clean, Misclassify(predictions(first).expand(len(clean)), "ce"))
        self.engine = engine
        self.classes, self.known = first.shape[1], {}
        self.answers = labels[:, None]
        if clean_pass:
            self.known["scores"] = torch.cat([first, engine.exact(clean[1:])]) if len(clean) > 1 else first
            self.answers = predictions(self.known["scores"])[:, None]
        if engine.random:
            self.notes.append(
                "The model is random: gradients were averaged over draws (EOT), and each image is "
                f"scored by its mean over {FRESH_PASSES} fresh passes."
            )
            self.answers = self.answer(clean)
        self.labels = torch.where(labels == UNLABELLED, self.answers.mode().values, labels)
        self._distances: dict[tuple[str, str], SearchResult] = {}

    def answer(self, images: Tensor) -> Tensor:
        passes = FRESH_PASSES if self.engine.random else 1
        return torch.stack([predictions(self.engine.exact(images)) for _ in range(passes)], dim=1)

    def attack(
        self,
        attack: ClassifierAttack,
        threat: Threat,
        targets: Tensor | None = None,
        earlier: Attacked | None = None,
    ) -> Attacked:
        """`earlier` is the same attack's result under a smaller budget, whose successes still stand."""
        problem = Problem(
            self.engine, self.clean, self.labels, threat, self.dice, seed=self.seed, notes=self.notes
        ).but(**self.known)
        problem.targets = targets = attack.targets(problem, self.classes) if targets is None else targets
        if targets is not None and int(targets.max()) >= self.classes:
            raise InputError(f"target {int(targets.max())} is beyond the model's {self.classes} classes")
        if attack.finds_distance:
            return self._within_budget(attack, problem)
        before = earlier if earlier is not None and attack.stop_early else Attacked(self.clean, self.answers)
        result = Attacked(before.images.clone(), before.answers.clone(), targets)
        result.zero_gradient = torch.zeros_like(self.labels, dtype=torch.bool)
        rows = (~(self._reached(before.answers, targets) & attack.stop_early)).nonzero()[:, 0]
        if len(rows) and threat.eps > 0:
            found = self._run(attack, problem if len(rows) == len(self.clean) else problem.take(rows))
            result.images[rows], result.zero_gradient[rows] = (
                found.inputs,
                found.zero_gradient & ~found.fooled,
            )
            result.answers[rows] = self.answer(found.inputs) if self.engine.random else found.answer[:, None]
        return result

    def _reached(self, answers: Tensor, targets: Tensor | None) -> Tensor:
        return (answers != self.labels[:, None] if targets is None else answers == targets[:, None]).all(
            dim=1
        )

    def _run(self, attack: ClassifierAttack, problem: Problem) -> SearchResult:
        found = attack.run(problem)
        if isinstance(found, Tensor):
            found = SearchResult.at(problem.threat.project(problem.clean, found.detach()))
        threat, clean = problem.threat, problem.clean
        if (stray := ~threat.permits(clean, found.inputs)).any():
            inside = torch.where(found.inputs.isnan(), clean, found.inputs)
            found.inputs[stray] = threat.project(clean, inside)[stray]
            found.answer[stray] = UNVERIFIED
        if (unseen := found.answer == UNVERIFIED).any():
            judged = problem.engine.judge(found.inputs[unseen], problem.objective().take(unseen))
            found.answer[unseen], found.fooled[unseen] = judged.answer, judged.fooled
        return found

    def _within_budget(self, attack: ClassifierAttack, problem: Problem) -> Attacked:
        """Search once without a bound; every budget then reads its verdicts off the distances."""
        threat, key = problem.threat, (attack.label, problem.threat.norm)
        if key not in self._distances:
            found = self._distances[key] = SearchResult.at(self.clean)
            found.fooled = self._reached(self.answers, problem.targets)
            found.answer = self.answers[:, 0].clone()
            if len(rows := (~found.fooled).nonzero()[:, 0]):
                found.put(
                    rows, self._run(attack, problem.but(threat=threat.unbounded(self.clean)).take(rows))
                )
        found = self._distances[key]
        distance = torch.where(found.fooled, threat.size(found.inputs - self.clean), torch.inf)
        inside = found.fooled & threat.permits(self.clean, found.inputs)
        images = torch.where(spread(inside, self.clean), found.inputs, self.clean)
        answers = torch.where(inside[:, None], found.answer[:, None], self.answers)
        answers = self.answer(images) if self.engine.random else answers
        return Attacked(images, answers, problem.targets, found.zero_gradient & ~found.fooled, distance)
