"""The processes that train together. `torchrun` starts several; without it there is one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from feint.core.engine.devices import choose_device
from feint.core.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process touches the run's folder, so machines need no shared disk."""
        return self.rank == 0

    def run_on_main(self, work: Callable[[], T]) -> T:
        """The main process does `work`; every process gets its result or its `InputError`."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def gather(self, items: list[T]) -> list[T]:
        if self.size == 1:
            return items
        lists: list[Any] = [None] * self.size
        dist.all_gather_object(lists, items)
        return [item for each in lists for item in each]

    def mean(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value)
        return value / self.size

    def sharing_gradients(self, module: nn.Module) -> nn.Module:
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(
            module, broadcast_buffers=False, find_unused_parameters=True
        )

    def share_buffers(self, module: nn.Module) -> None:
        """DDP would do this before its next pass, which is too late for the attack that comes first."""
        if self.size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)


@contextmanager
def process_group(device_name: str | None) -> Iterator[DistributedContext]:
    device = choose_device(device_name)
    starts = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if device.type == "cuda" and "LOCAL_RANK" in os.environ and device_name in (None, "cuda"):
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if starts:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield (
                DistributedContext(device, dist.get_rank(), dist.get_world_size())
                if dist.is_initialized()
                else DistributedContext(device)
            )
        finally:
            if starts:
                dist.destroy_process_group()
