import shutil

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import floats, integers, just, one_of, tuples
from PIL import Image

from feint.core.errors import InputError
from feint.core.io.images import to_image, write_png
from feint.core.specs import DataSpec
from feint.core.vision.label_maps import CATEGORIES, classes
from feint.flow.data.formats import read_flow, write_flo
from feint.flow.data.pairs import NO_TRUTH, open_pairs
from feint.flow.data.regions import region
from feint.flow.task import TASK
from tests.flow.scenes import (
    CAR,
    SIZE,
    moving,
    street,
    true_flow,
    write_frames,
    write_kitti,
    write_kitti_flow,
    write_picture,
)


def opened(path, **options):
    return open_pairs(DataSpec(path=path, **options))


def selected(name, pair):
    return region(name).select(pair)[0].numpy()


FLOWS = arrays(
    np.float32,
    tuples(just(2), integers(1, 5), integers(1, 5)),
    elements=one_of(floats(-500, 500, width=32), just(np.nan)),
)


@given(FLOWS)
def test_flow_files_round_trip(tmp_path_factory, values):
    flow, folder = torch.from_numpy(values), tmp_path_factory.getbasetemp()
    flow = flow.where(flow.isfinite().all(dim=0), torch.nan)
    for name, write, tolerance in (("a.flo", write_flo, 0), ("a.png", write_kitti_flow, 1 / 127)):
        write(folder / name, flow)
        torch.testing.assert_close(read_flow(folder / name), flow, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.flo", lambda content: content[:-4], "cannot hold"),
        ("a.flo", lambda content: b"JUNK" + content[4:], "PIEH"),
        ("a.flo", lambda content: content[:4] + b"\xff\xff\xff\x7f" * 2, "cannot hold"),
        ("a.flo", lambda content: b"", "cannot read the flow"),
        ("a.png", lambda content: content[:40], "cannot read the flow"),
        ("a.png", lambda content: b"", "cannot read the flow"),
    ],
)
def test_damaged_flow_files_are_refused(tmp_path, name, damage, message):
    path = tmp_path / name
    (write_flo if name.endswith("flo") else write_kitti_flow)(path, true_flow())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        read_flow(path)


def test_a_picture_of_flow_is_not_taken_for_flow(tmp_path):
    write_png(tmp_path / "a.png", moving()[0])
    with pytest.raises(InputError, match="16-bit"):
        read_flow(tmp_path / "a.png")


def test_real_flow_files_match_the_reference(shared, golden):
    files = {
        f"kitti2015/training/flow_occ/{scene}_10.png": case
        for scene, case in golden["kitti_flow_png"].items()
    } | {"middlebury/RubberWhale/flow10.flo": golden["middlebury_flo"]}
    for name, case in files.items():
        flow = read_flow(shared / "data" / name)
        valid = flow.isfinite().all(dim=0)
        assert valid.sum() == case["valid_pixels"]
        assert flow[:, valid].mean(dim=1).tolist() == pytest.approx(case["mean_uv_valid"], abs=1e-3)
        for sample in case["samples"]:
            expected = sample["uv"] or [np.nan] * 2
            assert flow[:, *sample["yx"]].tolist() == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_real_labels_match_the_reference(shared, golden):
    data = opened(shared / "data/kitti2015")
    assert list(data.ids) == list(golden["kitti_labels"])
    for position, case in enumerate(golden["kitti_labels"].values()):
        pair = data.read(position)
        assert {name: selected(name, pair).sum() for name in CATEGORIES} == case["category_pixels"]
        for label, number, pixels in case["instances_as_id_number_pixels"]:
            assert selected(f"{classes()[label].name}#{number}", pair).sum() == pixels


def test_categories_are_cityscapes_own():
    assert all(each.id in CATEGORIES[each.category] for each in classes())


@pytest.mark.parametrize("inside", ["", "training", "training/image_2"])
def test_kitti_opens_from_any_of_its_folders(kitti, inside):
    assert TASK.claims_data(DataSpec(path=kitti / inside))
    data = opened(kitti / inside)
    assert list(data.ids) == ["000000", "000001", "000002"]
    pair = data.read(0)
    assert torch.equal(pair.frames[0], moving())
    assert pair.truth[0, :, :5].isnan().all() and torch.equal(pair.truth[0, :, 5:], true_flow()[:, 5:])
    assert selected("car#2", pair).sum() == 12 * 15
    assert data.read(2).truth is None


def test_kitti_splits(kitti):
    write_frames(kitti / "testing/image_2", ["000009_10.png", "000009_11.png"])
    assert len(opened(kitti).ids) == 3
    assert list(opened(kitti, split="test").ids) == ["000009"]
    with pytest.raises(InputError, match="unknown split 'validation'"):
        opened(kitti, split="validation")


def test_grey_kitti_2012_takes_labels_from_another_folder(tmp_path):
    root = write_kitti(tmp_path / "2012", frames="image_0", labels=False)
    for path in (root / "training/image_0").iterdir():
        Image.open(path).convert("L").save(path)
    write_picture(tmp_path / "maps/000001_10.PNG", street()[0])
    data = opened(root, labels=tmp_path / "maps")
    assert data.read(0).labels is None
    pair = data.read(1)
    assert pair.frames.shape == (1, 2, 3, *SIZE)
    assert np.array_equal(selected("vehicle", pair), street()[0] == CAR)


def as_palette(ids, colours):
    image = Image.fromarray(ids)
    image.putpalette(colours.astype(np.uint8).tobytes())
    return image


def colours():
    return np.array([each.color for each in classes()], np.uint8)


STORED = {
    "ids": Image.fromarray,
    "ids in RGB": lambda ids: Image.fromarray(ids).convert("RGB"),
    "ids in 16 bits": lambda ids: Image.fromarray(ids.astype(np.uint16)),
    "ids, twice the size": lambda ids: Image.fromarray(ids.repeat(2, 0).repeat(2, 1)),
    "instances": lambda ids: Image.fromarray(ids.astype(np.uint16) * 256 + 1),
    "train ids": lambda ids: Image.fromarray(np.array([each.train_id for each in classes()], np.uint8)[ids]),
    "colours": lambda ids: Image.fromarray(colours()[ids]),
    "colours with alpha": lambda ids: Image.fromarray(colours()[ids]).convert("RGBA"),
    "colours in a palette": lambda ids: as_palette(33 - ids, colours()[::-1]),
    "ids under any palette": lambda ids: as_palette(ids, np.arange(34 * 3)),
}


@pytest.mark.parametrize("form", STORED)
def test_label_maps_read_the_same_however_they_are_stored(tmp_path, form):
    write_frames(tmp_path, ["a.png", "b.png"])
    (tmp_path / "maps").mkdir()
    STORED[form](street()[0]).save(tmp_path / "maps/a.png")
    labels = opened(tmp_path, labels=tmp_path / "maps").read(0).labels
    assert np.array_equal(labels[0] // 256, street()[0])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.png", np.full((*SIZE, 3), (1, 2, 3), np.uint8), r"colour \(1, 2, 3\)"),
        ("a.png", np.full(SIZE, 99, np.uint8), "not Cityscapes label ids"),
        ("a.png", (street()[0] == CAR).astype(np.uint8) * 255, "is a mask"),
        ("a.png", street()[0].T.copy(), "another shape"),
        ("other.png", street()[0], "named like a first frame"),
    ],
)
def test_labels_that_cannot_be_understood_are_refused(tmp_path, name, values, message):
    write_frames(tmp_path, ["a.png", "b.png"])
    write_picture(tmp_path / "maps" / name, values)
    with pytest.raises(InputError, match=message):
        opened(tmp_path, labels=tmp_path / "maps").read(0)


def test_regions(kitti, tmp_path):
    pair, (ids, numbers) = opened(kitti).read(0), street()
    large = (ids == CAR) & (numbers == 2)
    write_picture(tmp_path / "masks/0.png", large.astype(np.uint8))
    for name in ("Car #2", "vehicle#largest", "15,12,15,12", tmp_path / "masks", tmp_path / "masks/0.png"):
        assert np.array_equal(selected(str(name), pair), large), name
    assert np.array_equal(selected("vehicle+person", pair), numbers > 0)
    assert selected("-5,-5,10,10", pair).sum() == 25
    assert not selected("sky#largest", pair).any()
    assert not selected(str(tmp_path / "masks"), opened(kitti).read(1)).any()
    with pytest.raises(InputError, match="did you mean vehicle"):
        region("vehicles")


def test_sintel(tmp_path):
    for seed, rendering in enumerate(("clean", "final")):
        for scene in ("alley_1", "cave_2"):
            names = [f"frame_{number:04d}.png" for number in (1, 2, 3)]
            write_frames(tmp_path / "training" / rendering / scene, names, seed)
    write_flo(tmp_path / "training/flow/cave_2/frame_0002.flo", true_flow())
    assert TASK.claims_data(DataSpec(path=tmp_path))
    data = opened(tmp_path)
    assert list(data.ids) == [f"{s}/frame_000{n}" for s in ("alley_1", "cave_2") for n in (1, 2)]
    assert [data.read(position).truth is not None for position in range(4)] == [False, False, False, True]
    assert torch.equal(data.read(0).frames[0], moving(seed=0))
    for final in (opened(tmp_path, split="final"), opened(tmp_path / "training/final")):
        assert torch.equal(final.read(0).frames[0], moving(seed=1))
    assert opened(tmp_path / "training/clean/cave_2").read(1).truth is not None


def test_middlebury_as_downloaded(tmp_path):
    for scene in ("Grove", "Urban"):
        write_frames(tmp_path / "other-data" / scene, ["frame10.png", "frame11.png"])
    write_flo(tmp_path / "other-gt-flow/Urban/flow10.flo", true_flow())
    for folder in (tmp_path, tmp_path / "other-data"):
        data = opened(folder)
        assert list(data.ids) == ["Grove", "Urban"]
        assert data.read(0).truth is None and torch.equal(data.read(1).truth[0], true_flow())


def test_a_folder_of_frames_pairs_them_in_numeric_order(tmp_path):
    write_frames(tmp_path, [f"frame{number}.PNG" for number in range(1, 13)])
    (tmp_path / ".DS_Store").touch()
    assert not TASK.claims_data(DataSpec(path=tmp_path))
    data = opened(tmp_path)
    assert list(data.ids) == [f"frame{number}" for number in range(1, 12)]
    assert NO_TRUTH in data.notes


def test_class_folders_are_not_flow(tmp_path):
    for name in ("clean", "dirty"):
        write_frames(tmp_path / name, ["0_10.png", "0_11.png"])
    assert not TASK.claims_data(DataSpec(path=tmp_path))


def test_a_video_reads_in_any_order(tmp_path):
    path, frames = tmp_path / "clip.MKV", [moving(seed=seed)[0] for seed in range(5)]
    with av.open(path, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=10, width=SIZE[1], height=SIZE[0], pix_fmt="bgr0")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(to_image(frame))))
        container.mux(stream.encode())
    assert TASK.claims_data(DataSpec(path=path))
    assert not TASK.claims_data(DataSpec(path=path, box=(1, 1, 5, 5)))
    data = opened(path)
    assert len(data.ids) == 4
    for position in (0, 1, 3, 3, 2, 0):
        assert torch.equal(data.read(position).frames[0], torch.stack(frames[position : position + 2]))


def test_tensors_and_torchvision_data_sets(kitti):
    first, second = moving()
    assert torch.equal(opened((first, second)).read(0).frames[0], moving())
    batch = opened((moving()[:, :1], moving()[:, :1], true_flow().expand(2, -1, -1, -1)))
    assert len(batch.ids) == 2 and batch.read(1).frames.shape == (1, 2, 3, *SIZE)
    valid = np.arange(SIZE[1]) < np.full((SIZE[0], 1), 9)
    pair = opened([(to_image(first), to_image(second), true_flow().numpy(), valid)]).read(0)
    assert torch.equal(pair.frames[0], moving())
    assert np.array_equal(pair.truth[0, 0].isfinite(), valid)


def test_broken_pairs_are_named(kitti):
    frames = kitti / "training/image_2"
    write_png(frames / "000001_11.png", moving((31, 45))[0])
    with pytest.raises(InputError, match=r"000001.*45 x 30.*second frame is 45 x 31"):
        opened(kitti).read(1)
    (frames / "000001_11.png").unlink()
    with pytest.raises(InputError, match="no second frame"):
        opened(kitti)


@pytest.mark.parametrize("folder", ["image_2", "flow_occ", "semantic", "instance"])
def test_the_digest_notices_each_file(kitti, folder):
    before = opened(kitti).digest([0])
    (kitti / "training" / folder / "000000_10.png").write_bytes(b"other")
    assert opened(kitti).digest([0]) != before
    assert opened(shutil.copytree(kitti, kitti.with_name("moved"))).digest([0]) == opened(kitti).digest([0])


@pytest.mark.parametrize(("scale", "kind"), [(b"-1.0", "<f4"), (b"1.000000", ">f4")])
def test_a_pfm_beside_a_frame_is_its_flow(tmp_path, scale, kind):
    values = np.arange(24.0).reshape(2, 4, 3)
    (tmp_path / "1.pfm").write_bytes(b"PF\n4 2\n" + scale + b"\n" + values[::-1].astype(kind).tobytes())
    for name in "12":
        write_png(tmp_path / f"{name}.png", torch.zeros(3, 2, 4))
    assert np.array_equal(opened(tmp_path).read(0).truth[0].permute(1, 2, 0), values[..., :2])
    (tmp_path / "1.pfm").rename(tmp_path / "flow.pfm")
    with pytest.raises(InputError, match=r"flow\.pfm is named like no first frame"):
        opened(tmp_path)


def test_flying_chairs(tmp_path):
    for number in (1, 2, 3):
        write_flo(tmp_path / f"data/0000{number}_flow.flo", torch.full((2, 2, 4), float(number)))
        for frame in (1, 2):
            Image.new("RGB", (4, 2), (number, frame, 0)).save(tmp_path / f"data/0000{number}_img{frame}.ppm")
    assert TASK.claims_data(DataSpec(path=tmp_path))
    pair = opened(tmp_path / "data").read(1)
    assert (pair.frames[0, :, :2, 0, 0] * 255).round().tolist() == [[2, 1], [2, 2]] and pair.truth.mean() == 2
    (tmp_path / "FlyingChairs_train_val.txt").write_text("1\n2\n1\n")
    assert opened(tmp_path).ids == ["00002"]
    assert open_pairs(DataSpec(path=tmp_path), training=True).ids == ["00001", "00003"]
    assert len(opened(tmp_path, split="none").ids) == 3


def test_a_4k_pair_and_options_without_effect_are_refused(tmp_path):
    for name in "12":
        Image.new("1", (3840, 2160)).save(tmp_path / f"{name}.png")
    with pytest.raises(InputError, match="over the limit"):
        opened(tmp_path).read(0)
    for option in ({"split": "val"}, {"box": "1,2,3,4"}):
        with pytest.raises(InputError, match=f"--{next(iter(option))}"):
            opened(tmp_path, **option)


def test_a_mask_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    mask = np.tri(8, dtype=np.uint8)
    write_picture(tmp_path / "mask.png", mask)
    assert np.array_equal(selected("~/mask.png", opened((torch.zeros(3, 8, 8),) * 2).read(0)), mask)
