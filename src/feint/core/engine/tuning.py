"""A short trial that finds a model's faults, its fastest faithful precision and a batch size."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from feint.core.attacks.objective import Objective
from feint.core.batches import l2_norm, max_abs, scaled_by
from feint.core.engine.precision import Network, build, candidates, full_float32, sound_gradients
from feint.core.randomness import generator_states, seeded

UNTUNED_BATCH = 16
CPU_BATCH_BYTES = 160 * 2**20  # activations per thread; larger batches fall out of the cache
CPU_MEMORY = 2**30
TRIAL_BYTES = 32 * 2**20  # activations in a timed pass: enough for arithmetic to outweigh overheads
# Rounding flips ReLUs, so a sound bfloat16 gradient can have a cosine of only 0.8 with float32's.
MIN_COSINE = 0.7
MAX_OUTPUT_ERROR = 0.2
ROUNDING_PENALTY = 1.1  # bfloat16 must be this much faster to be worth its noise

# Repeated calls on one architecture skip the timing. Agreement hangs on the weights, so it is checked anew.
_fastest: dict[object, str] = {}


@dataclass
class Tuned:
    network: Network
    plan: str
    batch_size: int
    random: bool
    fault: str | None


@dataclass
class _Pass:
    output: Tensor
    gradient: Tensor


def out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def tune(
    model: nn.Module,
    call: Callable[[Network, Tensor], Any],
    sample: Tensor,
    objective: Objective | None,
    precision: str,
) -> Tuned:
    def run(network: Network, count: int) -> _Pass:
        leaf = sample[:count].detach().requires_grad_()
        with torch.enable_grad(), sound_gradients(model, leaf):
            output = call(network, leaf)
            flat = _flat(output)
            if objective is None:
                total = (flat * torch.arange(flat.shape[1], device=flat.device).cos()).sum()
            else:
                total = objective.take(slice(count)).loss(output, leaf).sum()
        return _Pass(flat.detach(), torch.autograd.grad(total, leaf)[0])

    with seeded("tuning"), full_float32():
        untouched = generator_states()
        reference, saved, fault = _reference(lambda: run(model, 1))
        with torch.no_grad():
            first = _flat(call(model, sample[:1])) if reference is None else reference.output
            again = _flat(call(model, sample[:1]))
        # Two passes can agree by chance, and a model can own its generator, so both signs count.
        random = generator_states() != untouched or not torch.allclose(first, again, 1e-3, 1e-4, True)
        batch_size = _batch_size(saved or 64 * sample[0].nbytes, sample.device)
        if fault == "the gradient is zero" and len(sample) > 1 and run(model, 4).gradient.any():
            return Tuned(model, "fp32", batch_size, random, None)  # one flat example is not a flat model
        if reference is None or fault or precision == "fp32":
            return Tuned(model, "fp32", batch_size, random, fault)

    if random:  # draws are only comparable from the same seed
        with seeded("draw"):
            reference = run(model, 1)

    def faithful(plan: str) -> Network | None:
        try:
            network = build(model, plan, lambda copy: call(copy, sample[:1]))
            with seeded("draw"):
                return network if _agrees(run(network, 1), reference) else None
        except Exception:  # users' models fail in any way under copying and autocast; the original works
            return None

    layers = (*map(type, model.modules()), *(weight.shape for weight in model.parameters()))
    key = (hash(layers), sample.shape[1:], sample.device, torch.get_num_threads())
    known = precision if precision != "auto" else _fastest.get(key)
    if known and (network := model if known == "fp32" else faithful(known)) is not None:
        return Tuned(network, known, batch_size, random, None)

    count = min(len(sample), batch_size if sample.is_cuda else max(TRIAL_BYTES // saved, 1))
    rounds = 1 if saved > TRIAL_BYTES and not sample.is_cuda else 3

    def seconds(network: Network) -> float:
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            try:
                with seeded("timing"):
                    run(network, count).gradient.sum().item()  # reading a value waits for the device
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                return math.inf
            times.append(time.perf_counter() - began)
        return min(times)

    best, least = Tuned(model, "fp32", batch_size, random, None), seconds(model)
    for plan in candidates(sample.device):
        if (network := faithful(plan)) is not None:
            took = seconds(network) * (ROUNDING_PENALTY if plan == "bf16" else 1)
            if took < least:
                best, least = Tuned(network, plan, batch_size, random, None), took
                if saved > TRIAL_BYTES // 4:  # only on small models do overheads upset the usual order
                    break
    _fastest[key] = best.plan
    return best


def _reference(run: Callable[[], _Pass]) -> tuple[_Pass | None, int, str | None]:
    """A float32 pass over one example, the bytes it keeps for backward, and what is wrong with it."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = run()
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        return None, 0, "the model cannot be differentiated (NumPy, no_grad or detach inside)"
    fault = None
    if not result.gradient.isfinite().all():
        fault = "the gradient is NaN or infinite"
    elif not result.gradient.any():
        fault = "the gradient is zero"
    return result, max(sum(saved.values()), result.gradient.nbytes), fault


def _flat(output: Any) -> Tensor:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return torch.cat([tensor.reshape(len(tensor), -1).float() for tensor in tensors], dim=1)


def _agrees(trial: _Pass, reference: _Pass) -> bool:
    ours, theirs = (scaled_by(p.gradient, max_abs(p.gradient)).flatten(1) for p in (trial, reference))
    error = l2_norm(trial.output - reference.output) / l2_norm(reference.output)
    return bool(torch.cosine_similarity(ours, theirs) >= MIN_COSINE and error <= MAX_OUTPUT_ERROR)


def _batch_size(bytes_per_example: int, device: torch.device) -> int:
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[1] // 3
    else:
        # A pass has a fixed cost that a few images do not repay, even if more fall out of the cache.
        room = max(CPU_BATCH_BYTES * torch.get_num_threads(), min(8 * bytes_per_example, CPU_MEMORY))
    return min(max(room // bytes_per_example, 1), 4096 if device.type == "cuda" else 256)
