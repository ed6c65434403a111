"""Tiny pairs with a known flow, written in the real data sets' layouts, and models with known answers."""

import struct
import zlib

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from feint.core.io.images import on_grid, write_png

SIZE = (30, 45)
MOTION = (2, -1)
ROAD, TREE, PERSON, CAR = 7, 21, 24, 26


def moving(size=SIZE, seed=0):
    """Two views of a smooth texture, (2, 3, H, W), between which everything moves by `MOTION`."""
    (height, width), (u, v) = size, MOTION
    coarse = torch.rand(1, 3, height // 4 + 2, width // 4 + 2, generator=torch.Generator().manual_seed(seed))
    scene = on_grid(0.2 + 0.6 * F.interpolate(coarse, (height + 8, width + 8), mode="bilinear")[0])
    return torch.stack([scene[:, y : y + height, x : x + width] for x, y in ((4, 4), (4 - u, 4 - v))])


def true_flow(size=SIZE):
    return torch.tensor(MOTION).float()[:, None, None].repeat(1, *size)


def street(person=True):
    """Label ids and instance numbers: trees above a road, a large and a small car, and perhaps a person."""
    ids, numbers = np.full(SIZE, ROAD, np.uint8), np.zeros(SIZE, np.uint16)
    ids[:8] = TREE
    ids[12:16, 2:6], numbers[12:16, 2:6] = CAR, 1
    ids[12:24, 15:30], numbers[12:24, 15:30] = CAR, 2
    if person:
        ids[10:20, 38:41], numbers[10:20, 38:41] = PERSON, 1
    return ids, numbers


def write_picture(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


def write_kitti_flow(path, flow):
    """A 16-bit RGB PNG, byte by byte. NaN becomes an invalid pixel."""
    valid = flow.isfinite().all(dim=0, keepdim=True)
    rows = (
        torch.cat([(64 * flow.nan_to_num(0) + 2**15).round(), valid]).permute(1, 2, 0).numpy().astype(">u2")
    )
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", flow.shape[2], flow.shape[1], 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND": b"",
    }
    body = (
        struct.pack(">I", len(c)) + k + c + struct.pack(">I", zlib.crc32(k + c)) for k, c in chunks.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))


def write_frames(folder, names, seed=0, size=SIZE):
    for number, name in enumerate(names):
        write_png(folder / name, moving(size, seed + number // 2)[number % 2])


def write_kitti(root, frames="image_2", labels=True):
    """Three pairs. The last has no person and no ground truth; the others have none in their top rows."""
    folder = root / "training"
    for number in range(3):
        name = f"{number:06d}_10.png"
        write_frames(folder / frames, [name, name.replace("_10", "_11")], seed=number)
        if number < 2:
            flow = true_flow()
            flow[:, : 5 + 10 * number] = torch.nan
            write_kitti_flow(folder / "flow_occ" / name, flow)
        if labels:
            ids, numbers = street(person=number < 2)
            write_picture(folder / "semantic" / name, ids)
            write_picture(folder / "instance" / name, ids.astype(np.uint16) * 256 + numbers)
    return root


class Linear(nn.Module):
    """u is `gain` times the frames' difference in brightness, pixel by pixel, and v is 1.

    Changing every value of one frame by eps moves the flow by ``gain * eps``, and nothing moves it further.
    """

    def __init__(self, gain=100.0, offset=0.0):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.tensor(gain)), offset

    def forward(self, first, second):
        u = self.gain * (first - second).mean(dim=1) + self.offset
        return torch.stack([u, torch.ones_like(u)], dim=1)


def small_network():
    return Convolutional()


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layers = nn.Sequential(
                nn.Conv2d(6, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 2, 3, padding=1)
            )

    def forward(self, first, second):
        return 20 * self.layers(torch.cat([first, second], dim=1) - 0.5)
