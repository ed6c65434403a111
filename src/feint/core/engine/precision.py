"""The forms in which the search may run a model."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from feint.core.engine import int8
from feint.core.engine.devices import device_of
from feint.core.engine.rewrites import FasterOperators, rewrite_layers

Network = Callable[..., Any]

PLANS = {"fp32": None, "fp32-rewritten": torch.float32, "bf16": torch.bfloat16}
"""``fp32`` is the model itself; the others are a rewritten copy with weights of that type."""

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm)


def candidates(device: torch.device) -> list[str]:
    """The plans worth trying, likeliest to win first."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else _cpu_has_bfloat16()
    return ["bf16", "fp32-rewritten"] if native else ["fp32-rewritten"]


def _cpu_has_bfloat16() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also says yes where it only emulates bfloat16 with AVX-512, which is slower than float32.
    return not torch.cpu._is_avx2_supported() or torch.cpu._is_avx512_bf16_supported()


def build(model: nn.Module, plan: str, exercise: Callable[[Network], Any]) -> Network:
    """`model` under a plan. `exercise` runs a network once, which shows how its layers connect."""
    dtype = PLANS[plan]
    if dtype is None:
        return model
    # The copy shares the weights' memory until a rewrite replaces them; none is changed in place.
    shared: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in model.parameters()}
    network = copy.deepcopy(model, shared)
    rewrite_layers(network, exercise)
    for module in network.modules():
        if not isinstance(module, _NORMS):  # these need weights of the same type as their statistics
            for weight in module.parameters(recurse=False):
                if weight.is_floating_point():
                    weight.data = weight.data.to(dtype)
    device = device_of(network).type
    operators = FasterOperators(int8=dtype == torch.bfloat16 and device == "cpu" and int8.pays_off())

    def run(*inputs: Any) -> Any:
        # Autocast rounds at the first layer, so normalisation and coordinates stay in float32.
        with torch.autocast(device, torch.bfloat16, dtype != torch.float32), operators:
            return as_float32(network(*inputs))

    return run


def as_float32(output: Any, copy: bool = False) -> Any:
    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=copy)

    return converted(output) if isinstance(output, Tensor) else tree_map_only(Tensor, converted, output)


class _AlignedBatchNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is F.batch_norm and output.requires_grad:
            strides = output.stride()
            output.register_hook(
                lambda gradient: gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)
            )
        return output


def sound_gradients(model: nn.Module, inputs: Tensor) -> AbstractContextManager[object]:
    """Avoids a fault of torch 2.14: on the CPU, BatchNorm scrambles one example's transposed gradient."""
    exposed = len(inputs) == 1 and inputs.is_cpu and inputs.requires_grad
    return (
        _AlignedBatchNorm()
        if exposed and any(isinstance(m, _NORMS[0]) for m in model.modules())
        else nullcontext()
    )


@contextmanager
def full_float32() -> Iterator[None]:
    """Switch off the caller's autocast, and TF32 or bfloat16 inside float32 products and convolutions."""
    backends: Any = torch.backends
    operators = [backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as stack:
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.cuda.is_initialized():
            stack.enter_context(torch.autocast("cuda", enabled=False))
            operators += [backends.cuda.matmul, backends.cudnn.conv]
        for operator in operators:
            if (before := operator.fp32_precision) not in ("none", "ieee"):
                stack.callback(setattr, operator, "fp32_precision", before)
                operator.fp32_precision = "ieee"
        yield
