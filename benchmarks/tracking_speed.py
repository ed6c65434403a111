"""RTAA and the IoU attack against plain loops, and time and memory on a long 720p video.

python -m benchmarks.tracking_speed [small] [transt] [video]

The plain loops need onnx2torch and OpenCV.
"""

import multiprocessing
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import torch

import feint
from benchmarks.timing import show, timed
from benchmarks.tracking import OTB, WEIGHTS
from feint.core.engine import Engine
from feint.core.engine.allocator import keeping_memory
from feint.core.specs import DataSpec
from feint.core.task import Shard
from feint.core.threats import Linf
from feint.tracking import CropTracker
from feint.tracking.data.sequences import Clips, open_clips
from feint.tracking.demo import photo
from feint.tracking.evaluation import SequenceEvaluation
from feint.tracking.models.transt import TransT
from feint.tracking.task import TASK

EPS = 10 / 255


def trials(tracker: CropTracker, frames: int, positions: list[int]) -> list[SequenceEvaluation]:
    """The first frames of some OTB sequences, with the engine tuned."""
    clips = map(open_clips(DataSpec(path=OTB)).clip, positions)
    data = Clips(
        [replace(clip, source=clip.source[:frames], regions=clip.regions[:frames]) for clip in clips], {}
    )
    engine, device = Engine(tracker.eval().requires_grad_(False)), torch.device("cpu")
    made = [
        TASK.evaluation(Shard(tracker, engine, device, data, [i], 0, False, False))
        for i in range(len(positions))
    ]
    ours(made[0], "rtaa:steps=1")
    return made


@keeping_memory()
def ours(trial: SequenceEvaluation, attack: str, eps: float = EPS) -> float:
    """Returns the queries used."""
    (record,) = trial.attack(TASK.attacks.create(attack), Linf(eps), keep_inputs=False).records
    return record.get("queries", 0) * (record["frames"] - 1)


def race(
    model: str, attack: str, pairs: list[tuple[Callable[[], object], Callable[[], float]]]
) -> dict[str, object]:
    """Each sequence by the plain loop and then by feint. Time is per query where there are queries."""
    seconds, work = np.zeros(2), np.zeros(2)
    for pair in pairs:
        for side, run in enumerate(pair):
            took, queries = timed(run)
            seconds[side] += took
            work[side] += queries if attack.startswith("iou") else 1 / len(pairs)
    plain, fast = seconds / work
    unit = "per query" if attack.startswith("iou") else "in all"
    return {
        "model": model,
        "attack": attack,
        "seconds": unit,
        "plain": plain,
        "feint": fast,
        "ratio": plain / fast,
    }


def small() -> None:
    import cv2

    from benchmarks import tracking_plain as plain

    cv2.setNumThreads(torch.get_num_threads())
    warnings.filterwarnings("ignore", module="onnx2torch")
    rows = []
    for model, weights in WEIGHTS.items():
        tracker = feint.load_model(model, weights=weights)
        made, slow = trials(tracker, 8, [0, 1, 2]), plain.converted(tracker)
        plain.rtaa(slow, made[1].clip, EPS)
        contests = {
            "rtaa": lambda t, net: plain.rtaa(net, t.clip, EPS),
            "iou": lambda t, net: plain.iou_pooled(net, t.clip, EPS, 40, t.clean[0].entries),
            "iou:pooled=false": lambda t, net: plain.iou_walk(net, t.clip, 40),
        }
        for attack, loop in contests.items():
            eps = 1 if "pooled" in attack else EPS
            rows.append(
                race(model, attack, [(partial(loop, t, slow), partial(ours, t, attack, eps)) for t in made])
            )
    show(rows)


def transt() -> None:
    """On random weights, which cost as much as trained ones."""
    from benchmarks import tracking_plain as plain

    torch.manual_seed(0)
    (trial,) = trials(tracker := TransT(), 2, [0])
    row = race(
        "transt", "rtaa", [(partial(plain.rtaa, tracker, trial.clip, EPS), partial(ours, trial, "rtaa"))]
    )
    show([row | {"precision": trial.shard.engine.plan}])


def write_video(path: Path, frames: int) -> None:
    scene, target = np.array(photo("coffee.png", (1280, 720))), np.array(photo("chelsea.png", (150, 130)))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"preset": "ultrafast"})
        stream.width, stream.height = 1280, 720
        for index in range(frames):
            left, top, frame = (
                560 + round(300 * np.sin(index / 50)),
                300 + round(150 * np.sin(index / 37)),
                scene.copy(),
            )
            frame[top : top + 130, left : left + 150] = target
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def measured(path: Path, frames: int) -> dict[str, object]:
    options = {"weights": WEIGHTS["vittrack"], "box": "560,300,150,130", "out": path.with_suffix("")}
    (result,) = feint.evaluate("vittrack", path, "auto", **options).summary.results
    # Not getrusage, whose peak is inherited from the parent process.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "frames": frames,
        "success": result.metrics["success"].value,
        "ms per frame": 1000 * result.cost.seconds / frames,
        "peak MB": str(int(peak) // 1024),
    }


def video() -> None:
    """Each length in a process of its own, so that each has its own peak."""
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        clips = [(Path(folder) / f"{frames}.mp4", frames) for frames in (150, 1500)]
        for clip in clips:
            write_video(*clip)
        show([pool.apply(measured, clip) for clip in clips])


def main() -> None:
    for part in (small, transt, video):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
