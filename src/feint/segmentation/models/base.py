"""A segmenter with its preprocessing."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.notes import add_note
from feint.dense.model import DenseModel

Score = Literal["logit", "probability"]
_KEYS = ("logits", "out")
_QUERY_SIZE = (384, 384)  # at which transformers combines the masks


class Segmenter(DenseModel):
    """Takes (B, C, H, W) images in [0, 1] and returns (B, classes, H, W) logits."""

    multiple = 1
    """The network's input is padded to a multiple of this."""
    output: str | None = None
    score: Score | None = None

    def forward(self, images: Tensor) -> Tensor:
        given = self.normalised(self.resized(self.defended(images)))
        height, width = given.shape[2:]
        down, across = -height % self.multiple, -width % self.multiple
        padded = F.pad(given, (0, across, 0, down), mode="replicate") if down or across else given
        logits = self._logits(self._maps(self.network(padded), padded).float())
        if down or across:
            logits = _at_size(logits, padded)[..., :height, :width]
        return _at_size(logits, images)

    def _maps(self, output: Any, images: Tensor) -> Tensor:
        if hasattr(output, "masks_queries_logits"):  # Mask2Former: a class and a mask for each query
            classes = output.class_queries_logits.softmax(dim=-1)[..., :-1]
            masks = F.interpolate(output.masks_queries_logits, _QUERY_SIZE, mode="bilinear").sigmoid()
            return (_at_size(torch.einsum("bqk,bqhw->bkhw", classes, masks), images) + 1e-12).log()
        named = output._asdict() if hasattr(output, "_asdict") else output
        named = dict(enumerate(named)) if isinstance(named, tuple | list) else named
        if isinstance(named, Mapping):
            maps = {str(key): each for key, each in named.items() if getattr(each, "ndim", 0) == 4}
            key = self.output or next(
                (key for key in (*_KEYS, *maps) if key in maps and (key in _KEYS or len(maps) == 1)), None
            )
            if key not in maps:
                raise InputError(
                    f"choose the segmenter's scores from {list(maps)} with --model-option output=NAME"
                )
            output = maps[key]
        output = torch.as_tensor(output, device=images.device) if isinstance(output, np.ndarray) else output
        if not (isinstance(output, Tensor) and output.ndim == 4 and output.is_floating_point()):
            shape = tuple(getattr(output, "shape", ())) or type(output).__name__
            raise InputError(
                f"a segmenter must return scores shaped (batch, classes, height, width), not {shape}"
            )
        channels_last = output.shape[1:3] == images.shape[2:] != output.shape[2:]
        return output.permute(0, 3, 1, 2) if channels_last else output

    def _logits(self, maps: Tensor) -> Tensor:
        if self.score is None:  # a whole map of logits does not stay within [0, 1], nor add up to 1
            shares = 0 <= maps.min() <= maps.max() <= 1
            whole = len(maps[0]) == 1 or (maps.sum(dim=1) - 1).abs().max() < 1e-3
            self.score = "probability" if shares and whole else "logit"
            if len(maps[0]) == 1:
                fact = f"The model's one map is read as the {self.score} of the second class."
                add_note(self, assumed(fact, "give --model-option score=logit or probability"))
        if len(maps[0]) == 1:
            maps = (
                torch.cat([-maps, maps], dim=1) / 2
                if self.score == "logit"
                else torch.cat([1 - maps, maps], dim=1)
            )
        return maps if self.score == "logit" else (maps + 1e-30).log()


def _at_size(logits: Tensor, images: Tensor) -> Tensor:
    if logits.shape[2:] == images.shape[2:]:
        return logits
    return F.interpolate(logits, images.shape[2:], mode="bilinear")
