"""Evaluation on a GPU beside its peers. Usage: python -m benchmarks.gpu [SECTION...]

A job's first run also pays for cuDNN's plans of the batch sizes that it is the first to meet.
"""

from collections.abc import Iterator
from functools import cache

import torch

import feint
from benchmarks.duel import duel, on_device, photos
from benchmarks.peers import autoattack, peers
from benchmarks.robust_models import Case, published
from benchmarks.timing import run_sections

Rows = Iterator[dict[str, object]]
MODELS = {"DeiT-S": "timm:deit_small_patch16_224.fb_in1k", "ResNet-50": "timm:resnet50.a1_in1k"}
COUNT, BATCH, EPS = 2048, 256, 4 / 255


@cache
def _photos(name: str) -> Case:
    return photos(MODELS[name], 128)


def _case(name: str, count: int) -> Case:
    model, images, labels = _photos(name)
    rows = torch.arange(count) % len(images)
    return model, images[rows], labels[rows]


def pgd() -> Rows:
    for name in MODELS:
        for early, count in ((True, COUNT), (False, COUNT // 2), (True, 32), (False, 32)):
            case = _case(name, count)
            rivals = {"torchattacks": peers("pgd", case[0], EPS)["torchattacks"]}
            job = f"PGD-10, {name}, {'to the verdict' if early else 'every step'}"
            yield duel(job, case, rivals, 2, BATCH, attack="pgd", eps=EPS, stop_early=early)


def _auto(job: str, case: Case, eps: float) -> dict[str, object]:
    rivals = {"AutoAttack": autoattack(case[0], eps)}
    return duel(f"auto, {job}", case, rivals, 2, BATCH, peer_repeats=1, attack="auto", eps=eps)


def auto() -> Rows:
    for name in MODELS:
        yield _auto(f"{name}, 4/255", _case(name, COUNT // 4), EPS)


def auto_with_survivors() -> Rows:
    """At the budget that, by `min-norm`, half of the photos survive."""
    for name in MODELS:
        model, images, labels = case = _case(name, 32)
        changes = feint.attack(model, images, labels, "min-norm", eps=1) - images
        eps = float(changes.flatten(1).abs().amax(dim=1).sort().values[15:17].mean())
        yield _auto(f"{name}, {eps * 255:.2f}/255", case, eps)
    yield _auto("CNN-A, CIFAR-10", on_device(published("cifar")), 2 / 255)


if __name__ == "__main__":
    run_sections(pgd, auto, auto_with_survivors)
