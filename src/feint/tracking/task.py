"""Tracking as a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch

from feint.core.engine.admission import Sample
from feint.core.figures import Figure
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate
from feint.core.task import Defence, Finished, Record, Task
from feint.tracking.attacks import ATTACKS
from feint.tracking.attacks.rtaa import RtaaDefence
from feint.tracking.charts.figures import figures
from feint.tracking.data.export import write_results
from feint.tracking.data.sequences import Clips, is_tracking_data, open_clips
from feint.tracking.evaluation import SequenceEvaluation, sample_of
from feint.tracking.metrics import records as scoring
from feint.tracking.models import MODELS, is_tracker, load_tracker
from feint.tracking.models.tracker import Tracker


class Tracking(Task):
    name, unit = "tracking", "sequences"
    models = MODELS
    attacks = ATTACKS
    defences = (RtaaDefence,)
    metrics = scoring.METRICS
    evaluator = SequenceEvaluation
    default_eps: ClassVar = {"linf": 10 / 255}

    def claims_model(self, model: object) -> bool:
        return is_tracker(model)

    def claims_data(self, spec: DataSpec) -> bool:
        return is_tracking_data(spec)

    def load_model(self, spec: ModelSpec) -> Tracker:
        return load_tracker(spec)

    def open_data(self, spec: DataSpec, model: Tracker, *, training: bool = False) -> Clips:
        return open_clips(spec, training=training)

    def defend(self, model: Tracker, defence: Defence) -> Tracker:
        return model.defended(defence)

    def sample(self, model: Tracker, data: Clips, device: torch.device) -> Sample:
        return sample_of(model, data.clip(0), device)

    def unattacked(self, record: Record) -> Record:
        return scoring.unattacked(record)

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        return scoring.summarise(records)

    def score(self, record: Record) -> float:
        return scoring.score(record)

    def caveats(self, records: Sequence[Record]) -> list[str]:
        return scoring.caveats(records)

    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        return figures(finished)

    def export(self, records: Sequence[Record], folder: Path) -> None:
        write_results(records, folder)


TASK = Tracking()
