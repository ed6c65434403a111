"""A tiny Siamese tracker, written in each of the ways that authors write theirs."""

import threading

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

SIDE, SIZE = 64, 48  # of the search region in the frame, and of its crop


class Net(nn.Module):
    """Scores likeness to the template's colour. A random filter, deaf to flat areas, is its weak spot."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.filters = nn.Conv2d(3, 2, 3, 3, bias=False)
        signs = torch.randn(3, 3, 3, generator=torch.Generator().manual_seed(0)).sign()
        redness = torch.tensor([1.0, -1, 0])[:, None, None].expand(3, 3, 3) / 9
        self.filters.weight.data = gain * torch.stack([redness, signs - signs.mean(dim=(1, 2), keepdim=True)])
        self.norm = nn.BatchNorm2d(2)

    def template(self, crops):
        self.colour = self.filters(crops)[:1, :1, 7:9, 7:9].mean()

    def forward(self, crops):
        features = self.filters(crops)
        self.norm(features)  # in train mode, it writes to its buffers
        redness, texture = features.split(1, dim=1)
        likeness = -F.avg_pool2d((redness - self.colour).abs(), 5, 1, 2, count_include_pad=False)
        return (3 + 35 * likeness + 3 * texture)[:, 0]


def cut(image, centre, side=SIDE):
    left, top = np.round(centre - side / 2).astype(int) + SIDE
    means = image.mean(axis=(0, 1))
    padded = np.dstack([np.pad(image[..., c], SIDE, constant_values=means[c]) for c in range(3)])
    window = Image.fromarray(padded[top : top + side, left : left + side])
    return np.array(window.resize((SIZE, SIZE), Image.Resampling.BILINEAR))


class Base:
    gain = 1.0

    def __init__(self):
        self.net = Net(self.gain)

    def crops(self, image, sides=(SIDE,)):
        crops = np.stack([cut(np.asarray(image), self.centre, side) for side in sides])
        return torch.from_numpy(crops).permute(0, 3, 1, 2) / 255

    def begin(self, image, box):
        self.centre = np.array(box[:2]) + 8.0
        self.net.template(self.crops(image))

    def move(self, cell):
        step = (np.array(divmod(int(cell), 16))[::-1] - 7.5) * SIDE / 16
        self.centre = (self.centre + step).clip(0, (128, 96))
        return [*self.centre - 8, 16, 16]


class Got10k(Base):
    """Three scales, PIL images, `no_grad` and NumPy."""

    is_deterministic = True

    @torch.no_grad()
    def init(self, image, box):
        assert isinstance(image, Image.Image)
        self.begin(image, box)

    @torch.no_grad()
    def update(self, image):
        responses = self.net(self.crops(image, (SIDE - 2, SIDE, SIDE + 2))).cpu().numpy()
        responses[[0, 2]] -= 0.2
        return self.move(responses[responses.max(axis=(1, 2)).argmax()].argmax())

    def track(self, img_files, box, visualize=False):
        raise AssertionError("this runs a whole sequence")


class Pysot(Base):
    """BGR in 0 to 255, a graph that is kept in the network, and `.data`."""

    gain = 1 / 255

    def crops(self, image):
        return super().crops(image[..., ::-1]) * 255

    def init(self, img, bbox):
        self.begin(img, bbox)

    def track(self, img):
        score = self.net(self.crops(img)).sigmoid().data.cpu().numpy()
        return {"bbox": self.move(score.argmax()), "best_score": score.max()}


class Pytracking(Base):
    """Inference mode, writes in place, an argmax in torch, and a template that follows the target."""

    def __init__(self):
        super().__init__()
        self.lock, self.squash = threading.Lock(), lambda scores: scores.sigmoid()

    @torch.inference_mode()
    def initialize(self, image, info):
        self.begin(image, info["init_bbox"])

    @torch.inference_mode()
    def track(self, image, info=None):
        scores = torch.zeros(16, 16)
        scores[:] = self.squash(self.net(self.crops(image)))[0]
        scores *= 0.9
        box, colour = self.move(scores.flatten().max(dim=0)[1].item()), self.net.colour
        self.net.template(self.crops(image))
        self.net.colour = self.net.colour.lerp(colour, 0.99)
        return {"target_bbox": box}


class Learner(Base):
    """Trains its network as it goes, with an optimizer and through `.data`."""

    def init(self, image, box):
        with torch.no_grad():
            self.begin(image, box)
        self.optimizer = torch.optim.SGD(self.net.filters.parameters(), 1e-5)

    def update(self, image):
        scores = self.net(self.crops(image))
        cell = scores.argmax()
        self.optimizer.zero_grad()
        scores.flatten()[cell].neg().backward()
        self.optimizer.step()
        self.net.norm.bias.data.add_(1)
        return self.move(cell)


class Patches(Base):
    """The first layer is linear, on flattened patches, and the box is a soft argmax."""

    def init(self, image, box):
        self.begin(image, box)

    @torch.no_grad()
    def update(self, image):
        patches = self.crops(image).reshape(3, 16, 3, 16, 3).permute(1, 3, 0, 2, 4).reshape(256, 27)
        redness, texture = F.linear(patches, self.net.filters.weight.flatten(1)).detach().T
        weights = (3 * texture - 35 * (redness - self.net.colour).abs()).mul(2).softmax(0).view(16, 16)
        x, y = ((weights.sum(axis) * (torch.arange(16) - 7.5)).sum().item() for axis in (0, 1))
        self.centre = (self.centre + np.array([x, y]) * SIDE / 16).clip(0, (128, 96))
        return [*self.centre - 8, 16, 16]


class Scripted(Pysot):
    """TorchScript, and a peak that is found by comparison."""

    def __init__(self):
        super().__init__()
        self.net.filters = torch.jit.script(self.net.filters)

    @torch.no_grad()
    def track(self, img):
        scores = self.net(self.crops(img)).flatten()
        return self.move((scores == scores.max()).nonzero()[0])
