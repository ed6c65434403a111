"""Randomness that belongs to an example, so batching, workers and resuming cannot change it."""

import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from feint.core.batches import PerExample, Rows


def derive_seed(*labels: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(labels).encode()) >> 1


@dataclass
class Dice(PerExample):
    """One seed per example. The same dice give the same draw: use `child` for each new one."""

    seeds: Tensor
    """On the CPU, where generators are seeded."""
    device: torch.device | str = "cpu"
    """Where the draws are made."""

    @classmethod
    def of(cls, seed: int, examples: Iterable[object], device: torch.device | str = "cpu") -> Self:
        return cls(torch.tensor([derive_seed(seed, str(example)) for example in examples]), device)

    def take(self, rows: Rows) -> Self:
        return super().take(rows.cpu() if isinstance(rows, Tensor) else rows)

    def child(self, *labels: object) -> Self:
        return replace(self, seeds=torch.tensor([derive_seed(seed, *labels) for seed in self.seeds.tolist()]))

    def salted(self, salts: Tensor) -> Self:
        """Other dice for each repeat of an example in a batch."""
        return replace(self, seeds=self.seeds ^ salts.cpu())

    def uniform(self, *shape: int) -> Tensor:
        """(B, *shape), uniform in [0, 1)."""
        return self._draw(shape, "uniform_")

    def normal(self, *shape: int) -> Tensor:
        return self._draw(shape, "normal_")

    def signs(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).floor_().mul_(2).sub_(1)

    def _draw(self, shape: tuple[int, ...], fill: str) -> Tensor:
        draws = torch.empty(len(self.seeds), *shape, device=self.device)
        generator = torch.Generator(draws.device)
        for row, seed in zip(draws, self.seeds.tolist(), strict=True):
            getattr(row, fill)(generator=generator.manual_seed(seed))
        return draws


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def generator_states() -> list[object]:
    """Changes whenever anything draws from a global generator."""
    tensors = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus())]
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(t.numpy().tobytes() for t in tensors)]


@contextmanager
def seeded(*labels: object) -> Iterator[None]:
    """Seed the global generators, which random models draw from, and put them back afterwards."""
    seed = derive_seed(*labels)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = _gpus()
    with torch.random.fork_rng(gpus, device_type="cuda"):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
