"""What every attack on a tracker is."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.search import SearchResult
from feint.core.parts import Registry
from feint.core.threats import Norm
from feint.tracking.attacks.view import View

Count = Annotated[int, Field(gt=0)]


class TrackerAttack(Attack):
    """Subclasses write `perturb`. What it returns is projected into the budget before the tracker sees it."""

    norms: ClassVar[tuple[Norm, ...]] = ("linf",)
    guided: ClassVar[bool] = False
    """Whether the attack reads `View.unattacked`."""

    where: Literal["frame", "crop"] = "frame"
    """Change the video frame, or the resized crop inside the tracker as the papers' code does."""
    stay: bool = False
    """Keep attacking round the target after the tracker has left it, so the frames serve for transfer."""

    def perturb(self, view: View) -> SearchResult | Tensor | None:
        """Pixels to stand in for ``view.clean``, or None to leave the frame alone."""
        raise NotImplementedError

    def perturb_template(self, view: View) -> Tensor | None:
        """The same for a frame on which the tracker starts."""
        return None

    def for_transfer(self) -> Self:
        return self.model_copy(update={"stay": self.where == "frame"})


ATTACKS = Registry[TrackerAttack]("attack", TrackerAttack)
