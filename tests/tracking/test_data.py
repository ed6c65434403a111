from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from feint.core.errors import InputError
from feint.core.io.video import read_frames
from feint.core.specs import DataSpec
from feint.tracking.data.annotations import read_regions
from feint.tracking.data.clips import Clip
from feint.tracking.data.layouts import write_annotations
from feint.tracking.data.sequences import is_tracking_data, open_clips
from tests.tracking.toys import draw, true_boxes, write_frames, write_rows, write_sequence, write_video

CPU = torch.device("cpu")


def opened(path, training=False, **options):
    return open_clips(DataSpec(path=path, **options), training=training)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1,2,3.5,4\n5,6,7,8\n", "utf-8"),
        ("1\t2\t3.5\t4\r\n5 6  7,8", "utf-8-sig"),
        ("1, 2, 3.5, 4,\n\n5, 6, 7, 8\n,,,\n\n", "utf-16"),
        ("Boxes for Café, take 2\nX;Y;Width;Height\n1;2;3,5;4\n5;6;7;8\n", "cp1252"),
        ('"1","2","3,5","4"\n"5","6","7","8"\n', "utf-8"),
        ("1\t2\t3,5\t4\n# a remark\n5e0\t+6\t7.\t8\n", "utf-8"),
    ],
)
def test_boxes_read_alike_however_they_were_saved(tmp_path, text, encoding):
    (tmp_path / "boxes.txt").write_bytes(text.encode(encoding))
    assert read_regions(tmp_path / "boxes.txt", polygons=True) == [[1, 2, 3.5, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4\n1,2,3\n", "line 2"),
        ("1,2,3,4\nfive,6,7,8\n", "line 2"),
        ("x1,y1,x2,h\n1,2,3,4\n", "columns must be"),
        ("a,b,x,y\n1,2,3,4\n", "columns must be"),
        ('"1,201",2,3,4\n', "thousands separator"),
        ("1;2;3,5;4\n1.201;2;3;4\n", "line 2.*decimal points"),
        ("1,5 2,5 3,5 4,5\n", "decimal commas"),
    ],
)
def test_unclear_boxes_are_refused(tmp_path, text, message):
    (tmp_path / "boxes.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_regions(tmp_path / "boxes.txt", polygons=True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(
    st.lists(
        st.sampled_from([4, 8]).flatmap(lambda n: st.lists(st.floats(-1e4, 1e4), min_size=n, max_size=n)),
        min_size=1,
    )
)
def test_written_annotations_read_back(tmp_path, regions):
    write_annotations(Clip("name", "vot", [], regions), tmp_path)
    assert read_regions(tmp_path / "groundtruth.txt", polygons=True) == regions


@pytest.mark.parametrize("layout", ["otb", "vot", "got10k", "lasot"])
def test_each_layout_is_recognised_alone_and_as_a_set(tmp_path, layout):
    parent = tmp_path / {"got10k": "val", "lasot": "kite"}.get(layout, "")
    for name in ("b10", "b9"):
        write_sequence(parent / name, layout, 3)
    (parent / "b9/.DS_Store").touch()
    (tmp_path / "__MACOSX").mkdir()
    assert is_tracking_data(DataSpec(path=tmp_path))
    assert opened(tmp_path).ids == ["b9", "b10"]
    clip = opened(parent / "b9").clip(0)
    assert (clip.benchmark, clip.box(2).centre) == (layout, (50, 39))


def test_other_data_is_not_claimed(tmp_path):
    for folder in ("classes/cat", "photos", "kitti/training/image_2", "sintel/training/clean/alley_1"):
        write_frames(tmp_path / folder, true_boxes(2))
        assert not is_tracking_data(DataSpec(path=tmp_path / folder.partition("/")[0]))
    video = write_video(tmp_path / "clip.mkv", true_boxes(2))
    assert not is_tracking_data(DataSpec(path=video))
    assert is_tracking_data(DataSpec(path=video, box="1,2,3,4"))


def test_absent_targets(tmp_path):
    folder = write_sequence(tmp_path, "lasot", 6)
    (folder / "groundtruth.txt").write_text("0,0,9,9\nNaN,NaN,NaN,NaN\n0,0,0,0\nnan\n1,1,9,9\n1,1,9,9\n")
    (folder / "full_occlusion.txt").write_text("0,0,0,0,1,0")
    clip = opened(folder).clip(0)
    assert [clip.box(index) is not None for index in range(6)] == [True, False, False, False, False, True]


def test_otbs_oddities(tmp_path):
    boxes = true_boxes(3)
    (tmp_path / "David/img").mkdir(parents=True)
    for number in range(1, 303):
        (tmp_path / f"David/img/{number:04d}.jpg").touch()
    write_rows(tmp_path / "David/groundtruth_rect.txt", boxes)
    for name, first in (("Jogging", boxes), ("Human4", [])):
        write_frames(tmp_path / name / "img", boxes, first=9, digits=1)
        write_rows(tmp_path / name / "groundtruth_rect.1.txt", first)
        write_rows(tmp_path / name / "groundtruth_rect.2.txt", boxes[::-1])
    Image.new("RGB", (4, 4)).save(tmp_path / "Jogging/img/thumbnail.jpg")
    Image.new("L", (128, 96), 77).save(tmp_path / "Jogging/img/9.png")
    data = opened(tmp_path)
    assert data.ids == ["David", "Human4-2", "Jogging-1", "Jogging-2"]
    assert data.clip(0).source[0].name == "0300.jpg"
    assert data.clip(3).regions == boxes[::-1]
    grey, _, last = data.clip(2).frames(CPU)
    assert np.array_equal(grey.pixels, np.full((96, 128, 3), 77)) and np.array_equal(
        last.pixels, draw(boxes[2])
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "img/00000002.png").unlink(), "2 frames but 3 boxes"),
        (lambda folder: write_rows(folder / "groundtruth.txt", true_boxes(2)), "3 frames but 2 boxes"),
        (lambda folder: write_rows(folder / "out_of_view.txt", [0, 0]), "3 frames but 2 values"),
        (lambda folder: (folder / "groundtruth.txt").unlink(), "no groundtruth"),
        (
            lambda folder: write_rows(folder / "groundtruth.txt", [[0] * 4] * 3),
            "no target in its first frame",
        ),
        (lambda folder: write_rows(folder / "groundtruth.txt", [[500, 5, 9, 9]] * 3), "does not fit"),
        (lambda folder: write_rows(folder / "groundtruth.txt", [[0.4, 0.4, 0.2, 0.2]] * 3), "in pixels"),
        (lambda folder: Image.new("RGB", (9, 9)).save(folder / "img/00000003.png"), "frame 3 is 9 x 9"),
    ],
)
def test_a_mismatch_names_the_sequence(tmp_path, spoil, message):
    write_sequence(tmp_path / "good", "lasot", 3)
    spoil(write_sequence(tmp_path / "bad", "lasot", 3))
    with pytest.raises(InputError, match=f"sequence bad.*{message}"):
        list(opened(tmp_path).clip(0).frames(CPU))


def test_training_and_evaluation_take_different_splits(tmp_path):
    for split in ("train", "val", "test"):
        write_sequence(tmp_path / "got" / split / split.upper(), "got10k", 2)
    assert [opened(tmp_path / "got", **o).ids for o in ({}, {"training": True}, {"split": "test"})] == [
        ["VAL"],
        ["TRAIN"],
        ["TEST"],
    ]
    with pytest.raises(InputError, match="did you mean val"):
        opened(tmp_path / "got", split="valid")
    for name in ("kite-1", "kite-2"):
        write_sequence(tmp_path / "lasot/kite" / name, "lasot", 2)
    (tmp_path / "lasot/testing_set.txt").write_text("kite-2\n")
    assert (opened(tmp_path / "lasot").ids, opened(tmp_path / "lasot", True).ids) == (["kite-2"], ["kite-1"])


def test_the_fingerprint_follows_frames_and_boxes(tmp_path):
    digests = [opened(write_sequence(tmp_path / name, frames=2)).digest([0]) for name in ("a", "b")]
    write_rows(tmp_path / "a/groundtruth_rect.txt", true_boxes(2, (1, 1)))
    write_frames(tmp_path / "b/img", true_boxes(2, (1, 1)))
    assert len({*digests, *(opened(tmp_path / name).digest([0]) for name in ("a", "b"))}) == 3


@pytest.mark.parametrize(
    "text",
    [
        "x_min,y_min,x_max,y_max\n10,12,30,28",
        "x0 y0 x1 y1\n10 12 30 28",
        "# x1,y1,x2,y2\n10,12,30,28",
        "# format: x1,y1,x2,y2\n10,12,30,28",
        "# boxes are XYXY\n10,12,30,28",
        "# cxcywh\n20,20,20,16",
        "ymin;xmin;ymax;xmax\n12;10;28;30",
        "Center X,Center Y,Width (px),Height (px)\n20,20,20,16",
        "w,h,x1,y1\n20,16,10,12",
        "# x is the left\n10,12,20,16",
        "m10,12,20,16,0,320",
        "m8,11,30,20,35,17,440,3",  # two runs of ones: columns 5 to 21 of row 1, and 12 to 14 of row 16
    ],
)
def test_corners_centres_and_masks_are_read_as_boxes(tmp_path, text):
    (tmp_path / "boxes.txt").write_text(text)
    expected = [13, 12, 17, 16] if text.startswith("m8") else [10, 12, 20, 16]
    assert read_regions(tmp_path / "boxes.txt", polygons=True) == [expected]


@pytest.mark.parametrize(
    ("text", "message"), [("x1,y1,x2,y2\n40,30,16,16", "negative size"), ("m1,1,2,2,3,9", "a mask is")]
)
def test_a_region_that_belies_its_form_is_refused(tmp_path, text, message):
    (tmp_path / "boxes.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_regions(tmp_path / "boxes.txt", polygons=True)


@pytest.mark.parametrize("layout", ["otb", "vot", "lasot"])
def test_a_first_box_alone_will_do(tmp_path, layout):
    truth = next(write_sequence(tmp_path, layout, 3).glob("groundtruth*"))
    truth.write_text(truth.read_text().split()[0])
    data = opened(tmp_path)
    assert (data.labelled, data.clip(0).resets, data.clip(0).box(0).centre) == (False, False, (48, 38))


def test_lasots_trains_are_not_its_training_split(tmp_path):
    for name in ("kite-1", "train-1", "train-2"):
        write_sequence(tmp_path / name[:-2] / name, "lasot", 2)
    (tmp_path / "testing_set.txt").write_text("train-2\n")
    assert (opened(tmp_path).ids, opened(tmp_path, True).ids) == (["train-2"], ["kite-1", "train-1"])


def test_vots_year_sets_the_lengths_of_eao(tmp_path):
    for year, lengths in (("2016", (108, 371)), ("2018", None), ("2019", (46, 291))):
        assert opened(write_sequence(tmp_path / f"VOT{year}/ball", "vot", 3)).clip(0).eao_lengths == lengths


def test_tiger1_in_both_toolkits_lengths(tmp_path):
    (tmp_path / "Tiger1/img").mkdir(parents=True)
    for number in range(1, 355):
        (tmp_path / f"Tiger1/img/{number:04d}.jpg").touch()
    for count, first in ((354, "0001.jpg"), (349, "0006.jpg")):
        write_rows(tmp_path / "Tiger1/groundtruth_rect.txt", true_boxes(count))
        assert (opened(tmp_path).clip(0).source[0].name, len(opened(tmp_path).notes)) == (first, count == 354)


@pytest.mark.parametrize("option", [{"labels": "a.txt"}, {"split": "val"}, {"label_order": "sorted"}])
def test_an_option_without_effect_is_refused(tmp_path, option):
    write_frames(tmp_path / "imgs", true_boxes(2))
    assert len(opened(tmp_path, box="1,2,3,4").clip(0).source) == 2
    with pytest.raises(InputError, match="--" + next(iter(option)).replace("_", "-")):
        opened(tmp_path, box="1,2,3,4", **option)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_read_as_a_player_shows_it(tmp_path, turns, mirrored):
    pixels = draw([8, 8, 16, 16])
    with av.open(tmp_path / "clip.mov", "w") as container:
        stream = container.add_stream("png", rate=25, width=128, height=96, pix_fmt="rgb24")
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")), *stream.encode()])
    shown = np.rot90(pixels, turns)[:, :: -1 if mirrored else 1]
    assert np.array_equal(next(read_frames(tmp_path / "clip.mov")).permute(1, 2, 0), shown)


def test_a_videos_pixels_are_made_square(tmp_path):
    with av.open(tmp_path / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=128, height=96)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        frame = av.VideoFrame.from_ndarray(draw([8, 8, 16, 16]), format="rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])
    assert next(read_frames(tmp_path / "clip.mp4")).shape == (3, 96, 192)
