"""Getting a usable gradient from a model that hides its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from feint.core.attacks.bpda import Bpda
from feint.core.attacks.objective import Decision
from feint.core.attacks.problem import P, Problem
from feint.core.batches import l2_norm, scaled_by
from feint.core.engine import Engine
from feint.core.engine.precision import Network
from feint.core.randomness import seeded

TRIAL_EXAMPLES = 8
PROBE_PAIRS = 128


def with_bpda(problem: P, symptom: str | None) -> P | None:
    """The problem with the best surrogate gradient, or None if none is seen to work.

    `symptom` says for the report what is wrong with the model's own.
    """
    surrogates = [
        Bpda(bypass, logits)
        for bypass in (False, True)
        for logits in ((True, False) if isinstance(problem.objective(), Decision) else (False,))
    ]
    tried = [problem.but(engine=problem.engine.in_float32().through(each)) for each in surrogates]
    merits = [_merit(each) for each in tried]
    best = merits.index(max(merits))
    if not merits[best][0]:
        return None
    if symptom:
        skips = surrogates[best].bypass
        how = "that skips the steps before the first layer" if skips else "for rounding, NaNs and saturation"
        problem.log.notes.append(
            f"Gradient masking: {symptom}. The attack used a surrogate gradient {how} (BPDA)."
        )
        problem.log.access = "surrogate gradients"
    return tried[best]


def _merit(problem: Problem) -> tuple[bool, float]:
    """Whether a step along the problem's gradient beats the opposite one, and by how much."""
    few = problem.take(slice(TRIAL_EXAMPLES))
    engine, clean = few.engine, few.clean
    # A loss that measures a change from the clean output has no slope at the clean input itself.
    start = (clean + few.dice.child("surrogate").signs(*clean.shape[1:]) / 255).clamp_(0, 1)
    try:
        objective = few.objective()
        gradient = engine.probe(start, objective).gradient.nan_to_num(0, 0, 0)
    except (RuntimeError, TypeError):  # this model does not have the shape that the surrogate assumes
        return False, 0
    step = few.threat.direction(gradient) * (8 / 255 * few.threat.diameter(clean))

    def rise(read: Callable[[Tensor], Any]) -> Tensor:
        outputs = (seeded("masking")(read)((start + sign * step).clamp(0, 1)) for sign in (1, -1))
        up, down = (objective.loss(output, clean) for output in outputs)
        return up - down

    true_rise = rise(engine.exact)
    # A saturated output hides the rise, but not a fall.
    works = ((rise(engine.fast) > 0) & (true_rise >= 0)).float().mean() > 0.5
    return bool(works), float(true_rise.nan_to_num(0).mean())


def with_estimated_gradient(problem: P, symptom: str) -> P:
    """The problem with gradients estimated from the model's scores: a black-box search."""
    problem.log.notes.append(
        f"Gradient masking: {symptom}, and no layer could be reached. The attack estimated gradients from "
        "scores and added a random search, which is weaker: true robustness may be lower."
    )
    problem.log.access, engine = "scores", problem.engine
    spread = min(max(problem.threat.eps / problem.threat.diameter(problem.clean), 1 / 255), 0.1)
    return problem.but(
        engine=engine.through(lambda _: lambda inputs: _Estimate.apply(inputs, engine, spread))
    )


class _Estimate(torch.autograd.Function):
    """Scores, with a gradient estimated from pairs of nearby scores (NES, Ilyas et al. 2018)."""

    @staticmethod
    def forward(context: Any, images: Tensor, engine: Engine, spread: float) -> Tensor:
        context.images, context.engine, context.spread = images.detach(), engine, spread
        return engine.exact(images.detach())

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        gradients = []
        for image, weight in zip(context.images, weights, strict=True):
            # Seeded by the point, so that the probes owe nothing to the rest of the batch.
            generator = torch.Generator(image.device).manual_seed(int(image.double().sum() * 1e6))
            coarse = [min(side, 32) for side in image.shape[1:]]  # few probes cannot resolve a large image
            probes = image.new_empty(PROBE_PAIRS, len(image), *coarse).bernoulli_(0.5, generator=generator)
            probes = F.interpolate(probes * 2 - 1, image.shape[1:]) * context.spread
            up, down = (context.engine.exact((image + sign * probes).clamp_(0, 1)) for sign in (1, -1))
            gradients.append(torch.tensordot((up - down) @ weight, probes, dims=1))
        return torch.stack(gradients), None, None


class _SoftSlope(torch.autograd.Function):
    """ReLU, with the slope of a softplus: units that are just off still pull."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, width: float) -> Tensor:
        context.slope = scaled_by(inputs, width * l2_norm(inputs) / inputs[0].numel() ** 0.5).sigmoid_()
        return inputs.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.slope, None


class _Softened(TorchFunctionMode):
    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.relu, torch.relu, Tensor.relu) and args[0].requires_grad and args[0].ndim > 1:
            output = _SoftSlope.apply(args[0], self.width)
            return args[0].copy_(output) if kwargs.get("inplace") else output
        return func(*args, **kwargs)


def softened(problem: P, width: float) -> P:
    """The same forward pass with a smoother gradient; `width` is a share of a layer's typical activation."""

    def surrogate(model: Network) -> Network:
        def run(inputs: Tensor) -> Any:
            with _Softened(width):
                return model(inputs)

        return run

    return problem.but(engine=problem.engine.through(surrogate))
