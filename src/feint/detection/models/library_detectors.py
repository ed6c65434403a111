"""torchvision's and transformers' detectors. One pass gives their own detections and the candidates."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.bpda import Undetached
from feint.detection.models.base import (
    ABSENT,
    Candidates,
    Detector,
    from_centres,
    log_odds,
    rows_of,
    softmax_log_odds,
)


class TorchvisionDetector(Detector):
    """Faster R-CNN, RetinaNet, FCOS or SSD. Their own transform resizes and normalises."""

    threshold = 0.5

    def detect(self, images: Tensor) -> tuple[Candidates, Sequence[Tensor]]:
        found, detections = zip(*map(self._one, images), strict=True)
        most = max(len(logits) for _, logits in found)  # the number of proposals varies
        boxes, logits = (
            torch.stack([F.pad(each[part], (0, 0, 0, most - len(each[part])), value=fill) for each in found])
            for part, fill in enumerate((0, ABSENT))
        )
        return Candidates(boxes, logits), detections

    def _one(self, image: Tensor) -> tuple[Candidates, Tensor]:
        network, seen = self.network, dict[str, Any]()
        two_stages = hasattr(network, "roi_heads")
        watched = (
            ("roi_heads.box_roi_pool", "roi_heads.box_predictor")
            if two_stages
            else ("head", "anchor_generator")
        )
        with ExitStack() as hooks:
            for name in ("transform", *watched):
                hook = lambda _, inputs, output, name=name: seen.update({name: (inputs, output)})  # noqa: E731
                hooks.enter_context(network.get_submodule(name).register_forward_hook(hook))
            (final,) = network([image])
        boxes, logits = (
            self._second_stage(*map(seen.get, watched))
            if two_stages
            else self._dense(*map(seen.get, watched))
        )
        height, width = seen["transform"][1][0].image_sizes[0]
        boxes = boxes * boxes.new_tensor([image.shape[2] / width, image.shape[1] / height] * 2)
        return Candidates(boxes, logits), rows_of(final["boxes"], final["scores"], final["labels"])

    def _dense(self, head: Any, anchors: Any) -> Candidates:
        outputs, network = {name: each[0].float() for name, each in head[1].items()}, self.network
        logits, offsets, anchors = outputs["cls_logits"], outputs["bbox_regression"], anchors[1][0].float()
        if "bbox_ctrness" in outputs:  # FCOS
            scores = (F.logsigmoid(logits) + F.logsigmoid(outputs["bbox_ctrness"])).div(2).exp()
            return Candidates(network.box_coder.decode(offsets, anchors), log_odds(scores))
        softmax = hasattr(network, "neg_to_pos_ratio")  # SSD
        return Candidates(
            network.box_coder.decode_single(offsets, anchors), _foreground(logits) if softmax else logits
        )

    def _second_stage(self, pool: Any, predictor: Any) -> Candidates:
        logits, offsets = (each.float() for each in predictor[1])
        logits, boxes = _foreground(logits), self.network.roi_heads.box_coder.decode(offsets, pool[0][1])
        return Candidates(
            boxes[torch.arange(len(logits), device=logits.device), logits.argmax(dim=1)], logits
        )


def _foreground(logits: Tensor) -> Tensor:
    """The background, which comes first, is no detection."""
    return F.pad(softmax_log_odds(logits)[:, 1:], (1, 0), value=ABSENT)


class TransformersDetector(Detector):
    """DETR and its kin, which have a query for each detection and no suppression."""

    threshold = 0.5
    processor: Any

    def detect(self, images: Tensor) -> tuple[Candidates, Sequence[Tensor]]:
        # Some detach their first queries and boxes, which would leave a partial gradient.
        with Undetached() if images.requires_grad else nullcontext():
            output = self.network(pixel_values=self.normalised(self.resized(images)))
        logits, size = output.logits.float(), images.shape[2:]
        boxes = from_centres(output.pred_boxes.float()) * logits.new_tensor(size[::-1] * 2)
        output.logits, output.pred_boxes = logits.detach(), output.pred_boxes.detach().float()
        final = self.processor.post_process_object_detection(output, 0, [size] * len(images))
        softmax = logits.shape[-1] > self.network.config.num_labels  # its last class is "no object"
        found = Candidates(boxes, softmax_log_odds(logits)[..., :-1] if softmax else logits)
        return found, [rows_of(each["boxes"], each["scores"], each["labels"]) for each in final]
