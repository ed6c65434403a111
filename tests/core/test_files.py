import argparse
import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest, bootstrap

from feint.core import stats
from feint.core.errors import InputError
from feint.core.io.files import entries, read_text, safe_name
from feint.core.io.images import read_image, write_png
from feint.core.io.weights import read_weights

COLOURS = np.random.RandomState(0).randint(0, 256, (6, 4, 3), dtype=np.uint8)
GREYS = COLOURS[..., 0]


def levels(path):
    return (read_image(path) * 255).round().permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREYS), np.dstack([GREYS] * 3)),
        ("deep.png", Image.fromarray(GREYS.astype(np.uint16) * 257), np.dstack([GREYS] * 3)),
        ("deep.TIFF", Image.fromarray(GREYS.astype(np.uint16) * 257), np.dstack([GREYS] * 3)),
        ("alpha.PNG", Image.fromarray(COLOURS).convert("RGBA"), COLOURS),
        ("palette.png", Image.fromarray(COLOURS).quantize(), COLOURS),
        ("print.tif", Image.fromarray(COLOURS).convert("CMYK"), COLOURS),
    ],
)
def test_every_colour_mode_gives_the_right_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert np.array_equal(levels(tmp_path / name), expected)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    Image.fromarray(COLOURS).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(levels(tmp_path / "a.png"), np.rot90(COLOURS, -1))


def test_an_oversized_image_is_refused_from_its_header(tmp_path):
    buffer = io.BytesIO()
    Image.fromarray(COLOURS).save(buffer, "png")
    data = bytearray(buffer.getvalue())
    data[16:24] = struct.pack(">II", 9000, 9000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(InputError, match=r"huge\.png.*over the limit"):
        read_image(tmp_path / "huge.png")


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_saved_images_read_back_exactly(tmp_path_factory, height, width, seed):
    path = tmp_path_factory.getbasetemp() / "round.png"
    pixels = torch.randint(256, (3, height, width), generator=torch.Generator().manual_seed(seed)) / 255
    write_png(path, pixels)
    assert torch.equal(read_image(path), pixels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", ["file;label\ncafé.png;crème\n", "1,2,3,4\n", "a.png,Müll\n"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, text):
    (tmp_path / "a.txt").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


def test_listings_sort_by_number_and_skip_clutter(tmp_path):
    for name in ("10.png", "9.png", ".DS_Store", "Thumbs.db", "__MACOSX", ".ipynb_checkpoints", "._9.png"):
        (tmp_path / name).touch()
    assert [path.name for path in entries(tmp_path)] == ["9.png", "10.png"]


@given(st.text("./\\:a \0é"), st.text("./\\:a \0é"))
def test_a_safe_name_stays_in_its_folder_and_apart_from_others(name, other):
    assert Path(os.path.normpath(Path("/run") / safe_name(name))).parent == Path("/run")
    assert (safe_name(name) == safe_name(other)) == (name == other)


class Program:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_read_without_running_its_program(tmp_path, zipped):
    content = {
        "net": {"module.w": torch.ones(2)},
        "args": argparse.Namespace(),
        "x": Program(tmp_path / "ran"),
    }
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert read_weights(tmp_path / "a.pth")["w"].tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


def test_a_pickled_model_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pth")
    with pytest.raises(InputError, match="state_dict"):
        read_weights(tmp_path / "a.pth")


@given(st.integers(1, 5000), st.floats(0, 1))
def test_wilson_intervals_equal_scipys(n, share):
    ours, theirs = stats.rate(int(n * share), n), binomtest(int(n * share), n).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs), abs=1e-9)


def test_bootstrap_intervals_agree_with_scipys():
    values = np.random.RandomState(0).exponential(size=200)
    theirs = tuple(bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval)
    for ours in (stats.bootstrap(values), stats.bootstrap_pooled(values, np.mean)):
        assert (ours.low, ours.high) == pytest.approx(theirs, abs=0.02)


def test_float_images_are_scaled_or_refused(tmp_path):
    for scale in (255, 1):
        Image.fromarray(GREYS.astype(np.float32) / scale).save(tmp_path / "a.tif")
        assert np.array_equal(levels(tmp_path / "a.tif")[..., 0], GREYS)
    Image.fromarray(GREYS.astype(np.float32) - 100.5).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif.*floats run from"):
        read_image(tmp_path / "a.tif")
