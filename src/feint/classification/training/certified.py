"""Training on interval bounds: IBP (arXiv:1810.12715) and MTL-IBP (arXiv:2305.13991)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.certify import intervals
from feint.certify.regions import region_of
from feint.certify.tracing import trace
from feint.classification.attacks.masking import logarithm
from feint.classification.certifiers import Ibp
from feint.classification.training.adversarial import ClassifierTraining
from feint.core.attacks.base import Attack
from feint.core.errors import InputError
from feint.core.task import Record, Shard
from feint.core.threats import Threat
from feint.core.training import TrainingBatch

BOUND_WEIGHTS = {"ibp": 0.5, "mtl-ibp": 0.1}


class CertifiedTraining(ClassifierTraining):
    losses = tuple(BOUND_WEIGHTS)

    def _defaults(self) -> dict[str, Any]:
        if self.recipe.noise:
            raise InputError(
                f"--noise is for smoothing, which needs no bounds; leave out --loss {self.recipe.loss}"
            )
        # Bounds start far too wide, so the budget rises slowly.
        own = {"attacks": ["fgsm"], "ramp": 0.5, "bound_weight": BOUND_WEIGHTS[self.recipe.loss]}
        return super()._defaults() | own

    def validation_attack(self, attacks: Sequence[Attack]) -> Attack:
        first = super().validation_attack(attacks)
        if first.name == "none":
            raise InputError(
                f"the {self.recipe.loss} loss needs a budget to train for; leave out --attack none"
            )
        return Ibp(eps=first.eps, norm=first.norm)

    def validate(self, shard: Shard, attack: Attack, threat: Threat) -> list[Record]:
        return self.task.evaluation(shard).prove(attack, threat, ()).records

    def multi_step_attack(self, attack: Attack) -> None:
        return None

    def warm_up(self, batch: TrainingBatch) -> None:
        super().warm_up(batch)
        self.full_budget = batch.threat.eps

    def examples(self, batch: TrainingBatch) -> Any:
        return super().examples(batch), batch.threat

    def _attacked(self, batch: TrainingBatch, clean: Tensor, *given: Any) -> Tensor:
        return clean if self.recipe.loss == "ibp" else super()._attacked(batch, clean, *given)

    def loss(self, examples: Any) -> Tensor:
        (clean, labels, attacked), threat = examples
        kept, ramp = len(clean) - len(attacked), min(threat.eps / (self.full_budget or 1), 1)
        # Early on, the quickest way to narrow the bounds is to switch neurons off for good.
        threat, weight = replace(threat, eps=threat.eps * ramp), (self.recipe.bound_weight or 0) * ramp
        with torch.autocast(clean.device.type, enabled=False):
            graph, scores = trace(self.model, torch.cat([clean[:kept], attacked]))
            margins = intervals.margins(graph, region_of(threat, clean), labels)
        plain = F.cross_entropy(
            logarithm(scores) if self.gives_probabilities else scores, labels, reduction="none"
        )
        bounded = F.cross_entropy(-margins, labels, reduction="none")
        return torch.cat([plain[:kept], plain[kept:].lerp(bounded[kept:], weight)]).mean()
