"""What real attacks are measured against."""

from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassifierAttack, Problem


@ATTACKS.add
class Clean(ClassifierAttack):
    """No attack: the clean figures only."""

    name = "none"

    def run(self, problem: Problem) -> Tensor:
        return problem.clean


@ATTACKS.add
class Noise(ClassifierAttack):
    """Random noise that uses the whole budget."""

    def run(self, problem: Problem) -> Tensor:
        return problem.random_start(surface=True)
