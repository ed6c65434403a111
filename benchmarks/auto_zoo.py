"""`auto` beside AutoAttack on the zoo. Usage: python -m benchmarks.auto_zoo [SECTION...]

Times are processor seconds, so run it on one thread. AutoAttack's result is kept beside each network.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import feint
from benchmarks import zoo
from benchmarks.timing import run_sections

Rows = Iterator[dict[str, object]]
SEEDS = 3


def _measured(case: zoo.Case, attack: Callable[[], torch.Tensor]) -> tuple[int, float]:
    """The images left standing, and the seconds taken."""
    began = time.process_time()
    attacked = attack()
    seconds = time.process_time() - began
    right = [case.model(images).argmax(dim=1) == case.labels for images in (case.images, attacked)]
    return int((right[0] & right[1]).sum()), seconds


def peer(name: str, case: zoo.Case) -> tuple[int, float, int]:
    """What AutoAttack leaves, its seconds, and its forward passes."""
    path = zoo.FOLDER / f"{name}-{len(case.images)}-autoattack.json"
    if not path.exists():
        from benchmarks.peers import autoattack

        passes: list[int] = []
        with case.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0]))):
            run = autoattack(case.model, case.eps, case.norm)
            found = _measured(case, lambda: run(case.images, case.labels))
        path.write_text(json.dumps([*found, sum(passes)]))
    return tuple(json.loads(path.read_text()))


def beside_autoattack(name: str, case: zoo.Case) -> dict[str, object]:
    left, seconds, passes = peer(name, case)
    options = {"eps": case.eps, "norm": case.norm}
    feint.evaluate(case.model, (case.images[:8], case.labels[:8]), "pgd", **options)  # loads the libraries
    runs = []
    for seed in range(SEEDS):
        began = time.process_time()
        (result,) = feint.evaluate(case.model, (case.images, case.labels), seed=seed, **options).results
        standing = result.metrics["robust_accuracy"].value * result.n if result.headline else float("nan")
        runs.append((round(standing, 0), time.process_time() - began, result.cost.forward, result.unknown))
    counts, times, forward, unknown = zip(*runs, strict=True)
    return {
        "network": name,
        "images": len(case.images),
        "peer leaves": left,
        "auto leaves": " ".join(f"{count:g}" for count in counts),
        "unknown": max(unknown),
        "peer s": seconds,
        "time ratio": seconds / statistics.median(times),
        "fewer passes": passes / statistics.median(forward),
    }


def held_out() -> Rows:
    return (beside_autoattack(member.name, zoo.trained(member)) for member in zoo.HELD_OUT)


def published() -> Rows:
    for name, count in (("cifar", 200), ("mnist", 200), ("tiny", 500), ("kwta", 200), ("trades", 100)):
        yield beside_autoattack(name, zoo.given(name, count))


def hard_cases() -> Rows:
    """Results that other attacks, or a solver, have set."""

    def standing(case: zoo.Case, rows: list[int], asked: list[int], effort: int = 1) -> list[int]:
        images, labels = case.images[rows], case.labels[rows]
        attacked = feint.attack(case.model, images, labels, eps=case.eps, effort=effort)
        right = dict(zip(rows, (case.model(attacked).argmax(dim=1) == labels).tolist(), strict=True))
        return [row for row in asked if right[row]]

    tiny = zoo.given("tiny", 10_000)
    yield {
        "case": "tiny, images that Square breaks",
        "of": 4,
        "left": len(standing(tiny, [*range(1000)], zoo.SQUARE_BREAKS)),
    }
    yield {
        "case": "tiny, images that a solver breaks, effort=16",
        "of": 20,
        "left": len(standing(tiny, zoo.SOLVER_BREAKS, zoo.SOLVER_BREAKS, 16)),
    }


def trades() -> Rows:
    case = zoo.given("trades", 10_000)
    run = feint.evaluate(case.model, (case.images, case.labels), eps=case.eps)
    yield {"images": 10_000, "robust %": f"{run.metrics['robust_accuracy'].value:.2%}", **dict(run.cost)}


if __name__ == "__main__":
    run_sections(held_out, published, hard_cases, trades)
