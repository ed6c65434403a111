"""Step rules: how a gradient becomes a move."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from feint.core.batches import PerExample, mean_abs, overwrite, scaled_by, spread
from feint.core.threats import Threat

Schedule = Callable[[float], float]
"""A step size for each share of the search done, from 0 to 1."""


def constant(size: float) -> Schedule:
    return lambda _: size


def cosine(first: float, last: float) -> Schedule:
    return lambda done: last + (first - last) * (1 + math.cos(math.pi * done)) / 2


@dataclass
class Point:
    """Where the unfinished examples stand, before move number `step` (from 0) of `steps`."""

    inputs: Tensor
    clean: Tensor
    threat: Threat
    loss: Tensor
    gradient: Tensor
    fooled: Tensor
    step: int
    steps: int

    @property
    def done(self) -> float:
        return self.step / self.steps

    def confine(self, inputs: Tensor) -> Tensor:
        return self.threat.confine(self.clean, inputs)


class StepRule(PerExample, ABC):
    """Keeps its state in tensor attributes with a row per example, so finished examples can leave."""

    @abstractmethod
    def move(self, at: Point) -> Tensor:
        """The next inputs, confined to the threat."""

    def spent(self) -> Tensor | None:
        """The examples for which the latest move was the last, (B,)."""
        return None


@dataclass
class Steepest(StepRule):
    """Follow the gradient's signs, or its direction under L2."""

    size: Schedule

    def move(self, at: Point) -> Tensor:
        return at.confine(at.inputs.add(at.threat.direction(at.gradient), alpha=self.size(at.done)))


@lru_cache(maxsize=4)
def _mark_weights(length: int, device: torch.device) -> Tensor:
    return torch.randn(length, 3, generator=torch.Generator().manual_seed(0)).to(device)


@dataclass
class UntilCycle(Steepest):
    """With a constant step on a deterministic model, nothing new can follow a point that repeats.

    Cycle detection (arXiv:2503.19347), comparing a few weighted sums of each point in place of the point.
    """

    def move(self, at: Point) -> Tensor:
        inputs = super().move(at)
        change = (inputs - at.clean).flatten(1)
        mark = (change @ _mark_weights(change.shape[1], change.device))[:, None]
        if at.step == 0:
            self.marks = mark[:, :0]
        self.repeated = (self.marks == mark).all(dim=2).any(dim=1)
        self.marks = torch.cat([self.marks, mark], dim=1)
        return inputs

    def spent(self) -> Tensor:
        return self.repeated


@dataclass
class Momentum(StepRule):
    """Follow a decaying sum of L1-normalised gradients (Dong et al. 2018, arXiv:1710.06081).

    Under a sparse norm the move keeps the sum's proportions.
    """

    size: Schedule
    decay: float = 1.0
    velocity: Tensor | None = None

    def move(self, at: Point) -> Tensor:
        gradient = at.threat.masked(at.gradient)
        push = scaled_by(gradient, mean_abs(gradient))
        self.velocity = push if self.velocity is None else push.add_(self.velocity, alpha=self.decay)
        if at.threat.sparse:
            direction = scaled_by(self.velocity, mean_abs(self.velocity))
        else:
            direction = at.threat.direction(self.velocity)
        return at.confine(at.inputs.add(direction, alpha=self.size(at.done)))


@dataclass
class Adaptive(StepRule):
    """Adam's step: a value moves by the whole step only where its gradient has kept its sign.

    Where many outputs pull on each value, that settles far better than sign steps do.
    """

    size: Schedule
    decays: tuple[float, float] = (0.6, 0.9)
    mean: Tensor | None = None
    square: Tensor | None = None

    def move(self, at: Point) -> Tensor:
        gradient = at.threat.masked(at.gradient)
        gradient = scaled_by(gradient, mean_abs(gradient))
        square = gradient.square()
        self.mean = mean = gradient if self.mean is None else gradient.lerp(self.mean, self.decays[0])
        self.square = square = square if self.square is None else square.lerp(self.square, self.decays[1])
        direction = mean / (square.sqrt() + 1e-12) if at.threat.box else at.threat.direction(mean)
        return at.confine(at.inputs.add(direction, alpha=self.size(at.done)))


class AutoStep(StepRule):
    """APGD's rule (Croce and Hein 2020, arXiv:2003.01690).

    Starts at twice the budget. At each checkpoint, an example whose loss has stopped rising halves its
    step and returns to its best point.
    """

    def move(self, at: Point) -> Tensor:
        direction = at.threat.direction(at.gradient)
        if at.step == 0:
            self._begin(at, direction)
        else:
            self._remember(at, direction)
        inputs = at.inputs
        if at.step == self.checkpoint:
            back = spread(self._halve_stalled(at.steps), inputs)
            inputs = torch.where(back, self.best_inputs, inputs)
            direction = torch.where(back, self.best_direction, direction)
        ahead = at.confine(inputs.addcmul(direction, spread(self.size, inputs)))
        if at.step:
            ahead = at.confine(ahead.mul_(0.75).add_(inputs, alpha=0.5).sub_(self.previous, alpha=0.25))
        self.previous: Tensor = inputs
        return ahead

    def _begin(self, at: Point, direction: Tensor) -> None:
        self.size = torch.full_like(at.loss, 2 * at.threat.eps)
        self.best_inputs, self.best_direction = at.inputs.clone(), direction.clone()
        self.best_loss = self.last_loss = self.loss_at_checkpoint = at.loss
        self.rises = torch.zeros_like(at.loss)
        self.halved = torch.ones_like(at.fooled)
        self.checkpoint = self.window = max(int(0.22 * at.steps), 1)

    def _remember(self, at: Point, direction: Tensor) -> None:
        self.rises += at.loss > self.last_loss
        better = at.loss > self.best_loss
        overwrite(self.best_inputs, better, at.inputs)
        overwrite(self.best_direction, better, direction)
        self.best_loss, self.last_loss = torch.maximum(self.best_loss, at.loss), at.loss

    def _halve_stalled(self, steps: int) -> Tensor:
        stuck = ~self.halved & (self.best_loss <= self.loss_at_checkpoint)
        self.halved = (self.rises <= 0.75 * self.window) | stuck
        self.size = torch.where(self.halved, self.size / 2, self.size)
        self.loss_at_checkpoint = self.best_loss
        self.rises = torch.zeros_like(self.rises)
        self.window = max(self.window - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
        self.checkpoint += self.window
        return self.halved
