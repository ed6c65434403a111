"""The cooling-shrinking attack (Yan et al. 2020, arXiv:2003.09595)."""

from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.core.io.weights import TRAINED_WEIGHTS
from feint.core.parts import Number
from feint.tracking.attacks.base import ATTACKS, Count, TrackerAttack
from feint.tracking.attacks.generator import Generator, load_generator
from feint.tracking.attacks.view import View
from feint.tracking.models.tracker import Candidates, CropTracker

CONFIDENT = 0.7
FLOOR = -5
_Weight = Annotated[Number, Field(ge=0)]


@ATTACKS.add
class Csa(TrackerAttack):
    """One pass of a trained generator per frame, which cools the target's scores and shrinks its box."""

    access = "transfer"

    weights: Path | None = None
    """The folder of `feint train --attack csa`, or one of the authors' generators."""
    mode: Literal["search", "template", "both"] = "search"
    """What is changed: every search region, the first frame's template, or both."""
    saturate: bool = True
    """Spend the whole budget on the signs of a generator that feint trained. Turn it off with `fidelity`."""
    cooling: _Weight = 0.1
    """In training, the weight of the target's scores."""
    shrinking: _Weight = 1.0
    """In training, the weight of the box's log size."""
    fidelity: _Weight = 0.0
    """In training, the weight of the squared change. The paper, which has no budget, uses 500."""
    width: Count = 16
    """In training, the generator's channels at its first level; the paper's has 64."""
    levels: Annotated[int, Field(ge=2, le=8)] = 4
    """In training, how often the generator halves the crop; the paper's does 8 times."""

    _generator: Generator | None = PrivateAttr(None)

    def beside(self, folder: Path) -> Self:
        return self.model_copy(update={"weights": folder / self._path()})

    def files(self) -> list[Path]:
        return [self._path() / TRAINED_WEIGHTS if self._path().is_dir() else self._path()]

    def _path(self) -> Path:
        if self.weights is None:
            raise InputError(
                "csa needs a generator: train one with `feint train MODEL DATA --attack csa --out RUN`, "
                "then give csa:weights=RUN"
            )
        return self.weights.expanduser()

    def using(self, generator: Generator) -> Self:
        attack = self.model_copy()
        attack._generator = generator
        return attack

    def perturb(self, view: View) -> Tensor | None:
        return None if self.mode == "template" else self._generated(view)

    def perturb_template(self, view: View) -> Tensor | None:
        return None if self.mode == "search" else self._generated(view)

    @torch.no_grad()
    def _generated(self, view: View) -> Tensor:
        if "generator" not in view.notes:
            view.notes["generator"] = self._generator or load_generator(self._path()).to(view.frame.device)
        generator = view.notes["generator"]
        if generator.for_templates and self.mode != "template":
            raise InputError(
                f"{self.weights} changes templates, and so the first frame; ask for it with mode=template"
            )
        change = generator(view.crop(view.clean))
        if self.saturate and generator.amplitude is not None:
            change = change.sign() * generator.amplitude  # its tanh leaves much of the budget unspent
        return view.plus(change)

    def loss(self, tracker: CropTracker, clean: Candidates, attacked: Candidates, change: Tensor) -> Tensor:
        """What the generator lowers, over the candidates that were confident of the target when clean."""
        peaks = clean.scores.argmax(dim=1)
        reference = clean.boxes[torch.arange(len(peaks)), peaks]
        confident = (clean.scores.sigmoid() > CONFIDENT) | F.one_hot(peaks, clean.scores.shape[1]).bool()
        sizes = [found.boxes[..., 2:].clamp_min(1e-3).log() for found in (attacked, clean)]
        cooled = tracker.margins(attacked, reference).clamp_min(FLOOR)
        shrunk = (sizes[0] - sizes[1]).clamp_min(FLOOR).sum(dim=2)
        damage = (self.cooling * cooled + self.shrinking * shrunk)[confident].mean()
        return damage + self.fidelity * (2 * change).square().mean()  # the paper's pixels span [-1, 1]
