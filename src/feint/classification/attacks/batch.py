"""Attacking one batch of images. `feint.attack` and `feint.evaluate` both go through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.classification.attacks.base import ClassificationProblem, ClassifierAttack
from feint.classification.attacks.boundary import past_boundary
from feint.classification.attacks.masking import logarithm
from feint.classification.attacks.objectives import Misclassify, predictions
from feint.classification.data.sources import UNLABELLED
from feint.classification.smoothed import voted
from feint.core.advice import sound
from feint.core.attacks.problem import AttackLog
from feint.core.attacks.queries import Queried
from feint.core.attacks.search import SearchResult
from feint.core.attacks.transform import Transform
from feint.core.attacks.verdict import Verdict, attempt, constrain, judge, require_answers
from feint.core.batches import spread
from feint.core.engine import Engine
from feint.core.engine.admission import FLAT_EXAMPLES, Sample
from feint.core.engine.precision import Network
from feint.core.errors import InputError
from feint.core.randomness import Dice
from feint.core.threats import Threat


@dataclass
class Attacked:
    images: Tensor
    answers: Tensor
    """(B, passes): one pass, or 20 for a random model."""
    unknown: list[str | None]
    log: AttackLog
    targets: Tensor | None = None
    distance: Tensor | None = None
    """The smallest breaking change found, infinite where there is none."""
    adversarial: bool = True
    """False under a corruption, which has no choice and may even put an answer right."""
    counts_queries: bool = False


def are_probabilities(scores: Tensor) -> bool:
    return bool(scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3)


def _scores(network: Network, images: Tensor) -> Tensor:
    return network(images)


def _logarithms(network: Network, images: Tensor) -> Tensor:
    return logarithm(network(images))


def sample_of(images: Tensor, first: Tensor) -> Sample:
    """`first` is the model's output for the first image."""
    logs, images = are_probabilities(first), images[:FLAT_EXAMPLES].clone()
    return Sample(
        images,
        _logarithms if logs else _scores,
        Misclassify(first.argmax(dim=1).expand(len(images)), "ce"),
        batched=True,
    )


def _judged(problem: ClassificationProblem, found: SearchResult, *, reuse: bool = False) -> Verdict:
    verdict = judge(problem, found, reuse=reuse)
    verdict.answers = voted(problem.engine, verdict.inputs, problem.dice, verdict.answers)
    return verdict


class ImageBatch:
    """Clean images of one size, and the model's answers to them.

    Without `clean_pass` the answers are taken to be the labels, until `run_clean`. With `remember`, no image
    passes through the unmodified model twice, and so its weights must stay as they are.
    """

    def __init__(
        self,
        engine: Engine,
        clean: Tensor,
        labels: Tensor,
        dice: Dice,
        seed: int,
        clean_pass: bool = True,
        names: Sequence[object] | None = None,
        remember: bool = False,
    ) -> None:
        self.clean, self.dice, self.seed = clean, dice, seed
        names = names or range(len(clean))
        first = engine.exact(clean[:1])
        require_answers(predictions(first)[:, None], names[:1])
        if (highest := int(labels.max())) >= first.shape[1]:
            raise InputError(
                f"label {highest} is beyond the model's {first.shape[1]} classes; labels start at 0"
            )
        sample = sample_of(clean, first)
        self.engine, self.gives_probabilities = engine.calling(sample.call), are_probabilities(first)
        engine.admit(sample)
        self.classes, self.names, self._first = first.shape[1], names, first
        self.labels, self.answers = labels, labels[:, None]
        self.known: dict[str, Tensor] = {}
        if remember:
            self.engine = self.engine.remembering()
        if clean_pass or engine.random:
            self.run_clean()
        self._nearest: dict[object, tuple[SearchResult, AttackLog]] = {}

    def run_clean(self) -> None:
        """Make the clean pass, unless it has been made."""
        if self.known:
            return
        clean, first = self.clean, logarithm(self._first) if self.gives_probabilities else self._first
        if self.engine.random:
            passes = self.engine.passes(clean, self.dice.seeds.tolist())
        else:
            passes = [torch.cat([first, self.engine.exact(clean[1:])]) if len(clean) > 1 else first]
        self.known["scores"] = torch.stack(passes).mean(dim=0)
        answers = torch.stack([predictions(scores) for scores in passes], dim=1)
        self.answers = voted(self.engine, clean, self.dice, answers)
        require_answers(self.answers, self.names)
        self.labels = torch.where(self.labels == UNLABELLED, self.answers.mode().values, self.labels)

    def margins(self, images: Tensor | None = None) -> Tensor:
        """The right class's score less the best other's, on the clean images or on others."""
        scores = self.known["scores"]
        if images is not None and (changed := (images != self.clean).flatten(1).any(dim=1)).any():
            passes = self.engine.passes(images[changed], self.dice.seeds.tolist())
            scores = scores.index_put((changed,), torch.stack(passes).mean(dim=0))
        return -Misclassify(self.labels).loss(scores, self.clean)

    def problem(self, threat: Threat) -> ClassificationProblem:
        problem = ClassificationProblem(
            self.engine,
            self.clean,
            threat,
            self.dice,
            self.labels,
            seed=self.seed,
            logarithms=self.gives_probabilities,
        )
        if self.gives_probabilities:
            problem.log.notes.append(sound("The model returns probabilities; attacks used their logarithms."))
        return problem.but(**self.known)

    def attack(
        self, attack: ClassifierAttack | Transform, threat: Threat, targets: Tensor | None = None
    ) -> Attacked:
        problem = self.problem(threat)
        if not isinstance(attack, ClassifierAttack):
            return replace(self.receive(attack.run(problem), threat), adversarial=False)
        problem.targets = targets = attack.targets(problem, self.classes) if targets is None else targets
        if targets is not None and int(targets.max()) >= self.classes:
            raise InputError(f"target {int(targets.max())} is beyond the model's {self.classes} classes")
        reached = (
            self.answers != self.labels[:, None] if targets is None else self.answers == targets[:, None]
        )
        skipped = reached.all(dim=1) & (attack.stop_early or attack.finds_distance)
        whole = Verdict(self.clean.clone(), self.answers.clone(), torch.zeros_like(skipped), [])
        distance = torch.zeros_like(skipped, dtype=torch.float) if attack.finds_distance else None
        if len(rows := (~skipped).nonzero()[:, 0]) and (threat.eps > 0 or attack.finds_distance):
            some = problem.take(rows) if skipped.any() else problem
            if distance is None:
                found = attempt(attack, some)
            else:
                found, distance[rows] = self._within_budget(attack, some)
            if attack.ends_on_boundary and self.engine.random:
                found = constrain(threat, some.clean, past_boundary(some, found))
            verdict = _judged(some, found, reuse=True)
            whole.inputs[rows], whole.answers[rows] = verdict.inputs, verdict.answers
            whole.zero_gradient[rows] = verdict.zero_gradient
        return replace(
            self._attacked(whole, problem, distance),
            counts_queries=isinstance(attack, Queried) and bool(attack.queries),
        )

    def settled(self, found: SearchResult, threat: Threat) -> Attacked:
        """Judge those points that differ from the clean images."""
        problem, rows = self.problem(threat), (found.inputs != self.clean).flatten(1).any(dim=1)
        whole = Verdict(self.clean.clone(), self.answers.clone(), torch.zeros_like(rows), [])
        if rows.any():
            verdict = _judged(problem.take(rows), constrain(threat, self.clean[rows], found.take(rows)))
            whole.inputs[rows], whole.answers[rows] = verdict.inputs, verdict.answers
        return self._attacked(whole, problem)

    def receive(self, images: Tensor, threat: Threat) -> Attacked:
        """Judge images that were attacked on another model."""
        problem = self.problem(threat).but(log=AttackLog())
        return self._attacked(_judged(problem, SearchResult.at(images)), problem)

    def _attacked(
        self, verdict: Verdict, problem: ClassificationProblem, distance: Tensor | None = None
    ) -> Attacked:
        unknown = verdict.unknown((verdict.answers != self.labels[:, None]).all(dim=1).tolist())
        return Attacked(verdict.inputs, verdict.answers, unknown, problem.log, problem.targets, distance)

    def _within_budget(
        self, attack: ClassifierAttack, problem: ClassificationProblem
    ) -> tuple[SearchResult, Tensor]:
        """Search once without a bound; every budget then reads its verdicts off the distances."""
        threat, clean = problem.threat, problem.clean
        key = id(attack), type(threat)
        if key not in self._nearest or self.engine.random:  # draws follow from the job's own seed
            free = problem.but(threat=threat.unbounded(clean))
            found = attempt(attack, free)
            if threat.mask is None:  # no model withstands every change, so there the search failed
                found.zero_gradient |= ~found.fooled
            self._nearest[key] = found, free.log
        found, log = self._nearest[key]
        vars(problem.log).update(vars(log))
        distance = torch.where(found.fooled, threat.size(found.inputs - clean), torch.inf)
        inside = found.fooled & threat.permits(clean, found.inputs)
        result = SearchResult.at(torch.where(spread(inside, clean), found.inputs, clean))
        result.answer = torch.where(inside, found.answer, problem.answer(problem.scores))
        result.zero_gradient = found.zero_gradient & ~found.fooled
        return result, distance
