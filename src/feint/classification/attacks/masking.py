"""Getting a usable gradient from a model that hides its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from feint.classification.attacks.base import LOG_FLOOR, Problem
from feint.core.attacks.bpda import StraightThrough, without_nans
from feint.core.batches import l2_norm, scaled_by
from feint.core.engine import Engine
from feint.core.engine.precision import Network
from feint.core.randomness import seeded

TRIAL_IMAGES = 8
PROBE_PAIRS = 128


def _rewired(model: Network, *, bypass: bool, logits: bool) -> Network:
    """With `bypass`, what precedes the first layer counts as the best linear likeness of it.

    With `logits`, the last layer's output stands in for whatever the model makes of it.
    """
    mixing: list[Tensor] = []

    def likeness(images: Tensor, seen: Tensor) -> Tensor:
        if seen.ndim == 4:
            images = F.interpolate(images, seen.shape[2:], mode="bilinear")
            pixels, wanted = images.permute(0, 2, 3, 1), seen.detach().permute(0, 2, 3, 1)
        else:
            pixels, wanted = images.reshape(*seen.shape, 1), seen.detach()[..., None]
        if not mixing:  # normalising, reordering and greying channels are all one small linear map
            ours, theirs = (each.detach().flatten(0, -2).float() for each in (pixels, wanted))
            ours = ours - ours.mean(dim=0)
            covariance = ours.T @ ours
            ridge = 1e-4 * covariance.trace() * torch.eye(len(covariance), device=ours.device)
            mixing.append(torch.linalg.solve(covariance + ridge, ours.T @ theirs))
        mapped = pixels @ mixing[0]
        return mapped.permute(0, 3, 1, 2) if seen.ndim == 4 else mapped[..., 0]

    def run(images: Tensor) -> Tensor:
        with StraightThrough((lambda seen: likeness(images, seen)) if bypass else None) as mode:
            output = model(images.detach() if bypass else images)
        if logits and mode.last_layer is not None:
            output = mode.last_layer.view_as(output)
        return without_nans(output)

    return run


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


def unmasked(problem: Problem, *, doubted: bool = False) -> Problem:
    """The problem with the best stand-in gradient, if the model's own is of no use or is `doubted`."""
    engine, symptom = problem.engine, problem.engine.fault
    if ((problem.scores - LOG_FLOOR).abs() < 1e-4).any() and problem.scores.max() <= 0:
        symptom = symptom or "its probabilities saturate"
    if not (symptom or doubted):
        return problem
    remedies = {
        (bypass, logits): engine.searching_with(
            _rewired(engine.in_float32().search_pass, bypass=bypass, logits=logits)
        )
        for bypass in (False, True)
        for logits in (True, False)
    }
    merits = {key: _merit(problem, view) for key, view in remedies.items()}
    bypass, _ = best = max(merits, key=merits.__getitem__)
    if merits[best][0]:
        how = "round the steps before its first layer" if bypass else "through rounding, NaNs and saturation"
        if symptom:
            problem.notes.append(f"Gradient masking: {symptom}. The attack laid a gradient {how} (BPDA).")
        masked = problem.but(engine=remedies[best])
        masked.scores = masked.engine.fast(problem.clean)
        return masked
    if not symptom:
        return problem
    problem.notes.append(
        f"Gradient masking: {symptom}, and no layer could be reached. The attack estimated gradients from "
        "scores and added a random search, which is weaker: true robustness may be lower."
    )
    spread = min(max(_per_value(problem, problem.threat.eps), 1 / 255), 0.1)
    return problem.but(
        engine=engine.searching_with(lambda images: _Estimate.apply(images, engine, spread)), scores_only=True
    )


def _per_value(problem: Problem, size: float) -> float:
    return size if problem.threat.norm == "linf" else size / problem.clean[0].numel() ** 0.5


def _merit(problem: Problem, engine: Engine) -> tuple[bool, float]:
    """Whether a step along this engine's gradient beats the opposite one, and by how much."""
    few = problem.take(slice(TRIAL_IMAGES))
    objective = few.objective()
    try:
        gradient = engine.probe(few.clean, objective).gradient.nan_to_num(0, 0, 0)
    except (RuntimeError, TypeError):  # this model does not have the shape that the remedy assumes
        return False, 0
    step = few.threat.direction(gradient) * (8 / 255 / _per_value(few, 1))

    def rise(read: Callable[[Tensor], Tensor]) -> Tensor:
        losses = []
        for sign in (1, -1):
            with seeded("masking"):
                losses.append(objective.loss(read((few.clean + sign * step).clamp(0, 1)), few.clean))
        return losses[0] - losses[1]

    true_rise = rise(engine.exact)
    # A saturated output hides the rise, but not a fall.
    works = ((rise(engine.fast) > 0) & (true_rise >= 0)).float().mean() > 0.5
    return bool(works), float(true_rise.mean())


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


def softened(problem: Problem, width: float) -> Problem:
    """The same forward pass with a smoother gradient; `width` is a share of a layer's typical activation."""
    search = problem.engine.search_pass

    def run(images: Tensor) -> Tensor:
        with _Softened(width):
            return search(images)

    return problem.but(engine=problem.engine.searching_with(run))
