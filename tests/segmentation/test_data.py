"""Every layout gives the masks that were written, and unclear ones are refused."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.core.specs import DataSpec
from feint.segmentation.task import TASK
from tests import toys
from tests.dense import toys as dense

IMAGES, MASKS = dense.masked(3)


def write(images, masks, photo="{}.png", mask="{}.png", change=lambda values: values, palette=False):
    for index, (pixels, labels) in enumerate(zip(IMAGES, MASKS, strict=True)):
        toys.write_photo(images / photo.format(index), pixels)
        picture = Image.fromarray(np.asarray(change(labels.numpy())).astype(np.uint8))
        if palette:
            picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        (path := masks / mask.format(index)).parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)


def miou(data, model=None, **options):
    run = feint.evaluate(model or dense.Segmenter(), data, "none", **{"task": "segmentation"} | options)
    return run.metrics["clean_miou"].value


def labels_of(path, outputs, classes=None):
    model = feint.load_model(nn.Conv2d(3, outputs, 1), task="segmentation", classes=classes)
    return TASK.open_data(DataSpec(path=path), model, training=True).read(0, "cpu").truth.labels[0]


LAYOUTS = {
    "side by side": ("images", "masks", {}),
    "CamVid": ("test", "testannot", {}),
    "splits above": ("val/images", "val/Masks", {"mask": "{}_mask.PNG"}),
    "splits inside": ("images/validation", "annotations/validation", {"palette": True}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_recognised_and_saved_as_itself(layout, tmp_path):
    images, masks, options = LAYOUTS[layout]
    write(tmp_path / "data" / images, tmp_path / "data" / masks, **options)
    run = feint.evaluate(dense.Segmenter(), tmp_path / "data", "fgsm", save_images=True, out=tmp_path / "run")
    (saved,) = (tmp_path / "run/images").iterdir()
    assert run.metrics["clean_miou"].value == 1 and (saved / images / "0.png").exists()
    assert miou(saved) == run.metrics["miou"].value < 0.9


def test_voc_is_matched_by_name_and_keeps_to_its_split(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    write(root / "JPEGImages", root / "SegmentationClass", palette=True)
    (lists := root / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("0\n"), (lists / "val.txt").write_text("\ufeff1\r\n\r\n2\r\n")
    from feint.dense.classes import VOC

    turned = [*VOC[::-1][:-1], "Airplane", "__background__"]
    assert torch.equal(labels_of(tmp_path, 21, turned), 20 - MASKS[0])
    model = feint.load_model(nn.Conv2d(3, 21, 1), task="segmentation")
    assert TASK.open_data(DataSpec(path=tmp_path), model).ids == ["1", "2"]


def test_cityscapes_ids_become_train_ids(tmp_path):
    folders = tmp_path / "leftImg8bit/train/bonn", tmp_path / "gtFine/train/bonn"
    write(*folders, "bonn_{}_leftImg8bit.png", "bonn_{}_gtFine_labelIds.png", np.array([7, 26, 3]).take)
    write(*folders, "bonn_{}_leftImg8bit.png", "bonn_{}_gtFine_instanceIds.png")
    assert torch.equal(labels_of(tmp_path, 19), torch.tensor([0, 13, -1])[MASKS[0]])


def test_ade20k_counts_from_1(tmp_path):
    write(
        tmp_path / "images/training",
        tmp_path / "annotations/training",
        "ADE_train_{}.png",
        "ADE_train_{}.png",
    )
    assert torch.equal(labels_of(tmp_path, 150), MASKS[0] - 1)


def test_black_and_white_masks_are_two_classes(tmp_path):
    write(tmp_path / "images", tmp_path / "masks", change=lambda values: 255 * (values > 0))
    assert torch.equal(labels_of(tmp_path, 1), (MASKS[0] > 0).long())


def test_masks_from_1_are_refused_until_that_is_stated(tmp_path):
    write(tmp_path / "images", tmp_path / "masks", change=lambda values: values + 1)
    with pytest.raises(feint.InputError, match="--label-order from-1"):
        miou(tmp_path)
    assert miou(tmp_path, label_order="from-1") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda values: values * 50}, "holds (50|100)"),
        ({"change": lambda values: np.dstack([values, 0 * values, values])}, "holds colours"),
        ({"change": lambda values: values[:16]}, "another shape"),
        ({"mask": "{}.jpg"}, "is a JPEG"),
        ({"mask": "other{}.png"}, "no mask for the image 0"),
    ],
)
def test_unusable_masks_are_named(tmp_path, options, message):
    write(tmp_path / "photos", tmp_path / "truth", **options)
    with pytest.raises(feint.InputError, match=message):
        miou(tmp_path / "photos", labels=tmp_path / "truth")


def test_the_figures_pool_one_confusion_matrix():
    masks = torch.randint(-1, 3, MASKS.shape, generator=torch.Generator().manual_seed(0)).maximum(MASKS - 2)
    metrics = feint.evaluate(dense.Segmenter(), (IMAGES, masks), "none", task="segmentation").metrics
    truth, answer = masks[masks >= 0], MASKS[masks >= 0]
    ious = [((truth == k) & (answer == k)).sum() / ((truth == k) | (answer == k)).sum() for k in range(3)]
    assert metrics["clean_miou"].value == pytest.approx(np.mean(ious))
    assert metrics["clean_pixel_accuracy"].value == pytest.approx((truth == answer).float().mean())


def test_without_masks_the_clean_output_is_the_reference():
    run = feint.evaluate(dense.Segmenter(), IMAGES, "pgd", task="segmentation")
    assert run.results[0].relative and run.metrics["miou"].value < run.metrics["clean_miou"].value == 1


def test_masks_may_lie_beside_their_photos(tmp_path):
    write(tmp_path, tmp_path, mask="{}_mask.png")
    figure = feint.evaluate(dense.Segmenter(), tmp_path, "none", labels=tmp_path).metrics["clean_miou"]
    assert (figure.value, figure.n) == (1, 3)
    with pytest.raises(feint.InputError, match="may hold masks"):
        miou(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: np.where(np.eye(*values.shape), 1, 255 * (values != values[0, 0])), "some 1"),
        (lambda values: np.stack([0 * values] * 3 + [255 * (values > 0)], axis=2), "alpha channel"),
    ],
)
def test_unclear_masks_of_two_classes_are_refused(tmp_path, change, message):
    write(tmp_path / "images", tmp_path / "masks", change=change)
    with pytest.raises(feint.InputError, match=message):
        labels_of(tmp_path, 2)


def test_edited_class_names_do_not_resume(tmp_path):
    write(tmp_path / "data/images", tmp_path / "data/masks")
    given = {"classes": ["a", "b", "c"], "out": tmp_path / "run"}
    (names := tmp_path / "data/classes.txt").write_text("a\nb\nc\n")
    assert miou(tmp_path / "data", **given) == 1
    names.write_text("b\na\nc\n")
    with pytest.raises(feint.InputError, match="data"):
        miou(tmp_path / "data", **given)


@pytest.mark.parametrize(("outputs", "highest"), [(2, 0), (2, 1), (300, 255)])
def test_negative_pixels_are_unscored_where_255_would_be_a_class(outputs, highest):
    masks = torch.full_like(MASKS, -100)
    masks[:, 0], masks[:, 1] = 0, highest
    assert torch.equal(labels_of((IMAGES, masks), outputs), masks[0].clamp_min(-1))


def test_negative_pixels_stay_unscored_when_they_are_saved(tmp_path):
    masks = torch.where(MASKS == 0, -1, 255)
    model = feint.load_model(nn.Conv2d(3, 300, 1), task="segmentation")
    TASK.open_data(DataSpec(path=(IMAGES, masks)), model, training=True).save(0, IMAGES[:1], tmp_path)
    assert torch.equal(labels_of(tmp_path, 300), masks[0])


def test_a_negative_pixel_has_the_fingerprint_of_255():
    model = feint.load_model(dense.Segmenter(), task="segmentation")
    marked = (DataSpec(path=(IMAGES, MASKS.where(MASKS > 0, mark))) for mark in (-100, 255))
    assert len({TASK.open_data(spec, model).digest(range(3)) for spec in marked}) == 1


def test_classes_of_one_name_are_counted_apart():
    masks = MASKS.where(torch.arange(32) < 24, 0)
    figures = (
        feint.evaluate(dense.Segmenter(), (IMAGES, masks), "none", task="segmentation", classes=names).metrics
        for names in (["door", "wall", "door"], ["door", "wall", "gate"])
    )
    same, apart = ({name: figure.value for name, figure in each.items()} for each in figures)
    assert same == apart
    assert same["clean_pixel_accuracy"] == pytest.approx((masks == MASKS).float().mean())
