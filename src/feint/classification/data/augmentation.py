"""Random shifts and mirroring of training images, and whether they preserve a data set's labels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.classification.data.examples import Examples
from feint.core.randomness import Dice

SAMPLE = 400
HARMFUL_DROP = 0.12


def augment(images: Tensor, dice: Dice, kind: str) -> Tensor:
    """``crop`` shifts each image by up to an eighth of its side, on black; ``crop-flip`` also mirrors."""
    if kind == "none":
        return images
    count, channels, height, width = images.shape
    reach = min(height, width) // 8
    span, draws = 2 * reach + 1, dice.child("augment").seeds[:, None].to(images.device)  # seeds are random
    rows = draws % span + torch.arange(height, device=images.device)
    columns = draws // span % span + torch.arange(width, device=images.device)
    if kind == "crop-flip":
        columns = torch.where(draws // span**2 % 2 == 1, columns.flip(1), columns)
    places = rows[:, :, None] * (width + 2 * reach) + columns[:, None]
    padded = F.pad(images, [reach] * 4).flatten(2)
    return padded.gather(2, places.view(count, 1, -1).expand(-1, channels, -1)).view_as(images)


def label_preserving_augmentation(data: Examples) -> str:
    """The strongest that keeps a nearest-mean classifier's accuracy: all for photos, none for digits."""
    positions = np.random.default_rng(0).permutation(len(data.ids))[:SAMPLE].tolist()
    if len(positions) < 20:
        return "none"
    small, answers = [], []
    for start in range(0, len(positions), 50):
        loaded, labels = data.load(positions[start : start + 50])
        small += [
            F.adaptive_avg_pool2d(image, (min(data.shape[1], 32), min(data.shape[2], 32))) for image in loaded
        ]
        answers.append(labels)
    images, labels = torch.stack(small), torch.cat(answers)
    classes = labels[::2].unique()
    means = torch.stack([images[::2][labels[::2] == label].mean(dim=0) for label in classes])

    def accuracy(tried: Tensor) -> float:
        guesses = classes[torch.cdist(tried.flatten(1), means.flatten(1)).argmin(dim=1)]
        return float((guesses == labels[1::2]).float().mean())

    tried = images[1::2]
    needed = accuracy(tried) - HARMFUL_DROP
    if accuracy(augment(tried, Dice.of(0, range(len(tried))), "crop")) < needed:
        return "none"
    return "crop" if accuracy(tried.flip(3)) < needed else "crop-flip"
