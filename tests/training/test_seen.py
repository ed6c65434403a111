"""No scoring on training images: the split, the record of them, and models that carry it."""

import copy
import pickle
import shutil
from itertools import combinations, pairwise

import pytest
import torch
from torch import nn

import feint
from feint.core.errors import InputError
from feint.core.io.images import write_png
from feint.core.training import Recipe
from feint.training import read_manifest
from feint.training.split import Fingerprints, Split
from tests.tracking.toys import true_boxes, write_frames, write_rows, write_sequence, write_video
from tests.training import stopped
from tests.training.toys import two_cues

LINEAR = "tests.training.toys:linear"
DATA = two_cues(40)


def train(model, data, out, **options):
    return feint.train(model, data, "none", epochs=1, precision="fp32", out=out, **options)


def scored(model, data=DATA, **options):
    return feint.evaluate(model, data, "none", **options).results[0].n


def splits(contents, **options):
    recipe = Recipe(**options)
    drawn = Split.random(len(contents), recipe, needs_test=True)
    marks = {p: Fingerprints("", contents[p]) for p in drawn.training + drawn.validation + drawn.test}
    split = drawn.disjoint(marks, recipe.seed)
    parts = split.training, split.validation, split.test
    for first, second in combinations(({image for p in part for image in contents[p]} for part in parts), 2):
        assert not first & second
    return drawn, split, tuple(map(len, parts))


def video(pairs, name=""):
    return list(pairwise(f"{name}{frame}" for frame in range(pairs + 1)))


def test_data_without_shared_images_keeps_its_random_split():
    drawn, split, _ = splits([(str(number),) for number in range(100)])
    assert split == drawn


@pytest.mark.parametrize(
    ("pairs", "sizes"),
    [(1, (1, 0, 0)), (2, (2, 0, 0)), (3, (1, 0, 1)), (5, (1, 1, 1)), (100, (79, 9, 10))],
)
def test_a_video_loses_one_pair_at_each_boundary(pairs, sizes):
    assert splits(video(pairs))[2] == sizes


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_scenes_lose_little_and_the_limit_holds(seed):
    scenes = [pair for name in "abcdefg" for pair in video(20, name)]
    order = torch.randperm(140, generator=torch.Generator().manual_seed(seed))
    _, _, (training, *held) = splits([scenes[position] for position in order], seed=seed)
    assert held == [13, 14] and training >= 113 - 4
    assert 25 <= sum(splits(scenes, seed=seed, limit=30)[2][:2]) <= 30


@pytest.mark.parametrize("seed", range(12))
def test_copies_stay_together_and_many_copies_are_trained_on(seed):
    _, split, sizes = splits([("blank",)] * 40 + [(str(number // 2),) for number in range(20)], seed=seed)
    assert sizes == (48, 6, 6) and set(range(40)) <= set(split.training)


@pytest.mark.parametrize("layout", ["tensors", "photos"])
def test_an_image_is_recognised_under_any_label(tmp_path, layout):
    images, labels = two_cues(20)
    data = images.repeat(2, 1, 1, 1), torch.cat([labels, 1 - labels])
    if layout == "photos":
        for number, (image, label) in enumerate(zip(*data, strict=True)):
            write_png(tmp_path / f"data/{label}/{number}.png", image)
        data = tmp_path / "data"
    manifest = read_manifest(folder := train(LINEAR, data, tmp_path / "run"))
    for part in (manifest.validation, manifest.test):
        numbers = {int(name.split("/")[-1].removesuffix(".png")) % 20 for name in part}
        assert (len(part), len(numbers)) == (4, 2)
    assert scored(LINEAR, data, weights=folder) == 4


@pytest.mark.parametrize("layout", ["tensors", "frames", "sintel", "video"])
def test_flow_is_scored_only_on_pairs_whose_frames_are_new(tmp_path, layout):
    data = {"tensors": stopped.DATA["flow"], "video": tmp_path / "clip.mkv"}.get(layout, tmp_path / "data")
    if layout == "video":
        write_video(data, true_boxes(21))
    elif layout != "tensors":
        scene = data / "training/clean/alley" if layout == "sintel" else data
        for number, frame in enumerate(stopped.pictures(21)):
            write_png(scene / f"frame_{number:04d}.png", frame)
    model = stopped.MODELS["flow"]
    manifest = read_manifest(folder := train(model, data, tmp_path / "run"))
    assert [int(name.rpartition("_")[2]) for name in manifest.test + manifest.validation] == [0, 1, 3, 4]
    assert manifest.training_examples == 14
    assert scored(model, data, weights=folder) == scored(feint.load_model(model, weights=folder), data) == 2


def test_format_1_leaves_out_pairs_that_share_a_frame_with_its_examples():
    frames, model = stopped.pictures(24), stopped.MODELS["flow"]
    data = frames[:-1], frames[1:], frames[:-1, :2]
    # It kept back pairs 5 and 13 but trained on their neighbours, and pair 20 begins with its last frame.
    assert scored(model, data, weights=stopped.STOPPED / "flow") == 2


def test_a_second_target_in_the_same_frames_is_not_scored(tmp_path):
    model = stopped.MODELS["tracking"]
    folder = train(model, write_sequence(tmp_path / "first", frames=3), tmp_path / "run")
    write_frames(tmp_path / "data/second/img", true_boxes(3))
    write_rows(tmp_path / "data/second/groundtruth_rect.txt", true_boxes(3, (42, 31)))
    write_sequence(tmp_path / "data/other", frames=3, start=(60, 50))
    assert scored(feint.load_model(model, weights=folder), tmp_path / "data") == 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return train(LINEAR, DATA, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: nn.Sequential(nn.Identity(), model),
        lambda model: model.network,
        lambda model: feint.load_model(model, normalize=(0.1, 1.0), size=12),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
    ids=["itself", "wrapped", "unwrapped", "reloaded", "copied", "pickled"],
)
def test_a_loaded_model_remembers_its_training_images(folder, change):
    model = change(feint.load_model(LINEAR, weights=folder))
    assert scored(model) == scored(model, normalize=(0.1, 1.0), size=12) == 4


def test_other_models_remember_nothing(folder):
    own = nn.Sequential(nn.Flatten(), nn.Linear(144, 2))
    feint.load_model(nn.ModuleList([own, feint.load_model(LINEAR, weights=folder)]))
    assert scored(own) == scored(feint.load_model(LINEAR)) == 40


def test_training_a_loaded_model_further_remembers_both_sets(folder, tmp_path):
    other = two_cues(20, seed=1)
    train(feint.load_model(LINEAR, weights=folder), other, tmp_path)
    assert (scored(LINEAR, weights=tmp_path), scored(LINEAR, other, weights=tmp_path)) == (4, 2)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text("\n"), "is empty"),
        (lambda path: path.write_bytes(b"\xff\0" * 50), "is damaged"),
        (lambda path: path.write_text(path.read_text()[17:]), "is damaged"),
    ],
)
def test_an_unusable_record_is_refused_until_training_rewrites_it(folder, tmp_path, spoil, words):
    run = shutil.copytree(folder, tmp_path / "run")
    spoil(run / "seen.txt")
    for use in (scored, feint.load_model, lambda model, **o: train(model, DATA, tmp_path / "next", **o)):
        with pytest.raises(InputError, match=rf"seen.txt {words}.*`feint train` command again"):
            use(LINEAR, weights=run)
    assert scored(LINEAR, weights=train(LINEAR, DATA, run)) == 4


@pytest.mark.parametrize("length", [0, 20])
def test_a_cut_record_of_format_1_is_refused(tmp_path, length):
    run = shutil.copytree(stopped.STOPPED / "flow", tmp_path / "run")
    (run / "seen.txt").write_text((run / "seen.txt").read_text()[:length])
    with pytest.raises(InputError, match=r"seen.txt is (empty|damaged)"):
        feint.load_model(stopped.MODELS["flow"], weights=run)
