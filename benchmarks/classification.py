"""PGD and CW beside torchattacks and foolbox. Usage: python -m benchmarks.classification [SECTION...]"""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import feint
from benchmarks.duel import DEVICE, duel, on_device, photos
from benchmarks.peers import peers
from benchmarks.robust_models import published
from benchmarks.timing import run_sections, timed
from feint.classification.task import TASK
from feint.defences.resizing import RandomResizeAndPad

DEIT, RESNET = "timm:deit_small_patch16_224.fb_in1k", "timm:resnet18.a1_in1k"
COUNT, BATCH = (24, 8) if DEVICE == "cpu" else (512, 256)
Rows = Iterator[dict[str, object]]


def _pgd(
    job: str, case: tuple, eps: float, steps: int, early: bool = True, **timing: int
) -> dict[str, object]:
    # The peers take the same time per step, so on the long jobs one stands for both.
    names = ["torchattacks", *(["foolbox"] if early and steps * case[1].numel() < 5e7 else [])]
    rivals = {name: peers("pgd", case[0], eps, steps)[name] for name in names}
    return duel(job, case, rivals, **timing, attack="pgd", eps=eps, steps=steps, stop_early=early)


def deit() -> Rows:
    case = photos(DEIT, COUNT)
    yield _pgd("PGD-10, DeiT-S, 4/255", case, 4 / 255, 10, batch=BATCH)
    yield _pgd("PGD-10, DeiT-S, 4/255, every step", case, 4 / 255, 10, False, batch=BATCH)


def deit_long() -> Rows:
    yield _pgd("PGD-40, DeiT-S, 4/255", photos(DEIT, COUNT), 4 / 255, 40, batch=BATCH)


def deit_tight() -> Rows:
    yield _pgd("PGD-10, DeiT-S, 1/255", photos(DEIT, COUNT), 1 / 255, 10, batch=BATCH)


def cw() -> Rows:
    case = photos(DEIT, COUNT * 2 // 3)
    yield duel("CW-L2, DeiT-S", case, peers("cw", case[0], 0), batch=BATCH, attack="cw", norm="l2", eps=10)


def resnet() -> Rows:
    case = photos(RESNET, COUNT)
    yield _pgd("PGD-10, ResNet-18, 4/255", case, 4 / 255, 10, batch=BATCH)
    yield _pgd("PGD-10, ResNet-18, 4/255, every step", case, 4 / 255, 10, False, batch=BATCH)


def robust() -> Rows:
    for name, eps in (("cifar", 2 / 255), ("mnist", 0.3)):
        case = on_device(published(name))
        for steps, early in ((10, True), (40, True), (40, False)):
            yield _pgd(
                f"PGD-{steps}, robust {name}{'' if early else ', every step'}",
                case,
                eps,
                steps,
                early,
                repeats=3,
            )


def random_defence() -> Rows:
    """Whole evaluations under `auto`, clean passes included."""
    model, images, labels = photos(RESNET, COUNT)
    defended = TASK.defend(model, RandomResizeAndPad())
    feint.evaluate(model, (images[:2], labels[:2]))
    (plain, _), (random, run) = (
        timed(partial(feint.evaluate, m, (images, labels))) for m in (model, defended)
    )
    left = run.metrics["robust_accuracy"].value
    yield {
        "job": "auto, ResNet-18",
        "plain s": plain,
        "random-resize s": random,
        "times": random / plain,
        "left": left,
    }


def memory() -> Rows:
    """Peak resident memory of a fresh process that attacks 16 photos in one batch."""
    setup = f"from benchmarks.duel import *; import torchattacks; m, x, y = photos({DEIT!r}, 16)"
    calls = {
        "torchattacks": "torchattacks.PGD(m, steps=2)(x, y)",
        "feint": "feint.attack(m, x, y, 'pgd', steps=2, stop_early=False, batch_size=16)",
    }
    for name, call in calls.items():
        code = f"{setup}; {call}; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        yield {
            "toolkit": name,
            "peak MB": int(subprocess.check_output([sys.executable, "-c", code]).split()[-1]) // 1024,
        }


def main() -> None:
    run_sections(deit, deit_long, deit_tight, cw, resnet, robust, random_defence, memory)


if __name__ == "__main__":
    main()
