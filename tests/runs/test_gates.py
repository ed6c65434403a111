import signal
import subprocess
import sys
from pathlib import Path

import pytest

import feint
from tests import toys
from tests.flow.scenes import Linear, moving
from tests.tracking.toys import Centroid, write_sequence


def test_a_gate_that_passes_says_what_was_compared(cli, model, photos):
    gates = "--require", "clean_accuracy >= 90%", "--require", "linf<=4.01/255", "--fail-under", "0.01"
    output = cli("eval", model, photos, "--attack", "pgd", *gates)
    assert output.count("Passed: ") == 3
    assert "on photos (n = 24) is 100.0%, which meets the gate of >= 90.0%" in output


@pytest.mark.parametrize(
    ("attack", "gate", "status", "message"),
    [
        ("pgd", "robust_accuracy>=0.99", 1, "under the gate of 99.0%"),
        ("pgd", "success_rate<0.01", 1, "over the gate of 1.0%"),
        ("none", "robust_accuracy>=0.1", 1, "no result has that figure"),
        ("pgd", "robust_acuracy>=0.1", 2, "did you mean robust_accuracy"),
        ("pgd", "robust_accuracy>=70", 2, "did you mean 0.7?"),
        ("pgd", "robust_accuracy", 2, "in quotes"),
        ("pgd", "robust_accuracy>=nan", 2, "not a number"),
    ],
)
def test_a_gate_that_does_not_pass(cli, model, photos, attack, gate, status, message):
    output = cli("eval", model, photos, "--attack", attack, "--require", gate, status=status)
    assert message in output and "Passed" not in output


def test_no_shift_without_an_attack_is_no_evidence():
    assert (
        "no change to measure" in feint.evaluate(Linear(), tuple(moving()), "none", fail_over=1).failures[0]
    )


def test_a_black_box_fallback_is_labelled_and_passes_only_gates_that_chose_it(tmp_path):
    weight = toys.linear()[1].weight.detach().numpy()
    opaque = lambda x: x.detach().numpy().reshape(len(x), -1) @ weight.T  # noqa: E731
    cases = [
        (opaque, toys.images(4), {"effort": 0.01}, "square:queries=20", "clean_accuracy>=0"),
        (Centroid(), write_sequence(tmp_path / "clip", frames=3), {}, "iou", "clean_success>=0"),
    ]
    for model, data, options, named, about_clean in cases:
        run = feint.evaluate(model, data, eps=1 / 255, fail_under=0, require=about_clean, **options)
        (failure,), (passed,) = run.failures, run.passed
        assert "black-box" in failure and "lean" in passed
        assert run.results[0].black_box and "(black-box search only)" in run.to_markdown()
        assert not feint.evaluate(model, data, named, eps=1 / 255, fail_under=0).failures
    with pytest.warns(UserWarning, match="estimated gradients"):
        feint.attack(opaque, toys.images(2), eps=1 / 255, effort=0.01)


@pytest.mark.parametrize(
    "code",
    [
        "def build():\n    raise ValueError('mine')",
        "def build():\n    open('mine')",
        "def build():\n    raise SystemExit('mine')",
        "def build():\n    def forward(images):\n        raise RuntimeError('mine')\n    return forward",
    ],
)
def test_a_crash_has_its_own_status_and_the_users_traceback(cli, photos, code):
    Path("net.py").write_text(code)
    output = cli("eval", "net.py:build", photos, status=3)
    assert 'net.py", line' in output and "mine" in output and "commands.py" not in output


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_is_reported_from_its_store(cli, summary, stop):
    Path("net.py").write_text(
        f"""
import os, sqlite3, sys
sys.path.append({str(Path(toys.__file__).parents[1])!r})
from feint.classification import task
from tests import toys

def build():
    task.SHARD_LIMIT["cpu"] = 8
    def stop(*_):
        if sqlite3.connect("run/records.sqlite").execute("SELECT 1 FROM parts").fetchone():
            os.kill(os.getpid(), {int(stop)})
    model = toys.convnet()
    model.register_forward_hook(stop)
    return model
"""
    )
    toys.write_npz(Path("data.npz"), 24)
    words = [
        "eval",
        "net.py:build",
        "data.npz",
        "--attack",
        "fgsm",
        "--fail-under",
        "0",
        "--out",
        "run",
        "--device",
        "cpu",
    ]
    done = subprocess.run([sys.executable, "-m", "feint", *words], capture_output=True)
    assert done.returncode == (143 if stop == signal.SIGTERM else -9)
    assert Path("run/report.html").exists() == (stop == signal.SIGTERM)
    Path("net.py").unlink(), Path("data.npz").unlink()
    cli("report", "run")
    assert (summary()["complete"], summary()["results"][0]["n"]) == (False, 8)
    assert "partial" in feint.load_run("run").failures[0] and not feint.load_run("run").passed


def test_a_summary_is_rebuilt_as_it_was(cli, model, photos):
    attacks = "--attack", "pgd", "--attack", "min-norm", "--defence", "bit-depth"
    cli("eval", model, photos, *attacks, "--eps", "1/255,4/255", "--out", "run")
    made = {name: Path("run", name).read_bytes() for name in ("summary.json", "figures.json", "examples.csv")}
    for name in made:
        Path("run", name).unlink()
    cli("report", "run")
    assert {name: Path("run", name).read_bytes() for name in made} == made


def test_escape_codes_in_names_stay_text(cli, model, photos):
    photos = photos.rename(photos.with_name("\x1b[2Jphotos"))
    next(photos.glob("*/*")).rename(next(photos.glob("*/*")).with_name("\x1b]0;x\x07.png"))
    output = cli("eval", model, photos, "--attack", "noise", "--fail-under", "0", "--out", "run")
    run = feint.evaluate(model, photos, "noise", name="\x1b[1m", defence=["none", "bit-depth"])
    files = [Path("run", name).read_text() for name in ("examples.csv", "report.html")]
    refusal = cli("eval", model, "\x1b[2J", status=2)
    for text in (output, refusal, repr(run), run.to_markdown(), run.to_latex(), *files):
        assert "\x1b" not in text
    assert "\\x1b[2Jphotos" in output


def test_the_current_folder_is_searched_only_for_a_named_module(cli, photos):
    Path("mine_here.py").write_text("def build():\n    from mine_too import convnet\n    return convnet()\n")
    Path("mine_too.py").write_text(Path(toys.__file__).read_text())
    before = list(sys.path)
    cli("eval", "mine_here:build", photos, "--attack", "none", "--out", "run")
    assert sys.path == before
    Path("run/icu.py").write_text("open('ran', 'w').close()\nraise ImportError\n")
    subprocess.run([sys.executable, "-m", "feint", "report", "."], cwd="run", check=True)
    assert not Path("run/ran").exists()


@pytest.mark.parametrize("name", ["records.sqlite", ".partial-summary.json", "images", ".lock"])
def test_nothing_is_written_through_a_link(cli, model, photos, name):
    command = "eval", model, photos, "--attack", "fgsm", "--save-images", "--out", "run"
    cli(*command)
    inside, outside = Path("run", name), Path("outside").absolute()
    inside.rename(outside) if inside.exists() else outside.write_text("mine")
    inside.symlink_to(outside)

    def contents():
        return [path.read_bytes() for path in [outside, *sorted(outside.rglob("*"))] if path.is_file()]

    before = contents()
    assert "is a link" in cli(*command, "--attack", "noise", status=2)
    Path("run/summary.json").unlink()
    cli("report", "run")
    assert contents() == before


def test_a_hard_linked_copy_of_a_run_is_left_alone(cli, model, photos):
    cli("eval", model, photos, "--attack", "fgsm", "--out", "run")
    Path("backup").hardlink_to("run/records.sqlite")
    before = Path("backup").read_bytes()
    cli("eval", model, photos, "--attack", "fgsm", "--attack", "noise", "--out", "run")
    assert Path("backup").read_bytes() == before


def test_a_repeated_option_is_added_or_refused(cli, model, photos, summary):
    cli("eval", model, photos, "--attack", "noise", "--eps", "8/255", "--eps", "1/255", "--out", "run")
    assert len(summary()["results"]) == 2
    assert "more than once" in cli(
        "eval", model, photos, "--fail-under", "0.9", "--fail-under", "0", status=2
    )


def test_resuming_notices_a_file_that_is_imported_late(cli, model, photos):
    Path("late_setting.py").write_text("SHARE = 0")
    Path("mine.py").write_text(
        "import feint\nclass Late(feint.ClassifierAttack):\n    def run(self, problem):\n"
        "        import late_setting\n        return problem.clean + late_setting.SHARE\n"
    )
    cli("eval", model, photos, "--attack", "mine.py:Late", "--out", "run")
    cli("eval", model, photos, "--attack", "mine.py:Late", "--out", "run")
    Path("late_setting.py").write_text("SHARE = 1")
    assert "imports changed" in cli(
        "eval", model, photos, "--attack", "mine.py:Late", "--out", "run", status=2
    )


def test_a_later_studys_gate_is_not_dropped():
    model = toys.linear()
    study = {"models": [{"model": model}], "data": [{"path": toys.labelled(model, 8)}], "attacks": "none"}
    other = study | {"models": [{"model": model, "name": "other"}]}
    with pytest.raises(feint.InputError, match="gates of study 2"):
        feint.run([study, other | {"require": "clean_accuracy<0.5"}])
    (failure,) = feint.run([study, other], require="clean_accuracy<0.5").failures
    assert "is 100.0%, over the gate of 50.0%" in failure
