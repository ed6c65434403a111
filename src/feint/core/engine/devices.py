"""Devices, and using a caller's model on one while leaving it as it came."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from feint.core.errors import InputError


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else a GPU when there is one."""
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use device '{name}': {str(error).splitlines()[0]}") from error


def device_of(model: object) -> torch.device:
    """Where a model's weights are."""
    weights = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())
    return next(weights, torch.empty(0)).device


@contextmanager
def frozen_eval(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """`model` frozen, in eval mode, in float32 and on `device`: itself if it can be, otherwise a copy."""
    tensors = chain(model.parameters(), model.buffers())
    if any(t.device != device or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
        yield copy.deepcopy(model).float().to(device).eval().requires_grad_(False)
        return
    modes = [(module, module.training) for module in model.modules()]
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield model.eval().requires_grad_(False)
    finally:
        for module, training in modes:
            module.training = training
        for weight in trainable:
            weight.requires_grad_(True)
        for module, name, buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
            module._buffers[name] = buffer


def out_of_memory(error: BaseException) -> bool:
    # Only CUDA's own allocator has an error type; the CPU's, MPS, cuBLAS and cuDNN raise a RuntimeError.
    words = (
        "can't allocate memory",
        "not enough memory",
        "out of memory",
        "_ALLOC_FAILED",
        "ALLOCATION_FAILED",
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(w in str(error) for w in words)
