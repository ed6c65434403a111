"""MixFormer-CvT, online (Cui et al. 2022, arXiv:2203.11082). Names are those of the authors' checkpoints."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from feint.core.io.weights import load_weights, read_weights
from feint.core.parts import Settings
from feint.core.specs import ModelSpec
from feint.core.vision.boxes import Box
from feint.tracking.data.frames import Colour, Frame, Window
from feint.tracking.models.cvt import Backbone, Cached
from feint.tracking.models.layers import Normalise, Perceptron, attend, tokens_of
from feint.tracking.models.loading import required_weights
from feint.tracking.models.tracker import MIN_SIDE, Candidates, CropTracker, State, kept_inside

GRID, BINS = 20, 4
BASE = (64, 192, 384), (1, 4, 16)
LARGE = (192, 768, 1024), (2, 2, 12)


class Schedule(NamedTuple):
    search_factor: float
    interval: int
    """Frames between updates of the online templates."""
    capacity: int
    decay: float = 1.0


SCHEDULES = {
    "otb": Schedule(4.5, 6, 3),
    "got10k": Schedule(4.55, 10, 2, 0.98),
    "lasot": Schedule(4.55, 200, 2),
    "trackingnet": Schedule(4.5, 25, 1),
    "uav123": Schedule(4.5, 200, 1),
    "vot2020": Schedule(5.0, 10, 5),
    "default": Schedule(5.0, 200, 3),
}
LARGE_SCHEDULES = SCHEDULES | {
    "otb": Schedule(4.55, 6, 2),
    "got10k": Schedule(4.55, 200, 2, 0.98),
    "trackingnet": Schedule(4.5, 25, 3, 0.98),
    "uav123": Schedule(4.5, 25, 3),
}


class Options(Settings):
    schedule: Literal["otb", "got10k", "lasot", "trackingnet", "uav123", "vot2020", "default"] | None = None
    """The authors' search size and template updates for this benchmark. Default: that of the data."""


class Memory(NamedTuple):
    cache: list[Cached]
    first: Tensor
    """The first template's last tokens."""


@dataclass(frozen=True, kw_only=True)
class OnlineState(State):
    first: Tensor
    online: tuple[Tensor, ...]
    candidate: Tensor
    best: float = -1
    slot: int = 0
    """The online template to overwrite next, once the list is full."""


class CornerHead(nn.ModuleDict):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = (width, 384, 192, 96, 48)
        for corner in ("tl", "br"):
            for index in range(1, 5):
                conv = nn.Conv2d(widths[index - 1], widths[index], 3, padding=1)
                self[f"conv{index}_{corner}"] = nn.Sequential(conv, nn.BatchNorm2d(widths[index]), nn.ReLU())
            self[f"conv5_{corner}"] = nn.Conv2d(widths[-1], 1, 1)

    def forward(self, maps: Tensor) -> Tensor:
        """The logits of the top-left and of the bottom-right corner, (B, 2, cells)."""
        branches = [maps, maps]
        for index in range(1, 6):
            branches = [
                self[f"conv{index}_{corner}"](x) for corner, x in zip(("tl", "br"), branches, strict=True)
            ]
        return torch.cat(branches, dim=1).flatten(2).float()


def precise_pool(maps: Tensor, corners: Tensor) -> Tensor:
    """The exact mean of the bilinear interpolant in each bin of (B, 4) corners, given in cells."""

    def weights(low: Tensor, high: Tensor) -> Tensor:
        edges = torch.lerp(low[:, None], high[:, None], torch.linspace(0, 1, BINS + 1, device=maps.device))
        reach = (edges[..., None] - torch.arange(maps.shape[-1], device=maps.device)).clamp(-1, 1)
        integral = reach - reach * reach.abs() / 2  # of the triangular kernel
        width = ((high - low) / BINS)[:, None, None]
        return integral.diff(dim=1) / width.clamp_min(1e-6) * (width > 0)

    left, top, right, bottom = corners.unbind(1)
    return weights(top, bottom)[:, None] @ maps.float() @ weights(left, right).transpose(1, 2)[:, None]


class ScoreBranch(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.score_token = nn.Parameter(torch.zeros(1, 1, width))
        self.score_head = Perceptron(width, 1)
        self.proj_q, self.proj_k, self.proj_v, self.proj = (
            nn.ModuleList(nn.Linear(width, width) for _ in range(2)) for _ in range(4)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, search: Tensor, corners: Tensor, template: Tensor) -> Tensor:
        """The logit, (B,), that the target lies between `corners`, given as fractions."""
        token = self.norm1(self.score_token)
        width = token.shape[-1]
        for index, seen in enumerate((tokens_of(precise_pool(search, corners * GRID)), template)):
            projected = self.proj_q[index](token), self.proj_k[index](seen), self.proj_v[index](seen)
            token = self.norm2[index](self.proj[index](attend(*projected, width // 64, width**-0.5)))
        return self.score_head(token)[:, 0, 0]


class MixFormer(CropTracker):
    search_size = 320
    window_weight = 0

    def __init__(
        self, widths: Sequence[int] = BASE[0], depths: Sequence[int] = BASE[1], schedule: str | None = None
    ) -> None:
        super().__init__()
        self.normalise = Normalise()
        self.backbone = Backbone(widths, depths)
        self.box_head, self.score_branch = CornerHead(widths[-1]), ScoreBranch(widths[-1])
        self.grid: Tensor = nn.Buffer(self.cells(GRID**2) - 0.5 / GRID, persistent=False)
        self.chosen, self.schedules = schedule, LARGE_SCHEDULES if tuple(widths) == LARGE[0] else SCHEDULES
        self._follow(schedule or "default")

    def suited(self, benchmark: str) -> Self:
        tracker = copy.copy(self)
        tracker._follow(self.chosen or benchmark)
        return tracker

    def _follow(self, name: str) -> None:
        self.schedule = self.schedules.get(name, self.schedules["default"])
        self.search_factor = self.schedule.search_factor

    def encode(self, template: Tensor, boxes: Tensor) -> Memory:
        return self.remember(template, template)

    def remember(self, *templates: Tensor) -> Memory:
        """The first template and the online ones, which all attend to each other."""
        images = self.normalise(torch.stack(templates, dim=1).flatten(0, 1))
        maps, cache = self.backbone(images, len(templates))
        return Memory(cache, tokens_of(maps[:: len(templates)]))

    def detect(self, search: Tensor, memory: Memory) -> Candidates:
        maps, _ = self.backbone(self.normalise(search), cache=memory.cache)
        logits = self.box_head(maps)
        corners = (logits.softmax(dim=2)[..., None] * self.grid).sum(dim=2)
        score = self.score_branch(maps, corners.flatten(1), memory.first)
        box = torch.cat([corners.mean(dim=1), corners[:, 1] - corners[:, 0]], dim=1)
        return Candidates(score[:, None], box[:, None], (logits,))

    def margins(self, found: Candidates, reference: Tensor) -> Tensor:
        """The log-odds of corners within a cell of the reference's, since the score does not move the box."""
        centre, half = reference[:, :2], reference[:, 2:] / 2
        corners = torch.stack([centre - half, centre + half], dim=1).clamp(0, 1 - 1 / GRID)
        far = (self.grid - corners[:, :, None]).abs().amax(dim=3) > 1.001 / GRID
        (logits,) = found.extra
        odds = logits.masked_fill(far, -torch.inf).logsumexp(2) - logits.masked_fill(
            ~far, -torch.inf
        ).logsumexp(2)
        return odds.mean(dim=1, keepdim=True)

    def window(self, box: Box, factor: float, fill: Colour) -> Window:
        return super().window(box, factor, fill)._replace(trim=1)

    def settle(self, state: State, box: Box, merit: float) -> Box:
        return kept_inside(box, state.frame_size, MIN_SIDE)

    def start(self, frame: Frame, box: Box) -> OnlineState:
        first = self._template(frame, box)
        memory = self.remember(first, first)
        return OnlineState(box, memory, frame.size, (0, 0, 0), first=first, online=(first,), candidate=first)

    def advance(self, state: State, frame: Frame, found: Candidates) -> OnlineState:
        assert isinstance(state, OnlineState)
        _, interval, capacity, decay = self.schedule
        score, best, candidate = float(found.scores.sigmoid()), state.best * decay, state.candidate
        if score > max(0.5, best):
            best, candidate = score, self._template(frame, state.box)
        if state.age % interval:
            return replace(state, best=best, candidate=candidate)
        online, slot = list(state.online), state.slot
        if len(online) < capacity:
            online.append(candidate)
        else:
            online[slot], slot = candidate, (slot + 1) % capacity
        memory = self.remember(state.first, *online)
        return replace(state, memory=memory, online=tuple(online), slot=slot, best=-1, candidate=state.first)

    def _template(self, frame: Frame, box: Box) -> Tensor:
        return self.filtered(frame.crop(self.template_window(frame, box), self.template_size))


def load(spec: ModelSpec) -> MixFormer:
    schedule = Options.parse(spec.options, "mixformer").schedule
    what = "mixformer_cvt_online_22k.pth.tar from github.com/MCG-NJU/MixFormer"
    weights = read_weights(required_weights(spec, what))
    # The classifier that the backbone was pretrained with is in the file but never runs.
    weights = weights.but(
        {k: v for k, v in weights.items() if not k.startswith(("backbone.norm.", "backbone.head."))}
    )
    large = len(weights.get("backbone.stage2.patch_embed.proj.bias", ())) == LARGE[0][-1]
    tracker = MixFormer(*(LARGE if large else BASE), schedule)
    load_weights(tracker, weights, spec.weights)
    return tracker
