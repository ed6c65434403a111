"""Every layout gives the boxes that were written, and unclear ones are refused."""

import json

import pytest
import torch
from PIL import Image

import feint
from feint.core.specs import DataSpec
from feint.detection.task import TASK
from tests import toys
from tests.dense import toys as dense

IMAGES, TARGETS = dense.boxed(3)
NAMES = ["Cat", "ant", "bee"]  # not in the model's order


def each_photo(folder):
    for index, (pixels, target) in enumerate(zip(IMAGES, TARGETS, strict=True)):
        toys.write_photo(folder / f"{index}.png", pixels)
        yield index, list(zip(target["boxes"].tolist(), ((target["labels"] + 1) % 3).tolist(), strict=True))


def coco(root, images="val2017", file="annotations/instances_val2017.json"):
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 5 * k + 1, "name": n} for k, n in enumerate(NAMES)],
    }
    for index, objects in each_photo(root / images):
        content["images"].append({"id": index, "file_name": f"{index}.png", "width": 32, "height": 32})
        for (left, top, right, bottom), label in objects:
            box = [left, top, right - left, bottom - top]
            content["annotations"].append({"image_id": index, "category_id": 5 * label + 1, "bbox": box})
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(json.dumps(content), encoding="utf-8-sig")


def yolo(root, images="images/val", entry=None, polygons=False):
    (labels := root / images.replace("images", "labels")).mkdir(parents=True)
    for index, objects in each_photo(root / images):
        lines = [
            (label, a, b, c, b, c, d, a, d) if polygons else (label, (a + c) / 2, (b + d) / 2, c - a, d - b)
            for (a, b, c, d), label in objects
        ]
        text = (" ".join([str(label), *(str(value / 32) for value in values)]) for label, *values in lines)
        (labels / f"{index}.txt").write_text("\r\n".join(text) + "\r\n\r\n")
    names = dict(enumerate(NAMES))
    (root / "data.yaml").write_text(
        f"path: /elsewhere\nval: {entry or images}\nnames: {names}\ndownload: touch {root}/ran\n"
    )


def voc(root, images="JPEGImages", annotations="Annotations"):
    for index, objects in each_photo(root / images):
        parts = (
            f"<object><name>{NAMES[label]}</name><part><bndbox><xmin>1</xmin></bndbox></part>"
            f"<bndbox><xmin>{a + 1}"
            f"</xmin><ymin>{b + 1}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
            for (a, b, c, d), label in objects
        )
        (root / annotations).mkdir(exist_ok=True)
        (root / annotations / f"{index}.xml").write_text(f"<annotation>{''.join(parts)}</annotation>")


LAYOUTS = {
    "COCO": coco,
    "Roboflow's COCO": lambda root: coco(root, "valid", "valid/_annotations.coco.json"),
    "YOLO": yolo,
    "Roboflow's YOLO": lambda root: yolo(root, "valid/images", "../valid/images", polygons=True),
    "VOC": voc,
    "XML beside photos": lambda root: voc(root, ".", "."),
}


def opened(path, model=None, **options):
    return TASK.open_data(DataSpec(path=path, **options), model or dense.Grid())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_and_saved_as_itself(layout, tmp_path):
    LAYOUTS[layout](root := tmp_path / "data")
    truth = opened(root).read(1, "cpu").truth
    assert torch.allclose(truth.boxes.float(), TARGETS[1]["boxes"], atol=1e-4)
    assert torch.equal(truth.classes, TARGETS[1]["labels"]) and not (root / "ran").exists()
    run = feint.evaluate(dense.Grid(), root, "fgsm", save_images=True, limit=2, out=tmp_path / "run")
    again = feint.evaluate(dense.Grid(), tmp_path / "run/images", "none").metrics["clean_map"]
    assert again.n == 2 and again.value == pytest.approx(run.metrics["map"].value)
    assert again.value < run.metrics["clean_map"].value


def test_annotations_may_be_named(tmp_path):
    coco(tmp_path, "photos", "truth/boxes.json")
    assert len(opened(tmp_path / "photos", labels=tmp_path / "truth/boxes.json").read(0, "cpu").truth.boxes)


def test_classes_that_the_model_lacks_are_named(tmp_path):
    coco(tmp_path)
    assert (
        "(Cat) are left out"
        in opened(tmp_path, feint.load_model(dense.Grid(), classes=["ant", "bee", "N/A"])).notes[0]
    )
    with pytest.raises(feint.InputError, match="none of the data's classes"):
        opened(tmp_path, feint.load_model(dense.Grid(), classes=list("xyz")))


@pytest.mark.parametrize("line", ["0 16 16 8 8", "3 0.5 0.5 0.1 0.1", "ant 0.5 0.5 0.1 0.1", "0 0.5 0.5 0.1"])
def test_a_faulty_yolo_line_is_named(tmp_path, line):
    yolo(tmp_path)
    (tmp_path / "labels/val/2.txt").write_text(f"0 0,5 0,5 0,1 0,1\n{line}")
    with pytest.raises(feint.InputError, match=r"2\.txt, line 2"):
        opened(tmp_path)


def test_a_photo_is_turned_only_if_its_stated_size_says_so(tmp_path):
    coco(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "val2017/0.png", exif=exif)
    content = json.loads((file := tmp_path / "annotations/instances_val2017.json").read_text("utf-8-sig"))
    for height, width in ((32, 64), (64, 32)):
        content["images"][0] |= {"height": height, "width": width}
        file.write_text(json.dumps(content))
        assert opened(tmp_path).read(0, "cpu").pixels.shape[2:] == (height, width)


def test_a_video_is_scored_against_the_clean_detections(tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", width=32, height=32, pix_fmt="bgr0")
        for pixels in IMAGES:
            container.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray((pixels * 255).round().byte().permute(1, 2, 0).numpy())
                )
            )
        container.mux(stream.encode())
    run = feint.evaluate(dense.Grid(), tmp_path / "clip.mkv", "pgd")
    assert run.results[0].relative and run.results[0].n == 3
    assert run.metrics["map"].value < run.metrics["clean_map"].value == pytest.approx(1)


def test_keypoints_after_a_yolo_box_are_not_a_polygon(tmp_path):
    yolo(tmp_path)
    plain = opened(tmp_path).read(1, "cpu").truth.boxes
    (file := tmp_path / "labels/val/1.txt").write_text(
        file.read_text().strip().replace("\n", " 0 0 1 1\n") + " 0 0 1 1"
    )
    (file := tmp_path / "data.yaml").write_text(file.read_text() + "kpt_shape: [2, 2]\n")
    assert torch.equal(opened(tmp_path).read(1, "cpu").truth.boxes, plain)


def test_a_coco_id_is_the_same_as_text_or_as_a_number(tmp_path):
    coco(tmp_path)
    file = tmp_path / "annotations/instances_val2017.json"
    file.write_text(file.read_text("utf-8-sig").replace('"image_id": 1', '"image_id": "1"'))
    assert len(opened(tmp_path).read(1, "cpu").truth.boxes) == len(TARGETS[1]["boxes"]) > 0


def test_photos_in_different_folders_cannot_share_a_label_file(tmp_path):
    yolo(tmp_path)
    toys.write_photo(tmp_path / "images/val/night/0.png", IMAGES[1])
    with pytest.raises(feint.InputError, match="share their labels"):
        opened(tmp_path / "images/val", labels=tmp_path / "labels/val")


def test_yolo_names_must_be_under_numbers(tmp_path):
    yolo(tmp_path)
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: {Cat: 0, ant: 1, bee: 2}\n")
    with pytest.raises(feint.InputError, match="names must be"):
        opened(tmp_path)
