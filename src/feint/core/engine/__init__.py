"""Running a model: quickly for the search, exactly for the verdict, and counting the cost."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from feint.core.attacks.objective import Decision, Objective
from feint.core.engine import tuning
from feint.core.engine.precision import Network, build, full_float32, sound_gradients
from feint.core.errors import Inconclusive

Call = Callable[[Network, Tensor], Any]
T = TypeVar("T")
RANDOM_DRAWS = 10  # passes averaged into each gradient of a random model (EOT)
FRESH_PASSES = 20  # passes averaged into each verdict on a random model
UNVERIFIED = -1


class Reading(NamedTuple):
    """An objective's state at some inputs, per example."""

    loss: Tensor
    fooled: Tensor
    answer: Tensor
    """A `Decision`'s answer where the unmodified model gave it, otherwise `UNVERIFIED`."""
    gradient: Tensor
    """Empty when none was asked for."""


@dataclass
class Passes:
    """Work done, in image-passes."""

    forward: int = 0
    backward: int = 0


@dataclass
class Shared:
    """What an engine and all its views have in common."""

    batch_size: int | None
    tuned: tuning.Tuned | None = None
    cost: Passes = field(default_factory=Passes)
    rebuild: Callable[[str], Network] = field(init=False)


class Engine:
    """Runs `model`, which must be in eval mode, in float32 and on its device (see `frozen_eval`).

    `precision` is ``auto`` for a trial of speed and agreement, or a plan from `precision.PLANS`.
    Until `tune` is called, the fast path is the model itself.
    """

    def __init__(self, model: nn.Module, precision: str = "auto", batch_size: int | None = None) -> None:
        self.model, self.requested = model, precision
        self.shared = Shared(batch_size)
        self._call: Call = lambda network, inputs: network(inputs)
        self._stand_in: Callable[[Tensor], Any] | None = None
        self._plain = False

    def calling(self, call: Call) -> Self:
        """A view that runs ``call(network, inputs)``, for networks with context or steps around them."""
        view = copy.copy(self)
        view._call = call
        return view

    def searching_with(self, stand_in: Callable[[Tensor], Any]) -> Self:
        """A view whose `search_pass` is `stand_in`; verdicts still come from the model."""
        view = copy.copy(self)
        view._stand_in = stand_in
        return view

    def in_float32(self) -> Self:
        """A view whose fast path is the model itself."""
        view = copy.copy(self)
        view._plain = True
        return view

    def tune(self, sample: Tensor, objective: Objective | None = None) -> None:
        """Diagnose the model, and choose the fast path and the batch size. Only the first call works."""
        if self.shared.tuned is None:
            self.shared.tuned = tuning.tune(self.model, self._call, sample, objective, self.requested)
            self.shared.batch_size = self.shared.batch_size or self.shared.tuned.batch_size
            first = sample[:1].clone()
            self.shared.rebuild = lambda plan: build(self.model, plan, lambda copy: self._call(copy, first))

    def refresh(self) -> None:
        """Rebuild the fast path after the model's weights have changed."""
        if self.shared.tuned is not None:
            self.shared.tuned.network = self.shared.rebuild(self.shared.tuned.plan)

    @property
    def cost(self) -> Passes:
        return self.shared.cost

    @property
    def plan(self) -> str | None:
        """The precision that the search runs in, once tuned."""
        return self.shared.tuned.plan if self.shared.tuned else None

    @property
    def random(self) -> bool:
        return self.shared.tuned is not None and self.shared.tuned.random

    @property
    def fault(self) -> str | None:
        """Why the model's own gradient is of no use, if tuning found that."""
        return self.shared.tuned.fault if self.shared.tuned else None

    @property
    def network(self) -> Network:
        """The fast form of the model."""
        return self.model if self._plain or self.shared.tuned is None else self.shared.tuned.network

    def search_pass(self, inputs: Tensor) -> Any:
        """One differentiable pass on the fast path, neither batched nor counted."""
        if self._stand_in:
            return self._stand_in(inputs)
        with sound_gradients(self.model, inputs):
            return self._call(self.network, inputs)

    def exact(self, inputs: Tensor) -> Any:
        """The unmodified model's float32 output, without gradients."""
        with full_float32():
            return self._forward(lambda batch: self._call(self.model, batch), inputs)

    def fast(self, inputs: Tensor) -> Any:
        """The fast path's output, without gradients. Good for ranking candidates, never for a verdict."""
        return self._forward(self.search_pass, inputs)

    def probe(
        self, inputs: Tensor, objective: Objective, *, differentiate: bool = True, verify: bool = False
    ) -> Reading:
        """Read the objective on the fast path.

        With `verify`, a success is confirmed by `exact`, and then may get no gradient. A random model is
        averaged over several draws, and a success must hold in all of them.
        """
        if differentiate and self.fault and self._stand_in is None:
            raise Inconclusive(f"no usable gradient: {self.fault}")

        falling = False

        def run(rows: slice) -> Reading:
            nonlocal falling
            goal = objective if rows.stop - rows.start >= len(inputs) else objective.take(rows)
            if falling:  # most of the batch before fell, so the fast pass would mostly be wasted
                total = self._for_survivors(self.judge(inputs[rows], goal), inputs[rows], goal)
            else:
                total = self._probe_once(inputs[rows], goal, differentiate, verify and not self.random)
            if verify and differentiate and not self.random and rows.stop < len(inputs):
                falling = 2 * int(total.fooled.sum()) > len(total.fooled)
            for count in range(2, RANDOM_DRAWS + 1 if self.random else 0):
                draw = self._probe_once(inputs[rows], goal, differentiate, False)
                total.loss.lerp_(draw.loss, 1 / count)
                total.gradient.lerp_(draw.gradient, 1 / count)
                total.fooled.logical_and_(draw.fooled)
            return total

        return self._in_batches(run, len(inputs))

    def judge(self, inputs: Tensor, objective: Objective) -> Reading:
        """Read the objective on the unmodified model in float32, without a gradient."""
        return _read(objective, self.exact(inputs), inputs, exact=True)

    def _probe_once(self, inputs: Tensor, objective: Objective, differentiate: bool, verify: bool) -> Reading:
        leaf = inputs.detach().requires_grad_(differentiate)
        exact = self.network is self.model and not (self._stand_in or self.random or inputs.is_cuda)  # TF32
        with torch.set_grad_enabled(differentiate):
            reading = _read(objective, self.search_pass(leaf), leaf, exact)
            total = reading.loss.sum()
        reading = reading._replace(loss=reading.loss.detach().nan_to_num(-torch.inf))
        self.cost.forward += len(inputs)
        if verify and reading.fooled.any():
            if not exact:
                rows = reading.fooled.nonzero()[:, 0]
                judged = self.judge(inputs[rows], objective.take(rows))
                reading.fooled[rows], reading.answer[rows] = judged.fooled, judged.answer
                reading.loss[rows] = judged.loss
            if differentiate and 2 * int(reading.fooled.sum()) > len(inputs):
                del total  # running the few that remain again is cheaper than a backward pass for all
                return self._for_survivors(reading, inputs, objective)
        if not differentiate:
            return reading
        if not total.requires_grad:
            raise Inconclusive("no usable gradient: the output is detached from the input")
        self.cost.backward += len(inputs)
        return reading._replace(gradient=torch.autograd.grad(total, leaf, materialize_grads=True)[0])

    def _for_survivors(self, reading: Reading, inputs: Tensor, objective: Objective) -> Reading:
        gradient = torch.zeros_like(inputs)
        if len(rest := (~reading.fooled).nonzero()[:, 0]):
            gradient[rest] = self._probe_once(inputs[rest], objective.take(rest), True, False).gradient
        return reading._replace(gradient=gradient)

    def _forward(self, run: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        with torch.no_grad():
            output = self._in_batches(lambda rows: run(inputs[rows]), len(inputs))
        self.cost.forward += len(inputs)
        return output

    def _in_batches(self, run: Callable[[slice], T], count: int) -> T:
        """Join `run`'s results over batches, halving the batch size whenever memory runs out."""
        results: list[T] = []
        done = 0
        while done < count or not results:
            size = min(self.shared.batch_size or tuning.UNTUNED_BATCH, count - done)
            try:
                results.append(run(slice(done, done + size)))
                done += size
            except (RuntimeError, MemoryError) as error:
                if size <= 1 or not tuning.out_of_memory(error):
                    raise
                self.shared.batch_size = size // 2
        return results[0] if len(results) == 1 else tree_map(lambda *parts: torch.cat(parts), *results)


def _read(objective: Objective, output: Any, inputs: Tensor, exact: bool) -> Reading:
    loss, fooled = objective.loss(output, inputs), objective.success(output)
    if exact and isinstance(objective, Decision):
        answer = objective.answer(output)
    else:
        answer = torch.full_like(loss, UNVERIFIED, dtype=torch.long)
    fooled = torch.zeros_like(loss, dtype=torch.bool) if fooled is None else fooled
    return Reading(loss, fooled, answer, inputs.new_empty(0))
