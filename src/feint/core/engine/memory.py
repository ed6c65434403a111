"""The unmodified model's latest outputs, so that no input needs a second pass."""

from collections.abc import Callable

import torch
import xxhash
from torch import Tensor

MOST_OUTPUTS = 1024


class KnownOutputs(dict[int, Tensor]):
    """By a hash of each example's input. It holds for as long as the weights do."""

    def add(self, inputs: Tensor, outputs: Tensor) -> None:
        self.update(zip(_keys(inputs), outputs.detach().clone(), strict=True))
        for key in list(self)[:-MOST_OUTPUTS]:
            del self[key]

    def completed(self, inputs: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        """All the outputs, with `run` giving those that are not known."""
        outputs = list(map(self.get, _keys(inputs)))
        unseen = [row for row, output in enumerate(outputs) if output is None]
        if len(unseen) == len(inputs):
            self.add(inputs, new := run(inputs))
            return new
        rest = iter(self.completed(inputs[unseen], run) if unseen else ())
        return torch.stack([next(rest) if output is None else output for output in outputs])


def _keys(inputs: Tensor) -> list[int]:
    return [xxhash.xxh3_128_intdigest(each) for each in inputs.detach().contiguous().numpy()]
