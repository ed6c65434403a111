"""RTAA and the IoU attack as one would first write them: float32, whole frames, one candidate at a time.

The ONNX graphs are converted by onnx2torch and frozen. The losses and the trackers' rules are feint's.
"""

import copy
from dataclasses import replace

import cv2
import numpy as np
import onnx
import torch
from onnx2torch import convert
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.vision.boxes import iou
from feint.tracking import Box, CropTracker
from feint.tracking.attacks.iou import RECALL, SIDESTEP, saturated, votes
from feint.tracking.attacks.rtaa import PseudoLabels
from feint.tracking.data.clips import Clip
from feint.tracking.data.frames import Window
from feint.tracking.models.tracker import State

CPU = torch.device("cpu")


def converted(tracker: CropTracker) -> CropTracker:
    plain = copy.deepcopy(tracker)
    for name, path in getattr(tracker, "sources", {}).items():
        attribute = (
            "graph" if name == "vittrack.onnx" else name.removeprefix("nanotrack_").removesuffix(".onnx")
        )
        model = onnx.load(path)
        for output, wanted in zip(model.graph.output, getattr(tracker, attribute).output_names, strict=True):
            output.name = wanted  # VitTrack's logits, in place of its clipped sigmoids
        setattr(plain, attribute, Contiguous(convert(model)))
    return plain.eval().requires_grad_(False)


class Contiguous(nn.Module):
    """Runs a network in PyTorch's default memory layout."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(*(each.contiguous() for each in inputs))


def _crop(image: Tensor, window: Window, size: int) -> Tensor:
    height, width = image.shape[2:]
    margins = -window.left, window.left + window.side - width, -window.top, window.top + window.side - height
    fill = torch.tensor(window.fill).view(3, 1, 1) / 255
    return F.interpolate(F.pad(image - fill, margins) + fill, size, mode="bilinear")


def rtaa(tracker: CropTracker, clip: Clip, eps: float) -> list[Box]:
    frames = clip.frames(CPU)
    boxes = [clip.box(0)]
    state, change = tracker.start(next(frames), boxes[0]), torch.zeros(())
    for index, frame in enumerate(frames, start=1):
        clean = torch.tensor(frame.pixels).permute(2, 0, 1)[None].contiguous() / 255
        window, steps = tracker.search_window(state, frame), 10 if index % 30 == 1 else 5
        objective = PseudoLabels(tracker, state, torch.rand(steps, 3))
        image = clean if steps == 10 else (clean + change).clamp(0, 1)
        for _ in range(steps):
            image = image.detach().requires_grad_()
            loss = objective.loss(tracker(_crop(image, window, tracker.search_size), state), image).sum()
            image = image.detach() + eps / steps * torch.autograd.grad(loss, image)[0].sign()
            image = (clean + (image - clean).clamp(-eps, eps)).clamp(0, 1)
        change = image - clean
        (box,) = tracker.locate(state, window, tracker(_crop(image, window, tracker.search_size), state))
        state = replace(state, box=box)
        boxes.append(tracker.reported(box))
    return boxes


def _peek(tracker: CropTracker, state: State, window: Window, image: np.ndarray) -> Tensor:
    left, top, side = window[:3]
    edge = max(0, -left, -top, left + side - image.shape[1], top + side - image.shape[0])
    image = image.clip(0, 255).astype(np.uint8)
    image = cv2.copyMakeBorder(image, edge, edge, edge, edge, cv2.BORDER_CONSTANT, value=window.fill)
    crop = cv2.resize(image[top + edge :][:side, left + edge :][:, :side], (tracker.search_size,) * 2)
    found = tracker(torch.from_numpy(crop).permute(2, 0, 1)[None].contiguous() / 255, state)
    return torch.tensor(tracker.locate(state, window, found)[0])


def iou_pooled(tracker: CropTracker, clip: Clip, eps: float, queries: int, clean_track: list[Box]) -> int:
    """feint's pooled variant, with its coarse noise. Returns the queries used."""
    frames = clip.frames(CPU)
    state, direction = tracker.start(next(frames), clip.box(0)), torch.zeros(16, 16, 3)

    def peek(change: Tensor) -> Tensor:
        scale = window.side / 16
        placed = np.array(
            [[scale, 0, window.left + (scale - 1) / 2], [0, scale, window.top + (scale - 1) / 2]]
        )
        noise = cv2.warpAffine(change.numpy() * eps * 255, placed, frame.size, flags=cv2.INTER_NEAREST)
        return _peek(tracker, state, window, frame.pixels + noise)

    for frame, target in zip(frames, clean_track[1:], strict=True):
        window, moves = tracker.search_window(state, frame), torch.randn(queries // 2, 16, 16, 3).sign()
        boxes = torch.stack([peek(saturated(direction).lerp(move, SIDESTEP)) for move in (*moves, *-moves)])
        direction = RECALL * direction + torch.tensordot(votes(torch.tensor(target), boxes), moves, 1)
        state = replace(state, box=Box(*peek(saturated(direction)).tolist()))
    return queries * (len(clean_track) - 1)


def iou_walk(tracker: CropTracker, clip: Clip, queries: int) -> int:
    """The paper's unbounded walk, with noise on every pixel of the frame. Returns the queries used."""
    frames, random, used = clip.frames(CPU), np.random.default_rng(0), 0
    state, carried = tracker.start(next(frames), clip.box(0)), np.float32(0)

    def peek(change: np.ndarray) -> Tensor:
        nonlocal used
        used += 1
        return _peek(tracker, state, window, frame.pixels + change)

    def tried(change: np.ndarray) -> tuple[float, np.ndarray]:
        box = peek(change)
        return float(0.9 * iou(first, box) + 0.1 * iou(torch.tensor(state.box), box)), change

    def sidestep(towards: np.ndarray) -> np.ndarray:
        move = random.standard_normal(towards.shape, np.float32)
        move -= towards * (np.vdot(move, towards) / np.vdot(towards, towards))
        return move * (np.linalg.norm(towards) / np.linalg.norm(move))

    for frame in frames:
        window, limit = tracker.search_window(state, frame), used + queries
        heavy = random.integers(-1, 2, frame.pixels.shape).astype(np.float32) * 128
        first, change = peek(np.float32(0)), carried
        if (goal := float(iou(first, peek(heavy)))) < 0.8:
            sideways = forward = 0.05
            best, change = tried(carried / 2 + forward * heavy)
            while used < limit and best > goal and change.std() < 36.9:
                trials = [
                    tried(change + sideways * sidestep(heavy - change)) for _ in range(min(10, limit - used))
                ]
                share = np.mean([score <= best for score, _ in trials])
                best, change = min([*trials, (best, change)], key=lambda trial: trial[0])
                sideways *= 1 / 0.9 if share < 0.3 else 0.9 if share > 0.7 else 1
                if share and used < limit:
                    score, trial = tried(change + forward * (heavy - change))
                    best, change, forward = (
                        (score, trial, forward * 0.9) if score <= best else (best, change, forward / 0.9)
                    )
            carried = change - carried / 2
        state = replace(state, box=Box(*_peek(tracker, state, window, frame.pixels + change).tolist()))
    return used
