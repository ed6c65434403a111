"""Devices, and using a caller's model on one while leaving it as it came."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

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


def in_eval_mode(model: nn.Module) -> nn.Module:
    try:
        return model.eval()
    except NotImplementedError:  # an exported program keeps the mode that it was exported in
        for module in model.modules():
            module.training = False
        return model


def _float32_copy(model: nn.Module) -> nn.Module:
    with torch.no_grad():  # a scripted module's copied weights would not be leaves
        model = copy.deepcopy(model)
    for module in model.modules():
        own = module.parameters(recurse=False)
        if any(w.dtype != torch.float32 for w in own) and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(_cast_to_weights)
    return model.float()


def _cast_to_weights(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A model of another precision may still cast its inputs to that."""
    dtype = next(module.parameters()).dtype
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs)


@contextmanager
def frozen_eval(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """`model` frozen, in eval mode, in float32 and on `device`: itself if it can be, otherwise a copy."""
    tensors = chain(model.parameters(), model.buffers())
    if any(t.device != device or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
        yield in_eval_mode(_float32_copy(model).to(device)).requires_grad_(False)
        return
    # A frozen TorchScript module has no mode.
    modes = [(module, getattr(module, "training", False)) for module in model.modules()]
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield in_eval_mode(model).requires_grad_(False)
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
