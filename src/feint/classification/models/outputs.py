"""Finding the class scores in whatever a network returns."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.randomness import Dice, seeded

Kind = Literal["logit", "probability"]
PROBE_GAINS = (1, 30, -30, 1000, -1000)


class WrongShape(InputError, RuntimeError):
    """Like torch's own shape errors, this may only mean that the images have the wrong channels."""


@dataclass(frozen=True)
class Outputs:
    key: str | None = None
    """The name or position of the scores, among several outputs."""
    kind: Kind | None = None
    """What a single score is."""

    def scores(self, output: Any, images: Tensor) -> Tensor:
        """Float32 or wider, shaped (batch, outputs)."""
        count = images.shape[0]  # `len` would fix the batch size of an export
        scores = torch.as_tensor(self._chosen(output, count), device=images.device)
        if scores.ndim < 2 and count == 1:  # squeezed
            scores = scores.reshape(1, -1)
        if scores.shape[:1] != (count,) or not _is_flat(scores) or not scores.numel():
            raise WrongShape(
                f"a classifier must return scores shaped (batch, classes), not {tuple(scores.shape)} for "
                f"a batch of {count}"
            )
        scores = scores.reshape(count, -1)
        if scores.shape[1] == 1 and not scores.is_floating_point():
            raise InputError("the model returns one whole number for each image; return its scores instead")
        return scores.float() if scores.dtype in (torch.float16, torch.bfloat16) else scores

    def _chosen(self, output: Any, count: int) -> Any:
        named = _by_name(output)
        if self.key is not None:
            by_position = {str(place): value for place, value in enumerate(named.values())}
            if self.key not in (options := by_position | named):
                raise InputError(f"the model has no output '{self.key}'; it returns {list(named) or 'one'}")
            return options[self.key]
        if not named:
            return output
        if "logits" in named:
            return named["logits"]
        arrays = {key: torch.as_tensor(value) for key, value in named.items() if hasattr(value, "shape")}
        found = {key: value for key, value in arrays.items() if value.is_floating_point() and _is_flat(value)}
        sizes = [value.numel() for value in found.values()]
        # One value for each image, beside more, may be a loss or a confidence.
        leads = bool(sizes) and sizes[0] == min(sizes) and (sizes[0] > count or sizes[0] == max(sizes))
        # By convention a tuple starts with its scores, but one that starts wider may start with features.
        if len(found) == 1 or (leads and isinstance(output, tuple | list)):
            return next(iter(found.values()))
        shapes = ", ".join(f"{key} {tuple(value.shape)}" for key, value in arrays.items()) or "no tensor"
        raise InputError(
            f"it is unclear which of the model's outputs holds the logits: {shapes}; "
            f"name it, as in --model-option output={next(iter(found or named))}"
        )

    def doubt(self, output: Any) -> str | None:
        """A note, if the scores were taken by their place beside a wider output."""
        sizes = [
            part.numel() for part in _by_name(output).values() if isinstance(part, Tensor) and _is_flat(part)
        ]
        if self.key is None and "logits" not in _by_name(output) and sizes and sizes[0] < max(sizes):
            return assumed(
                "The model's first output was taken as its scores.", "give --model-option output=1"
            )
        return None

    def settled(self, run: Callable[[Tensor], Tensor], images: Tensor) -> "Outputs":
        """Find out what a single score is: no input, however extreme, takes a probability out of [0, 1]."""
        noise = Dice.of(0, ["one output"]).uniform(*images.shape[1:]).to(images.device)
        probes = torch.cat([noise, noise.round(), 1 - noise.round(), 0 * noise, 0 * noise + 1])
        with torch.no_grad(), seeded("one output"):
            for gain in PROBE_GAINS:
                with suppress(AssertionError, ValueError, RuntimeError):  # it may insist on [0, 1]
                    if any(_beyond_probability(run(gain * probe[None])) for probe in probes):
                        return replace(self, kind="logit")
        return replace(self, kind="probability")

    def two_classes(self, score: Tensor) -> Tensor:
        if self.kind == "logit":
            return torch.cat([-score, score], dim=1) / 2
        recording = score.is_cuda and torch.cuda.is_current_stream_capturing()
        if not (recording or is_in_torch_dispatch_mode()) and _beyond_probability(score):
            raise InputError(
                "the model's one output was read as a probability, but it leaves [0, 1]; "
                "if it is a logit, give --model-option score=logit"
            )
        return torch.cat([1 - score, score], dim=1)


def _by_name(output: Any) -> dict[str, Any]:
    """The parts of an output that has several. Nested lists of numbers are one array."""
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, tuple | list) and any(hasattr(part, "shape") for part in output):
        return {str(place): part for place, part in enumerate(output)}
    return {"logits": output.logits} if hasattr(output, "logits") else {}


def _is_flat(scores: Tensor) -> bool:
    return sum(side > 1 for side in scores.shape[1:]) < 2


def _beyond_probability(score: Tensor) -> bool:
    return bool(((score < 0) | (score > 1 + 1e-6)).any())
