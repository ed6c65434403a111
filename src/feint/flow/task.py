"""Optical flow as a task."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.engine.admission import Sample
from feint.core.errors import InputError
from feint.core.figures import Figure
from feint.core.io import video
from feint.core.io.splits import split_folders
from feint.core.specs import DataSpec, ModelSpec
from feint.core.stats import Estimate, weighted_mean
from feint.core.task import Defence, Finished, Record, Reweighted, Shard, ShardEvaluation, Task
from feint.core.threats import Threat
from feint.flow.attacks import ATTACKS
from feint.flow.attacks.base import FlowAttack
from feint.flow.attacks.problem import LeftOut
from feint.flow.charts.figures import figures
from feint.flow.charts.overview import overview
from feint.flow.data.layouts import recognise
from feint.flow.data.pairs import Pairs, open_pairs
from feint.flow.data.regions import check_available
from feint.flow.evaluation import PairEvaluation, sample_of
from feint.flow.metrics import records as scoring
from feint.flow.models import MODELS, FlowModel, is_flow_model, load
from feint.flow.models.base import THROUGH
from feint.flow.whole_video import VideoEvaluation

MOST_ENTRIES = 5000
EXCERPT = (192, 384)


def _crowded(folder: Path) -> bool:
    with os.scandir(folder) as listing:  # sorting a huge flat folder of photos would take seconds
        return any(islice(listing, MOST_ENTRIES, None))


def _categories(record: Record) -> list[str]:
    return [name for name in scoring.SHOWN_CATEGORIES if f"{name}_shift" in record]


class FlowTask(Task):
    name, unit = "flow", "pairs"
    models = MODELS
    attacks = ATTACKS
    metrics = scoring.METRICS
    evaluator, counts_steps, result_files = PairEvaluation, True, "when saving"
    one_gradient = "fgsm:detect=false"
    default_eps = {"linf": 2 / 255, "l2": 5.0, "mean-l1": 4e-3}  # noqa: RUF012

    def claims_model(self, model: object) -> bool:
        return is_flow_model(model)

    def claims_data(self, spec: DataSpec) -> bool:
        if not isinstance(spec.path, Path | str) or spec.box is not None:
            return False
        path = Path(spec.path)
        if not path.is_dir():
            return path.suffix.lower() in video.SUFFIXES
        folders = path, *split_folders(path, None).values()
        return not any(map(_crowded, folders)) and recognise(path) is not None

    def load_model(self, spec: ModelSpec) -> FlowModel:
        return load(spec)

    def open_data(self, spec: DataSpec, model: FlowModel, *, training: bool = False) -> Pairs:
        return open_pairs(spec, training=training)

    def describe(self, model: FlowModel, data: Pairs) -> dict[str, str]:
        size = "{} x {}".format(*data.read(0).size)
        return {
            "Input": size
            + (", which the model resizes to {} x {}".format(*model.size) if model.size else ""),
            "Normalisation": "the model's own; it is given RGB in [0, 1]",
            "Label maps": " and ".join(sorted(data.label_kinds)) or "none",
        }

    def label_and_answer(self, data: Pairs, record: Record) -> tuple[str, str]:
        if "clean_epe" not in record:
            return "none", "a finite flow"
        return f"a mean motion of {record['true_motion']:.2f} px", f"off by {record['clean_epe']:.2f} px"

    def require(self, attack: Attack, threat: Threat, model: FlowModel, data: Pairs) -> None:
        for name in (attack.target, attack.perturb) if isinstance(attack, FlowAttack) else ():
            check_available(name, data)
        if attack.in_one_shard and not data.is_video:
            raise InputError("video=true needs a video, or a folder of its frames")

    def for_video(self, attack: Attack) -> Attack:
        return attack if attack.name == "none" else attack.with_options({"video": True}, "--save-video")

    def given(self, inputs: Any, truth: Any) -> tuple[Any, Tensor]:
        pairs = torch.stack(list(inputs), dim=-4) if isinstance(inputs, tuple | list) else inputs
        if not isinstance(pairs, Tensor) or pairs.ndim != 5 or pairs.shape[1] != 2:
            raise InputError(
                "give flow's frames as (first, second), each (B, 3, H, W), or as (B, 2, 3, H, W)"
            )
        return (*pairs.unbind(1), *([] if truth is None else [truth])), pairs

    def evaluation(self, shard: Shard) -> ShardEvaluation:
        first = super().evaluation(replace(shard, positions=shard.positions[:1]))
        return first if len(shard.positions) == 1 else VideoEvaluation(shard)

    def excerpt(self, model: FlowModel, data: Pairs) -> tuple[Pairs, float]:
        if model.size:  # a crop would be enlarged, and cost as much
            return data, 1
        cropped, size = copy.copy(data), data.read(0).size
        cropped.crop = EXCERPT
        return cropped, math.prod(size) / math.prod(map(min, size, EXCERPT))

    def defend(self, model: FlowModel, defence: Defence) -> FlowModel:
        defended = copy.copy(model)
        defended.defences = (defence, *model.defences)
        return defended

    def sample(self, model: FlowModel, data: Pairs, device: torch.device) -> Sample:
        return sample_of(model, data.read(0, device))

    def whole_input(self, model: FlowModel, data: Pairs) -> Tensor:
        return data.read(0).frames[:, 0]

    def problems(self, shard: Shard, attack: FlowAttack, threat: Threat) -> Iterator[Problem]:
        for evaluation in map(self.evaluation, shard.one_by_one()):
            assert isinstance(evaluation, PairEvaluation)
            with suppress(LeftOut):
                yield attack.problem(evaluation.flows, threat).approximated(THROUGH)

    def summarise(self, records: Sequence[Record]) -> dict[str, Estimate]:
        return scoring.summarise(records)

    def score(self, record: Record) -> float | None:
        return record.get("target_shift")

    def class_kind(self, records: Sequence[Record]) -> str:
        return "category" if any(map(_categories, records)) else "pair"

    def classes_of(self, record: Record) -> list[str]:
        return _categories(record) or [record["example"]]

    def reweighted(self, records: Sequence[Record], weights: np.ndarray) -> Reweighted:
        whole, by_pair = super().reweighted(records, weights)
        shown = {
            name: [row for row, record in enumerate(records) if f"{name}_shift" in record]
            for name in scoring.SHOWN_CATEGORIES
        }
        by_category = {
            name: weighted_mean(weights[:, rows], [records[row][f"{name}_shift"] for row in rows])
            for name, rows in shown.items()
            if rows
        }
        return whole, by_category or by_pair

    def overview(self, finished: Sequence[Finished]) -> list[Figure]:
        return overview(finished)

    def caveats(self, records: Sequence[Record]) -> list[str]:
        return scoring.caveats(records)

    def figures(self, finished: Sequence[Finished]) -> list[Figure]:
        return figures(finished)


TASK = FlowTask()
