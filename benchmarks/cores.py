"""Whole evaluations on all cores against one. Usage: python -m benchmarks.cores"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

import feint
from benchmarks.dense import COCO
from benchmarks.files import SHARED
from benchmarks.robust_models import published
from benchmarks.timing import run_sections, timed
from benchmarks.tracking import WEIGHTS as TRACKERS


def _jobs() -> Iterator[tuple[str, Callable[..., object]]]:
    digits = np.load(SHARED / "data/robust/mnist_test.npz")
    digits = tuple(torch.from_numpy(digits[name][:2000]) for name in digits.files)
    yield "auto, CNN-A, 2,000 digits", partial(feint.evaluate, published("mnist")[0], digits, eps=0.2)
    resnet, photos = feint.load_model("timm:resnet18.a1_in1k"), SHARED / "data/imagenet"
    yield "auto, ResNet-18, 128 photos", partial(feint.evaluate, resnet, photos)
    detector = str(SHARED / "data/weights/detection/fastestdet.onnx")
    options = {"normalize": False, "task": "detection", "eps": "0.5/255"}
    yield "pgd, FastestDet, 20 photos", partial(feint.evaluate, detector, COCO, "pgd", **options)
    tracker = {"weights": TRACKERS["nanotrack"]}
    yield "auto, NanoTrack, 4 targets", partial(feint.evaluate, "nanotrack", SHARED / "data/otb", **tracker)


def cores() -> Iterator[dict[str, object]]:
    """`threads` is what operator threads alone would give. Each run also writes its report."""
    count = torch.get_num_threads()

    def seconds(job: Callable[..., object], threads: int, **options: object) -> float:
        torch.set_num_threads(threads)
        with tempfile.TemporaryDirectory() as out:
            return timed(lambda: job(out=out, **options))[0]

    for name, job in _jobs():
        seconds(job, count, limit=1)
        one, every = seconds(job, 1), seconds(job, count)
        with patch("feint.runs.dispatch.process_count", return_value=1):
            threads = seconds(job, count)
        yield {
            "job": name,
            "cores": count,
            "one core s": one,
            "threads": one / threads,
            "speed-up": one / every,
        }


if __name__ == "__main__":
    run_sections(cores)
