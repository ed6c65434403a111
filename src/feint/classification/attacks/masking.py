"""The gradient that `auto` and `min-norm` search with."""

import math

from torch import Tensor

from feint.classification.attacks.base import ClassificationProblem
from feint.classification.attacks.label_only import gives_labels
from feint.core.attacks.search import unusable
from feint.core.attacks.surrogates import (
    TRIAL_EXAMPLES,
    with_bpda,
    with_estimated_gradient,
    with_users_surrogates,
)
from feint.core.errors import Inconclusive

LOG_FLOOR = -85.0  # the logarithm that stands for a probability of zero


def logarithm(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(math.exp(LOG_FLOOR)).log()


def unmasked(problem: ClassificationProblem, *, doubted: bool = False) -> ClassificationProblem:
    """The problem with a surrogate gradient, if the model's own is of no use or is `doubted`."""
    if not doubted and (named := with_users_surrogates(problem)) is not problem:
        few = named.take(slice(TRIAL_EXAMPLES))
        if not unusable(few.engine.probe(few.random_start("surrogate"), few.objective()).gradient).all():
            return named
        problem = named  # something else hides the gradient as well
    symptom = problem.engine.fault
    if problem.logarithms and ((problem.scores - LOG_FLOOR).abs() < 1e-4).any():
        symptom = symptom or "its probabilities saturate"
    if (symptom or doubted) and (repaired := with_bpda(problem, symptom)):
        repaired.scores = repaired.engine.fast(problem.clean)
        return repaired
    if symptom and gives_labels(problem.scores):
        raise Inconclusive(
            "the model gives only labels, and no layer could be reached; give auto:queries=1000"
        )
    return with_estimated_gradient(problem, symptom) if symptom else problem
