"""A classifier under Gaussian noise, which answers by a vote."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pydantic import Field
from torch import Tensor

from feint.certify import smoothing
from feint.classification.attacks.objectives import predictions
from feint.core.attacks.objective import NO_ANSWER
from feint.core.engine import Engine
from feint.core.parts import Number
from feint.core.randomness import Dice, seeded
from feint.core.task import Defence


class GaussianNoise(Defence):
    """The noise of randomised smoothing. It is not clipped, since the proof needs it Gaussian."""

    name, differentiable, votes = "smoothing", True, True

    sigma: Number = Field(gt=0)

    def transform(self, images: Tensor) -> Tensor:
        return images + self.sigma * torch.randn_like(images)


@contextmanager
def draws_of(engine: Engine, image: Tensor, *labels: object) -> Iterator[smoothing.Draw]:
    with seeded(*labels):
        yield lambda count: predictions(engine.exact(image.expand(count, *image.shape)))


def voted(engine: Engine, images: Tensor, dice: Dice, answers: Tensor) -> Tensor:
    """For a smoothed model its own answers, (B, 1), in place of the `answers` of single passes."""
    if not isinstance(getattr(engine.model, "defence", None), GaussianNoise):
        return answers
    votes = []
    for image, seed in zip(images, dice.seeds.tolist(), strict=True):
        with draws_of(engine, image, "vote", seed) as draw:
            votes.append([smoothing.vote(draw)])
    return answers.new_tensor(votes).masked_fill((answers == NO_ANSWER).any(dim=1, keepdim=True), NO_ANSWER)
