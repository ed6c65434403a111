"""Each family's detections against its own library's, on random weights, and the attacks' goals."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.core.io.images import to_image, to_tensor
from feint.core.randomness import seeded
from feint.core.vision.preprocessing import probe_photo
from feint.detection.matching import overlaps
from tests.dense import toys as dense

pytestmark = pytest.mark.filterwarnings("ignore")
PHOTO = to_image(probe_photo(64, 96).lerp(dense.photos(1, 96)[0, :, :64], 0.5))


def check(model, boxes, scores, classes, tolerance=1e-4):
    """The detections are the library's, the best is among the candidates, and those have a gradient."""
    output = model(pixels := to_tensor(PHOTO)[None].requires_grad_())
    rows = output.detections[0, :-1]
    theirs = torch.cat([boxes, scores[:, None], classes[:, None]], dim=1).float()
    distances = torch.cdist(rows, theirs, p=torch.inf).amin(dim=0)
    assert len(rows) == len(theirs) > 0 and distances.max() < 100 * tolerance
    best = rows[rows[:, 4].argmax()]
    alike = (output.logits[0, :, int(best[5])].sigmoid() - best[4]).abs() < tolerance
    clipped = output.boxes[0, alike].clamp_min(0).minimum(torch.tensor([96, 64] * 2))
    assert max(overlaps(best[None, :4], each).max() for each in (clipped, output.boxes[0, alike])) > 0.9
    assert torch.autograd.grad(output.logits.logsumexp(dim=1).sum(), pixels)[0].any()


def tiny_backbone(listed=False):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 16, 16), nn.ReLU())
    backbone.out_channels = [32] if listed else 32
    return backbone


@pytest.mark.parametrize("family", ["FasterRCNN", "RetinaNet", "FCOS", "SSD"])
def test_torchvision(family):
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

    anchors, sizes = AnchorGenerator(((32,),), ((1.0,),)), {"min_size": 128, "max_size": 256}
    with seeded(0):
        network = {
            "FasterRCNN": lambda: detection.FasterRCNN(
                tiny_backbone(), 4, rpn_anchor_generator=anchors, **sizes
            ),
            "RetinaNet": lambda: detection.RetinaNet(
                tiny_backbone(), 4, anchor_generator=anchors, score_thresh=0, **sizes
            ),
            "FCOS": lambda: detection.FCOS(
                tiny_backbone(), 4, anchor_generator=anchors, score_thresh=0, **sizes
            ),
            "SSD": lambda: detection.ssd.SSD(tiny_backbone(True), DefaultBoxGenerator([[2]]), (128, 128), 4),
        }[family]().eval()
    (theirs,) = network([to_tensor(PHOTO)])
    check(feint.load_model(network), *(theirs[key].detach() for key in ("boxes", "scores", "labels")))


def test_a_torchvision_name_is_a_detectors():
    model = feint.load_model("torchvision:ssdlite320_mobilenet_v3_large", options={"pretrained": False})
    assert isinstance(model, feint.detection.Detector) and model.classes[1] == "person"


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr", "DeformableDetr", "RTDetr", "Yolos"])
def test_transformers(family, tmp_path):
    import transformers

    small = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
    backbone = (transformers.RTDetrResNetConfig if family == "RTDetr" else transformers.ResNetConfig)(**small)
    options = {
        "backbone_config": backbone,
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "num_queries": 40,
    }
    options |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    if family == "RTDetr":
        options |= {"encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
    if family == "Yolos":
        options = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 16, "image_size": [64, 96]}
    with seeded(0):
        config = getattr(transformers, f"{family}Config")(num_labels=3, **options)
        network = getattr(transformers, f"{family}ForObjectDetection")(config).eval()
    size = {"height": 64, "width": 96} if family == "RTDetr" else {"shortest_edge": 64, "longest_edge": 200}
    processor = getattr(transformers, f"{family}ImageProcessor")(size=size)
    network.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    with torch.no_grad():
        output = network(pixel_values=processor(PHOTO, return_tensors="pt")["pixel_values"])
        (theirs,) = processor.post_process_object_detection(output, 0, [(64, 96)])
    check(feint.load_model(f"hf:{tmp_path}"), *(theirs[key] for key in ("boxes", "scores", "labels")))


@pytest.mark.parametrize(
    ("name", "export"), [("yolo11n", False), ("yolov8n", True), ("yolov10n", False), ("yolov10n", True)]
)
def test_ultralytics(name, export, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "open", Image.open)  # importing Ultralytics replaces it for good
    ultralytics = pytest.importorskip("ultralytics")
    with seeded(0), torch.no_grad():
        wrapper = ultralytics.YOLO(f"{name}.yaml")
        for layer in (layer for layer in wrapper.model.modules() if isinstance(layer, nn.BatchNorm2d)):
            layer.momentum = 1  # so that the random weights give scores that differ
        pixels = nn.functional.pad(to_tensor(PHOTO), (0, 0, 16 * export, 16 * export), value=114 / 255)
        wrapper.model.train()(torch.stack([pixels, *(pixels.roll(shift, 2) for shift in (9, 30, 55))]))
    wrapper.model.eval()
    chosen = {"end2end": True} if name == "yolov10n" else {}
    wrapper.model.end2end = bool(chosen)
    file = wrapper.export(format="onnx", imgsz=96, simplify=False, **chosen) if export else None
    (theirs,) = wrapper.predict(
        np.array(PHOTO)[..., ::-1].copy(),
        imgsz=96,
        conf=1e-5,
        rect=not export,
        max_det=20,
        verbose=False,
        **chosen,
    )
    model = feint.load_model(file or wrapper, size=96, options={"max_detections": 20, "min_score": 1e-5})
    check(model, theirs.boxes.xyxy.clone(), theirs.boxes.conf.clone(), theirs.boxes.cls.clone(), 1e-3)


class FirstYolo(nn.Module):
    """YOLOv5's layout. Its one box marks where the photo lies in the padded input."""

    def forward(self, images):
        down, across = (images[0, 0] != 114 / 255).nonzero().T.float()
        ends = torch.stack([across.min(), down.min(), across.max() + 1, down.max() + 1])
        row = torch.cat([(ends[:2] + ends[2:]) / 2, ends[2:] - ends[:2], torch.tensor([0.5, 0.1, 0.8])])
        return torch.cat([row[None], torch.zeros(1999, 7)])[None]


@pytest.mark.parametrize("shape", [(20, 40), (150, 100)])
def test_the_letterbox_is_inside_the_model_and_is_undone(shape):
    model = feint.load_model(FirstYolo(), task="detection", size=64)
    pixels = model.shrunk(torch.full((3, *shape), 0.9))
    assert max(pixels.shape[1:]) == min(max(shape), 64)
    assert model(pixels[None]).detections[0, 0].tolist() == pytest.approx(
        [0, 0, *pixels.shape[:0:-1], 0.4, 1], abs=1e-4
    )


@pytest.mark.parametrize("attack", ["auto", "tog", "dag:steps=40"])
def test_each_goal_is_met_in_its_own_way(attack):
    def outcome(goal):
        metrics = feint.evaluate(dense.Grid(), dense.boxed(2), attack, eps=12 / 255, goal=goal).metrics
        return metrics["lost"].value, metrics["invented"].value - metrics["clean_invented"].value

    vanish, fabricate, mislabel = map(outcome, ("vanish", "fabricate", "mislabel"))
    assert vanish[0] > 0.5 and vanish[1] <= 0
    assert fabricate[1] > 2 and fabricate[0] < vanish[0]
    assert mislabel[0] > 0.5 and mislabel[1] > vanish[1] + 2


def test_fastestdet_has_its_published_figures(shared):
    model, options = str(shared / "data/weights/detection/fastestdet.onnx"), {"max_detections": 100}
    metrics = feint.evaluate(model, shared / "data/coco", "none", normalize=False, options=options).metrics
    assert [metrics[f"clean_{name}"].value for name in ("map", "ap50")] == pytest.approx(
        [0.193, 0.345], abs=5e-4
    )
