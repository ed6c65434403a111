"""What identifies a threat, an attack or a defence. Stored work is matched by these, never by a label."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel


class NormStyle(NamedTuple):
    label: str
    levels: bool = False
    """Whether budgets are shown in grey levels, out of 255."""


_STYLES = {"linf": NormStyle("Linf", levels=True), "l2": NormStyle("L2"), "mean-l1": NormStyle("mean L1")}


def norm_style(norm: str) -> NormStyle:
    return _STYLES.get(norm, NormStyle(norm))


def show_budget(norm: str, eps: float, cap: float | None = None) -> str:
    def amount(value: float, in_levels: bool) -> str:
        levels = round(value * 255, 2)
        whole = in_levels and abs(levels - value * 255) < 1e-6 and levels <= 64
        return f"{levels:g}/255" if whole else f"{value:.4g}"

    style = norm_style(norm)
    return f"{style.label} {amount(eps, style.levels)}" + (f", cap {amount(cap, True)}" if cap else "")


class ThreatKey(BaseModel, frozen=True):
    norm: str
    eps: float
    quantize: bool = False
    cap: float | None = None

    @property
    def label(self) -> str:
        return show_budget(self.norm, self.eps, self.cap)

    def contains(self, other: "ThreatKey") -> bool:
        """Whether every change that `other` permits is permitted here."""
        return (
            self.norm == other.norm
            and self.eps >= other.eps
            and (self.cap or 1) >= (other.cap or 1)
            and self.quantize <= other.quantize
        )

    def holds(self, sizes: Mapping[str, Any], on_grid: bool) -> bool:
        """Whether a change is permitted, given its size in each norm that it was measured in."""
        bounds = (self.norm.replace("-", "_"), self.eps), ("linf", self.cap or 1)
        return self.quantize <= on_grid and all(sizes.get(name, math.inf) <= most for name, most in bounds)


class PartKey(BaseModel, frozen=True):
    name: str
    options: dict[str, Any] = {}
    """Those that differ from the defaults, so that a new option leaves stored keys as they are."""
    namesake: int = 0
    """Tells apart different classes or instances with one name and options, in the order given."""

    @property
    def suffix(self) -> str:
        return f" ({self.namesake + 1})" if self.namesake else ""

    def __hash__(self) -> int:
        return hash((self.name, *sorted(self.options), self.namesake))
