"""Reading an objective on a model: on its fast path, with each success verified on the model itself."""

from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from feint.core.attacks.objective import NO_ANSWER, UNVERIFIED, Objective
from feint.core.engine.precision import full_float32
from feint.core.engine.running import FRESH_PASSES, ModelRunner
from feint.core.errors import Inconclusive

__all__ = ["FRESH_PASSES", "RANDOM_DRAWS", "Engine", "Reading"]

RANDOM_DRAWS = 10  # passes averaged into each gradient of a random model (EOT)


class Reading(NamedTuple):
    """An objective's state at some inputs, per example."""

    loss: Tensor
    fooled: Tensor
    """Also true where the unmodified model gave no answer, which ends a search as a success does."""
    answer: Tensor
    """The objective's answer where the unmodified model gave it, otherwise `UNVERIFIED`."""
    gradient: Tensor
    """Empty when none was asked for."""


class Engine(ModelRunner):
    draws = RANDOM_DRAWS

    def drawing(self, draws: int) -> Self:
        """A view that averages a random model over this many draws."""
        return self._view(draws=draws)

    def probe(
        self, inputs: Tensor, objective: Objective, *, differentiate: bool = True, verify: bool = False
    ) -> Reading:
        """Read the objective on the fast path.

        With `verify`, a success is confirmed by `exact`, and then may get no gradient. A random model is
        averaged over several draws, and a success must hold in all of them.
        """
        verify, falling = verify and not self.random, False

        def run(rows: slice) -> Reading:
            nonlocal falling
            goal = objective if rows.stop - rows.start >= len(inputs) else objective.take(rows)
            successes = self.cost.successes
            if falling:  # most of the batch before fell, so the fast pass would mostly be wasted
                total = self._for_survivors(self.judge(inputs[rows], goal), inputs[rows], goal)
                self.cost.successes += int(total.fooled.sum())
            else:
                total = self._probe_once(inputs[rows], goal, differentiate, verify)
            falling = differentiate and 2 * (self.cost.successes - successes) > len(total.fooled)
            for count in range(2, self.draws + 1 if self.random else 0):
                draw = self._probe_once(inputs[rows], goal, differentiate, False)
                total.loss.lerp_(draw.loss, 1 / count)
                total.gradient.lerp_(draw.gradient, 1 / count)
                total.answer.copy_(total.answer.minimum(draw.answer))
                total.fooled.logical_and_(draw.fooled).logical_or_(total.answer == NO_ANSWER)
            return total

        return self._in_batches(run, len(inputs))

    def judge(self, inputs: Tensor, objective: Objective) -> Reading:
        """Read the objective on the unmodified model in float32, without a gradient."""
        return _read(objective, self.exact(inputs), inputs, exact=True)

    def query(self, inputs: Tensor, objective: Objective, verify: bool) -> Reading:
        """Read the objective for a search that compares scores, whose differences rounding would drown."""
        if self.random:
            return self.probe(inputs, objective, differentiate=False)
        view = self._view(_surrogates=(), _search_call=None, _known=None)  # no query comes twice
        quicker = self._shared.replays or (self._costly and not view._unmodified)
        if self._plan == "fp32" or view.rounds or not (verify and quicker and self._separable):
            return view.judge(inputs, objective)
        return view.probe(inputs, objective, differentiate=False, verify=True)

    def _probe_once(self, inputs: Tensor, objective: Objective, differentiate: bool, verify: bool) -> Reading:
        return self._or_simpler(lambda view: view._read_fast(inputs, objective, differentiate, verify))

    def _read_fast(self, inputs: Tensor, objective: Objective, differentiate: bool, verify: bool) -> Reading:
        if differentiate and self.fault:
            raise Inconclusive(f"no usable gradient: {self.fault}")
        leaf = inputs.detach().requires_grad_(differentiate)
        exact = self._unmodified and inputs.is_cpu and not self.random  # a GPU's search keeps TF32
        with torch.set_grad_enabled(differentiate), full_float32() if exact else nullcontext():
            reading = _read(objective, output := self._sole_pass(leaf), leaf, exact)
            total = reading.loss.sum()
        self.cost.forward += len(inputs)
        if exact and self._known is not None:
            self._known.add(inputs, output)
        del output
        finite = reading.loss.isfinite()
        reading = reading._replace(loss=reading.loss.detach().nan_to_num(-torch.inf))
        if not exact and len(rows := (~finite | (reading.fooled & verify)).nonzero()[:, 0]):
            judged = self.judge(inputs[rows], objective.take(rows))
            if self.network is not self.model and (judged.loss.isfinite() & ~finite[rows]).any():
                raise FloatingPointError("the fast path overflowed")
            if self.random:  # one draw confirms nothing but a NaN
                silent = judged.answer == NO_ANSWER
                reading.fooled[rows], reading.answer[rows[silent]] = silent, NO_ANSWER
            else:
                reading.fooled[rows], reading.answer[rows] = judged.fooled, judged.answer
                reading.loss[rows] = judged.loss.nan_to_num(-torch.inf)
        self.cost.successes += (fallen := int(reading.fooled.sum()) if verify and (exact or len(rows)) else 0)
        if not differentiate:
            return reading
        if 2 * fallen > len(inputs):
            del total  # running the few that remain again is cheaper than a backward pass for all
            return self._for_survivors(reading, inputs, objective)
        if not total.requires_grad:
            raise Inconclusive("no usable gradient: the output is detached from the input")
        self.cost.backward += len(inputs)
        return reading._replace(gradient=torch.autograd.grad(total, leaf, materialize_grads=True)[0])

    def _for_survivors(self, reading: Reading, inputs: Tensor, objective: Objective) -> Reading:
        gradient = torch.zeros_like(inputs)
        if len(rest := (~reading.fooled).nonzero()[:, 0]):
            gradient[rest] = self._probe_once(inputs[rest], objective.take(rest), True, False).gradient
        return reading._replace(gradient=gradient)


def _read(objective: Objective, output: Any, inputs: Tensor, exact: bool) -> Reading:
    loss, fooled = objective.loss(output, inputs), objective.success(output)
    fooled = torch.zeros_like(loss, dtype=torch.bool) if fooled is None else fooled
    if not exact:
        return Reading(loss, fooled, torch.full_like(loss, UNVERIFIED, dtype=torch.long), inputs.new_empty(0))
    answer = objective.answer(output)
    return Reading(loss, fooled | (answer == NO_ANSWER), answer, inputs.new_empty(0))
