"""What every attack is, whatever the task."""

from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from feint.core.attacks.search import SearchResult
from feint.core.parts import Number, Part
from feint.core.summary import Access
from feint.core.threats import Norm, Threat

SPARSE_NORMS = ("l1", "l0", "patch")


class Attack(Part):
    """The options that all attacks share."""

    norms: ClassVar[tuple[Norm, ...]] = ("linf", "l2")
    further_norms: ClassVar[tuple[Norm, ...]] = ()
    """Those that it serves in every task, beside its task's `norms`."""
    access: ClassVar[Access] = "gradients"
    """What it needs of the model."""

    eps: Number | None = None
    """A budget of its own, in place of the run's."""
    norm: Norm | None = None
    """A norm of its own, in place of the run's."""

    @classmethod
    def all_norms(cls) -> tuple[Norm, ...]:
        return tuple(dict.fromkeys(cls.norms + cls.further_norms))

    def run(self, problem: Any) -> SearchResult | Tensor:
        """The attacked inputs. They are projected and judged afterwards, so a plain tensor will do."""
        raise NotImplementedError

    @property
    def scope(self) -> dict[str, str]:
        """What it aims at and may touch, beyond its threat. Only equal goals share a worst case."""
        return {}

    @property
    def gradient_steps(self) -> int | None:
        """The most gradients that it takes of one example, if that is known."""
        return None

    @property
    def expected_steps(self) -> tuple[float, float] | None:
        """Roughly the gradient steps that an example costs, if it falls at once and if it stands."""
        if (steps := self.gradient_steps) is None:
            return None
        return min(steps, 1) if getattr(self, "stop_early", False) else steps, steps * getattr(
            self, "restarts", 1
        )

    @property
    def default_eps(self) -> float | None:
        """Its budget where none is given, if that is not the task's."""
        return None

    @property
    def in_one_shard(self) -> bool:
        """Whether its examples depend on each other."""
        return False

    @property
    def baseline(self) -> Self | None:
        """What its figure must be read beside. It is run as well."""
        return None

    def restricted(self, threat: Threat) -> Threat:
        """`threat` with any further bound that the attack's options state."""
        return threat

    def for_transfer(self) -> Self:
        """The variant whose examples are meant for other models."""
        return self

    def for_other_models(self) -> Self:
        """The same, where the other models are not merely this one behind a defence."""
        return self.for_transfer()

    def beside(self, folder: Path) -> Self:
        """The same attack with its relative paths starting at `folder`."""
        return self

    def files(self) -> list[Path]:
        """The files that its options name. A run does not resume once they have changed."""
        return []
