"""The default attack: lead the box away until the target is outside the search region, then rest."""

from torch import Tensor

from feint.core.attacks.base import SPARSE_NORMS
from feint.core.attacks.placement import placed
from feint.core.attacks.queries import Queried
from feint.core.attacks.search import SearchResult
from feint.core.attacks.sparse import suited
from feint.core.attacks.surrogates import with_bpda
from feint.core.errors import Inconclusive, InputError
from feint.core.steps import Momentum, StepRule, cosine
from feint.core.threats import Threat
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.attacks.iou import Iou
from feint.tracking.attacks.objectives import Escape, Inflate, Steering, in_sight
from feint.tracking.attacks.traced.imitation import shifted
from feint.tracking.attacks.traced.peaks import Displace
from feint.tracking.attacks.traced.problem import TracedProblem, traced_problem
from feint.tracking.attacks.view import View

CLEAR = 0.05  # an overlap that the success curve no longer sees
INFLATE_BIAS = 1.5
RETRY_EVERY = 4


@ATTACKS.add
class Auto(Queried, TrackerAttack):
    """Steers the box away from the clean track, and spends nothing while the target is out of sight.

    A tracker that will not be moved has its box inflated first. With no gradient to be had, it is `iou`.
    """

    guided, further_norms = True, SPARSE_NORMS

    steps: Count = 10
    """The most gradient steps for escaping in one frame. Inflating gets half as many."""

    def restricted(self, threat: Threat) -> Threat:
        if self.queries and not threat.box:
            raise InputError("from boxes alone, `auto` works in linf; leave out `queries` or --norm")
        return threat

    @property
    def expected_steps(self) -> tuple[float, float]:
        return 0.5, 1.5 * self.steps

    def perturb(self, view: View) -> Tensor | None:
        if self.queries:
            return Iou(queries=self.queries - 2).perturb(view)  # the frame itself, clean and attacked
        if view.whole:
            return self._unmodified(view)
        target = view.unattacked
        assert target is not None
        if not in_sight(target, view.window):
            view.notes.pop("cornered", None)
            return None
        if (fault := view.engine.fault) and (repaired := with_bpda(view.problem, fault)):
            view.attacker.engine = repaired.engine  # it serves the rest of the sequence
        elif fault:
            return Iou().perturb(view)
        escape = Escape(view, target)
        escaped = self._steered(escape, self.steps)
        if escaped.fooled:
            return escaped.inputs
        if escaped.zero_gradient:
            return Iou().perturb(view)
        overlap = escape.overlap(*view.locate(escaped.inputs))
        if not overlap:
            view.notes["cornered"] = True  # it can get no farther, so staying off the target will do
        if overlap < CLEAR or view.index < view.notes.get("inflate from", 0):
            return escaped.inputs
        inflated = self._steered(Inflate(view, target), -(-self.steps // 2)).inputs
        if escape.overlap(*view.locate(inflated)) < min(
            INFLATE_BIAS * overlap, escape.overlap(view.state.box)
        ):
            return inflated
        view.notes["inflate from"] = view.index + RETRY_EVERY
        return escaped.inputs

    def _unmodified(self, view: View) -> Tensor | None:
        """For a tracker that cuts its own crops."""
        target, notes = view.unattacked, view.notes
        assert target is not None
        if "field" in notes and not in_sight(target, notes["field"].around(view.state.box)):
            # A tracker that has lost its target may search more widely than it did.
            view.attacker.engine.cost.forward += 1
            tracker = view.attacker.tracker
            if not tracker.peek(view.state, tracker.shown(view.frame)).meets(target):
                notes.pop("cornered", None)
                return None
        try:
            problem = placed(traced_problem(view))
            change = shifted(notes["change"], notes["target"], target) if "change" in notes else None
            start = problem.threat.confine(view.clean, view.carried(change))
            found = problem.search(
                problem.imitation, _momentum(problem.threat), steps=self.steps, start=start
            )
            if self._on_target(problem, found) and (displace := Displace(problem.imitation)).maps:
                other = problem.search(
                    displace, _momentum(problem.threat), steps=self.steps, start=found.inputs
                )
                found = max(found, other, key=lambda each: self._gain(problem, each))
        except Inconclusive as reason:
            notes.setdefault("untraceable", str(reason))
            return Iou().perturb(view)
        if found.zero_gradient:
            return Iou().perturb(view)
        notes.update(field=problem.imitation.traced.field, change=found.inputs - view.clean, target=target)
        if not found.fooled and not self._on_target(problem, found):
            notes["cornered"] = True
        return found.inputs

    @staticmethod
    def _on_target(problem: TracedProblem, found: SearchResult) -> bool:
        imitation = problem.imitation
        return not found.fooled and imitation.located(problem.engine.exact(found.inputs)).meets(
            imitation.target
        )

    @staticmethod
    def _gain(problem: TracedProblem, found: SearchResult) -> float:
        return float(problem.imitation.gain(problem.engine.exact(found.inputs).box))

    def _steered(self, objective: Steering, steps: int) -> SearchResult:
        view, name = objective.view, type(objective).__name__
        problem, start = placed(view.problem), view.carried(view.notes.get(name))
        start = start if view.threat.box else problem.threat.confine(view.clean, start)
        found = problem.search(objective, _momentum(problem.threat), steps=steps, start=start)
        view.notes[name] = found.inputs - view.clean
        return found


def _momentum(threat: Threat) -> StepRule:
    return suited(Momentum(cosine(threat.eps, threat.eps / 4), decay=0.5), threat)
