"""One attack on a caller's own batch of images."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from feint.classification.attacks.batch import ImageBatch
from feint.classification.data.sources import UNLABELLED, checked_labels
from feint.core.errors import InputError
from feint.core.io.images import checked_pixels, on_grid
from feint.core.io.masks import read_mask
from feint.core.randomness import Dice
from feint.core.summary import BLACK_BOX
from feint.core.task import AttackedInputs, Shard
from feint.core.threats import Threat


def attacked_images(
    shard: Shard, attack: Any, threat: Threat, mask: Any, images: Tensor, labels: Any, targets: Any
) -> AttackedInputs:
    """As one batch, which needs no clean pass where there are labels."""
    device, count = shard.device, len(images)
    clean = checked_pixels(images).to(device, copy=True)
    clean = on_grid(clean) if threat.quantize else clean
    batch = ImageBatch(
        shard.engine,
        clean,
        (torch.full((count,), UNLABELLED) if labels is None else checked_labels(labels, count)).to(
            device, copy=True
        ),
        Dice.of(shard.seed, range(count), device),
        shard.seed,
        clean_pass=labels is None or attack.finds_distance or attack.access in BLACK_BOX,
        remember=True,
    )
    aims = None if targets is None else checked_labels(targets, count).to(device)
    result = batch.attack(attack, replace(threat, mask=_full_mask(mask, clean)), aims)
    return result.images, result.unknown, result.log.access, result.log.notes


def _full_mask(mask: Any, images: Tensor) -> Tensor | None:
    if mask is None:
        return None
    mask = mask if isinstance(mask, Tensor) else read_mask(mask)
    try:
        return mask.to(images.device).bool().expand_as(images)
    except RuntimeError as error:
        raise InputError(
            f"a mask shaped {tuple(mask.shape)} does not fit images shaped {tuple(images.shape)}"
        ) from error
