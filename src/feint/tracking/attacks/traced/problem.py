"""The search on one frame of an unmodified tracker, if its gradient is seen to work."""

from dataclasses import dataclass

from feint.core.advice import sound
from feint.core.engine.devices import out_of_memory
from feint.core.errors import Inconclusive
from feint.core.randomness import seeded
from feint.core.threats import LEVELS, Linf
from feint.tracking.attacks.traced.frame import TracedFrame
from feint.tracking.attacks.traced.imitation import Imitate
from feint.tracking.attacks.view import FrameProblem, View
from feint.tracking.models.stateful import Stateful

TRACED = sound(
    "The tracker has no gradient of its own. The attack followed a surrogate through its network and a "
    "linear fit to its crops; every box scored is the unmodified tracker's, on 8-bit frames."
)


class Untraceable(Inconclusive):
    def __init__(self, reason: str) -> None:
        super().__init__(f"no usable gradient: {reason}")


@dataclass
class TracedProblem(FrameProblem):
    imitation: Imitate

    def objective(self) -> Imitate:
        return self.imitation


def traced_problem(view: View) -> TracedProblem:
    """Raises `Untraceable`, with the reason, where only a search by boxes is left."""
    if not isinstance(view.attacker.tracker, Stateful):
        raise Untraceable("the tracker gives only boxes")
    try:
        problem = _problem(view)
        if "gradient works" not in view.notes:
            _check(problem)
    except Exception as error:  # a tracker may fail in any way on a test pattern, or under autograd
        if isinstance(error, Inconclusive) or out_of_memory(error):
            raise
        raise Untraceable(f"tracing the tracker raised {type(error).__name__}") from error
    view.notes["gradient works"], log = True, view.attacker.log
    if TRACED not in log.notes:
        log.notes.append(TRACED)
    log.access = "surrogate gradients"
    return problem


def _problem(view: View) -> TracedProblem:
    assert view.unattacked is not None
    if (traced := TracedFrame.of(view)) is None:
        raise Untraceable("no PyTorch layer was seen to take a crop of the frame")
    # The model has no gradient of its own: the call is its surrogate.
    engine = view.attacker.engine.calling(lambda _, pixels: traced.read(pixels)).through(lambda run: run)
    imitation = Imitate(traced, view.unattacked)
    return TracedProblem(engine, view.clean, view.threat, view.dice, view, imitation, log=view.attacker.log)


def _check(problem: TracedProblem) -> None:
    """The outputs must decide the box, and a step along the gradient must beat the opposite step."""
    imitation, engine, clean, threat = problem.imitation, problem.engine, problem.clean, problem.threat
    threat = threat if threat.box else Linf(8 / LEVELS, threat.quantize, threat.mask)
    if not imitation.decides_box():
        raise Untraceable("the box did not follow the network's outputs")
    step = threat.direction(engine.probe(clean, imitation).gradient.nan_to_num(0, 0, 0)) * threat.eps
    points = (threat.project(clean, clean + sign * step) for sign in (1, -1))
    up, down = (imitation.likeness(seeded("masking")(engine.exact)(point)) for point in points)
    if not up > down:
        raise Untraceable("a step along the network's gradient did no better than the opposite step")
