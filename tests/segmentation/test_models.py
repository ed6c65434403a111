"""Segmenters against their own libraries, and the attacks against closed forms."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import feint
from feint.core.io.images import to_image, to_tensor
from feint.core.randomness import seeded
from feint.core.vision.preprocessing import probe_photo
from feint.segmentation.attacks import objectives
from tests.dense import toys as dense

pytestmark = pytest.mark.filterwarnings("ignore")
PHOTO = to_image(probe_photo(64, 96))


@torch.no_grad()
def test_torchvision_gives_its_own_logits():
    from torchvision.models.segmentation import LRASPP_MobileNet_V3_Large_Weights as Weights

    model = feint.load_model("torchvision:lraspp_mobilenet_v3_large", options={"pretrained": False})
    pixels = to_tensor(PHOTO)[None]
    theirs = F.interpolate(
        model.network(Weights.DEFAULT.transforms()(pixels))["out"], (64, 96), mode="bilinear"
    )
    assert model.classes[1] == "aeroplane" and torch.allclose(
        model(pixels), theirs, atol=1e-4 * theirs.abs().max()
    )


@torch.no_grad()
def test_transformers_gives_its_own_map(tmp_path):
    import transformers

    sizes = {
        "hidden_sizes": [8] * 4,
        "depths": [1] * 4,
        "num_attention_heads": [1] * 4,
        "decoder_hidden_size": 8,
    }
    with seeded(0):
        config = transformers.SegformerConfig(num_labels=5, initializer_range=0.5, **sizes)
        (network := transformers.SegformerForSemanticSegmentation(config).eval()).save_pretrained(tmp_path)
    (processor := transformers.SegformerImageProcessor(size={"height": 128, "width": 128})).save_pretrained(
        tmp_path
    )
    (theirs,) = processor.post_process_semantic_segmentation(
        network(**processor(PHOTO, return_tensors="pt")), [(64, 96)]
    )
    ours = feint.load_model(f"hf:{tmp_path}")(to_tensor(PHOTO)[None]).argmax(dim=1)[0]
    assert len(theirs.unique()) > 1 and (ours == theirs).float().mean() > 0.97  # it resizes bytes


class Then(dense.Segmenter):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def forward(self, images):
        return self.last(super().forward(images))


def exported(folder):
    torch.onnx.export(dense.Segmenter().eval(), (dense.photos(1),), folder / "net.onnx", verbose=False)
    return str(folder / "net.onnx")


FORMS = {
    "dict": lambda _: Then(lambda logits: {"aux": logits[:, :2], "out": logits}),
    "probabilities": lambda _: Then(lambda logits: logits.softmax(dim=1)),
    "channels last": lambda _: Then(lambda logits: logits.permute(0, 2, 3, 1)),
    "onnx": exported,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_plain_networks_figures(form, tmp_path):
    plain, other = (
        feint.evaluate(model, dense.masked(1), "fgsm", task="segmentation", normalize=False)
        .metrics["miou"]
        .value
        for model in (dense.Segmenter(), FORMS[form](tmp_path))
    )
    assert other == pytest.approx(plain, abs=0.01) and plain < 0.9


@pytest.mark.parametrize("attack", ["auto", "sea:steps=20", "segpgd", "cospgd"])
def test_an_attack_reaches_the_optimum_of_a_linear_model(attack):
    with seeded(0):
        model, images, eps = nn.Conv2d(3, 2, 1).requires_grad_(False), dense.photos(1), 0.05
    model.bias -= model(images).mean(dim=(0, 2, 3))
    margins = model(images).diff(dim=1)[:, 0]
    safe = (margins.abs() > eps * model.weight.diff(dim=0).abs().sum()).float().mean()
    run = feint.evaluate(model, (images, (margins > 0).long()), attack, eps=eps, task="segmentation")
    assert 0 < safe < 1 and run.metrics["pixel_accuracy"].value == pytest.approx(float(safe), abs=2e-3)


def test_the_losses_are_the_papers():
    logits = torch.tensor([[1.0, 0, -1], [0, 2, 1]]).T.view(1, 3, 1, 2)
    labels, shares = torch.zeros(1, 1, 2).long(), logits.softmax(dim=1)[0, :, 0].T
    at = objectives.Pixels(
        logits, labels, logits.argmax(dim=1) == labels, -shares[:, 0].log().view(1, 1, 2), 0.5
    )
    hot = torch.tensor([1.0, 0, 0])
    middle = (shares + hot) / 2
    divergence = ((shares * (shares / middle).log()).sum(dim=1) - middle[:, 0].log()) / 2
    assert torch.allclose(objectives.jensen_shannon(at) + np.log(2), divergence)
    assert torch.allclose(objectives.cospgd(at), at.entropy * torch.cosine_similarity(shares, hot))
    assert torch.allclose(objectives.segpgd(at), at.entropy * torch.tensor([0.75, 0.25]))


def test_espnet_has_its_published_figures(shared):
    camvid = shared / "data/camvid"
    model = str(shared / "data/weights/segmentation/espnet-camvid.onnx")
    metrics = feint.evaluate(
        model, camvid / "test", "none", labels=camvid / "testannot", normalize=False
    ).metrics
    assert [metrics[f"clean_{name}"].value for name in ("miou", "pixel_accuracy")] == pytest.approx(
        [0.5797, 0.8956], abs=1e-4
    )


@torch.no_grad()
def test_mask2former_gives_its_own_map(tmp_path):
    import transformers

    stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "out_indices": [1, 2, 3, 4]}
    widths = dict.fromkeys(("hidden_dim", "feature_size", "mask_feature_size", "dim_feedforward"), 32)
    layers = {
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_feedforward_dim": 32,
        "num_queries": 6,
        "init_std": 1.0,
    }
    with seeded(0):
        backbone = transformers.ResNetConfig(**stages)
        config = transformers.Mask2FormerConfig(backbone_config=backbone, num_labels=4, **widths, **layers)
        network = transformers.Mask2FormerForUniversalSegmentation(config).eval()
        for name, weight in network.named_parameters():  # or every query would give the same
            if weight.ndim > 1:
                weight.normal_(std=10 if "queries" in name else 2 / weight[0].numel() ** 0.5)
        network.save_pretrained(tmp_path)
    (processor := transformers.Mask2FormerImageProcessor(size={"height": 64, "width": 96})).save_pretrained(
        tmp_path
    )
    output = network(pixel_values=processor(PHOTO, return_tensors="pt")["pixel_values"])
    (theirs,) = processor.post_process_semantic_segmentation(output, [(64, 96)])
    ours = feint.load_model(f"hf:{tmp_path}")(to_tensor(PHOTO)[None]).argmax(dim=1)[0]
    assert len(theirs.unique()) > 1 and (ours == theirs).float().mean() > 0.97


@pytest.mark.parametrize("attack", ["auto:steps=10", "pgd"])
def test_large_logits_do_not_weaken_an_attack(attack):
    def left(scale):
        (model := dense.Segmenter()).register_forward_hook(lambda _, given, logits: scale * logits)
        run = feint.evaluate(model, dense.masked(2), attack, eps=1 / 255, task="segmentation")
        return run.metrics["miou"].value

    assert left(1e6) == pytest.approx(left(1), abs=0.02)
