"""Getting a usable gradient from a model that hides its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from feint.classification.attacks.base import Problem
from feint.core.batches import max_abs
from feint.core.dice import seeded
from feint.core.engine import Engine
from feint.core.precision import Network

_LAYERS = {F.conv2d, F.linear}
_STAIRS = {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc", "sign")
}
_STAIRS_IN_PLACE = {Tensor.round_, Tensor.floor_, Tensor.ceil_, Tensor.trunc_}
_EXPORTS = {Tensor.numpy, Tensor.__array__}
TRIAL_IMAGES = 8
PROBE_PAIRS = 128


class _Rewired(TorchFunctionMode):
    """One true forward pass with a gradient laid through it (BPDA, Athalye et al. 2018, arXiv:1802.00420).

    Rounding passes its gradient straight through, and `no_grad` is overruled. A `bypass` skips all that
    comes before the first layer: its input gets the gradient of the best linear likeness of the image.
    """

    def __init__(self, bypass: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.bypass = bypass
        self.last_layer: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPORTS:
            return func(args[0].detach(), *args[1:], **kwargs)
        if self.bypass and self.last_layer is None and func not in _LAYERS:
            return func(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            if func in _STAIRS_IN_PLACE and args[0].requires_grad:
                func(args[0].data)
                return args[0]
            if func in _STAIRS and args[0].requires_grad:
                return func(args[0].detach(), *args[1:], **kwargs) + (args[0] - args[0].detach())
            if func not in _LAYERS:
                return func(*args, **kwargs)
            if self.bypass and self.last_layer is None:
                likeness = self.bypass(args[0])
                args = (args[0].detach() + (likeness - likeness.detach()), *args[1:])
            self.last_layer = func(*args, **kwargs)
            return self.last_layer


def _rewired(model: Network, *, bypass: bool, logits: bool) -> Network:
    """With `logits`, the last layer's output stands in for whatever the model makes of it."""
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
        with _Rewired((lambda seen: likeness(images, seen)) if bypass else None) as mode:
            output = model(images.detach() if bypass else images)
        if logits and mode.last_layer is not None:
            output = mode.last_layer.view_as(output)
        for node in _nodes(output):
            # A dead branch's NaN must go before it is added to a live branch's gradient.
            node.register_hook(
                lambda grads, _: tuple(g if g is None else g.nan_to_num(0, 0, 0) for g in grads)
            )
        return output

    return run


def _nodes(output: Tensor) -> Iterator[Any]:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            yield node


class _Estimate(torch.autograd.Function):
    """Scores, with a gradient estimated from pairs of nearby scores (NES, Ilyas et al. 2018)."""

    @staticmethod
    def forward(context: Any, images: Tensor, engine: Engine, spread: float) -> Tensor:
        context.images, context.engine, context.spread = images.detach(), engine, spread
        return engine.exact(images.detach())

    @staticmethod
    def backward(context: Any, weights: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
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


def unmasked(problem: Problem, *, force: bool = False) -> Problem:
    """The problem with the best stand-in gradient, if the model's own is known to be of no use."""
    engine = problem.engine
    saturated = bool(
        problem.scores.isfinite().all()
        and (problem.scores.min(dim=1).values == torch.tensor(1e-37).log()).any()
    )
    if not (force or engine.fault or saturated):
        return problem
    found = engine.fault or (
        "its probabilities saturate" if saturated else "the gradient vanishes for some images"
    )
    remedies = {
        (bypass, logits): engine.calling(lambda network, images: network(images)).searching_with(
            _rewired(engine.model, bypass=bypass, logits=logits)
        )
        for bypass in (False, True)
        for logits in (True, False)
    }
    gains = {key: _gain(problem, view) for key, view in remedies.items()}
    best = max(gains, key=gains.__getitem__)
    if gains[best] > 0:
        how = "round the steps before its first layer" if best[0] else "through rounding, NaNs and saturation"
        problem.notes.append(f"Gradient masking: {found}. The attack laid a gradient {how} (BPDA).")
        return replace(problem, engine=remedies[best])
    problem.notes.append(
        f"Gradient masking: {found}, and no layer could be reached. The attack estimated gradients from "
        "scores and added a random search, which is weaker: true robustness may be lower."
    )
    threat = problem.threat
    spread = max(
        min(threat.eps, 0.1) if threat.norm == "linf" else threat.eps / problem.clean[0].numel() ** 0.5,
        1 / 255,
    )
    estimated = engine.calling(lambda network, images: network(images)).searching_with(
        lambda images: _Estimate.apply(images, engine, min(spread, 0.1))
    )
    return replace(problem, engine=estimated, scores_only=True)


def _gain(problem: Problem, engine: Engine) -> float:
    """On how many of a few images a step along this engine's gradient does better than the opposite step."""
    few = problem.take(slice(TRIAL_IMAGES))
    objective = few.objective()
    try:
        reading = engine.probe(few.clean, objective)
    except (RuntimeError, TypeError):  # this model does not have the shape that the remedy assumes
        return 0
    size = 8 / 255 * (1 if few.threat.norm == "linf" else few.clean[0].numel() ** 0.5 / 2)
    step = few.threat.direction(reading.gradient.nan_to_num(0, 0, 0)) * size
    losses = []
    for sign in (1, -1):
        with seeded("masking"):
            losses.append(
                engine.probe((few.clean + sign * step).clamp(0, 1), objective, differentiate=False).loss
            )
    return float(((losses[0] > losses[1]) & (max_abs(step) > 0)).float().mean() - 0.5)
