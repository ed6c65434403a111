"""A threat as the set of inputs that a proof must cover. Tensors are (values, examples)."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from feint.core.threats import L2, Linf, Threat


@dataclass
class Box:
    """Each value is within its `radius` of its `centre`."""

    centre: Tensor
    radius: Tensor

    @classmethod
    def around(cls, clean: Tensor, threat: Threat) -> Self:
        low, high = (clean - threat.reach).clamp_min(0), (clean + threat.reach).clamp_max(1)
        return cls((low + high) / 2, (high - low) / 2)

    def mapped(self, change: Any) -> Self:
        """The region with `change` applied to each of its tensors."""
        return replace(self, **{k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)})

    def lowest(self, coefficients: Tensor) -> Tensor:
        """The least value of each column's linear function. The coefficients are overwritten."""
        return dot(self.centre, coefficients) - dot(self.radius, coefficients.abs_())

    def minimiser(self, coefficients: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.radius, coefficients.sign(), value=-1)


@dataclass
class Ball(Box):
    """The distance from `centre` is at most `eps`, and a value at 0 or 1 goes no farther."""

    eps: float

    @classmethod
    def around(cls, clean: Tensor, threat: Threat) -> Self:
        return cls(clean, torch.full_like(clean, threat.eps), threat.eps)

    def _usable(self, coefficients: Tensor) -> Tensor:
        return coefficients.clamp_min(0) * (self.centre > 0) + coefficients.clamp_max(0) * (self.centre < 1)

    def lowest(self, coefficients: Tensor) -> Tensor:
        return dot(self.centre, coefficients) - self.eps * self._usable(coefficients).square_().sum(0).sqrt()

    def minimiser(self, coefficients: Tensor) -> Tensor:
        usable = self._usable(coefficients)
        return self.centre - usable * (self.eps / usable.square().sum(0).sqrt().clamp_min(1e-30))


_REGIONS: dict[type[Threat], type[Box]] = {Linf: Box, L2: Ball}


def region_of(threat: Threat, clean: Tensor) -> Box:
    """It holds the threat's grid and any mask too, and has the type of `clean`."""
    return _REGIONS[type(threat)].around(clean.flatten(1).T, threat)


def dot(weights: Tensor, columns: Tensor) -> Tensor:
    """Each column's sum, weighted by its own column of `weights` or by the only one."""
    return weights[:, 0] @ columns if weights.shape[1:] == (1,) else (weights * columns).sum(dim=0)
