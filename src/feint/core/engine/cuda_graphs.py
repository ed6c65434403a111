"""A network's forward and backward passes as CUDA graphs, which spare launching each kernel from Python."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MOST_RECORDINGS = 4


class CudaGraphed:
    """Calls `network`, which must treat each example alone. Its weights may change, but only in place.

    A backward pass must follow its own forward pass directly. Whatever cannot be recorded runs as usual.
    """

    def __init__(self, network: Callable[[Tensor], Tensor]) -> None:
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


class _Recording:
    def __init__(self, network: Callable[[Tensor], Tensor], sample: Tensor) -> None:
        self.inputs = sample.detach().clone().requires_grad_()
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.enable_grad():
            self._warm_up(network)
            # Other threads, such as DDP's, go on using the device meanwhile.
            with torch.cuda.graph(self.forward, capture_error_mode="thread_local"):
                output = network(self.inputs)
            self.output, self.wanted = output.detach(), torch.zeros_like(output)
            with torch.cuda.graph(self.backward, self.forward.pool(), capture_error_mode="thread_local"):
                (self.gradient,) = torch.autograd.grad(output, self.inputs, self.wanted)

    def _warm_up(self, network: Callable[[Tensor], Tensor]) -> None:
        """Let libraries set themselves up, then raise if a pass reads values back: a graph cannot."""
        leaf, mode = self.inputs.detach().requires_grad_(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            try:
                for strictness in (mode, "error"):
                    torch.cuda.set_sync_debug_mode(strictness)
                    torch.autograd.grad(network(leaf).sum(), leaf)
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def holds(self, inputs: Tensor) -> bool:
        return len(inputs) <= len(self.inputs) and inputs.shape[1:] == self.inputs.shape[1:]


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
