"""A network's forward and backward passes as CUDA graphs, which spare launching each kernel from Python."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

Pass = Callable[[Tensor], Tensor]

MOST_RECORDINGS = 4
SIZES = (1, 2, 4, 8, 12, 16, 24, 32)  # in 32nds of the largest batch
TOLERANCE = 0.1  # some kernels add in no fixed order, which shows in a bfloat16 gradient
PATIENCE = 5  # a recording costs about as much as this many passes
MEMORY_SHARE = 1 / 12  # a batch with more activations keeps the device busy while Python launches its kernels


def padded(network: Pass, inputs: Tensor, largest: int) -> Tensor:
    """Run `network` at one of a few batch sizes: cuDNN plans each size anew, and a graph has only one."""
    count = len(inputs)
    size = next((size for share in SIZES if (size := largest * share // SIZES[-1]) >= count), count)
    if size == count or not count:
        return network(inputs)
    return network(torch.cat([inputs, inputs[-1:].detach().expand(size - count, *inputs.shape[1:])]))[:count]


class Replays:
    """One model's graphs, in one pool of memory. A pass is recorded once it has come up often enough."""

    def __init__(self, device: torch.device, activation_bytes: int) -> None:
        self.largest = MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory / activation_bytes
        self.width = torch.zeros((), device=device)
        """Where the graphs read a surrogate's width."""
        self.forget()

    def forget(self) -> None:
        self.uses: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, _Recording] = {}

    def of(self, name: Hashable, network: Pass) -> Pass:
        """`network`, which must launch the same kernels as all others of that name."""

        def run(inputs: Tensor) -> Tensor:
            key = name, inputs.shape, inputs.requires_grad
            self.uses[key] += 1
            if self.uses[key] == PATIENCE and len(inputs) <= self.largest:
                pool = next((each.pool for each in self.recordings.values()), None)
                with suppress(RuntimeError):  # it waits for the device, does not fit, or replays wrongly
                    self.recordings[key] = _Recording(network, inputs, pool)
            return _Replay.apply(inputs, self.recordings[key]) if key in self.recordings else network(inputs)

        return run


class CudaGraphed:
    """Calls `network`, which must treat each example alone. Its weights may change, but only in place.

    A backward pass must follow its own forward pass directly. Whatever cannot be recorded runs as usual.
    """

    def __init__(self, network: Pass) -> None:
        self.network, self.recordings_left = network, MOST_RECORDINGS
        self.recording: _Recording | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if not (self.recording and self.recording.holds(inputs)):
            if not self.recordings_left:
                return self.network(inputs)
            self.recording, self.recordings_left = None, self.recordings_left - 1
            try:
                self.recording = _Recording(self.network, inputs)
            except RuntimeError:  # the network waits for the device, or a second copy of a pass does not fit
                self.recordings_left = 0
                return self.network(inputs)
        return _Replay.apply(inputs, self.recording)


_side_stream = cache(torch.cuda.Stream)  # cuBLAS keeps a workspace for each stream that it has met


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` would first hand all cached memory back, which takes longer than the recording."""
    torch.cuda.synchronize(device)
    with ExitStack() as stack, torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        if gc.isenabled():  # freeing an older graph would spoil the capture
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(pool, "thread_local")  # other threads, such as DDP's, go on using the device
        try:
            yield
        finally:
            graph.capture_end()


class _Recording:
    def __init__(self, network: Pass, sample: Tensor, pool: Any = None) -> None:
        self.inputs = sample.detach().clone().requires_grad_(sample.requires_grad)
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        expected = self._warm_up(network)
        with _capturing(self.forward, sample.device, pool):
            output = network(self.inputs)
        self.output, self.wanted, self.pool = output.detach(), torch.zeros_like(output), self.forward.pool()
        if sample.requires_grad:
            with _capturing(self.backward, sample.device, self.pool):
                (self.gradient,) = torch.autograd.grad(output, self.inputs, self.wanted)
        # A wrong gradient would fail no search, and only make the model look robust.
        for replayed, true in zip(
            self._passes(lambda leaf: _Replay.apply(leaf, self)), expected, strict=True
        ):
            if not (replayed - true).norm() <= TOLERANCE * true.norm():
                raise RuntimeError("the replay differs from the pass itself")

    def _passes(self, network: Pass) -> list[Tensor]:
        """The output and, if one is recorded, a gradient."""
        leaf = self.inputs.detach().clone().requires_grad_(self.inputs.requires_grad)
        output = network(leaf)
        gradients = torch.autograd.grad(output.square().sum(), leaf) if leaf.requires_grad else ()
        return [output.detach().clone(), *gradients]

    def _warm_up(self, network: Pass) -> list[Tensor]:
        """Let libraries set themselves up, then raise if a pass reads values back: a graph cannot."""
        expected, mode = self._passes(network), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            try:
                torch.cuda.set_sync_debug_mode("error")
                self._passes(network)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return expected

    def holds(self, inputs: Tensor) -> bool:
        fits = len(inputs) <= len(self.inputs) and inputs.shape[1:] == self.inputs.shape[1:]
        return fits and inputs.requires_grad <= self.inputs.requires_grad


class _Replay(torch.autograd.Function):
    """A smaller batch takes the first rows, and whatever the others hold is ignored."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, recording: _Recording) -> Tensor:
        context.recording = recording
        recording.inputs.detach()[: len(inputs)] = inputs
        recording.forward.replay()
        return recording.output[: len(inputs)].clone()

    @staticmethod
    def backward(context: Any, wanted: Tensor) -> tuple[Tensor, None]:
        recording = context.recording
        recording.wanted[: len(wanted)] = wanted
        recording.backward.replay()
        return recording.gradient[: len(wanted)].clone(), None
