import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import feint
from tests import toys


def photo(height, width):
    return Image.fromarray(np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8))


def network_input(model, image):
    return (model.pixels(image, 3) - model.mean[0]) / model.std[0]


@pytest.mark.parametrize("shape", [(299, 299), (375, 501), (640, 231)])
def test_preprocessing_equals_each_librarys_own(shape):
    untrained = {"options": {"pretrained": False}}
    model = feint.load_model("timm:resnet18.a1_in1k", **untrained)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    assert torch.allclose(network_input(model, photo(*shape)), theirs(photo(*shape)), atol=1e-5)
    theirs = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    model = feint.load_model("torchvision:squeezenet1_1", **untrained)
    assert torch.allclose(network_input(model, photo(*shape)), theirs(photo(*shape)), atol=1e-5)


@pytest.mark.parametrize("family", ["ViT", "ConvNext"])
def test_a_transformers_model_equals_its_own_pipeline(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    small = (
        {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        if family == "ViT"
        else {"hidden_sizes": [8] * 4, "depths": [1] * 4}
    )
    network = getattr(transformers, f"{family}ForImageClassification")(
        getattr(transformers, f"{family}Config")(**small)
    )
    processor = getattr(transformers, f"{family}ImageProcessor")(
        **({} if family == "ViT" else {"size": {"shortest_edge": 224}})
    )
    network.eval().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model, image = feint.load_model(f"hf:{tmp_path}"), photo(300, 400)
    theirs = processor(image, return_tensors="pt")["pixel_values"]
    assert (network_input(model, image) - theirs).abs().mean() < 0.01
    assert torch.allclose(model(model.pixels(image, 3)[None]), network(theirs).logits, atol=0.01)


def test_only_larger_photos_are_resized_before_the_attack():
    model = feint.load_model(toys.convnet(), size=8)
    assert [model.pixels(photo(*shape), 3).shape[1:] for shape in [(20, 30), (8, 8), (4, 6)]] == [
        (8, 8),
        (8, 8),
        (4, 6),
    ]
    small = torch.rand(3, 3, 4, 4)
    assert feint.attack(model, small, eps=0.2).shape == small.shape
    assert feint.evaluate(model, small, eps=0.3).metrics["robust_accuracy"].value == 0


def test_a_bare_network_needs_its_normalisation_stated():
    with pytest.raises(feint.InputError, match="normalize"):
        feint.attack(torchvision.models.squeezenet1_1(), torch.rand(1, 3, 32, 32))
    images, network = toys.images(3), toys.convnet()
    for stated in ((0.5, 0.25), "0.5,0.5,0.5,0.25,0.25,0.25"):
        assert torch.allclose(
            feint.load_model(network, normalize=stated)(images), network((images - 0.5) / 0.25)
        )


def test_an_onnx_classifier_is_as_fragile_as_its_source(tmp_path):
    pytest.importorskip("onnx")
    data = toys.labelled(toys.convnet())
    torch.onnx.export(toys.convnet(), (data[0][:1],), tmp_path / "a.onnx", dynamo=False)
    ours, theirs = (
        feint.evaluate(model, data, "pgd", precision="fp32", normalize=False)
        for model in (tmp_path / "a.onnx", toys.convnet())
    )
    assert ours.metrics["robust_accuracy"] == theirs.metrics["robust_accuracy"]


def test_deit_tiny_has_its_known_accuracy_and_none_under_attack(shared):
    result = feint.run(
        {
            "models": "timm:deit_tiny_patch16_224.fb_in1k",
            "data": shared / "data/imagenet",
            "attacks": ["none", "auto"],
            "attack_limit": 8,
        }
    )
    assert result.results[0].metrics["clean_accuracy"].value == 104 / 128
    assert result.results[1].metrics["robust_accuracy"].value == 0


@pytest.mark.parametrize(
    ("name", "eps", "floor", "autoattack"), [("cifar", 2 / 255, 0.485, 0.505), ("mnist", 0.3, 0.76, 0.765)]
)
def test_auto_lies_between_the_proved_floor_and_autoattack(shared, name, eps, floor, autoattack):
    from benchmarks.robust_models import published

    model, images, labels = published(name, shared)
    figure = feint.evaluate(model, (images, labels), eps=eps).metrics["robust_accuracy"].value
    assert floor <= figure <= autoattack + 0.0051
