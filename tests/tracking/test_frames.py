import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feint.core.errors import InputError
from feint.core.io.video import count_frames, read_frames
from feint.tracking import Box, Frame
from feint.tracking.data.frames import Window
from tests.tracking.toys import draw, true_boxes, write_video

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8)
windows = st.builds(
    Window, st.integers(-90, 90), st.integers(-70, 70), st.integers(1, 150), st.just((9, 99, 199)), st.just(0)
)


def levels(images):
    return (images.reshape(images.shape[-3:]) * 255).round().permute(1, 2, 0).numpy()


@given(windows, st.sampled_from([16, 31, 64]))
def test_a_crop_equals_opencvs(window, size):
    cv2 = pytest.importorskip("cv2")
    padded = cv2.copyMakeBorder(PIXELS, 250, 250, 250, 250, cv2.BORDER_CONSTANT, value=window.fill)
    square = padded[250 + window.top :, 250 + window.left :][: window.side, : window.side]
    assert np.array_equal(levels(Frame(PIXELS).crop(window, size)), cv2.resize(square, (size, size)))


@given(windows, windows, st.integers(1, 40))
def test_an_edited_frame_behaves_like_its_saved_picture(edited, window, cells):
    change = torch.randint(-30, 31, (3, cells, cells), generator=torch.Generator().manual_seed(cells)) / 255
    frame = Frame(PIXELS).edited(edited.box, change)
    saved = Frame(levels(frame.image()).astype(np.uint8))
    assert torch.equal(frame.crop(window, 32), saved.crop(window, 32))
    assert frame.mean() == pytest.approx(saved.pixels.mean(axis=(0, 1)), abs=1e-3)


def test_edits_stay_in_their_area_and_do_not_add_up():
    one = torch.full((3, 2, 2), 1 / 255)
    frame = (
        Frame(np.zeros((8, 8, 3), np.uint8)).edited(Box(-2, 0, 6, 4), one).edited(Box(2, 2, 4, 4), 2 * one)
    )
    expected = np.zeros((8, 8))
    expected[:4, :4], expected[2:6, 2:6] = 1, 2
    assert np.array_equal(levels(frame.image())[..., 0], expected)


def test_a_trimmed_window_blackens_the_last_row_and_column():
    region = levels(Frame(np.full((8, 8, 3), 255, np.uint8)).region(Window(0, 0, 8, trim=1)))
    assert region[:7, :7].all() and not region[7].any() and not region[:, 7].any()


def test_a_video_gives_its_frames_in_order(tmp_path):
    boxes = true_boxes(5)
    path = write_video(tmp_path / "clip.mkv", boxes)
    assert np.array_equal(
        torch.stack(list(read_frames(path))).permute(0, 2, 3, 1), [draw(box) for box in boxes]
    )
    assert count_frames(path) == 5


def test_a_phones_video_is_turned_upright(tmp_path):
    (box,) = true_boxes(1)
    (frame,) = read_frames(write_video(tmp_path / "clip.mov", [box], rotation=90))
    assert np.array_equal(frame.permute(1, 2, 0), np.rot90(draw(box)))  # the angle is anticlockwise


@pytest.mark.parametrize("content", ["not a video", "ffconcat version 1.0\nfile other.mkv\n"])
def test_a_file_that_is_no_video_is_refused_and_opens_no_other(tmp_path, content, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mkv", true_boxes(2))
    (tmp_path / "clip.mp4").write_text(content)
    with pytest.raises(InputError, match=r"clip\.mp4"):
        next(read_frames(tmp_path / "clip.mp4"))
