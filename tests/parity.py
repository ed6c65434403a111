"""The synthetic weights and inputs on which the reference values were computed."""

import zlib

import numpy as np
import torch


def seeded_normal(name, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def synthetic_weights(network, gain=lambda key: 1, near_one=("weight",)):
    """A state dict for `network`; `near_one` lists how the names of its scaling vectors begin."""
    weights = {}
    for key, tensor in network.state_dict().items():
        last = key.rpartition(".")[2]
        if not tensor.is_floating_point():
            weights[key] = tensor
            continue
        noise = seeded_normal(key, tuple(tensor.shape))
        if last == "running_var":
            weights[key] = 1 + 0.1 * noise.abs()
        elif tensor.ndim >= 2 and last.endswith("weight"):
            weights[key] = gain(key) * noise / tensor[0].numel() ** 0.5
        else:
            weights[key] = last.startswith(near_one) + 0.1 * noise
    return weights
