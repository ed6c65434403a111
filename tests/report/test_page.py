"""From run folders to the page's file."""

import subprocess
import sys

import matplotlib
import pytest

from feint.core.errors import InputError
from feint.core.figures import Bars, Gallery, Lines, Radar, Series, Strip
from feint.core.summary import Metric
from feint.report import write_report
from tests.report.samples import figures, picture, result, save, study, summary


def page(*folders):
    out = folders[0] / "report.html"
    write_report(folders, out)
    return out.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not a run folder"),
        (b'{"format": 99, "rows": []}', "format 99.*upgrade"),
        (b'{"format": 1, "complete": tr', "damaged"),
        (b'{"accuracy": 0.9}', "not a run folder"),
        (b"\xff\xfe", "damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_and_nothing_is_written(tmp_path, content, message):
    if content is not None:
        (tmp_path / "summary.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        page(tmp_path)
    assert not (tmp_path / "report.html").exists()


def test_runs_tell_equal_model_names_apart_even_in_folders_of_one_name(tmp_path):
    before = save(tmp_path / "before/out", summary(result(robust=2), result("other")))
    after = save(tmp_path / "after/out", summary(result(robust=55), complete=False))
    html = page(before, after)
    assert "from 2.0% for net (before/out) to 55.0% for net (after/out)" in html
    assert "other (" not in html
    assert "Partial run" in html


def test_tasks_that_share_a_measures_name_keep_their_units(tmp_path):
    scores = {"clean_accuracy": Metric(label="Clean accuracy", better="higher", unit="score")}
    photos, videos = save(tmp_path / "a", summary(result())), save(tmp_path / "b", summary(measures=scores))
    assert "from 90.0% when clean" in page(photos, videos)


def test_a_training_run_shows_its_curves(tmp_path):
    assert page(save(tmp_path, summary(), figures()[:1])).count("<svg") == 1


def test_a_warning_appears_once_with_the_results_it_is_about(tmp_path):
    run = summary(*(result(name, warnings=["The logits were rescaled."]) for name in "ab"))
    html = page(save(tmp_path, run))
    assert html.count("The logits were rescaled.") == 1
    assert "a on photos, pgd at Linf 4/255; b on photos" in html


def test_charts_with_nothing_to_draw_do_not_stop_the_page(tmp_path):
    nothing, gap = {"title": "Empty", "series": []}, {"title": "Gap", "series": [Series(label="a", y=[None])]}
    charts = [
        *(Lines(**about, x_label="", y_label="") for about in (nothing, gap)),
        *(Bars(**about, categories=names, y_label="") for about, names in ((nothing, []), (gap, ["x"]))),
        *(Radar(**about, categories=names) for about, names in ((nothing, []), (gap, ["x"]))),
    ]
    assert page(save(tmp_path, summary(), charts)).count("<svg") == 6


def test_the_callers_plot_settings_are_neither_used_nor_changed(tmp_path):
    folder = save(tmp_path, summary(), figures()[:1])
    plain = page(folder)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "red"}):
        assert page(folder) == plain
        assert matplotlib.rcParams["text.usetex"]


def test_thousands_of_results_give_a_page_under_ten_megabytes_that_says_what_it_left_out(tmp_path):
    strips = [Strip(title="example", pictures=[picture("clean", 224)] * 3)] * 8
    galleries = [Gallery(title="Examples", section=f"model {index}", strips=strips) for index in range(30)]
    names = [f"sequence {index}" for index in range(2000)]
    bars = Bars(title="Each", categories=names, y_label="", series=[Series(label="a", y=[1] * 2000)])
    html = page(save(tmp_path, study(300), [bars, *galleries]))
    assert (tmp_path / "figures.json").stat().st_size > 10**7 > len(html.encode())
    for note in ("rows and", "of 2,000 categories", "of 300 series", "of 31 groups of figures"):
        assert note in html


def test_a_page_without_charts_imports_neither_torch_nor_matplotlib(tmp_path):
    folder = save(tmp_path, summary(result()), figures()[3:])
    code = (
        "import sys, pathlib, feint.report; folder = pathlib.Path(sys.argv[1]);"
        "feint.report.write_report([folder], folder / 'report.html'); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True, check=True)
    assert "jinja2" in loaded.stdout.split()
    assert not {"torch", "matplotlib"} & set(loaded.stdout.split())
