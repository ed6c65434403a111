"""What every attack on a tracker is, and the two baselines."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field
from torch import Tensor

from feint.core.parts import Registry
from feint.core.task import Attack
from feint.tracking.attacks.view import View

Count = Annotated[int, Field(gt=0)]


class TrackerAttack(Attack):
    """Subclasses write `perturb`. What it returns is projected into the budget before the tracker sees it."""

    norms = ("linf",)
    guided: ClassVar[bool] = False
    """Whether the attack reads `View.unattacked`."""

    where: Literal["frame", "crop"] = "frame"
    """Change the video frame, or the resized crop inside the tracker as the papers' code does."""
    stay: bool = False
    """Keep attacking round the target after the tracker has left it, so the frames serve for transfer."""

    def perturb(self, view: View) -> Tensor | None:
        """Pixels to stand in for ``view.clean``, or None to leave the frame alone."""
        raise NotImplementedError

    def perturb_template(self, view: View) -> Tensor | None:
        """The same for a frame on which the tracker starts."""
        return None

    def for_transfer(self) -> Self:
        return self.model_copy(update={"stay": self.where == "frame"})


ATTACKS = Registry[TrackerAttack]("attack", TrackerAttack)


@ATTACKS.add
class Clean(TrackerAttack):
    """No attack."""

    name = "none"

    def perturb(self, view: View) -> None:
        return None


@ATTACKS.add
class Noise(TrackerAttack):
    """Random signs of the whole budget, new in every frame: the baseline that an attack must beat."""

    grain: Count | None = None
    """How many cells of noise span the search region. Default: one for each pixel."""

    def perturb(self, view: View) -> Tensor:
        channels, height, width = view.grid(self.grain) if self.grain else view.clean.shape[1:]
        return view.plus(view.dice.signs(height, width, channels).permute(0, 3, 1, 2).mul_(view.threat.eps))

    def for_transfer(self) -> Self:
        return self
