"""`auto` on three trackers written as authors write them, with nothing of feint's in their tracking code.

python -m benchmarks.tracking_unmodified [siamfc] [vittrack] [nanotrack]
"""

import sys
from typing import Any

import cv2
import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import feint
from benchmarks.files import SHARED
from benchmarks.timing import show
from benchmarks.tracking import OTB, row
from feint.core.onnx.graph import load_onnx

WEIGHTS = SHARED / "data/weights/tracking"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def cut(image: np.ndarray, centre: np.ndarray, side: float, size: int, fill: Any) -> np.ndarray:
    side = max(round(side), 2)
    left, top = np.round(centre - side / 2).astype(int)
    pad = max(0, -left, -top, left + side - image.shape[1], top + side - image.shape[0])
    image = cv2.copyMakeBorder(image, pad, pad, pad, pad, cv2.BORDER_CONSTANT, value=fill)
    return cv2.resize(image[top + pad : top + pad + side, left + pad : left + pad + side], (size, size))


def batch(*crops: np.ndarray) -> Tensor:
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).float()


def with_context(width: Any, height: Any) -> Any:
    return np.sqrt((width + (width + height) / 2) * (height + (width + height) / 2))


class SiamFC:
    """got10k's interface. Three scales, on ResNet-18's features of stride 8, untrained for tracking."""

    is_deterministic = True
    exemplar, instance, stride, upsampling = 95, 191, 8, 16
    scales = 1.0375 ** np.array([-1, 0, 1])

    def __init__(self) -> None:
        self.net = timm.create_model("resnet18.a1_in1k", True, features_only=True, out_indices=[2]).eval()

    def features(self, image: np.ndarray, sides: Any, size: int) -> Tensor:
        crops = (cut(image, self.centre, side, size, cv2.mean(image)) for side in sides)
        return self.net(batch(*((crop / np.float32(255) - MEAN) / STD for crop in crops)))[0]

    @torch.no_grad()
    def init(self, image: Any, box: np.ndarray) -> None:
        self.centre, self.size = box[:2] + box[2:] / 2, box[2:]
        maps = self.features(np.asarray(image), [with_context(*self.size)], self.exemplar)
        self.mean = maps.mean(dim=(2, 3), keepdim=True)
        self.kernel = F.normalize(maps - self.mean)[..., 2:-2, 2:-2]

    @torch.no_grad()
    def update(self, image: Any) -> np.ndarray:
        sides = with_context(*self.size) * self.instance / self.exemplar * self.scales
        maps = F.normalize(self.features(np.asarray(image), sides, self.instance) - self.mean)
        responses = F.conv2d(maps, self.kernel).squeeze(1).cpu().numpy()
        side = self.upsampling * responses.shape[-1]
        responses = np.stack([cv2.resize(r, (side, side), interpolation=cv2.INTER_CUBIC) for r in responses])
        responses[[0, 2]] *= 0.9745
        scale = responses.max(axis=(1, 2)).argmax()
        response, window = responses[scale] - responses[scale].min(), np.outer(*[np.hanning(side)] * 2)
        response = 0.824 * response / (response.sum() + 1e-16) + 0.176 * window / window.sum()
        peak = np.array(np.unravel_index(response.argmax(), response.shape))[::-1] - (side - 1) / 2
        self.centre = self.centre + peak * self.stride / self.upsampling * sides[scale] / self.instance
        self.size = self.size * (0.41 + 0.59 * self.scales[scale])
        return np.array([*self.centre - self.size / 2, *self.size])


class VitTrack:
    """pytracking's interface. The template goes through the network again with every frame."""

    def __init__(self) -> None:
        self.network = load_onnx(WEIGHTS / "vittrack.onnx")
        self.window = np.outer(*[np.hanning(18)[1:-1]] * 2)

    def crop(self, image: np.ndarray, factor: int, size: int) -> Tensor:
        crop = cut(image, self.centre, factor * np.sqrt(self.size.prod()), size, 0)
        return batch((crop[..., ::-1] / np.float32(255) - MEAN) / STD)

    def initialize(self, image: np.ndarray, info: dict[str, Any]) -> None:
        box = np.array(info["init_bbox"])
        self.centre, self.size = box[:2] + box[2:] / 2, box[2:]
        self.template = self.crop(image, 2, 128)

    def track(self, image: np.ndarray, info: Any = None) -> dict[str, Any]:
        with torch.inference_mode():
            maps = self.network(self.template, self.crop(image, 4, 256))
            scores, sizes, offsets = (each[0].cpu().numpy() for each in maps)
        scores = scores[0] * self.window
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        if scores[y, x] >= 0.2:
            side, limits = 4 * np.sqrt(self.size.prod()), image.shape[1::-1]
            self.centre = (self.centre + ((offsets[:, y, x] + (x, y)) / 16 - 0.5) * side).clip(0, limits)
            self.size = (sizes[:, y, x] * side).clip(10, limits)
        return {"target_bbox": [*self.centre - self.size / 2, *self.size]}


class NanoModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = load_onnx(WEIGHTS / "nanotrack_v2_backbone.onnx")
        self.head = load_onnx(WEIGHTS / "nanotrack_v2_head.onnx")

    def template(self, crop: Tensor) -> None:
        self.zf = self.backbone(crop)

    def track(self, crop: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(self.zf, self.backbone(crop))


class NanoTrack:
    """pysot's interface: BGR in 0 to 255, the template kept in the model, and no `no_grad`."""

    def __init__(self) -> None:
        self.model = NanoModel()
        self.window = np.outer(*[np.hanning(16)] * 2).ravel()
        self.points = np.stack(np.meshgrid(*[16 * (np.arange(16) - 8)] * 2)).reshape(2, -1)

    def init(self, img: np.ndarray, bbox: list[float]) -> None:
        box = np.array(bbox)
        self.centre, self.size, self.fill = box[:2] + box[2:] / 2, box[2:], cv2.mean(img)
        self.model.template(batch(cut(img, self.centre, with_context(*self.size), 127, self.fill)))

    def track(self, img: np.ndarray) -> dict[str, Any]:
        zoom = 127 / with_context(*self.size)
        logits, distances = self.model.track(batch(cut(img, self.centre, 255 / zoom, 255, self.fill)))
        score = logits.reshape(2, -1).softmax(dim=0).data[1].cpu().numpy()
        before, after = distances.detach().cpu().numpy().reshape(2, 2, -1)
        centres, sizes = (self.points + (after - before) / 2) / zoom, (before + after) / zoom
        ratios = with_context(*sizes) * zoom / 127, sizes[0] / sizes[1] * self.size[1] / self.size[0]
        trust = score * np.exp(0.15 * (1 - np.prod([np.maximum(r, 1 / r) for r in ratios], axis=0)))
        best, limits = (0.51 * trust + 0.49 * self.window).argmax(), img.shape[1::-1]
        self.centre = (self.centre + centres[:, best]).clip(0, limits)
        self.size = (self.size + 0.385 * trust[best] * (sizes[:, best] - self.size)).clip(10, limits)
        return {"bbox": [*self.centre - self.size / 2, *self.size], "best_score": score[best]}


TRACKERS = {"siamfc": SiamFC, "vittrack": VitTrack, "nanotrack": NanoTrack}


def main() -> None:
    for name in sys.argv[1:] or TRACKERS:
        results = feint.evaluate(
            TRACKERS[name](), OTB, ["noise", "auto", "auto:eps=4/255"], eps="10/255"
        ).results
        show([row([result]) | {"model": name, "access": result.access} for result in results])


if __name__ == "__main__":
    main()
