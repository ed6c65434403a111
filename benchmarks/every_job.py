"""Each task's attacks, threats, certifiers, trainers and reports, small and large, from Python and the CLI.

Usage: python -m benchmarks.every_job [TASK...]

Few of these have a peer. An attack's ratio is the time of as many passes in a plain float32 loop, over its
own: under 1, something other than the model sets the pace.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

import feint
from benchmarks.files import SHARED
from benchmarks.robust_models import TRAINED, trained
from benchmarks.timing import show, timed
from benchmarks.tracking import photo_clips
from feint import tasks
from feint.core.attacks.trained import Trained
from feint.core.engine.devices import frozen_eval
from feint.core.specs import DataSpec
from feint.core.task import Task

Rows = Iterator[dict[str, object]]
WEIGHTS = SHARED / "data/weights"
SPARSE = {"l1": 8, "l0": 8, "patch": 0.02}
SHORTER = {"square": {"queries": 300}, "fab": {"steps": 10}, "sea": {"steps": 5}, "dag": {"steps": 10}}


@dataclass
class Subject:
    model: str
    data: Path
    eps: dict[str, float]
    large: int
    options: dict[str, Any] = field(default_factory=dict)
    """Those of the model and the data."""
    shorter: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Options that keep the long attacks to seconds."""


def subjects(folder: Path) -> dict[str, Subject]:
    trained("smooth_photos", 4 / 255)
    brief = {"apgd": {"steps": 10}, "auto": {"steps": 10}, "pgd": {"steps": 5}}
    return {
        "classification": Subject(
            "benchmarks.robust_models:smooth_photos",
            SHARED / "data/cifar10",
            {"linf": 4 / 255, "l2": 0.5},
            200,
            {"weights": TRAINED / f"smooth_photos-{4 / 255:.4f}"},
        ),
        "detection": Subject(
            str(WEIGHTS / "detection/fastestdet.onnx"),
            SHARED / "data/coco",
            {"linf": 1 / 255, "l2": 1},
            4,
            {"normalize": False},
            brief,
        ),
        "segmentation": Subject(
            str(WEIGHTS / "segmentation/espnet-camvid.onnx"),
            SHARED / "data/camvid/test",
            {"linf": 1 / 255, "l2": 1},
            2,
            {"normalize": False, "labels": SHARED / "data/camvid/testannot"},
            {
                name: {"steps": 3}
                for name in ("apgd", "auto", "pgd", "ifgsm", "mim", "dim", "segpgd", "cospgd")
            },
        ),
        "tracking": Subject(
            "nanotrack",
            photo_clips(folder / "clips"),
            {"linf": 10 / 255},
            4,
            {"weights": WEIGHTS / "tracking/nanotrack_v3_head.onnx"},
            brief,
        ),
        "flow": Subject(
            "raft_small",
            SHARED / "data/kitti2015",
            {"linf": 2 / 255, "l2": 2, "mean-l1": 4e-3},
            3,
            {"weights": WEIGHTS / "flow/raft-small.pth", "size": "128x192"},
            {"apgd": {"steps": 5}, "auto": {"effort": "low"}, "consistent": {"target": "all"}},
        ),
    }


def _attacks(task: Task, subject: Subject) -> list[str]:
    """Each in its first norm, and `auto` in all. Trained ones are timed with their trainers."""
    budgets, choices = subject.eps | SPARSE, []
    for kind in task.attacks:
        if kind.name not in ("none", "csa") and not issubclass(kind, Trained):
            for norm in kind.all_norms() if kind.name == "auto" else kind.norms[:1]:
                options = {"norm": norm, "eps": budgets[norm]} | (SHORTER | subject.shorter).get(
                    kind.name, {}
                )
                choices.append(f"{kind.name}:" + ",".join(f"{key}={value}" for key, value in options.items()))
    return choices


def _pass_seconds(task: Task, subject: Subject) -> tuple[float, float]:
    """One example's forward and backward pass, in a batch where examples share one."""
    own = {key: value for key, value in subject.options.items() if key != "labels"}
    with frozen_eval(feint.load_model(subject.model, task=task.name, **own), torch.device("cpu")) as model:
        data = task.open_data(DataSpec(path=subject.data, labels=subject.options.get("labels")), model)
        sample = task.sample(model, data, torch.device("cpu"))
        sample.inputs = sample.inputs[:1].repeat_interleave(count := 64 if sample.batched else 1, dim=0)
        sample.objective = None
        forward = timed(partial(sample.outputs, model, sample.inputs), 3)[0] / count
        return forward, timed(partial(sample.gradient, model, model, count), 3)[0] / count - forward


def _command(*words: object, **options: Any) -> float:
    for key, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            words += (f"--{key}", json.dumps(value) if isinstance(value, bool) else value)
    command = [sys.executable, "-P", "-m", "feint", *map(str, words)]
    return timed(partial(subprocess.run, command, check=True, capture_output=True))[0]


def _both(job: str, verb: str, subject: Subject, out: Path, **options: Any) -> tuple[dict[str, object], Any]:
    """The CLI's time includes starting Python and torch."""
    options |= subject.options | {"out": out}
    cli = _command(verb, subject.model, subject.data, **options)
    shutil.rmtree(out)
    call = feint.evaluate if verb == "eval" else feint.train

    seconds, result = timed(partial(call, subject.model, subject.data, **options))
    return {"job": job, "Python s": seconds, "CLI s": cli}, result


def jobs(task: Task, subject: Subject, folder: Path) -> Rows:
    forward, backward = _pass_seconds(task, subject)
    both = partial(_both, subject=subject, task=task.name)
    for limit in (1, subject.large):
        name, out = f"{task.name}, {limit}", folder / f"{task.name}-{limit}"
        row, run = both(f"{name}, all attacks", "eval", out=out, attack=_attacks(task, subject), limit=limit)
        yield row
        for result in run.results:
            if (
                (cost := result.cost).forward
                and limit > 1
                and not result.attack.startswith(("noise", "worst"))
            ):
                job = f"{name}, {result.attack.partition(':')[0]}, {result.budget}"
                plain = cost.forward * forward + cost.backward * backward
                yield {"job": job, "Python s": cost.seconds, "ratio to plain passes": plain / cost.seconds}
    for suffix in ("html", "tex", "pdf"):
        report = folder / f"report.{suffix}"
        seconds = timed(partial(feint.write_report, [out], report))[0]
        yield {
            "job": f"{name}, {report.name}",
            "Python s": seconds,
            "CLI s": _command("report", out, out=report),
        }
    others: dict[str, tuple[str, dict[str, Any]]] = {"fog": ("eval", {"corruption": "fog", "limit": limit})}
    for kind in task.certifiers or ():
        choice = {"auto": "auto:seconds=1", "smoothing": "smoothing:sigma=0.25"}.get(kind.name, kind.name)
        others[choice] = "eval", {"certify": choice, "attack": "pgd", "eps": 1 / 255, "limit": 8}
    for attack in ("pgd", "patch", "universal", *["csa"] * (task.name == "tracking")):
        recipe = {"attack": attack, "epochs": 1, "limit": max(limit, 4), "holdout": 0.25}
        others[f"train {attack}"] = "train", recipe
    for number, (title, (verb, options)) in enumerate(others.items()):
        yield both(f"{name}, {title}", verb, out=folder / f"{task.name}-other-{number}", **options)[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for task, subject in subjects(Path(name)).items():
            if task in sys.argv[1:] or not sys.argv[1:]:
                show(list(jobs(tasks.get_task(task), subject, Path(name))))
