"""Named models against their libraries' own pipelines."""

import json

import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn

import feint
from benchmarks.preprocessing import compare
from feint.classification.models.named import resize_head
from feint.core.io.images import to_image, to_tensor
from feint.core.vision.preprocessing import Preprocessing, probe_photo

transformers = pytest.importorskip("transformers")
RANDOM = {"pretrained": False}
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


@pytest.mark.parametrize(
    "family", ["MobileViT", "EfficientNet", "Levit", "PoolFormer", "Perceiver", "ConvNext", "TimmWrapper"]
)
def test_a_processor_is_matched(family):
    assert compare(f"hf:{family}ImageProcessor")["verdict"] == "matches"


@pytest.mark.parametrize("name", ["timm:test_vit.r160_in1k", "torchvision:shufflenet_v2_x0_5"])
def test_a_librarys_transform_is_matched(name):
    assert compare(name)["verdict"] == "matches"


@pytest.mark.parametrize(("family", "reason"), [("TextNet", "depends on"), ("Siglip2", "not just an image")])
def test_a_processor_that_cannot_be_matched_is_refused(family, reason):
    assert reason in compare(f"hf:{family}ImageProcessor")["verdict"]


def test_a_crop_fraction_over_one_pads_as_timm_does():
    photo = to_image(probe_photo(90, 100))
    transform = timm.data.create_transform(
        64, crop_pct=1.15, interpolation="bicubic", mean=(0,) * 3, std=(1,) * 3
    )
    ours = Preprocessing((64, 64), 1.15)
    assert torch.equal(to_tensor(ours.photo(photo)), transform(photo))
    assert torch.allclose(ours.batch(to_tensor(photo)[None])[0], transform(photo), atol=2 / 255)


def test_a_sliver_is_cut_before_it_is_enlarged():
    model = feint.load_model("timm:test_resnet.r160_in1k", options=RANDOM)
    for sliver in (Image.new("RGB", (2_000_000, 1), "white"), torch.ones(3, 2_000_000, 1)):
        assert torch.allclose(model.pixels(sliver, 3), torch.ones(3, 160, 160))


def vit(folder, **head):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **TINY, **head)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder)
    return f"hf:{folder}"


def test_an_untrained_head_is_never_scored(tmp_path):
    with pytest.raises(feint.InputError, match="untrained"):
        feint.load_model(vit(tmp_path / "hf", num_labels=4), classes=list("abc"))
    with pytest.raises(feint.InputError, match="untrained"):
        feint.load_model("torchvision:squeezenet1_1", classes=list("abc"))
    headless = timm.create_model("test_resnet", num_classes=0)
    headless.pretrained_cfg["num_classes"] = 0
    timm.models._hub.save_for_hf(headless, tmp_path / "timm", safe_serialization=True)
    for classes in (None, list("abc")):
        with pytest.raises(feint.InputError, match="no trained classification head"):
            feint.load_model(f"timm:local-dir:{tmp_path}/timm", classes=classes)


def test_a_multi_label_head_is_judged_only_on_request(tmp_path):
    name = vit(tmp_path, num_labels=3, problem_type="multi_label_classification")
    with pytest.raises(feint.InputError, match="multi-label"):
        feint.load_model(name)
    assert feint.load_model(name, options={"top1": True})(torch.rand(1, 3, 8, 8)).shape == (1, 3)


@pytest.mark.parametrize("name", ["googlenet", "mnasnet0_5", "squeezenet1_1"])
def test_a_fine_tuned_torchvision_model_is_rebuilt_as_it_was(tmp_path, name):
    # What torchvision's builder sets beside its published weights.
    published = {"transform_input": True, "aux_logits": False, "init_weights": False}
    network = torchvision.models.get_model(name, **(published if name == "googlenet" else {}))
    resize_head(network, 3)
    images = torch.rand(4, 3, 32, 32)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    network(images)  # without statistics, random weights ignore their input
    torch.save(network.eval().state_dict(), tmp_path / "a.pth")
    model = feint.load_model(f"torchvision:{name}", weights=tmp_path / "a.pth", classes=list("abc"), size=32)
    assert torch.allclose(model(images), network((images - model.mean) / model.std), atol=1e-5)


WORDS = ["<pad>", "<unk>", "cat", "dog", "red", "fox", "ostrich", "tench", "a", "photo", "</s>"]


def zero_shot(folder, family):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 10)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    text = TINY | {"vocab_size": 11, "eos_token_id": 10, "bos_token_id": 1, "max_position_embeddings": 64}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=TINY | {"image_size": 16, "patch_size": 8}
    )
    torch.manual_seed(0)
    network = getattr(transformers, f"{family}Model")(config).eval()
    side = {"height": 16, "width": 16}
    processor = getattr(transformers, f"{family}ImageProcessor")(size=side, crop_size=side)
    for part in (network, tokenizer, processor):
        part.save_pretrained(folder)
    return transformers.ZeroShotImageClassificationPipeline(
        model=network, tokenizer=tokenizer, image_processor=processor, device="cpu"
    )


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_zero_shot_scores_equal_transformers_own(tmp_path, family):
    pipeline, photo, names = (
        zero_shot(tmp_path, family),
        to_image(probe_photo(40, 50)),
        ["cat", "red fox", "dog"],
    )
    theirs = {row["label"]: row["score"] for row in pipeline(photo, names, hypothesis_template="a {} photo")}
    model = feint.load_model(f"hf:{tmp_path}", classes=names, options={"prompt": "a {} photo"})
    logits = model(model.pixels(photo, 3)[None])[0]
    ours = logits.sigmoid() if family == "Siglip" else logits.softmax(0)
    assert ours.tolist() == pytest.approx([theirs[name] for name in names], abs=1e-5)
    assert not any("text_model" in key for key in model.state_dict())


@pytest.mark.parametrize(
    ("folders", "words"),
    [(["cat", "red_fox"], ["cat", "red fox"]), (["n01440764", "n01518878"], ["tench", "ostrich"])],
)
def test_zero_shot_takes_the_datas_class_names(tmp_path, folders, words):
    pipeline, name = zero_shot(tmp_path / "model", "Siglip"), f"hf:{tmp_path}/model"
    for number in range(8):
        photo = to_image(torch.rand(3, 1, 1).expand(3, 20, 20))
        for folder in folders:
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
        answer = words.index(pipeline(photo, words)[0]["label"])
        photo.save(tmp_path / "data" / folders[answer] / f"{number}.png")
    run = feint.evaluate(name, tmp_path / "data", "fgsm", eps=0.1)
    assert run.metrics["clean_accuracy"].value == 1
    assert f"This is a photo of {words[0]}." in json.dumps(run.warnings)
    with pytest.raises(feint.InputError, match="--classes"):
        feint.evaluate(name, torch.rand(2, 3, 16, 16), "none")
