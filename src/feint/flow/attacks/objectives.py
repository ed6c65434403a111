"""The usual loss of a flow attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.attacks.objective import Objective
from feint.flow.fields import length, mean_over

NUDGE = 1e-6  # added to a difference of flows, which at the clean frames is zero and has no gradient


@dataclass
class EndPointError(Objective):
    """The mean distance from the flow `aim` within `mask`: to be raised, or with `approach` lowered."""

    aim: Tensor
    mask: Tensor
    approach: bool = False
    by_cosine: bool = False

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        error = length(output - self.aim + NUDGE)
        if self.by_cosine:
            alike = torch.cosine_similarity(output.detach().softmax(dim=1), self.aim.softmax(dim=1))
            weighted = error * (1 - alike if self.approach else alike)
            error = error.detach() + (weighted - weighted.detach())  # the plain error ranks the points
        return mean_over(-error if self.approach else error, self.mask)
