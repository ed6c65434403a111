"""What identifies a threat, an attack or a defence. Stored work is matched by these, never by a label."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel


class NormStyle(NamedTuple):
    label: str
    levels: bool = False
    """Whether budgets are shown in grey levels, out of 255."""
    share: bool = False
    """Whether they are a share of the area."""


_STYLES = {
    "linf": NormStyle("Linf", levels=True),
    "l2": NormStyle("L2"),
    "mean-l1": NormStyle("mean L1"),
    "l1": NormStyle("L1"),
    "l0": NormStyle("L0"),
    "patch": NormStyle("patch", share=True),
}


def norm_style(norm: str) -> NormStyle:
    return _STYLES.get(norm, NormStyle(norm))


def show_budget(norm: str, eps: float, cap: float | None = None, masked: bool = False) -> str:
    def amount(value: float, in_levels: bool) -> str:
        levels = round(value * 255, 2)
        whole = in_levels and abs(levels - value * 255) < 1e-6 and levels <= 64
        return f"{levels:g}/255" if whole else f"{value:.4g}"

    style = norm_style(norm)
    size = f"{100 * eps:.3g}%" if style.share else amount(eps, style.levels)
    return f"{style.label} {size}" + (f", cap {amount(cap, True)}" if cap else "") + " in the mask" * masked


class ThreatKey(BaseModel, frozen=True):
    norm: str
    eps: float
    quantize: bool = False
    cap: float | None = None
    mask: str | None = None
    """A fingerprint of the region that may change."""

    @property
    def label(self) -> str:
        return show_budget(self.norm, self.eps, self.cap, bool(self.mask))

    def contains(self, other: "ThreatKey") -> bool:
        """Whether every change that `other` permits is permitted here."""
        return (
            self.norm == other.norm
            and self.eps >= other.eps
            and (self.cap or 1) >= (other.cap or 1)
            and self.quantize <= other.quantize
            and self.mask in (None, other.mask)
        )

    def holds(self, sizes: Mapping[str, Any], made_in: "ThreatKey") -> bool:
        """Whether a change from another threat is permitted, given its size in some norms."""
        bounds = (self.norm.replace("-", "_"), self.eps), ("linf", self.cap or 1)
        alike = self.quantize <= made_in.quantize and self.mask in (None, made_in.mask)
        return alike and all(sizes.get(name, math.inf) <= most for name, most in bounds)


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
