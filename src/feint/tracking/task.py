"""Tracking as a task."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.attacks.transform import Transform
from feint.core.engine.admission import Sample
from feint.core.errors import InputError
from feint.core.figures import Figure
from feint.core.io.images import require_batch
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate
from feint.core.task import Defence, Finished, Record, Reweighted, Shard, Task
from feint.core.threats import Threat
from feint.tracking.attacks import ATTACKS
from feint.tracking.attacks.rtaa import RtaaDefence
from feint.tracking.attacks.sampling import frame_problems
from feint.tracking.charts.figures import figures
from feint.tracking.charts.overview import overview
from feint.tracking.data.export import write_results
from feint.tracking.data.sequences import Clips, is_tracking_data, open_clips
from feint.tracking.evaluation import SequenceEvaluation, sample_of
from feint.tracking.metrics import records as scoring
from feint.tracking.models import MODELS, is_tracker, load_tracker
from feint.tracking.models.tracker import CropTracker, Tracker

EXCERPT = 10  # frames


class Tracking(Task):
    name, unit = "tracking", "sequences"
    models = MODELS
    attacks = ATTACKS
    defences = (RtaaDefence,)
    metrics = scoring.METRICS
    evaluator, has_state = SequenceEvaluation, True
    counts_steps, result_files = True, "always"
    default_eps: ClassVar = {"linf": 10 / 255}

    def claims_model(self, model: object) -> bool:
        return is_tracker(model)

    def claims_data(self, spec: DataSpec) -> bool:
        return is_tracking_data(spec)

    def load_model(self, spec: ModelSpec) -> Tracker:
        return load_tracker(spec)

    def open_data(self, spec: DataSpec, model: Tracker, *, training: bool = False) -> Clips:
        return open_clips(spec, training=training)

    def describe(self, model: Tracker, data: Clips) -> dict[str, str]:
        clip = data.clip(0)
        width, height = next(clip.frames(torch.device("cpu"))).size
        crops = f", searched in crops of {model.search_size}" if isinstance(model, CropTracker) else ""
        return {
            "Input": f"{height} x {width}{crops}",
            "Normalisation": "the tracker's own",
            "Protocol": f"{clip.benchmark}, {'with resets' if clip.resets else 'one pass'}",
        }

    def label_and_answer(self, data: Clips, record: Record) -> tuple[str, str]:
        clip, track = data.clip(data.ids.index(record["example"])), record["track"]
        boxes = (
            clip.box(len(track) - 1) if clip.labelled else None,
            track[-1] if len(track[-1]) == 4 else None,
        )
        truth, answer = (",".join(f"{value:.0f}" for value in box or ()) or "none" for box in boxes)
        return f"{truth} in frame {len(track)}", answer

    def excerpt(self, model: Tracker, data: Clips) -> tuple[Clips, float]:
        clips, short = list(map(data.clip, range(len(data.ids)))), copy.copy(data)
        short.sources, lengths = [clip.beginning(EXCERPT) for clip in clips], [clip.length for clip in clips]
        return short, sum(lengths) / sum(min(length, EXCERPT) for length in lengths)

    def defend(self, model: Tracker, defence: Defence) -> Tracker:
        return model.defended(defence)

    def sample(self, model: Tracker, data: Clips, device: torch.device) -> Sample:
        return sample_of(model, data.clip(0), device)

    def require(self, attack: Attack, threat: Threat, model: Tracker, data: Clips) -> None:
        if getattr(attack, "where", None) == "crop" and not threat.box:
            raise InputError(f"a budget in {threat.norm} counts the frame's pixels; leave out where=crop")

    def whole_input(self, model: Tracker, data: Clips) -> Tensor:
        return next(data.clip(0).frames(torch.device("cpu"))).image()[None]

    def problems(self, shard: Shard, attack: Transform, threat: Threat) -> Iterator[Problem]:
        return frame_problems(shard, attack, threat)

    def unattacked(self, record: Record) -> Record:
        return scoring.unattacked(record)

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        return scoring.summarise(records)

    def score(self, record: Record) -> float:
        return scoring.score(record)

    def class_kind(self, records: Sequence[Record]) -> str:
        return "sequence"

    def reweighted(self, records: Sequence[Record], weights: np.ndarray) -> Reweighted:
        mean, by_sequence = super().reweighted(records, weights)
        return scoring.reweighted_eao(records, weights) if scoring.with_resets(records) else mean, by_sequence

    def given(self, inputs: Any, truth: Any) -> tuple[Any, Tensor]:
        require_batch(inputs)
        return (inputs, truth), inputs

    def overview(self, finished: Sequence[Finished]) -> list[Figure]:
        return overview(finished)

    def caveats(self, records: Sequence[Record]) -> list[str]:
        return scoring.caveats(records)

    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        return figures(finished)

    def export(self, records: Sequence[Record], folder: Path) -> None:
        write_results(records, folder)


TASK = Tracking()
