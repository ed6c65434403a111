"""Running a model: quickly for the search, exactly for the verdict, and counting the cost."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self, TypeVar, cast, runtime_checkable

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from feint.core.engine.admission import Call, Diagnosis, Sample, diagnose
from feint.core.engine.cuda_graphs import Replays, padded
from feint.core.engine.devices import out_of_memory
from feint.core.engine.memory import KnownOutputs
from feint.core.engine.precision import Network, as_float32, build, full_float32, sound_gradients
from feint.core.engine.tuning import batch_bytes, choose_batch_size, choose_plan
from feint.core.randomness import seeded

T = TypeVar("T")
Surrogate = Callable[[Network], Network]
"""Turns a forward pass into one with a more useful gradient."""

FRESH_PASSES = 20  # passes averaged into each verdict on a random model
UNTUNED_BATCH = 16
COSTLY_PASS = 2e7  # multiplications; in a smaller pass, hashing an input or swapping an operator shows


@runtime_checkable
class Recordable(Protocol):
    """A surrogate that differs from others of its class only by a width, which a CUDA graph can be given."""

    width: Any

    @property
    def recordable(self) -> bool: ...

    def with_width(self, width: Tensor) -> Surrogate: ...


@dataclass
class Passes:
    """Work done, in image-passes."""

    forward: int = 0
    backward: int = 0
    successes: int = 0
    """Those that `Engine.probe` has verified."""
    fallbacks: int = 0
    """The batches on which the rewritten copy failed."""
    watch: Callable[[], None] = lambda: None
    """Called after each batch."""


@dataclass
class _Shared:
    """What a runner and all its views have in common."""

    batch_size: int | None
    networks: dict[str | None, Network]
    """By their plans; under None, the one that was chosen."""
    tuned: bool = False
    """Whether the batch size was left to the runner."""
    plan: str | None = None
    sample: Sample | None = None
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    cost: Passes = field(default_factory=Passes)
    derived: dict[object, Any] = field(default_factory=dict)
    replays: Replays | None = None

    @property
    def on_cpu(self) -> bool:
        return self.sample is not None and self.sample.inputs.is_cpu


class ModelRunner:
    """Runs `model`, which must be in eval mode, in float32 and on its device (see `frozen_eval`).

    `precision` is ``auto`` or a plan from `precision.PLANS`. Until `admit` is called, the fast path is the
    model itself. The model only ever gets copies of its inputs.
    """

    def __init__(self, model: nn.Module, precision: str = "auto", batch_size: int | None = None) -> None:
        self.model, self.requested = model, precision
        self._shared = _Shared(batch_size, {None: model, "fp32": model})
        self._call: Call = lambda network, inputs: network(inputs)
        self._search_call: Call | None = None
        self._surrogates: tuple[Surrogate, ...] = ()
        self._plan: str | None = None
        self._known: KnownOutputs | None = None

    def calling(self, call: Call, search: Call | None = None) -> Self:
        """A view that runs ``call(network, inputs)``; its fast path runs `search`, if that is given."""
        return self._view(_call=call, _search_call=search, _known=None)

    def through(self, surrogate: Surrogate) -> Self:
        """A view whose search has a surrogate gradient; verdicts still come from the model."""
        return self._view(_surrogates=(*self._surrogates, surrogate))

    def in_float32(self) -> Self:
        """A view whose fast path is the model itself."""
        return self._view(_plan="fp32")

    def unrounded(self) -> Self:
        """A view whose fast path is the quickest one in float32."""
        shared = self._shared
        if not self.rounds or shared.sample is None:
            return self
        if "fp32-rewritten" not in shared.networks:
            _, network = choose_plan(self.model, shared.sample, shared.diagnosis, "auto", rounding=False)
            shared.networks["fp32-rewritten"] = network
        return self._view(_plan="fp32-rewritten")

    def remembering(self) -> Self:
        """A view that runs the unmodified model once on each input, if a pass costs more than a look-up."""
        pays = self._shared.on_cpu and (self._costly or self.network is not self.model)
        return self._view(_known=KnownOutputs()) if self._separable and pays else self

    @property
    def _costly(self) -> bool:
        return self._shared.diagnosis.multiplications >= COSTLY_PASS

    def _view(self, **changes: Any) -> Self:
        view = copy.copy(self)
        vars(view).update(changes)
        return view

    def admit(self, sample: Sample) -> None:
        """Check the model, and choose the fast path and the batch size. Only the first call works."""
        if (shared := self._shared).plan is not None:
            return
        found = shared.diagnosis = diagnose(self.model, sample, shared.batch_size)
        if shared.batch_size is None or (found.random and not found.mixes_batch):
            shared.batch_size, shared.tuned = choose_batch_size(found, sample.inputs.device), True
        shared.plan, shared.networks[None] = choose_plan(self.model, sample, found, self.requested)
        shared.sample = sample
        if sample.inputs.is_cuda and sample.batched and not found.fault:
            shared.replays = Replays(sample.inputs.device, found.activation_bytes)

    def refresh(self) -> None:
        """Rebuild the fast path after the model's weights have changed."""
        self.derived.clear()
        if self._shared.replays:
            self._shared.replays.forget()
        if (sample := self._shared.sample) and self.plan:
            first = sample.inputs[:1]
            network = build(self.model, self.plan, lambda copy: sample.call(copy, first.clone()))
            self._shared.networks = {None: network, "fp32": self.model}

    @property
    def cost(self) -> Passes:
        return self._shared.cost

    @property
    def derived(self) -> dict[object, Any]:
        """A place for what is worked out from the weights, which lasts for as long as they do."""
        return self._shared.derived

    @property
    def plan(self) -> str | None:
        """The precision that the search runs in, once the model is admitted."""
        return self._shared.plan

    @property
    def rounds(self) -> bool:
        """Whether this view searches in less than float32."""
        return self.plan == "bf16" and self._plan is None

    @property
    def random(self) -> bool:
        return self._shared.diagnosis.random

    @property
    def fault(self) -> str | None:
        """Why the model's own gradient is of no use, if admission found that and no surrogate mends it."""
        return None if self._surrogates else self._shared.diagnosis.fault

    @property
    def network(self) -> Network:
        """The fast form of the model."""
        return self._shared.networks.get(self._plan, self.model)

    @property
    def remembers_search(self) -> bool:
        """Whether a point that has been searched needs no further pass for its verdict."""
        return self._known is not None and self._unmodified

    @property
    def batch_bytes(self) -> int:
        """The activations that one thread of a CPU holds."""
        return batch_bytes(self._shared.diagnosis)

    @property
    def large_batches(self) -> bool:
        """Whether each operator has enough to do for several threads."""
        sample = self._shared.sample
        return bool(sample and sample.batched and self._shared.diagnosis.multiplications >= 10 * COSTLY_PASS)

    def search_pass(self, inputs: Tensor) -> Any:
        """One differentiable pass on the fast path, neither batched nor counted."""

        def run(inputs: Tensor) -> Any:
            with sound_gradients(self.model, inputs):
                return as_float32((self._search_call or self._call)(self.network, self._copy(inputs)))

        for surrogate in self._surrogates:
            run = surrogate(run)
        return run(inputs)

    def _sole_pass(self, inputs: Tensor) -> Any:
        """`search_pass`, where no other comes before its backward pass. That allows a CUDA graph."""
        if not (replays := self._shared.replays) or not self._recordable:
            return self.search_pass(inputs)
        tuned = [cast(Recordable, each) for each in self._surrogates]
        view = self._view(
            _surrogates=tuple(each.with_width(replays.width.fill_(each.width)) for each in tuned)
        )
        return self._padded(replays.of((self.network, *map(type, tuned)), view.search_pass), inputs)

    @property
    def _separable(self) -> bool:
        """Whether the model is known to treat each example alone, and always alike, under this call."""
        sample, found = self._shared.sample, self._shared.diagnosis
        admitted = sample is not None and sample.batched and self._call is sample.call
        return admitted and not (found.fault or found.random or found.mixes_batch)

    @property
    def _recordable(self) -> bool:
        """Whether a search's pass is also free of state, beyond one surrogate's width."""
        plain = all(isinstance(each, Recordable) and each.recordable for each in self._surrogates)
        return self._separable and plain and len(self._surrogates) <= 1 and not self._search_call

    def _padded(self, run: Network, inputs: Tensor) -> Any:
        return (
            padded(run, inputs, self._batch_size) if self._shared.replays and self._separable else run(inputs)
        )

    def _copy(self, inputs: Tensor) -> Tensor:
        """A wrapper whose first step makes a copy anyway says so, which spares a pass over memory."""
        return inputs if getattr(self.model, "copies_inputs", False) else inputs.clone()

    def exact(self, inputs: Tensor) -> Any:
        """The unmodified model's float32 output, without gradients."""

        def run(batch: Tensor) -> Any:  # a model may write its next output over this one
            return as_float32(self._call(self.model, self._copy(batch)), copy=True)

        with full_float32():
            passes = partial(self._forward, partial(self._padded, run))
            return passes(inputs) if self._known is None else self._known.completed(inputs, passes)

    def passes(self, inputs: Tensor, *labels: object) -> list[Any]:
        """The outputs that a verdict rests on: one or, for a random model, draws that no search has seen."""
        draws = range(FRESH_PASSES if self.random else 1)
        return [seeded("verdict", *labels, draw)(self.exact)(inputs) for draw in draws]

    def fast(self, inputs: Tensor) -> Any:
        """The fast path's output, without gradients. Good for ranking candidates, never for a verdict."""
        return self._forward(lambda batch: self._or_simpler(lambda view: view._sole_pass(batch)), inputs)

    def _or_simpler(self, run: Callable[[Self], T]) -> T:
        """`run` on this view or, if that fails, on one that is nearer to the user's model."""
        try:
            return run(self)
        except Exception as error:
            if out_of_memory(error) or self._unmodified:
                raise
        self.cost.fallbacks += (rewritten := self.network is not self.model)
        simpler = self.in_float32() if rewritten else self._view(_surrogates=(), _search_call=None)
        return simpler._or_simpler(run)

    @property
    def has_surrogate(self) -> bool:
        return bool(self._surrogates)

    @property
    def _unmodified(self) -> bool:
        return self.network is self.model and not (self._surrogates or self._search_call)

    def _forward(self, run: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        with torch.no_grad():
            output = self._in_batches(lambda rows: run(inputs[rows]), len(inputs))
        self.cost.forward += len(inputs)
        return output

    @property
    def _batch_size(self) -> int:
        shared = self._shared
        size = shared.batch_size or UNTUNED_BATCH
        if shared.tuned and shared.on_cpu:  # a forked process has fewer threads
            return min(size, choose_batch_size(shared.diagnosis, torch.device("cpu")))
        return size

    def _in_batches(self, run: Callable[[slice], T], count: int) -> T:
        """Join `run`'s results over batches, halving the batch size whenever memory runs out."""
        results: list[T] = []
        done = 0
        while done < count or not results:
            size = min(self._batch_size, count - done)
            try:
                results.append(run(slice(done, done + size)))
                done += size
                self.cost.watch()
            except (RuntimeError, MemoryError) as error:
                if (size <= 1 and not self._shared.replays) or not out_of_memory(error):
                    raise
                self._shared.batch_size, self._shared.replays = max(size // 2, 1), None
        return results[0] if len(results) == 1 else tree_map(lambda *parts: torch.cat(parts), *results)
