"""Attacked inputs on their way into the run folder: as images, exact tensors or videos."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.torch import save
from torch import Tensor

from feint.core.io import video
from feint.core.io.files import replacing, safe_name
from feint.core.io.images import open_image, to_image
from feint.core.task import Outcome, ShardEvaluation, Task
from feint.runs.manifest import JobSpec
from feint.runs.study import Study

_STAGED = ".frames"


def kinds_saved(study: Study, task: Task, job: JobSpec) -> list[str]:
    """The top folders in which a job has one of its own."""
    asked = {"images": study.save_images, "tensors": study.save_tensors, "videos": study.save_video}
    kinds = [kind for kind, wanted in asked.items() if wanted and job.key.attack.name != "none"]
    results = (
        bool(kinds)
        if task.result_files == "when saving"
        else task.result_files == "always" and job.role == "direct"
    )
    return kinds + ["results"] * results if job.role in ("direct", "corruption") else []


class Saver:
    """For one shard's jobs, which must come by rising budget."""

    def __init__(self, task: Task, out: Path) -> None:
        self.task, self.out = task, out
        self._strongest: dict[object, tuple[float, Tensor]] = {}

    def save(self, job: JobSpec, evaluation: ShardEvaluation, outcome: Outcome) -> None:
        folders = {kind: self.out / path for kind, path in job.folders.items()}
        if "images" in folders:
            evaluation.save(outcome, folders["images"])
        if "results" in folders:
            evaluation.export(outcome, folders["results"])
        for name, pixels in self._inputs(job, evaluation, outcome) if "tensors" in folders else ():
            with replacing(folders["tensors"] / f"{safe_name(name)}.safetensors") as path:
                path.write_bytes(save({name: pixels.cpu().contiguous()}))
        for frame in evaluation.frames(outcome) if "videos" in folders else ():
            pictures = {".mp4": frame.drawn} | (
                {} if frame.pixels is None else {".mkv": to_image(frame.pixels)}
            )
            for suffix, picture in pictures.items():
                staged = folders["videos"] / _STAGED / (safe_name(frame.video) + suffix)
                with replacing(staged / f"{frame.number:08d}.png") as path:
                    picture.save(path, "PNG", compress_level=1)

    def _inputs(
        self, job: JobSpec, evaluation: ShardEvaluation, outcome: Outcome
    ) -> Iterator[tuple[str, Tensor]]:
        """Where a result counts what its attack found under smaller budgets, so do its tensors."""
        scores = {record["example"]: self.task.score(record) or 0 for record in outcome.records}
        for name, pixels in evaluation.inputs(outcome):
            if self.task.nested_budgets:
                key = job.subject, job.key.attack, job.key.threat.norm, name
                offers = (scores[name], pixels), self._strongest.get(key, (np.inf, pixels))
                _, pixels = self._strongest[key] = min(offers, key=lambda offer: offer[0])
            yield name, pixels


def finish_videos(folder: Path, source: object) -> None:
    """Encode the frames that a finished job has left."""
    shutil.rmtree(encoded := folder / _STAGED / ".encoded", ignore_errors=True)
    for staged in sorted((folder / _STAGED).glob("*")):
        with replacing(folder / staged.name) as path:
            frames = (np.asarray(open_image(each)) for each in sorted(staged.glob("[0-9]*.png")))
            video.write(path, frames, video.frame_rate(source))
        staged.rename(encoded)  # a kill must not leave half of them to encode
        shutil.rmtree(encoded)
    shutil.rmtree(folder / _STAGED, ignore_errors=True)
