import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from skimage import exposure, filters

from feint.core.errors import InputError
from feint.core.io.images import to_image, to_tensor
from feint.core.parts import Registry
from feint.core.randomness import seeded
from feint.core.task import Defence
from feint.defences import DEFENCES, FOR_CLASSIFIERS

EVERY = [*DEFENCES, *FOR_CLASSIFIERS]
STEADY = [kind for kind in DEFENCES if kind.name != "random-resize"]
create = Registry("defence", Defence, *DEFENCES).create


def scenes(count=2, channels=3, height=40, width=48):
    """Smooth shapes with some grain, on the 8-bit grid."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, channels, 5, 5, generator=generator)
    smooth = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return ((0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=generator)) * 255).round() / 255


@pytest.mark.parametrize("kind", EVERY)
@settings(max_examples=12)
@given(st.sampled_from([1, 3]), st.integers(4, 40), st.integers(4, 40), st.sampled_from([None, 0.0, 1.0]))
def test_any_image_keeps_its_shape_and_range_and_is_left_alone(kind, channels, height, width, flat):
    images = scenes(2, channels, height, width)
    images = images if flat is None else images.fill_(flat)
    before = images.clone()
    output = kind()(images)
    assert output.shape == images.shape and output.dtype == torch.float32
    assert output.min() >= 0 and output.max() <= 1
    assert torch.equal(images, before)


@pytest.mark.parametrize("kind", EVERY)
def test_the_attacker_meets_the_real_defence_and_gets_a_gradient_that_works(kind):
    images, defence = scenes(), kind()
    wanted = scenes(3)[1:] - 0.5
    leaf = images.clone().requires_grad_()

    def run(inputs):
        with seeded("draw"), torch.autocast("cpu"):
            return defence(inputs)

    output = run(leaf)
    assert torch.equal(output, run(images)) and not torch.equal(output, images)
    (gradient,) = torch.autograd.grad((output * wanted).sum(), leaf)
    moved = run((images + 8 / 255 * gradient.sign()).clamp(0, 1))
    assert ((moved - output) * wanted).sum() > 0.5 * 8 / 255 * wanted.abs().sum()


@pytest.mark.parametrize("kind", STEADY)
def test_an_image_does_not_depend_on_its_batch(kind):
    images = scenes(3) * torch.tensor([1, 0.3, 0.6]).view(3, 1, 1, 1)
    torch.testing.assert_close(kind()(images)[1:2], kind()(images[1:2]))


@pytest.mark.parametrize(("channels", "quality"), [(3, 75), (3, 20), (1, 75)])
def test_jpeg_equals_a_file_saved_by_pillow(channels, quality):
    images, file = scenes(1, channels), io.BytesIO()
    to_image(images[0]).save(file, "jpeg", quality=quality)
    torch.testing.assert_close(create(f"jpeg:quality={quality}")(images)[0], to_tensor(Image.open(file)))


def test_bit_depth_rounds_to_the_nearest_level():
    values = torch.tensor([0, 0.16, 0.17, 0.6, 0.9]).view(1, 1, 1, 5)
    assert (create("bit-depth:bits=2")(values) * 3).flatten().tolist() == [0, 0, 1, 2, 3]
    assert len(create("bit-depth")(torch.linspace(0, 1, 256).view(1, 1, 16, 16)).unique()) == 32


@pytest.mark.parametrize("size", [3, 5, 9])
def test_median_equals_scipy(size):
    expected = ndimage.median_filter(scenes().numpy(), size, mode="nearest", axes=(2, 3))
    np.testing.assert_array_equal(create(f"median:size={size}")(scenes()), expected)


def test_gaussian_equals_scipy():
    expected = ndimage.gaussian_filter(scenes().numpy(), 2, mode="mirror", truncate=3, axes=(2, 3))
    np.testing.assert_allclose(create("gaussian:sigma=2")(scenes()), expected, atol=1e-5)


def test_lowpass_equals_scikit_image():
    expected = [filters.butterworth(plane, 0.15, False, order=4, npad=8) for plane in scenes(1)[0].numpy()]
    np.testing.assert_allclose(create("lowpass:cutoff=0.3")(scenes(1))[0], expected, atol=1e-5)


def test_contrast_equals_scikit_image_on_colour():
    expected = exposure.equalize_adapthist(scenes(1)[0].permute(1, 2, 0).numpy())
    np.testing.assert_allclose(create("contrast")(scenes(1))[0].permute(1, 2, 0), expected, atol=1e-4)


def test_denoise_removes_grain_and_keeps_an_edge():
    edge = torch.full((1, 3, 32, 32), 0.2)
    edge[..., 16:] = 0.8
    noise = 0.05 * torch.randn(edge.shape, generator=torch.Generator().manual_seed(0))
    output = create("denoise")(edge + noise)
    assert (output - edge).std() < 0.3 * noise.std()
    assert (output[..., 16] - output[..., 15]).mean() > 0.5


def test_random_resize_leaves_things_in_place_unless_the_model_is_a_classifier():
    dots = torch.zeros(64, 1, 60, 80)
    dots[..., 12:16, 60:64] = 1

    def columns(images):
        return (images.sum(dim=(1, 2)) * torch.arange(80)).sum(dim=1) / images.sum(dim=(1, 2, 3))

    with seeded("draw"):
        in_place, moved = create("random-resize")(dots), FOR_CLASSIFIERS[0]()(dots)
        areas = FOR_CLASSIFIERS[0]()(torch.ones_like(dots)).mean(dim=(1, 2, 3))
    assert (columns(in_place) - 61.5).abs().max() < 0.3
    assert not torch.equal(in_place[0], in_place[1])
    assert columns(moved).std() > 1
    assert 0.80 < areas.min() < 0.83 and areas.max() > 0.97


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("median:size=4", "use 3 or 5"),
        ("jpeg:quality=0", "quality"),
        ("bit-depth:bit=3", "did you mean bits"),
    ],
)
def test_bad_options_are_refused(choice, words):
    with pytest.raises(InputError, match=words):
        create(choice)
