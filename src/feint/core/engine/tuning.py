"""Choosing the search's precision and batch size. Nothing is timed, so every run makes the same choice."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from feint.core.batches import l2_norm, max_abs, scaled_by
from feint.core.engine.admission import Diagnosis, Sample
from feint.core.engine.precision import Network, build, candidates
from feint.core.randomness import seeded

CPU_BATCH_BYTES = 160 * 2**20  # activations per thread; larger batches fall out of the cache
CPU_MEMORY = 2**30
# Rounding flips ReLUs, so a sound bfloat16 gradient can have a cosine of only 0.8 with float32's.
MIN_COSINE = 0.7
MAX_OUTPUT_ERROR = 0.2
MIN_INTENSITY = 8  # multiplications per byte of activations; below it, memory sets a CPU's pace
MIN_WORK = 1e6  # multiplications per operator in a batch; below it, the rewrites' own overhead does


def batch_bytes(found: Diagnosis) -> int:
    """The activations of one thread's batch."""
    # A pass has a fixed cost that a few images do not repay, even if more fall out of the cache.
    return max(CPU_BATCH_BYTES, min(8 * found.activation_bytes, CPU_MEMORY), found.activation_bytes)


def choose_batch_size(found: Diagnosis, device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = (torch.cuda.mem_get_info(device)[0] + cached) // 3
        return min(2 ** max(room // found.activation_bytes, 1).bit_length() // 2, 4096)
    threads = 1 if found.random else torch.get_num_threads()  # a model's draws depend on its batches
    room = max(CPU_BATCH_BYTES * threads, batch_bytes(found))
    return min(max(room // found.activation_bytes, 1), 256)


def choose_plan(
    model: nn.Module, sample: Sample, found: Diagnosis, precision: str, rounding: bool = True
) -> tuple[str, Network]:
    """The first plan that should be faster than the model itself and that agrees with it."""
    if found.fault or found.mixes_batch or precision == "fp32":
        return "fp32", model
    reference = None if found.random else found.reference
    for plan in _promising(sample, found) if precision == "auto" else [precision]:
        if plan == "bf16" and not rounding:
            continue
        try:
            network = build(model, plan, lambda copy: sample.call(copy, sample.inputs[:1].clone()))
            # Rounding can send an iterative model down another path on one input, so a second one is tried.
            mirrored = replace(sample, inputs=sample.inputs.flip(-1))
            if _agrees(model, network, sample, reference) or _agrees(model, network, mirrored, None):
                return plan, network
        except Exception:  # users' models fail in any way under copying and autocast; the original works
            continue
    return "fp32", model


def _promising(sample: Sample, found: Diagnosis) -> list[str]:
    batch = min(max(CPU_BATCH_BYTES // found.activation_bytes, 1), 256) if sample.batched else 1
    if batch * found.multiplications < MIN_WORK * found.operators:
        return []
    if sample.inputs.is_cpu and found.multiplications < MIN_INTENSITY * found.activation_bytes:
        return []
    rewrites = found.convolutions or sample.inputs.is_cpu
    return [plan for plan in candidates(sample.inputs.device) if plan == "bf16" or rewrites]


def _agrees(model: nn.Module, network: Network, sample: Sample, known: tuple[Tensor, Tensor] | None) -> bool:
    gradient = seeded("draw")(sample.gradient)  # a random model's draws are only comparable from one seed
    reference = known or gradient(model, model)
    passes = gradient(model, network), reference
    ours, theirs = (scaled_by(each, max_abs(each)).flatten(1) for _, each in passes)
    error = l2_norm(passes[0][0] - reference[0]) / l2_norm(reference[0])
    return bool(torch.cosine_similarity(ours, theirs) >= MIN_COSINE and error <= MAX_OUTPUT_ERROR)
