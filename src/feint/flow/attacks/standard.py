"""The standard attacks on flow, which hold nothing still."""

from typing import Any, ClassVar, Literal

from feint.core.attacks import standard, trained, transfer
from feint.core.attacks.search import SearchResult
from feint.flow.attacks.base import ATTACKS, FlowAttack
from feint.flow.attacks.objectives import EndPointError
from feint.flow.attacks.problem import FlowProblem, LeftOut
from feint.flow.models.base import THROUGH


@ATTACKS.add
class Clean(standard.Clean, FlowAttack):
    name = "none"


@ATTACKS.add
class Noise(standard.Noise, FlowAttack):
    pass


class _Gradient(standard.GradientAttack, FlowAttack):
    by_cosine: ClassVar[bool] = False

    towards: Literal["zero", "negated"] | None = None
    """A flow to approach: none at all, or the clean flow reversed."""
    away_from: Literal["clean", "truth"] = "clean"
    """Without `towards`, the flow to get away from: the model's clean one, or the ground truth."""

    @property
    def search_options(self) -> dict[str, Any]:
        # On an iterative model the loss can collapse in one step.
        best = self.gradient_steps != 1
        return {"stop_early": False, "judge_last": best, "keep": "strongest" if best else "last"}

    def run(self, problem: Any) -> SearchResult:
        return super().run(problem.approximated(THROUGH))

    def objective(self, problem: FlowProblem) -> EndPointError:
        mask, truth = problem.target, problem.pair.truth
        if self.towards == "zero":
            aim = problem.clean.new_zeros((1, 2, *problem.pair.size))
        elif self.towards == "negated":
            aim = -problem.reference()
        elif self.away_from == "clean":
            aim = problem.reference()
        elif truth is not None and (mask := mask & truth.isfinite().all(dim=1)).any():
            aim = truth.nan_to_num(0)
        else:
            raise LeftOut("they have no ground truth to get away from")
        return EndPointError(aim, mask, self.towards is not None, self.by_cosine)


@ATTACKS.add
class Fgsm(standard.Fgsm, _Gradient):
    pass


@ATTACKS.add
class Ifgsm(standard.Ifgsm, _Gradient):
    norms = ("linf", "l2")


@ATTACKS.add
class Pgd(standard.Pgd, _Gradient):
    pass


@ATTACKS.add
class Mim(standard.Mim, _Gradient):
    pass


@ATTACKS.add
class Apgd(standard.Apgd, _Gradient):
    norms = ("linf", "l2")


@ATTACKS.add
class Cospgd(Pgd):
    """PGD that favours the pixels on which it has yet to succeed (Agnihotri, Jung and Keuper's CosPGD)."""

    by_cosine = True


@ATTACKS.add
class Dim(transfer.Dim, _Gradient):
    norms = ("linf", "l2")

    def run(self, problem: Any) -> SearchResult:
        return self.ascend(problem.approximated(THROUGH))


class _Unchecked(FlowAttack):
    detect: bool = False
    """Also give the three detectors' scores, which take two more passes."""


@ATTACKS.add
class TrainedPatch(trained.TrainedPatch, _Unchecked):
    name = "patch"


@ATTACKS.add
class Universal(trained.Universal, _Unchecked):
    pass
