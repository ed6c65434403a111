"""Every classifier attack, reader and command on models that nothing was tuned on, worst ratio first."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import timm
import torch
import torchvision

import feint
from benchmarks.duel import duel, photos
from benchmarks.files import SHARED
from benchmarks.peers import peers
from benchmarks.timing import run_sections, timed
from feint.classification.task import TASK
from feint.core.specs import DataSpec

Rows = Iterator[dict[str, object]]
UNTRAINED = {"options": {"pretrained": False}}
PLAIN_SCRIPT = """
import sys, timm, torch, torchattacks, torchvision
network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
*transform, normalize = timm.data.create_transform(**timm.data.resolve_model_data_config(network)).transforms
model = torch.nn.Sequential(normalize, network).eval()
data = torchvision.datasets.ImageFolder(sys.argv[1], torchvision.transforms.Compose(transform))
wordnet = timm.data.ImageNetInfo().label_names()
for images, labels in torch.utils.data.DataLoader(torch.utils.data.Subset(data, range(int(sys.argv[2]))), 8):
    labels = torch.tensor([wordnet.index(data.classes[label]) for label in labels])
    attacked = torchattacks.PGD(model, 4 / 255, 1 / 255)(images, labels)
    print((model(images).argmax(1) == labels).sum(), (model(attacked).argmax(1) == labels).sum())
"""


def attacks() -> Rows:
    case, eps = photos("timm:resnet50.a1_in1k", 4, first=64), 2 / 255
    for name, steps in {"fgsm": 0, "ifgsm": 10, "mim": 10, "pgd": 10, "apgd": 20, "square": 100}.items():
        own = {"queries" if name == "square" else "steps": steps} if steps else {}
        yield duel(f"{name}, ResNet-50", case, peers(name, case[0], eps, steps), attack=name, eps=eps, **own)
    case = case[0], case[1][:2], case[2][:2]
    yield duel("fab, ResNet-50", case, peers("fab", case[0], eps, 5), attack="fab", eps=eps, steps=5)


def architectures() -> Rows:
    """Untrained weights cost the same per step, so those rows run every step."""
    models = {
        "timm:convnext_nano": UNTRAINED,
        "timm:swin_tiny_patch4_window7_224": UNTRAINED,
        "fan_tiny_8_p4_hybrid": UNTRAINED,
        "hf:google/vit-base-patch16-224": {},
    }
    for name, options in models.items():
        case = photos(name, 6 if options else 4, first=96, **options)
        rivals = {"torchattacks": peers("pgd", case[0], 4 / 255)["torchattacks"]}
        job = f"pgd, {name}{', every step' if options else ''}"
        yield duel(job, case, rivals, attack="pgd", eps=4 / 255, stop_early=not options)


def _row(job: str, baseline: str, theirs: object, ours: object, repeats: int = 1) -> dict[str, object]:
    before, after = timed(theirs, repeats)[0], timed(ours, repeats)[0]
    return {"job": job, "fastest peer": baseline, "peer s": before, "feint s": after, "ratio": before / after}


def _python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def commands() -> Rows:
    """Whole processes: start-up, decoding, the precision trial and the report are all inside."""
    folder = SHARED / "data/imagenet"
    for count in (2, 64):
        with tempfile.TemporaryDirectory() as out:
            words = (
                "-m",
                "feint",
                "eval",
                "timm:resnet18.a1_in1k",
                folder,
                "--attack",
                "pgd",
                "--limit",
                count,
                "--out",
                out,
            )
            yield _row(
                f"feint eval, pgd, ResNet-18, {count} photos",
                "a torchattacks script",
                lambda count=count: _python("-c", PLAIN_SCRIPT, folder, count),
                lambda words=words: _python(*words),
            )
            report = timed(lambda out=out: _python("-m", "feint", "report", out), 3)[0]
    yield {"job": "feint report", "feint s": report}
    yield {"job": "feint --help", "feint s": timed(lambda: _python("-m", "feint", "--help"), 3)[0]}


def readers() -> Rows:
    model, folder = feint.load_model("timm:resnet18.a1_in1k"), SHARED / "data/imagenet"
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model.network), normalize=False
    )
    theirs, ours = (
        torchvision.datasets.ImageFolder(folder, transform),
        TASK.open_data(DataSpec(path=folder), model),
    )
    yield _row(
        "read 128 photos",
        "torchvision ImageFolder",
        lambda: torch.stack([image / 255 for image, _ in theirs]),
        lambda: torch.stack(ours.load(range(128))[0]),
        3,
    )

    batch = SHARED / "data/cifar10/data_batch_1.bin"
    small = feint.load_model(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10)))
    ours = TASK.open_data(DataSpec(path=batch), small)

    def one_by_one() -> None:
        pixels = (
            np.fromfile(batch, np.uint8).reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        )
        torch.stack([torchvision.transforms.functional.to_tensor(image) for image in pixels])

    yield _row(
        "read 3,000 CIFAR-10 images",
        "torchvision to_tensor",
        one_by_one,
        lambda: torch.stack(ours.load(range(3000))[0]),
        3,
    )


def main() -> None:
    run_sections(attacks, architectures, commands, readers)


if __name__ == "__main__":
    main()
