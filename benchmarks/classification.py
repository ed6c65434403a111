"""PGD and CW beside torchattacks and foolbox. Usage: python -m benchmarks.classification [SECTION...]"""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.duel import DEVICE, duel, on_device, photos
from benchmarks.peers import peers
from benchmarks.robust_models import published
from benchmarks.timing import run_sections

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


def without_bfloat16() -> Rows:
    """Run this one with ONEDNN_MAX_CPU_ISA=AVX2 and ATEN_CPU_CAPABILITY=avx2 in the environment."""
    for name in (RESNET, DEIT):
        yield _pgd(f"PGD-10, {name}, every step", photos(name, 6), 4 / 255, 10, False)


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
    run_sections(deit, deit_long, deit_tight, cw, resnet, robust, without_bfloat16, memory)


if __name__ == "__main__":
    main()
