"""The checks that a model must pass, and what they find out about it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from feint.core.attacks.objective import Objective
from feint.core.engine.devices import out_of_memory
from feint.core.engine.precision import Network, full_float32, sound_gradients
from feint.core.errors import InputError
from feint.core.randomness import Dice, generator_states, seeded

Call = Callable[[Network, Tensor], Any]
FLAT_EXAMPLES = 4  # this many must have a zero gradient before the model is said to have none
TOLERANCE = 1e-3
"""The relative difference in outputs that another batch size or device can cause."""


@dataclass
class Sample:
    """The first few inputs of a data set, and how to run a network on them."""

    inputs: Tensor
    call: Call
    objective: Objective | None = None
    batched: bool = False
    """Whether examples will share a batch."""

    def outputs(self, network: Network, inputs: Tensor) -> Tensor:
        with torch.no_grad():
            return _flat(self.call(network, inputs.clone()))

    def gradient(self, model: nn.Module, network: Network, count: int = 1) -> tuple[Tensor, Tensor]:
        """The outputs and the gradient of `network`, a form of `model`, on the first inputs."""
        leaf = self.inputs[:count].detach().requires_grad_()
        with torch.enable_grad(), sound_gradients(model, leaf):
            output = self.call(network, leaf.clone())
            flat = _flat(output)
            if self.objective is None:
                total = (flat * torch.arange(flat.shape[1], device=flat.device).cos()).sum()
            else:
                total = self.objective.take(slice(count)).loss(output, leaf).sum()
        return flat.detach(), torch.autograd.grad(total, leaf)[0]

    def noise(self, label: str) -> Tensor:
        return Dice.of(0, [label]).uniform(*self.inputs.shape[1:]).to(self.inputs.device)


@dataclass
class Diagnosis:
    random: bool = False
    mixes_batch: bool = False
    fault: str | None = None
    """Why the model's own gradient is of no use."""
    reference: tuple[Tensor, Tensor] | None = None
    """The first example's float32 output and gradient."""
    activation_bytes: int = 0
    multiplications: int = 0
    """In the convolutions and linear layers of one example's forward pass."""
    convolutions: bool = False
    operators: int = 0


class _Arithmetic(TorchFunctionMode):
    def __init__(self, found: Diagnosis) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self.found.operators += isinstance(output, Tensor)
        if func in (F.conv2d, F.linear) and len(args) > 1:
            self.found.multiplications += output.numel() * args[1].shape[1:].numel()
            self.found.convolutions |= func is F.conv2d
        return output


def diagnose(model: nn.Module, sample: Sample, batch_size: int | None) -> Diagnosis:
    """Refuse a model whose answers depend on its batch, and find out whether it is random or masked."""
    found, first = Diagnosis(), sample.inputs[:1]

    def beside(company: Tensor) -> Tensor:
        return sample.outputs(model, torch.cat([company, first]))[1:]

    with seeded("admission"), full_float32():
        untouched = generator_states()
        _differentiate(model, sample, found)
        alone = sample.outputs(model, first) if found.reference is None else found.reference[0]
        # Black and white noise differs from any real input in its mean, its spread and its range.
        company = sample.noise("company").round_()
        again = beside(company) if sample.batched else sample.outputs(model, first)
        # Two passes can agree by chance, and a model can own its generator, so both signs count.
        found.random = generator_states() != untouched
        if not agree(alone, again):
            found.random = found.random or not sample.batched or not agree(beside(company), again)
            found.mixes_batch = not found.random
        if found.random and sample.batched:
            draws = [seeded("draw")(beside)(each) for each in (company, company, first)]
            found.mixes_batch = agree(draws[0], draws[1]) and not agree(draws[0], draws[2])
    if found.mixes_batch and batch_size != 1:
        raise InputError(
            "the model's answer for an image depends on the other images in its batch; look for statistics "
            "taken over the batch, or score each image alone with --batch-size 1"
        )
    return found


def _differentiate(model: nn.Module, sample: Sample, found: Diagnosis) -> None:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    found.activation_bytes = 64 * sample.inputs[0].nbytes
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), _Arithmetic(found):
            _, gradient = found.reference = sample.gradient(model, model)
    except RuntimeError as error:
        if out_of_memory(error):
            raise
        found.fault = "the model cannot be differentiated (NumPy, no_grad or detach inside)"
        return
    found.activation_bytes = max(sum(saved.values()), gradient.nbytes)
    if not gradient.isfinite().all():
        found.fault = "the gradient is NaN or infinite"
    elif not (gradient.any() or sample.gradient(model, model, FLAT_EXAMPLES)[1].any()):
        found.fault = "the gradient is zero"


def behaviour(model: nn.Module, sample: Sample) -> tuple[list[list[float]], bool]:
    """A summary of the model's outputs on the first input and near it, by which it is recognised later.

    Each row projects one output on fixed directions; there are none if the model's draws cannot be repeated.
    The flag says whether it drew from a global generator.
    """
    first = sample.inputs[:1]
    points = first, (first + (sample.noise("behaviour") - 0.5) / 16).clamp(0, 1)

    drew = False

    def outputs(inputs: Tensor) -> Tensor:
        nonlocal drew
        with seeded("behaviour"), full_float32():
            untouched, values = generator_states(), sample.outputs(model, inputs)
            drew |= generator_states() != untouched
        return values.nan_to_num(0, 0, 0).cpu()

    values = torch.cat([outputs(point) for point in points])
    if not agree(values[:1], outputs(first)):
        return [], drew
    return (values @ Dice.of(0, ["directions"]).normal(values.shape[1], 8)[0]).tolist(), drew


def agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return bool((first - second).abs().max() <= TOLERANCE * first.abs().max())


def _flat(output: Any) -> Tensor:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return torch.cat([tensor.reshape(len(tensor), -1).float() for tensor in tensors], dim=1)
