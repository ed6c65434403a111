"""RAFT (Teed and Deng 2020, arXiv:2003.12039) through torchvision."""

import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.flow.models.base import Approximation, FlowModel
from feint.flow.models.raft_loop import encode, refine

MAX_PIXELS = 1920 * 1088  # the correlation volume grows with the square of this: 5.6 GB here
FEWEST_ITERATIONS = 6  # with fewer, the approximation misleads the search

_RENAMES = {
    r"^fnet\.": "feature_encoder.",
    r"^cnet\.": "context_encoder.",
    r"^(\w+_encoder)\.conv1\.": r"\1.convnormrelu.0.",
    r"^(\w+_encoder)\.norm1\.": r"\1.convnormrelu.1.",
    r"^(\w+_encoder)\.conv2\.": r"\1.conv.",
    r"(layer\d\.\d)\.conv(\d)\.": r"\1.convnormrelu\2.0.",
    r"(layer\d\.\d)\.norm(\d)\.": r"\1.convnormrelu\2.1.",
    r"\.encoder\.convc(\d)\.": r".motion_encoder.convcorr\1.0.",
    r"\.encoder\.convf(\d)\.": r".motion_encoder.convflow\1.0.",
    r"\.encoder\.conv\.": ".motion_encoder.conv.0.",
    r"\.gru\.conv([zrq])\.": r".recurrent_block.convgru1.conv\1.",
    r"\.gru\.conv([zrq])(\d)\.": r".recurrent_block.convgru\2.conv\1.",
    r"^update_block\.mask\.0\.": "mask_predictor.convrelu.0.",
    r"^update_block\.mask\.2\.": "mask_predictor.conv.",
}


def torchvision_keys(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The authors' checkpoints under torchvision's names; torchvision's own pass unchanged."""
    renamed = {}
    for key, tensor in weights.items():
        if ".norm3." in key:  # the large model lists the norm of each shortcut twice
            continue
        for old, new in _RENAMES.items():
            key = re.sub(old, new, key)
        renamed[key] = tensor
    return renamed


class Raft(FlowModel):
    """Verdicts come from torchvision's own forward pass, and searches from `refine`."""

    multiple, min_side, sample_size = 8, 128, (128, 192)

    def __init__(self, network: nn.Module, iterations: int = 12) -> None:
        super().__init__(network)
        self.iterations, self.streamlined = iterations, False
        self._second: tuple[Tensor, Tensor] | None = None

    def estimate(self, first: Tensor, second: Tensor) -> Tensor:
        flow = self.network(_signed(first), _signed(second), num_flow_updates=self.iterations)[-1]
        self.network.corr_block.corr_pyramid = []  # it would keep the volume, and its graph, alive
        return flow

    def approximate(self, first: Tensor, second: Tensor, how: Approximation) -> Tensor:
        iterations = max(round(how.depth * self.iterations), min(self.iterations, FEWEST_ITERATIONS))
        features = self._features(_signed(second))
        return refine(self.network, _signed(first), features, iterations, through=how.through)

    def _features(self, second: Tensor) -> Tensor:
        """The second frame's features. The search's copy keeps them for as long as that frame stays."""
        if second.requires_grad or not self.streamlined:
            return encode(self.network.feature_encoder, second)
        if self._second is None or not torch.equal(self._second[0], second):
            self._second = second, encode(self.network.feature_encoder, second)
        return self._second[1]

    def streamline(self) -> None:
        self.streamlined = True
        for module in self.network.modules():
            if type(module) is nn.InstanceNorm2d and not (module.affine or module.track_running_stats):
                module.forward = partial(_instance_norm, eps=module.eps)  # type: ignore[method-assign]


def _signed(frames: Tensor) -> Tensor:
    if frames.shape[2] * frames.shape[3] > MAX_PIXELS:
        raise InputError(
            f"{frames.shape[3]} x {frames.shape[2]} is over RAFT's limit of {MAX_PIXELS:,} pixels; "
            "let it work on smaller frames with --size HEIGHTxWIDTH"
        )
    return 2 * frames - 1


def _instance_norm(images: Tensor, eps: float) -> Tensor:
    """Batch norm of one image at a time: the same values, but it keeps the channels-last layout."""
    normed = [F.batch_norm(image, None, None, training=True, eps=eps) for image in images.split(1)]
    return normed[0] if len(normed) == 1 else torch.cat(normed)
