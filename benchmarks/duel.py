"""One job, timed in feint and in its peers, to a float32 verdict on every image."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import feint
from benchmarks.files import SHARED
from benchmarks.peers import Run
from benchmarks.robust_models import Case
from benchmarks.timing import timed
from feint.classification.task import TASK
from feint.core.specs import DataSpec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_device(case: Case) -> Case:
    return case[0].to(DEVICE), case[1].to(DEVICE), case[2].to(DEVICE)


def photos(name: str, count: int, first: int = 0, **options: Any) -> Case:
    """A named model with some of the labelled photos, which repeat if there are too few."""
    model = feint.load_model(name, **options).requires_grad_(False)
    data = TASK.open_data(DataSpec(path=SHARED / "data/imagenet"), model)
    images, labels = data.load([position % len(data.ids) for position in range(first, first + count)])
    return on_device((model, torch.stack(images), labels))


def standing(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with torch.no_grad():
        return (torch.cat([model(part) for part in images.split(256)]).argmax(dim=1) == labels).cpu()


def duel(
    job: str,
    case: Case,
    rivals: Mapping[str, Run],
    repeats: int = 1,
    batch: int = 0,
    peer_repeats: int = 0,
    **ours: Any,
) -> dict[str, object]:
    """A row for the table. Peers run `batch` images at a time; by default all at once."""
    model, images, labels = case
    right = standing(*case)

    def outcome(attacked: Tensor, stood: Tensor) -> str:
        if ours.get("norm") != "l2" and ours["attack"] != "min-norm":
            return f"{int((stood & right).sum())}"
        sizes = (attacked - images).flatten(1).norm(p=2 if ours["norm"] == "l2" else torch.inf, dim=1).cpu()
        median = sizes.masked_fill(stood, torch.inf)[right].median()
        return f"{int((stood & right).sum())}, median change {median:.3g}"

    def theirs(run: Run) -> tuple[Tensor, Tensor]:
        parts = zip(images.split(batch or len(images)), labels.split(batch or len(images)), strict=True)
        attacked = torch.cat([run(*part).detach() for part in parts])
        return attacked, standing(model, attacked, labels)

    def mine() -> Tensor:
        return feint.attack(model, images, labels, **ours)  # its verdicts are verified inside

    large = DEVICE == "cpu" and images[0].numel() > 10_000
    # This warms both sides: they share the model.
    feint.attack(model, images[:2] if large else images[:256], attack="fgsm")
    if any(name.startswith("foolbox") for name in rivals):
        importlib.import_module("foolbox")
    results = {
        name: timed(lambda run=run: theirs(run), peer_repeats or repeats) for name, run in rivals.items()
    }
    first, attacked = timed(mine)
    seconds = min(first, timed(mine, repeats - 1)[0]) if repeats > 1 else first
    peer = min(results, key=lambda name: results[name][0])
    return {
        "job": job,
        "images": len(images),
        "fastest peer": peer,
        "peer s": results[peer][0],
        "feint s": seconds,
        "ratio": results[peer][0] / seconds,
        **({"first run's ratio": results[peer][0] / first} if DEVICE == "cuda" else {}),
        "peer leaves": outcome(*results[peer][1]),
        "feint leaves": outcome(attacked, standing(model, attacked, labels)),
    }
