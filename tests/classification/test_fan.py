import argparse
import json

import pytest
import torch

from feint.classification.models.fan import SIZES, create_fan, official_keys
from feint.core.engine.precision import build
from feint.core.errors import InputError
from feint.core.io.weights import load_weights, read_weights
from tests.parity import seeded_normal, synthetic_weights

TINY = ["fan_tiny_12_p16_224", "fan_tiny_8_p4_hybrid"]


def filled(name, classes=1000):
    with torch.device("meta"):
        network = create_fan(name, classes)
    weights = synthetic_weights(network.to_empty(device="cpu"), near_one=("weight", "gamma", "temperature"))
    network.load_state_dict(weights)
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize("name", SIZES)
def test_keys_shapes_and_logits_are_the_published_networks(name, shared):
    folder = shared / "reference/fan"
    listed = dict(line.split("\t") for line in (folder / f"{name}.tsv").read_text().splitlines()[1:])
    expected = json.loads((folder / "parity.json").read_text())["models"][name]["logits"]
    network = filled(name)
    assert {k: "x".join(map(str, v.shape)) or "scalar" for k, v in network.state_dict().items()} == listed
    logits = network(seeded_normal("image", (1, 3, 224, 224)))
    torch.testing.assert_close(logits[0, ::25], torch.tensor(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("second_layout", [False, True])
def test_a_file_in_a_published_layout_loads(tmp_path, second_layout):
    source = filled(TINY[0], 10)
    weights = source.state_dict()
    if second_layout:
        weights = {key.replace("pos_embed.", "pos_embeder."): value for key, value in weights.items()}
        for key in [key for key in weights if key.startswith("cls_attn_blocks") and ".q." in key]:
            thirds = [weights.pop(key.replace(".q.", f".{name}.")) for name in "qkv"]
            weights[key.replace(".q.", ".qkv.")] = torch.cat(thirds)
    path = tmp_path / "fan_vit_tiny.pth.tar"
    weights = {f"module.{key}": value for key, value in weights.items()}
    torch.save({"epoch": 299, "state_dict": weights, "args": argparse.Namespace(lr=0.002)}, path)
    network = create_fan(TINY[0], 10).eval()
    load_weights(network, official_keys(read_weights(path)), path)
    images = seeded_normal("image", (1, 3, 64, 64))
    torch.testing.assert_close(network(images), source(images))


@pytest.mark.parametrize("name", TINY)
def test_logits_depend_on_neither_the_batch_nor_the_memory_layout(name):
    network, images = filled(name, 10), seeded_normal("image", (2, 3, 64, 96))
    together = network(images.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(together[1:], network(images[1:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_the_searchs_copies_have_the_same_logits_and_gradient_and_spare_the_original(name):
    def step(network, shape):
        images = seeded_normal("image", shape).requires_grad_()
        logits = network(images)
        return logits.detach(), torch.autograd.grad(logits[:, 3].sum(), images)[0]

    network, shapes = filled(name, 10), [(2, 3, 64, 96), (1, 3, 32, 32)]
    before = [step(network, shape) for shape in shapes]
    for plan, tolerance in {"fp32-rewritten": 1e-4, "bf16": 0.1}.items():
        rewritten = build(network, plan, lambda copy: copy(torch.zeros(shapes[0])))
        for shape, expected in zip(shapes, before, strict=True):
            for ours, theirs in zip(step(rewritten, shape), expected, strict=True):
                assert (ours - theirs).norm() < tolerance * theirs.norm()
    torch.testing.assert_close(step(network, shapes[0]), before[0], atol=0, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_a_lone_images_gradient_matches_finite_differences(name):
    network = filled(name, 10).double()
    image, direction = (seeded_normal(seed, (1, 3, 32, 32)).double() for seed in ("image", "direction"))
    slope = (network(image + 1e-5 * direction) - network(image - 1e-5 * direction))[0, 3] / 2e-5
    [gradient] = torch.autograd.grad(network(image.requires_grad_())[0, 3], image)
    assert float((gradient * direction).sum()) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize("name", TINY)
def test_training_reaches_every_weight(name):
    network = create_fan(name, 10)
    network(seeded_normal("image", (2, 3, 32, 32))).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())


def test_an_unknown_name_is_offered_the_nearest():
    with pytest.raises(InputError, match="fan_tiny_12_p16_224"):
        create_fan("fan_tiny_12_p16")
