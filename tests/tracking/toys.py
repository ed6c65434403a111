"""A tracker and clips small enough to attack in milliseconds."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from feint.tracking import Candidates, CropTracker

GREY, RED = 120, (150, 110, 110)


class Spotter(CropTracker):
    """Finds the template's colour. A random filter, deaf to flat areas, is its weak spot."""

    template_size, search_size = 16, 64

    def __init__(self):
        super().__init__()
        self.filters = nn.Conv2d(3, 3, 4, 4, bias=False)
        signs = torch.randn(3, 3, 4, 4, generator=torch.Generator().manual_seed(0)).sign()
        self.filters.weight.data = signs - signs.mean(dim=(2, 3), keepdim=True)

    def encode(self, template, boxes):
        return template[..., 6:10, 6:10].mean(dim=(2, 3), keepdim=True), boxes[:, 2:] / 2

    def detect(self, search, memory):
        colour, size = memory
        redness = (search - colour).diff(dim=1)[:, :1].abs()
        likeness = -F.avg_pool2d(redness, 16, 4, 6, count_include_pad=False).flatten(1)
        texture = self.filters(search).flatten(2).transpose(1, 2)
        centres = self.cells(256).to(search.device).expand(len(search), -1, -1)
        sizes = size[:, None] * (0.18 * texture[..., 1:]).exp()
        return Candidates(3 + 35 * likeness + 2.5 * texture[..., 0], torch.cat([centres, sizes], dim=2))


class Centroid:
    """Only init and update: the centre of the red near the last box."""

    def init(self, image, box):
        self.box = np.array(box)

    def update(self, image):
        red = np.asarray(image).astype(float)
        rows, columns = np.nonzero(red[..., 0] - red[..., 1] > 35)
        if len(rows):
            self.box = np.array([columns.mean() - 7.5, rows.mean() - 7.5, 16, 16])
        return self.box


def true_boxes(frames, start=(40, 30)):
    return [[start[0] + index, start[1] + index // 2, 16, 16] for index in range(frames)]


def draw(box, size=(128, 96)):
    pixels = np.full((size[1], size[0], 3), GREY, np.uint8)
    left, top, width, height = box
    pixels[top : top + height, left : left + width] = RED
    return pixels


def write_frames(folder: Path, boxes, digits=4, first=1):
    folder.mkdir(parents=True, exist_ok=True)
    for index, box in enumerate(boxes, start=first):
        Image.fromarray(draw(box)).save(folder / f"{index:0{digits}d}.png")


def write_rows(path: Path, rows):
    path.write_text("".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows))


def write_sequence(folder: Path, layout="otb", frames=12, start=(40, 30)):
    boxes = true_boxes(frames, start)
    images, digits = {"otb": ("img", 4), "vot": ("color", 8), "got10k": ("", 8), "lasot": ("img", 8)}[layout]
    write_frames(folder / images, boxes, digits)
    rows = [[x, y, x + w, y, x + w, y + h, x, y + h] for x, y, w, h in boxes] if layout == "vot" else boxes
    write_rows(folder / ("groundtruth_rect.txt" if layout == "otb" else "groundtruth.txt"), rows)
    if layout == "vot":
        write_rows(folder / "occlusion.tag", [0, 0, 1])
    if layout == "got10k":
        write_rows(folder / "cover.label", [8] * frames)
    if layout == "lasot":
        write_rows(folder / "out_of_view.txt", [[0] * frames])
    return folder


def write_video(path: Path, boxes, rotation=0):
    import av

    with av.open(path, "w") as container:
        stream = container.add_stream("png" if path.suffix == ".mov" else "ffv1", rate=25)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 128, 96, "rgb24" if path.suffix == ".mov" else "bgr0"
        if rotation:
            stream.set_display_rotation(rotation)
        for box in boxes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw(box), format="rgb24")))
        container.mux(stream.encode())
    return path
