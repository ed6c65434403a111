"""Small seeded models and data. The functions also serve as `file.py:function` models."""

import numpy as np
import torch
from PIL import Image
from torch import nn

CLASSES = ("ant", "bee", "cat", "dog", "eel")


def _randomised(model, seed):
    generator = np.random.RandomState(seed)
    for weight in model.parameters():
        scale = (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.01
        values = generator.standard_normal(tuple(weight.shape)) * scale
        if weight.ndim > 1:  # without a common offset, every class gets its share of the answers
            values -= values.mean(axis=tuple(range(1, weight.ndim)), keepdims=True)
        weight.data = torch.from_numpy(values).float()
    return model.eval()


def convnet(seed=0):
    layers = (
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(128, 32),
        nn.ReLU(),
        nn.Linear(32, 5),
    )
    return _randomised(nn.Sequential(*layers), seed)


def other_convnet():
    model = convnet()
    model[3].weight.data += 0.3 * convnet(1)[3].weight.data
    return model


def linear(seed=0):
    return _randomised(nn.Sequential(nn.Flatten(), nn.Linear(192, 5)), seed)


def images(count=40, seed=0):
    """On the 8-bit grid, and far enough from 0 and 1 for closed forms to ignore the box."""
    return torch.from_numpy(np.random.RandomState(seed).randint(50, 206, (count, 3, 8, 8))).float() / 255


def labelled(model, count=40, seed=0):
    pixels = images(count, seed)
    with torch.no_grad():
        return pixels, model(pixels).argmax(dim=1)


def linear_distances(model, pixels, labels, norm):
    """Each image's exact distance to a linear model's boundary."""
    weight, scores = model[1].weight.detach(), model(pixels).detach()
    slopes = (weight[labels][:, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
    return ((scores.gather(1, labels[:, None]) - scores) / slopes).nan_to_num(torch.inf).amin(dim=1)


def write_photo(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255).round().byte().permute(1, 2, 0).numpy()).save(path)


def write_class_folders(root, count=24):
    pixels, labels = labelled(convnet(), count)
    for name in CLASSES:
        (root / name).mkdir(parents=True)
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        write_photo(root / CLASSES[label] / f"{index}.png", image)
    return root


def write_npz(path, count):
    pixels, labels = labelled(convnet(), count)
    np.savez(path, images=(pixels * 255).round().byte().numpy(), labels=labels.numpy())
    return path
