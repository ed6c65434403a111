import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import feint
from feint.classification.data.archives import write_archive
from feint.classification.data.labels import imagenet_classes, match_classes
from feint.classification.data.layouts import open_images
from feint.core.specs import DataSpec
from tests import toys
from tests.core.test_files import Program


def listing(path, **options):
    images = open_images(DataSpec(path=path, **options))
    return {
        name: images.names and images.names[label]
        for name, label in zip(images.ids, images.labels, strict=True)
    }


@pytest.fixture
def flat(tmp_path):
    for name in ("a b.png", "café.PNG", "3.jpg"):
        toys.write_photo(tmp_path / "val" / name, toys.images(1)[0])
    return tmp_path / "val"


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na b.png,cat\ncafé.PNG,dog\n3.jpg,cat",
        "\ufeffFile;Label\r\na b.png;cat\r\n;\r\ncafé.PNG;dog\r\n3.jpg;cat\r\n\r\n",
        "My photos, 2024\n\nClass\tnote\tImage\ncat\t\ta b.png\ndog\tx\tcafé.PNG\ncat\t\t3.jpg\n",
        'sep=,\n"a b.png", "cat"\n"café.PNG", "dog"\n".\\3.jpg", "cat"\n',
        "a b.png cat\nCAFÉ.png dog\n3.jpg cat\n",
        "a b.png,cat\ncafé.PNG,dog\n3.jpg,CAT",
        "id,label\na b,cat\ncafé,dog\n3,cat\n",
    ],
)
def test_a_label_file_reads_the_same_in_every_dialect(flat, text):
    (flat / "list.csv").write_bytes(text.encode())
    assert listing(flat / "list.csv") == {"a b.png": "cat", "café.PNG": "dog", "3.jpg": "cat"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3.jpg,cat\ngone.png,dog", "line 2: there is no image 'gone.png'"),
        ("id,label\ngone,dog\n3,cat", "line 2: there is no image 'gone'"),
        ("3.jpg,cat\na b.png,", "line 2: 'a b.png' has no label"),
        ("file,label\na b.png\n3.jpg,cat", "line 2: 'a b.png' has no label"),
        ("3.jpg,cat,0", "which column"),
        ("3.jpg,cat\n3.jpg,dog", "2 times"),
        ("", "no row"),
    ],
)
def test_an_unclear_label_file_names_the_cause(flat, text, message):
    (flat / "list.csv").write_text(text)
    with pytest.raises(feint.InputError, match=message):
        listing(flat / "list.csv")


def test_imagenets_flat_folder_reads_with_each_usual_label_file(flat):
    ids = ["n01440764", "n02119789", "n01440764"]
    expected = dict(zip(["3.jpg", "a b.png", "café.PNG"], ids, strict=True))
    files = {
        "imagenet_2012_validation_synset_labels.txt": "\n".join(ids),
        "LOC_val_solution.csv": "ImageId,PredictionString\n"
        + "".join(f"{name[:-4]},{wnid} 1 2 3 4 \n" for name, wnid in expected.items()),
        "ILSVRC2012_validation_ground_truth.txt": "449\n1\n449\n",
    }
    synsets = np.array([(1, ids[1]), (449, ids[0])], dtype=[("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(flat.parent / "meta.mat", {"synsets": synsets})
    for name, text in files.items():
        (flat.parent / name).write_text(text)
        assert listing(flat) == listing(flat, labels=flat.parent / name) == expected
        (flat.parent / name).unlink()
    assert set(listing(flat).values()) == {None}


def test_clutter_is_neither_data_nor_a_class(tmp_path):
    photos = toys.write_class_folders(tmp_path / "photos")
    expected = listing(photos)
    for folder in ("__MACOSX", ".ipynb_checkpoints", "cat/.ipynb_checkpoints"):
        toys.write_photo(photos / folder / "x.png", toys.images(1)[0])
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._1.png", "README.md"):
        (photos / name).write_text("x")
    assert listing(photos) == expected
    assert feint.evaluate(toys.convnet(), photos, "none").metrics["clean_accuracy"].value == 1


def test_evaluation_takes_the_test_split(tmp_path):
    toys.write_class_folders(tmp_path / "Train", 9)
    with pytest.raises(feint.InputError, match="--split"):
        listing(tmp_path)
    toys.write_class_folders(tmp_path / "val", 6)
    assert (len(listing(tmp_path)), len(listing(tmp_path, split="train"))) == (6, 9)


def test_classes_map_by_wordnet_id_name_or_index():
    known = imagenet_classes(1000)
    assert match_classes(["n01518878", "n15075141"], known, 1000, ordered=False) == [9, 999]
    assert match_classes(["n01518878"], None, 1000, ordered=False) == [9]
    assert match_classes(["Great_White_Shark", "Tinca tinca", "tabby"], known, 1000, ordered=False) == [
        2,
        0,
        281,
    ]
    assert match_classes(["10", "2"], None, 11, ordered=False) == [10, 2]
    for names, labels, message in [
        (["crane"], known, "could be any"),
        (["tabbby"], known, "tabby"),
        (["a"], None, "--classes"),
    ]:
        with pytest.raises(feint.InputError, match=message):
            match_classes(names, labels, 1000, ordered=False)


def test_a_missing_class_folder_needs_the_models_class_names(tmp_path):
    photos = toys.write_class_folders(tmp_path / "photos")
    shutil.rmtree(photos / "ant")
    (tmp_path / "classes.txt").write_text("\n".join(toys.CLASSES).upper())
    with pytest.raises(feint.InputError, match="--classes"):
        feint.evaluate(toys.convnet(), photos, "none")
    assert (
        feint.evaluate(toys.convnet(), photos, "none", classes=tmp_path / "classes.txt")
        .metrics["clean_accuracy"]
        .value
        == 1
    )


@given(st.sampled_from(["cifar", "npz", "safetensors"]), st.integers(1, 5), st.integers(0, 99))
def test_archives_read_back_as_written(tmp_path_factory, layout, count, seed):
    folder, generator = tmp_path_factory.mktemp(layout), np.random.RandomState(seed)
    pixels, labels = generator.randint(0, 256, (count, 3, 32, 32), np.uint8), generator.randint(0, 10, count)
    write_archive(layout, folder, pixels, labels)
    items = open_images(DataSpec(path=next(folder.iterdir()))).read(range(count))
    assert np.array_equal(torch.stack([image for image, _ in items]), torch.from_numpy(pixels) / 255)
    assert [label for _, label in items] == labels.tolist()


def test_cifars_python_batches_are_read_without_running_code(tmp_path):
    pixels = np.arange(2 * 3072).reshape(2, 3072).astype(np.uint8)
    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": pixels, b"labels": [3, 4]}, protocol=2))
    image, label = open_images(DataSpec(path=tmp_path)).read([1])[0]
    assert (round(float(image[1, 2, 5]) * 255), label) == (pixels[1, 1024 + 64 + 5], 4)
    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": Program(tmp_path / "ran")}))
    np.savez(
        tmp_path / "a.npz",
        images=np.array([Program(tmp_path / "ran")]),
        labels=np.array([Program(tmp_path / "ran")]),
    )
    for path in (tmp_path, tmp_path / "a.npz"):
        with pytest.raises(feint.InputError):
            open_images(DataSpec(path=path))
    assert not (tmp_path / "ran").exists()


def test_every_container_gives_the_same_result(tmp_path):
    images, labels = toys.labelled(toys.convnet())
    dataset = TensorDataset(images, labels)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset)

    safetensors.torch.save_file(
        {"images": (images * 255).round().byte(), "labels": labels}, tmp_path / "a.safetensors"
    )
    channels_last = images.permute(0, 2, 3, 1).numpy(), labels.tolist()
    containers = (
        (images, labels),
        images,
        channels_last,
        dataset,
        DataLoader(dataset, 7),
        Stream(),
        tmp_path / "a.safetensors",
    )
    first, *others = (
        feint.evaluate(toys.convnet(), data, "pgd", precision="fp32").metrics for data in containers
    )
    assert 0 < first["robust_accuracy"].value < 1
    assert all(metrics == first for metrics in others)


def test_chance_accuracy_and_missing_labels_are_reported():
    images, labels = toys.labelled(toys.convnet())
    assert "near chance" in feint.evaluate(toys.convnet(), (images, (labels + 1) % 5), "none").warnings[0]
    assert "no labels" in feint.evaluate(toys.convnet(), images, "none").warnings[0]
