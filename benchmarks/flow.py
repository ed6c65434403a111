"""RAFT-small on full-size KITTI pairs, beside a plain float32 loop over torchvision's model.

python -m benchmarks.flow [consistent] [pgd] [auto] [memory] [--scenes 000003,...]
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import feint
from benchmarks.files import SHARED
from benchmarks.timing import show, timed
from feint.core.specs import DataSpec
from feint.flow.data.pairs import Pair, open_pairs
from feint.flow.data.regions import region

KITTI = SHARED / "data/kitti2015"
WEIGHTS = SHARED / "data/weights/flow/raft-small.pth"
MEAN_L1, LINF = 4e-3, 2 / 255
CONSISTENT, LOW, AUTO = "consistent:alpha=10", "auto:target=vehicle,effort=low", "auto:target=vehicle"

Row = dict[str, object]
Estimator = Callable[[Tensor, Tensor], Tensor]


def plain_raft() -> Estimator:
    network = feint.load_model("raft_small", weights=WEIGHTS).network.requires_grad_(False)

    def estimate(first: Tensor, second: Tensor) -> Tensor:
        height, width = first.shape[2:]
        down, across = -height % 8, -width % 8
        margins = [across // 2, across - across // 2, down // 2, down - down // 2]
        flow = network(*(F.pad(2 * frame - 1, margins, mode="replicate") for frame in (first, second)))[-1]
        return flow[..., down // 2 : down // 2 + height, across // 2 : across // 2 + width]

    return estimate


def plain_consistent(raft: Estimator, pair: Pair, clean: Tensor) -> tuple[float, ...]:
    (first, second), target = pair.frames.unbind(1), region("vehicle").select(pair)
    change = (2 * torch.rand_like(first) - 1) * 1e-4
    while change.abs().mean() < MEAN_L1:
        shift = (raft(first + change.requires_grad_(), second) - clean).abs().sum(dim=1)
        (gradient,) = torch.autograd.grad(shift[target].mean() - 10 * shift[~target].mean(), change)
        change = (first + change.detach() + MEAN_L1 / 2 * gradient.sign()).clamp(0, 1) - first
    shift = (raft(first + change * MEAN_L1 / change.abs().mean(), second) - clean).norm(dim=1)
    return shift[target].mean().item(), shift[~target].mean().item()


def plain_pgd(raft: Estimator, pair: Pair, clean: Tensor) -> tuple[float, ...]:
    frames = (pair.frames + (2 * torch.rand_like(pair.frames) - 1) * LINF).clamp(0, 1)
    for _ in range(10):
        shift = (raft(*frames.requires_grad_().unbind(1)) - clean).norm(dim=1).mean()
        ahead = frames.detach() + LINF / 4 * torch.autograd.grad(shift, frames)[0].sign()
        frames = ahead.clamp(pair.frames - LINF, pair.frames + LINF).clamp(0, 1)
    return ((raft(*frames.unbind(1)) - clean).norm(dim=1).mean().item(),)


def row(name: str, seconds: float, shifts: list[float]) -> Row:
    return {"attack": name, "seconds a pair": seconds} | dict(
        zip(("target px", "off target px"), shifts, strict=False)
    )


def ours(attacks: list[str], folder: Path, **budget: Any) -> Iterator[Row]:
    run = feint.evaluate("raft_small", folder, attacks, weights=WEIGHTS, detect=False, **budget)
    for attack, result in zip(attacks, run.results, strict=True):
        shifts = [estimate.value for name, estimate in result.metrics.items() if name.endswith("shift")]
        yield row(f"feint {attack} ({result.precision})", result.cost.seconds / result.n, shifts)


def plain(attack: Callable[[Estimator, Pair, Tensor], tuple[float, ...]], folder: Path) -> Row:
    """Timed like a result's cost: the attack and its verification, without the clean pass."""
    raft, data = plain_raft(), open_pairs(DataSpec(path=folder))
    torch.manual_seed(0)
    runs = []
    for position in range(len(data.ids)):
        pair = data.read(position)
        clean = raft(*pair.frames.unbind(1))
        runs.append(timed(lambda: attack(raft, pair, clean)))  # noqa: B023
    seconds, shifts = zip(*runs, strict=True)
    return row(attack.__name__.replace("_", " "), fmean(seconds), list(map(fmean, zip(*shifts, strict=True))))


def against_first(rows: list[Row]) -> None:
    show([each | {"speed-up": rows[0]["seconds a pair"] / each["seconds a pair"]} for each in rows])  # type: ignore[operator]


def memory() -> Iterator[Row]:
    """The peak of a whole process that takes a step on both frames. Weights do not matter to it."""
    for model in ("raft_small", "raft_large"):
        for precision in ("auto", "fp32"):
            arguments = model, str(KITTI), "pgd:steps=1,towards=zero"
            options = {"limit": 1, "detect": False, "precision": precision, "options": {"checkpoint": "none"}}
            code = f"import feint; feint.evaluate(*{arguments}, **{options})"
            _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", code]).pid, 0)
            yield {
                "model": model,
                "precision": precision,
                "peak GB": None if status else usage.ru_maxrss * 1024 / 1e9,
            }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", default=["consistent", "pgd", "auto", "memory"])
    parser.add_argument("--scenes", default="000000,000003,000038")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        folder, semantic = Path(name), {"norm": "mean-l1", "eps": MEAN_L1}
        for path in (KITTI / "training").glob("*/*.png"):
            if path.name[:6] in options.scenes.split(","):
                (folder / path.parent.name).mkdir(exist_ok=True)
                shutil.copyfile(path, folder / path.parent.name / path.name)
        if "consistent" in options.jobs:
            against_first([plain(plain_consistent, folder), *ours([CONSISTENT, LOW], folder, **semantic)])
        if "pgd" in options.jobs:
            against_first([plain(plain_pgd, folder), *ours(["pgd", "auto:effort=low"], folder, eps=LINF)])
        if "auto" in options.jobs:
            against_first(list(ours([CONSISTENT, LOW, AUTO], folder, **semantic)))
    if "memory" in options.jobs:
        show(list(memory()))


if __name__ == "__main__":
    main()
