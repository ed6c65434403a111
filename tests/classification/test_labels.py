"""Labels from lists, class files, archives and Datasets, and the outputs that they stand for."""

import gzip
import io
import json
import pickle
import struct
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

import feint
from feint.classification.data.labels import imagenet_classes, match_classes, wordnet_ids
from feint.classification.data.layouts import open_images
from feint.classification.task import TASK
from feint.core.io.class_files import read_classes
from feint.core.specs import DataSpec


class Reader(nn.Module):
    """Answers with the grey level of the first pixel."""

    def __init__(self, outputs, offset=0):
        super().__init__()
        self.outputs, self.offset = outputs, offset

    def forward(self, images):
        return -((images[:, :1, 0, 0] * 255 + self.offset - torch.arange(self.outputs)) ** 2)


def photo(level, size=(8, 8)):
    return Image.new("RGB", size, (level,) * 3)


def write(path, level=0, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    photo(level, size).save(path)


def write_classes(root, names, each=2):
    for level, name in enumerate(names):
        for copy in range(each):
            write(root / name / f"{copy}.png", level)
    return root


def tensors(levels):
    return torch.stack([to_tensor(photo(level)) for level in levels])


def opened(data, outputs, classes=None, offset=0, **options):
    model = feint.load_model(Reader(outputs, offset), classes=classes)
    return TASK.open_data(DataSpec(path=data, **options), model)


def labels(*args, **options):
    data = opened(*args, **options)
    return data.load(range(len(data.ids)))[1].tolist()


@pytest.fixture
def flat(tmp_path):
    for level, name in enumerate(("a", "#b", "c")):
        write(tmp_path / "photos" / f"{name}.png", level)
    return tmp_path / "photos"


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.png,0.000000\n#b.png,1.000000\nc.png,11.000000",
        "a.png;0,0\n#b.png;1,0\nc.png;11,0",
        "# made from a.png\na.png 0.000000000000000000e+00\n#b.png 1.0e+00\nc.png 1.1e+01",
        "#b.png,1\n".join(["a.png,0\n#gone.png,4\n", "c.png,11"]),
        'file,note,label\na.png,"two\nlines",0\n#b.png,,1\nc.png,,11',
        "file,x,y,class\na.png,5,5,0\n#b.png,5,5,1\nc.png,5,5,11",
        "file,pred_label,ground_truth\na.png,3,0\n#b.png,3,1\nc.png,3,11",
        "file,predicted_class,digit\na.png,3,0\n#b.png,3,1\nc.png,3,11",
        "file,y\na.png,0\n#b.png,1\nc.png,11",
        "id,URL,label\na,https://example.org/1.jpg,0\n#b,https://example.org/2.jpg,1\nc,,11",
        "ImageId,URL,x1,y1,TrueLabel,TargetClass\na,,0,0,1,5\n#b,,0,0,2,5\nc,,0,0,12,5",
        "file,split,label\na.png,test,0\n#b.png,Test,1\nc.png,test,11\nd.png,train,3",
    ],
)
def test_a_list_gives_the_same_outputs_however_it_was_saved(flat, text):
    (flat / "list.csv").write_text(text)
    assert labels(flat / "list.csv", 12) == [0, 1, 11]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("x,y,species", "--label-column"),
        ("n,category,target", "target or category"),
        ("n,old_label,new_label", " or "),
    ],
)
def test_an_unclear_label_column_is_chosen_by_option(flat, header, message):
    (flat / "list.csv").write_text(f"file,{header}\na.png,1,1,0\nc.png,1,1,2\n")
    with pytest.raises(feint.InputError, match=message):
        labels(flat / "list.csv", 3)
    assert labels(flat / "list.csv", 3, label_column=header.split(",")[-1]) == [0, 2]


@pytest.mark.parametrize("missing", ["NaN", "n/a", "#DIV/0!", "-1"])
def test_a_missing_number_is_not_a_class(flat, missing):
    (flat / "list.csv").write_text(f"a.png,0\n#b.png,1\nc.png,{missing}")
    with pytest.raises(feint.InputError, match="no class"):
        labels(flat / "list.csv", 3)


def test_rows_of_an_unheard_of_split_are_named(flat):
    (flat / "list.csv").write_text("file,split,label\na.png,test,0\nc.png,tset,1")
    assert "tset" in opened(flat / "list.csv", 3).notes[0]


def test_a_list_in_the_folder_is_used_or_named(flat):
    (flat / "test_labels.csv").write_text("a.png,2\nc.png,0\n")
    assert labels(flat, 3) == [2, 0]
    (flat / "test_labels.csv").rename(flat / "answers.csv")
    with pytest.raises(feint.InputError, match=r"--labels \S+answers.csv, or --labels none"):
        labels(flat, 3)
    assert not opened(flat, 3, labels="none").labelled


def test_a_list_that_contradicts_the_class_folders_is_named(tmp_path):
    write_classes(tmp_path, ["a", "b"], each=1)
    (tmp_path / "list.csv").write_text("a/0.png,cat\nb/0.png,dog\n")
    assert labels(tmp_path, 2) == [0, 1]
    (tmp_path / "list.csv").write_text("a/0.png,cat\nb/0.png,cat\n")
    with pytest.raises(feint.InputError, match=r"list\.csv may hold the labels"):
        labels(tmp_path, 2)


@pytest.mark.parametrize(
    "option", [{"labels": "other.csv"}, {"split": "test"}, {"box": "1,2,3,4"}, {"label_column": "kind"}]
)
def test_an_option_without_effect_is_refused(flat, option):
    (flat / "list.csv").write_text("file,label\na.png,0\n")
    for data in (flat / "list.csv", (tensors([0]), [0])):
        with pytest.raises(feint.InputError, match=next(iter(option)).replace("_", ".")):
            labels(data, 3, **option)


@pytest.mark.parametrize("names", [("invalid", "valid"), ("car", "train"), ("control", "test", "train")])
def test_a_class_may_be_called_like_a_split(tmp_path, names):
    assert labels(write_classes(tmp_path, names, each=1), len(names)) == list(range(len(names)))


def test_nested_classes_called_like_splits_have_an_option(tmp_path):
    write_classes(tmp_path, ["invalid/day", "valid/day"], each=1)
    assert "--split none" in open_images(DataSpec(path=tmp_path)).notes[0]
    assert labels(tmp_path, 2, split="none") == [0, 1]


def test_tiny_imagenet(tmp_path):
    for level in (1, 0):
        write(tmp_path / f"train/n0000000{level}/images/{level}.JPEG")
        write(tmp_path / f"val/images/val_{1 - level}.png", level)
        write(tmp_path / f"test/images/test_{level}.png")
    rows = "val_0.png\tn00000001\t0\t1\t6\t7\nval_1.png\tn00000000\t0\t1\t6\t7\n"
    (tmp_path / "val/val_annotations.txt").write_text(rows)
    for path in (tmp_path, tmp_path / "val", tmp_path / "val/images", tmp_path / "val/val_annotations.txt"):
        assert labels(path, 2) == [1, 0]
    assert labels(tmp_path, 2, split="train") == [0, 1]


def test_nips_2017_counts_from_1(tmp_path):
    write(tmp_path / "images/0c7a.png", 5)
    (tmp_path / "dev_dataset.csv").write_text(
        "ImageId,URL,TrueLabel,TargetClass\n0c7a,https://a.b/c.jpg,6,9\n"
    )
    for path in (tmp_path, tmp_path / "images", tmp_path / "dev_dataset.csv"):
        assert labels(path, 1000) == [5]
    assert labels(tmp_path, 1001, offset=1) == [6]


def test_cifar_100(tmp_path):
    batch = {b"data": np.zeros((2, 3072), "u1"), b"fine_labels": [0, 99], b"coarse_labels": [0, 19]}
    (tmp_path / "cifar-100-python").mkdir()
    (tmp_path / "cifar-100-python/test").write_bytes(pickle.dumps(batch))
    (tmp_path / "test.bin").write_bytes(bytes([0, 0] + [0] * 3072 + [19, 99] + [0] * 3072))
    for path in (tmp_path, tmp_path / "test.bin"):
        assert labels(path, 100) == [0, 99]
        assert labels(path, 20, label_column="coarse_label") == [0, 19]


def test_mnists_own_files_and_keras_archive(tmp_path):
    pixels = np.arange(2 * 28 * 28).reshape(2, 28, 28).astype("u1")
    header = struct.pack(">4I", 2051, 2, 28, 28)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + pixels.tobytes()))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 2049, 2, 7, 2))
    np.savez(tmp_path / "mnist.npz", x_train=pixels[:1], y_train=[0], x_test=pixels, y_test=[7, 2])
    for path in (tmp_path, tmp_path / "mnist.npz"):
        image, label = open_images(DataSpec(path=path)).read([1])[0]
        assert label == 2 and torch.equal(image[0], torch.from_numpy(pixels[1]) / 255)


def test_hugging_faces_parquet_files(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"image": {"_type": "Image"}, "label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}
    (tmp_path / "data").mkdir()
    for name, given in (
        ("test-00000-of-00001", [-1]),
        ("validation-00000-of-00002", [0, 1, 1]),
        ("validation-00001-of-00002", [0]),
    ):
        cells = []
        for label in given:
            photo(abs(label)).save(buffer := io.BytesIO(), "png")
            cells.append({"bytes": buffer.getvalue(), "path": None})
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = arrow.table({"image": cells, "label": given}, metadata=metadata)
        parquet.write_table(table, tmp_path / f"data/{name}.parquet", row_group_size=2)
    assert feint.evaluate(Reader(2), tmp_path, "none").metrics["clean_accuracy"].value == 1
    assert labels(tmp_path, 2) == [0, 1, 1, 0]
    assert labels(tmp_path, 2, ["cat", "dog"]) == [1, 0, 0, 1]
    assert not opened(tmp_path, 2, split="test").labelled


def test_a_datasets_class_names_are_matched_to_the_models(tmp_path):
    class Hub(list):
        features = {"img": None, "label": SimpleNamespace(names=["cat", "dog"])}  # noqa: RUF012

    folder = ImageFolder(write_classes(tmp_path, ["cat", "dog"], each=1), to_tensor)
    hub = Hub({"img": photo(level), "label": level} for level in (0, 1))
    for data in (folder, Subset(folder, [0, 1]), DataLoader(folder, 2), hub, {"train": [], "test": hub}):
        assert labels(data, 3, ["ant", "dog", "cat"]) == [2, 1]
        assert labels(data, 3) == labels(data, 3, ["ant", "dog", "cat"], label_order="index") == [0, 1]


def test_labels_in_any_container():
    images, rows = tensors([0, 2]), [{"img": photo(n), "fine_label": n, "coarse_label": 0} for n in (0, 2)]

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(rows)

    one_hot = torch.eye(3)[[0, 2]]
    for data in (
        (images, one_hot.numpy()),
        list(zip(images, one_hot, strict=True)),
        (images, ["a", "c"]),
        {"x": images, "y": [0, 2]},
    ):
        assert labels(data, 3, list("abc")) == [0, 2]
    with pytest.raises(feint.InputError, match="argmax"):
        labels((images, one_hot * 0.9), 3)
    for data in (rows, Stream()):
        with pytest.raises(feint.InputError, match="fine_label or coarse_label"):
            labels(data, 3)
        assert labels(data, 3, label_column="fine_label") == [0, 2]


@pytest.mark.parametrize(
    ("names", "outputs", "offset", "order"),
    [
        (sorted(map(str, range(12))), 12, 0, "sorted"),
        (sorted(map(str, range(1, 13))), 12, 0, "sorted"),
        (list(map(str, range(1, 13))), 12, 0, "from-1"),
        (list(map(str, range(1, 6))), 1000, 0, "from-1"),
        (list(map(str, range(5))), 1001, 1, "background"),
        (["1", "2"], 2, 0, "from-1"),
    ],
)
def test_the_order_that_plainly_does_not_fit_is_refused(tmp_path, names, outputs, offset, order):
    model, data = Reader(outputs, offset), write_classes(tmp_path, names)
    with pytest.raises(feint.InputError, match=f"--label-order {order}"):
        feint.evaluate(model, data, "none")
    assert feint.evaluate(model, data, "none", label_order=order).metrics["clean_accuracy"].value == 1


def test_a_model_that_fits_or_that_fits_no_order_is_not_refused(tmp_path):
    assert not opened(write_classes(tmp_path, list(map(str, range(12)))), 12).notes
    assert not opened((tensors([0] * 40), [1] * 39 + [2]), 10).notes


def test_a_stated_order_is_saved_as_outputs_and_not_resumed_as_another(tmp_path):
    data, out = write_classes(tmp_path / "data", ["1", "2"]), tmp_path / "run"
    feint.evaluate(Reader(3), data, "noise", eps=0, label_order="from-1", save_images=True, out=out)
    assert labels(next((out / "images").iterdir()), 3) == [0, 0, 1, 1]
    with pytest.raises(feint.InputError, match="data changed"):
        feint.evaluate(Reader(3), data, "noise", eps=0, label_order="index", save_images=True, out=out)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "0 sea cat\n1 dog\n"),
        ("a.txt", "2\tdog\n1\tsea cat\n"),
        ("a.txt", "{0: 'sea cat',\n 1: 'dog'}"),
        ("a.csv", "id,name\n0,sea cat\n1,dog\n,\n"),
        ("a.csv", 'My classes,\n"id","name"\n"0.0","sea cat"\n"1.0","dog"'),
        ("a.csv", "name;id\ndog;1\nsea cat;0"),
        ("a.json", '{"dog": 1, "sea cat": 0}'),
        ("a.json", '{"id2label": {"0": "sea cat", "1": "dog"}}'),
        ("a.json", '{"0": ["n00000007", "sea cat"], "1": ["n00000008", "dog"]}'),
    ],
)
def test_class_files(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [name.partition(",")[0] for name in read_classes(tmp_path / name)] == ["sea cat", "dog"]


def test_class_names_that_only_look_different_or_numbered(tmp_path):
    assert match_classes([unicodedata.normalize("NFD", "café")], ["a", "café"], 2, ordered=False) == [1]
    (tmp_path / "a.txt").write_text("1 star\n2 stars\n3 stars\n")
    assert read_classes(tmp_path / "a.txt") == ["1 star", "2 stars", "3 stars"]
    assert match_classes(["1 euro", "2 euros"], ["euro", "euros"], 2, ordered=False) == [0, 1]
    (tmp_path / "a.txt").write_text("\n")
    with pytest.raises(feint.InputError, match="no classes"):
        read_classes(tmp_path / "a.txt")


@pytest.mark.parametrize("outputs", [1001, 11221, 21842])
def test_wordnet_ids_find_their_output_in_every_imagenet_set(outputs):
    known = imagenet_classes(outputs)
    assert len(wordnet_ids(outputs)) == len(known) == outputs
    (goldfish,) = match_classes(["n01443537"], known, outputs, ordered=False)
    assert known[goldfish].startswith("goldfish") and (outputs != 1001 or goldfish == 2)


def test_a_model_that_flattens_gets_grey_images(tmp_path):
    weight = torch.ones(64, 2)
    model = feint.load_model(lambda images: images.view(-1, 64) @ weight)
    assert TASK.open_data(DataSpec(path=write_classes(tmp_path, ["a", "b"])), model).shape == (1, 8, 8)


def test_the_largest_image_sets_the_shards_size(tmp_path):
    write(tmp_path / "0.png")
    Image.new("1", (2000, 1500)).save(tmp_path / "1.png")
    assert TASK.shard_size(opened(tmp_path, 2), torch.device("cpu")) == 1


@pytest.mark.parametrize(("size", "options"), [((8000, 6000), {}), ((20_000, 1), {"size": 224})])
def test_an_image_that_would_exhaust_memory_is_refused(tmp_path, size, options):
    write(tmp_path / "0.png")
    Image.new("1", size).save(tmp_path / "1.png")
    with pytest.raises(feint.InputError, match=r"1\.png.*over the limit"):
        feint.evaluate(Reader(2), tmp_path, "none", **options)


def test_an_example_with_a_photo_and_its_prepared_pixels_is_refused():
    with pytest.raises(feint.InputError, match="both 'image' and 'pixel_values'"):
        labels([{"image": photo(0), "pixel_values": torch.zeros(3, 8, 8), "label": 0}], 3)


def test_a_split_whose_labels_are_hidden_yields_to_one_that_has_them():
    class Split(list):
        features = {"image": None, "label": SimpleNamespace(names=["0", "1", "2"])}  # noqa: RUF012

        def unique(self, column):
            return sorted({row[column] for row in self})

    def split(*given):
        return Split({"image": photo(abs(label)), "label": label} for label in given)

    assert labels({"test": split(-1, -1, -1), "validation": split(2, 1)}, 3) == [2, 1]
