"""L1 and L0 beside pyautoattack and adv-lib. Usage: python -m benchmarks.sparse [l1] [l0] [min_norm]"""

import sys
from collections.abc import Iterator
from functools import partial
from unittest.mock import Mock

import torch
from torch import Tensor

import feint
from benchmarks import zoo
from benchmarks.duel import standing
from benchmarks.peers import autoattack
from benchmarks.timing import run_sections, timed
from feint.core.threats import THREATS

Rows = Iterator[dict[str, object]]
IMAGES = 100
BUDGETS = {"cifar": (4, 2), "mnist": (10, 8), "tiny": (8, 6)}
"""In L1 and L0, for each published network."""


def adv_lib(case: zoo.Case, norm: str) -> Tensor:
    sys.modules.setdefault("visdom", Mock())  # it imports a plotting server's client, and does not use it
    from adv_lib import attacks

    return (attacks.sigma_zero if norm == "l0" else attacks.pdpgd)(
        case.model, case.images, case.labels, **({"norm": 1} if norm == "l1" else {})
    )


def cases() -> Iterator[tuple[str, zoo.Case]]:
    for name in BUDGETS:
        case = zoo.given(name)
        yield name, zoo.Case(case.model, case.images[:IMAGES], case.labels[:IMAGES], case.eps)


def distances(case: zoo.Case, attacked: Tensor, norm: str) -> Tensor:
    """Zero where the model is wrong anyway, and infinite where the attack failed."""
    sizes = THREATS[norm](1).size(attacked - case.images)
    before, after = (standing(case.model, images, case.labels) for images in (case.images, attacked))
    return sizes.masked_fill(after, torch.inf).masked_fill(~before, 0)


def _row(name: str, case: zoo.Case, norm: str, eps: float, peer: tuple[float, Tensor]) -> dict[str, object]:
    attack = partial(feint.attack, case.model, case.images, case.labels, norm=norm, eps=eps)
    ours, brief = timed(attack, 2), timed(partial(attack, effort=0.1), 2)
    left = (int((distances(case, each[1], norm) > eps * 1.0001).sum()) for each in (peer, ours, brief))
    return {
        "network": name,
        "budget": f"{norm} {eps}",
        **dict(zip(("peer leaves", "auto leaves", "at effort 0.1"), left, strict=True)),
        "peer s": peer[0],
        "ratio": peer[0] / ours[0],
        "ratio at effort 0.1": peer[0] / brief[0],
    }


def l1() -> Rows:
    for name, case in cases():
        eps = BUDGETS[name][0]
        yield _row(
            name,
            case,
            "l1",
            eps,
            timed(lambda case=case, eps=eps: autoattack(case.model, eps, "l1")(case.images, case.labels)),
        )


def l0() -> Rows:
    for name, case in cases():
        yield _row(name, case, "l0", BUDGETS[name][1], timed(lambda case=case: adv_lib(case, "l0")))


def min_norm() -> Rows:
    for norm in ("l1", "l0"):
        for name, case in cases():
            peer = timed(lambda case=case, norm=norm: adv_lib(case, norm))
            ours = timed(
                lambda case=case, norm=norm: feint.attack(
                    case.model, case.images, case.labels, "min-norm", norm=norm, eps=3072
                ),
                2,
            )
            theirs, own = (distances(case, each[1], norm) for each in (peer, ours))
            yield {
                "network": name,
                "norm": norm,
                "peer's mean": float(theirs[theirs > 0].mean()),
                "ours": float(own[own > 0].mean()),
                "peer s": peer[0],
                "ratio": peer[0] / ours[0],
            }


if __name__ == "__main__":
    run_sections(l1, l0, min_norm)
