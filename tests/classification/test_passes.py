"""No image passes through the model more often than it must."""

from collections import Counter

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import feint
from feint.classification.attacks.batch import ImageBatch
from feint.classification.data.examples import Examples
from feint.classification.task import TASK
from feint.core.attacks.smoothing import smoothable
from feint.core.engine import FRESH_PASSES, Engine, running
from feint.core.engine.memory import KnownOutputs
from feint.core.engine.precision import PLANS
from feint.core.io.images import write_png
from feint.core.randomness import Dice, seeded
from feint.core.specs import DataSpec
from feint.core.threats import Linf
from tests import toys
from tests.classification.test_masking import Masked


def figures(result):
    return {name: each.value for name, each in result.metrics.items()}


@pytest.mark.parametrize("attack", ["fgsm", "ifgsm:steps=3", "pgd:steps=3", "auto"])
def test_a_search_in_float32_is_the_clean_pass_and_the_verdict(attack, monkeypatch, tmp_path):
    images, labels = toys.labelled(toys.convnet())
    labels[::4] = (labels[::4] + 1) % 5
    options = {"eps": 0.2 if attack == "auto" else 3 / 255, "precision": "fp32"}
    expected = feint.evaluate(toys.convnet(), (images, labels), attack, **options)
    monkeypatch.setattr(running, "COSTLY_PASS", 0)
    model, seen = toys.convnet(), Counter()
    model.register_forward_pre_hook(
        lambda _, x: seen.update(each.detach().numpy().tobytes() for each in x[0])
    )
    result = feint.evaluate(model, (images, labels), attack, out=tmp_path, **options)
    assert figures(result) == pytest.approx(figures(expected))
    # The model is checked on the first image.
    assert {seen[image.numpy().tobytes()] for image in images[1:]} == {1}
    if attack in ("fgsm", "auto"):  # the others can step back to a point that they have met
        del seen[images[0].numpy().tobytes()]
        assert sum(seen.values()) - len(seen) <= 1


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6, unique=True), max_size=5))
def test_known_outputs_are_the_models_own(batches):
    known, asked = KnownOutputs(), []

    def run(inputs):
        asked.extend(inputs[:, 0].tolist())
        return inputs * 2

    for batch in batches:
        inputs = torch.tensor(batch)[:, None].float()
        outputs = known.completed(inputs, run)
        assert torch.equal(outputs, inputs * 2)
        outputs.zero_()
    assert len(asked) == len(set(asked))


def test_a_random_model_that_falls_easily_takes_few_draws():
    noisy = Masked(toys.convnet(), lambda network, x: network(x + 0.01 * torch.randn_like(x)))
    (result,) = feint.evaluate(noisy, toys.labelled(toys.convnet()), eps=0.2).results
    assert result.metrics["robust_accuracy"].value == 0
    assert result.cost.forward <= result.n * (FRESH_PASSES + 15)


def test_photos_that_were_decoded_ahead_are_decoded_once(tmp_path, monkeypatch):
    for number, image in enumerate(toys.images(6)):
        write_png(tmp_path / f"{number}.png", image)
    data = TASK.open_data(DataSpec(path=tmp_path), feint.load_model(toys.convnet()))
    expected, read, prepared = torch.stack(data.load(range(6))[0]), [], Examples._prepared
    monkeypatch.setattr(Examples, "_prepared", lambda self, at: read.append(at) or prepared(self, at))
    data.prefetch([0, 1, 2])
    data.prefetch([3, 4, 5])
    assert torch.equal(torch.stack(data.load([0, 1, 2])[0] + data.load([3, 4, 5])[0]), expected)
    assert sorted(read) == list(range(6))


@pytest.mark.parametrize("plan", PLANS)
def test_the_fast_paths_own_kernels_are_not_taken_for_masks(plan):
    with seeded("vit"):
        model = timm.create_model("vit_tiny_patch16_224", img_size=128, depth=2, num_classes=7).eval()
        images = torch.rand(2, 3, 128, 128)
    engine = Engine(model.requires_grad_(False), plan)
    batch = ImageBatch(engine, images, model(images).argmax(dim=1), Dice.of(0, "ab"), 0)
    assert engine.plan == plan and smoothable(batch.problem(Linf(0.01))) == set()
