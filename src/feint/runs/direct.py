"""One attack on tensors, for `feint.attack`: the path of a run, without its records and report."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from feint.core.attacks.base import Attack
from feint.core.attacks.verdict import too_many, unknown_summary
from feint.core.engine import Engine
from feint.core.engine.allocator import keeping_memory
from feint.core.engine.devices import choose_device, device_of, frozen_eval
from feint.core.errors import Inconclusive, InputError
from feint.core.io.masks import read_mask
from feint.core.randomness import seeded
from feint.core.specs import DataSpec
from feint.core.summary import BLACK_BOX, least_access
from feint.core.task import AttackedInputs, Shard, Task
from feint.core.threats import LEVELS, Threat
from feint.runs.progress import expected_passes, following, progress_bar
from feint.runs.study import Study

WORTH_A_COPY = 16  # gradients; fewer do not repay building and checking a fast copy


@keeping_memory()
def attacked(
    task: Task,
    model: nn.Module,
    attack: Attack,
    study: Study,
    inputs: Any,
    truth: Any,
    targets: Any,
    progress: bool,
) -> Tensor:
    """`study` holds the budget, the mask and the settings of the search."""
    source, like = task.given(inputs, truth)
    coarse = like.dtype == torch.uint8
    (threat,) = task.threats(attack, study.norm, study.eps, study.quantize or coarse)
    home = device_of(model)
    device = choose_device(study.device or str(like.device if home.type == "cpu" else home))
    few = (
        source is None
        and attack.gradient_steps is not None
        and attack.gradient_steps * len(like) < WORTH_A_COPY
    )
    with frozen_eval(model, device) as frozen, progress_bar(progress, transient=True) as bar:
        engine = Engine(
            frozen, "fp32" if few and study.precision == "auto" else study.precision, study.batch_size
        )
        line = bar.add_task(attack.label, total=1)
        shard = Shard(frozen, engine, device, None, range(len(like)), study.seed, threat.quantize, False)
        expected = expected_passes(attack) * len(like)
        with following(engine, expected, lambda share: bar.update(line, completed=share)):
            if source is None:
                found = task.attack_batch(shard, attack, threat, study.mask, like, truth, targets)
            else:
                shard.data = task.open_data(DataSpec(path=source), frozen)
                found = _examples(
                    task,
                    shard,
                    attack,
                    replace(threat, mask=None if study.mask is None else read_mask(study.mask)),
                )
    pixels, reasons, access, notes = found
    if unknown := unknown_summary(reasons, len(reasons), task.unit):
        if too_many(sum(map(bool, reasons)), len(reasons)):
            raise Inconclusive(unknown)
        warnings.warn(f"{unknown}; do not count them as robust", stacklevel=4)
    if access in BLACK_BOX and attack.access not in BLACK_BOX:
        warnings.warn(" ".join(notes), stacklevel=4)
    if pixels.shape != like.shape:
        raise InputError(
            f"the model is attacked on inputs shaped {tuple(pixels.shape[1:])}; give them in that shape"
        )
    if coarse:
        return (pixels * LEVELS).round().to(like)
    rounded, exact = pixels.to(like), pixels.to(like.device)
    # A 16-bit type can round a change up, past its budget; such values go one notch back.
    over = (rounded.float() - like.float()).abs() > (exact - like.float()).abs()
    return torch.where(over & (like.element_size() < 4), rounded.nextafter(like.detach()), rounded)


def _examples(task: Task, whole: Shard, attack: Attack, threat: Threat) -> AttackedInputs:
    task.require(attack, threat, whole.model, whole.data)
    if attack.in_one_shard or getattr(attack, "where", None) == "crop":
        raise InputError(f"{attack.label} gives no attacked copy of each input; use `evaluate`")
    pixels, outcomes = [], []
    for position in range(len(whole.data.ids)):
        shard = replace(whole, positions=[position])
        with seeded(shard.seed, shard.ids):
            evaluation = task.evaluation(shard)
        with seeded(shard.seed, shard.ids, "attack"):
            outcome = evaluation.attack(attack, threat, keep_inputs=True)
        if reason := outcome.inconclusive or outcome.records[0].get("left_out"):
            raise Inconclusive(f"example {position} was not attacked: {reason}")
        pixels += [each for _, each in evaluation.inputs(outcome)]
        outcomes.append(replace(outcome, inputs=None, drawable=[]))
    reasons = [each.records[0].get("unknown") for each in outcomes]
    notes = list(dict.fromkeys(note for each in outcomes for note in each.warnings))
    return torch.stack(pixels), reasons, least_access(each.access for each in outcomes), notes
