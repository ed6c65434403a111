"""The baselines, and the standard attacks on the loss that leads the box away from the clean track."""

from typing import Literal, Self

from torch import Tensor

from feint.core.attacks import standard, trained, transfer
from feint.core.attacks.base import SPARSE_NORMS
from feint.core.attacks.search import SearchResult
from feint.core.errors import Inconclusive
from feint.core.randomness import derive_seed
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.attacks.traced.problem import traced_problem
from feint.tracking.attacks.view import View


@ATTACKS.add
class Clean(TrackerAttack):
    """No attack."""

    name, access = "none", "none"

    def perturb(self, view: View) -> None:
        return None


@ATTACKS.add
class Noise(TrackerAttack):
    """Random signs of the whole budget, new in every frame: the baseline that an attack must beat."""

    access, further_norms = "none", SPARSE_NORMS

    grain: Count | None = None
    """How many cells of noise span the search region. Default: one for each pixel."""

    def perturb(self, view: View) -> Tensor:
        if not view.threat.box:
            return view.threat.sample(view.clean, view.dice, surface=True)
        channels, height, width = view.grid(self.grain) if self.grain else view.clean.shape[1:]
        return view.plus(view.dice.signs(height, width, channels).permute(0, 3, 1, 2).mul_(view.threat.eps))

    def for_transfer(self) -> Self:
        return self


class _Gradient(standard.GradientAttack, TrackerAttack):
    guided = True

    def perturb(self, view: View) -> SearchResult:
        return self.run(traced_problem(view) if view.whole else view.problem)


@ATTACKS.add
class Fgsm(standard.Fgsm, _Gradient):
    pass


@ATTACKS.add
class Ifgsm(standard.Ifgsm, _Gradient):
    pass


@ATTACKS.add
class Pgd(standard.Pgd, _Gradient):
    pass


@ATTACKS.add
class Mim(standard.Mim, _Gradient):
    pass


@ATTACKS.add
class Apgd(standard.Apgd, _Gradient):
    pass


@ATTACKS.add
class Dim(transfer.Dim, _Gradient):
    def perturb(self, view: View) -> SearchResult:
        if view.whole:
            raise Inconclusive("dim needs a CropTracker; this tracker keeps its crops to itself")
        return self.run(view.problem.but(seed=derive_seed(view.index)))


class _WholeFrame(TrackerAttack):
    where: Literal["frame"] = "frame"
    """It is part of the scene."""


@ATTACKS.add
class TrainedPatch(trained.TrainedPatch, _WholeFrame):
    name, usual_eps, side_on_objects = "patch", 0.2, 48

    first_frame: bool = False
    """Whether the target already has the patch when the tracker starts on it."""


@ATTACKS.add
class Universal(trained.Universal, _WholeFrame):
    pass
