"""`auto`, `autoattack` and `min-norm` beside their peers. Usage: python -m benchmarks.auto [SECTION...]"""

import statistics
from collections.abc import Iterator

import torch

import feint
from benchmarks.duel import duel, on_device, photos, standing
from benchmarks.peers import autoattack, peers
from benchmarks.robust_models import Case, published, trained
from benchmarks.timing import run_sections, timed
from tests.classification.test_masking import MASKS, Masked, jpeg, written_for_it

Rows = Iterator[dict[str, object]]


def _beside_autoattack(name: str, case: Case, eps: float, norm: str = "linf") -> dict[str, object]:
    model, images, labels = case = on_device(case)
    right = standing(*case)

    def survivors(attacked: torch.Tensor) -> int:
        return int((standing(model, attacked, labels) & right).sum())

    def ours(attack: str, seed: int = 0) -> tuple[float, int]:
        seconds, attacked = timed(
            lambda: feint.attack(model, images, labels, attack, eps=eps, norm=norm, seed=seed)
        )
        return seconds, survivors(attacked)

    ours("fgsm" if norm == "linf" else "pgd")
    seconds, attacked = timed(lambda: autoattack(model, eps, norm)(images, labels))
    times, counts = zip(*(ours("auto", seed) for seed in range(5)), strict=True)
    own_seconds, own_count = ours("autoattack")
    return {
        "model": name,
        "budget": f"{norm} {eps:.3g}",
        "images": len(images),
        "peer leaves": survivors(attacked),
        "auto leaves": " ".join(map(str, sorted(counts))),
        "autoattack leaves": own_count,
        "peer s": seconds,
        "auto ratio": seconds / statistics.median(times),
        "autoattack ratio": seconds / own_seconds,
    }


def cifar() -> Rows:
    yield _beside_autoattack("CNN-A, CIFAR-10", published("cifar"), 2 / 255)


def mnist() -> Rows:
    yield _beside_autoattack("CNN-A, MNIST", published("mnist"), 0.3)


def mnist500() -> Rows:
    yield _beside_autoattack("CNN-A, MNIST test500", published("mnist_test500"), 0.3)


def own() -> Rows:
    yield _beside_autoattack("leaky max-pool CNN, MNIST", trained("pooled_digits", 0.2), 0.2)
    yield _beside_autoattack("SiLU CNN, CIFAR-10", trained("smooth_photos", 4 / 255), 4 / 255)
    yield _beside_autoattack("MLP, MNIST", trained("dense_digits", 0.1), 1.2, "l2")


def deit() -> Rows:
    """The budget is the one, by `min-norm`, that three of eight photos survive."""
    model, images, labels = case = photos("timm:deit_tiny_patch16_224.fb_in1k", 8)
    distances = (feint.attack(model, images, labels, "min-norm", eps=1) - images).flatten(1).abs().amax(dim=1)
    yield _beside_autoattack("DeiT-tiny", case, float(distances.sort().values[4:6].mean()))


def masks() -> Rows:
    for name, eps in (("cifar", 2 / 255), ("mnist", 0.3)):
        model, images, labels = published(name)

        def accuracy(
            run: object, eps: float = eps, data: tuple = (images, labels), model: object = model
        ) -> float:
            return feint.evaluate(Masked(model, run), data, eps=eps).metrics["robust_accuracy"].value

        row: dict[str, object] = {"model": name, "plain": accuracy(lambda network, x: network(x))}
        row |= {mask: accuracy(run) for mask, run in MASKS.items()}
        if name == "cifar":
            noisy = lambda network, x: network(x + 0.03 * torch.randn_like(x))  # noqa: E731
            bpda = Masked(model, lambda network, x: network(jpeg(x) + x - x.detach()))
            row |= {
                "jpeg": accuracy(lambda network, x: network(jpeg(x))),
                "BPDA": written_for_it(bpda, images, labels, 1, eps),
            }
            row |= {
                "random": accuracy(noisy),
                "EOT": written_for_it(Masked(model, noisy), images, labels, 20, eps),
            }
        yield row


def min_norm() -> Rows:
    cases = {
        "CNN-A, CIFAR-10": published("cifar"),
        "CNN-A, MNIST": published("mnist"),
        "SiLU CNN": trained("smooth_photos", 4 / 255),
    }
    for name, case in (cases | {"ResNet-18": photos("timm:resnet18.a1_in1k", 4)}).items():
        for norm, eps in (("linf", 1), ("l2", 1000)):
            for peer, run in peers(f"min-norm-{norm}", case[0], 0).items():
                yield duel(
                    f"{name}, {norm}", on_device(case), {peer: run}, attack="min-norm", norm=norm, eps=eps
                )


def main() -> None:
    run_sections(cifar, mnist, mnist500, own, deit, masks, min_norm)


if __name__ == "__main__":
    main()
