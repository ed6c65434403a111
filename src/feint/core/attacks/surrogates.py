"""Getting a usable gradient from a model that hides its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from feint.core.advice import doubtful, sound
from feint.core.attacks.bpda import Bpda
from feint.core.attacks.objective import Decision
from feint.core.attacks.problem import P, Problem
from feint.core.attacks.smoothing import Smoothed
from feint.core.engine import Engine
from feint.core.engine.precision import Network
from feint.core.errors import InputError
from feint.core.randomness import seeded

TRIAL_EXAMPLES = 8
PROBE_PAIRS = 128


def users_layers(problem: Problem) -> list[str]:
    """The names of the model's kinds of layer that have a `feint_surrogate` method."""
    model = problem.engine.model
    layers = model.modules() if isinstance(model, nn.Module) else ()
    return sorted({type(layer).__name__ for layer in layers if hasattr(layer, "feint_surrogate")})


def with_users_surrogates(problem: P) -> P:
    """The problem in which those layers take their gradient from that method."""
    if not (names := users_layers(problem)):
        return problem
    problem.log.notes.append(
        sound(f"The gradient of {', '.join(names)} came from its feint_surrogate method.")
    )
    problem.log.access = "surrogate gradients"
    engine = problem.engine.in_float32().through(_through_users_surrogates)
    engine.search_pass(problem.clean[:1])  # a search would pass over a mistake in the method
    return problem.but(engine=engine)


def _through_users_surrogates(model: Network) -> Network:
    def run(inputs: Tensor) -> Any:
        given: list[tuple[Any, ...]] = []

        def before(layer: nn.Module, args: tuple[Any, ...]) -> Any:
            if not hasattr(layer, "feint_surrogate"):
                return None
            given.append(args)
            with torch.no_grad():  # the true layer may leave PyTorch, or work in place
                return tuple(each.clone() if isinstance(each, Tensor) else each for each in args)

        def after(layer: Any, _: tuple[Any, ...], named: dict[str, Any], output: Any) -> Any:
            if not hasattr(layer, "feint_surrogate"):
                return None
            smooth = layer.feint_surrogate(*given.pop(), **named)
            if not isinstance(output, Tensor) or getattr(smooth, "shape", None) != output.shape:
                raise InputError(
                    f"{type(layer).__name__}.feint_surrogate must return one tensor of the layer's shape"
                )
            with torch.no_grad():
                correction = output - smooth
            return smooth + correction

        with register_module_forward_pre_hook(before), register_module_forward_hook(after, with_kwargs=True):
            return model(inputs)

    return run


def with_bpda(problem: P, symptom: str | None) -> P | None:
    """The problem with the best surrogate gradient, or None if none is seen to work.

    `symptom` says for the report what is wrong with the model's own.
    """
    surrogates: list[Bpda | Smoothed] = [
        Bpda(bypass, logits)
        for bypass in (False, True)
        for logits in ((True, False) if isinstance(problem.objective(), Decision) else (False,))
    ]
    surrogates += [Smoothed(0.3), Smoothed(0.3, undetach=True)]
    tried = [problem.but(engine=problem.engine.in_float32().through(each)) for each in surrogates]
    merits = [_merit(each) for each in tried]
    best = merits.index(max(merits))
    if not merits[best][0]:
        return None
    if symptom:
        how = "for rounding, NaNs and saturation"
        if isinstance(chosen := surrogates[best], Smoothed):
            how = f"for {', '.join(sorted(chosen.found))}"
        elif chosen.bypass:
            how = "that skips the steps before the first layer"
        problem.log.notes.append(
            sound(f"Gradient masking: {symptom}. The attack used a surrogate gradient {how} (BPDA).")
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
    except (RuntimeError, TypeError, ValueError):  # the model is not built as the surrogate assumes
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
        doubtful(
            f"Gradient masking: {symptom}, and no layer could be reached. The attack estimated gradients "
            "from scores and added a random search, which is weaker: true robustness may be lower.",
            "give the layer that hides its gradient a feint_surrogate method",
        )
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
