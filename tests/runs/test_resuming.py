import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import feint
from feint.classification import task
from feint.core.io.folder import claim
from feint.runs.store import Store
from tests import toys


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setitem(task.SHARD_LIMIT, "cpu", 8)
    monkeypatch.setitem(task.SHARD_LIMIT, "cuda", 8)


def stored(folder, query="SELECT job, example, record FROM records ORDER BY 1, 2"):
    with closing(sqlite3.connect(Path(folder, "records.sqlite"))) as database:
        return database.execute(query).fetchall()


def test_an_addition_runs_only_the_new_part(cli, model, photos, summary):
    cli("eval", model, photos, "--attack", "pgd", "--eps", "2/255", "--out", "run")
    first = summary()["results"][0]
    cli(
        "eval",
        model,
        photos,
        "--attack",
        "pgd",
        "--attack",
        "fgsm",
        "--eps",
        "2/255,3/255",
        "--out",
        "run",
        "--batch-size",
        "3",
    )
    assert len(summary()["results"]) == 4
    assert summary()["results"][0] == first


def test_a_change_is_refused_by_name(cli, photos):
    shutil.copy(toys.__file__, "nets.py")
    torch.save(toys.convnet().state_dict(), "w.pt")
    command = ["eval", "nets.py:convnet", photos, "--weights", "w.pt", "--out", "run", "--attack"]
    cli(*command, "fgsm")
    records = stored("run")
    assert "seed" in cli(*command, "fgsm", "--seed", "1", status=2)
    assert "'fgsm at Linf 4/255" in cli(*command, "pgd", status=2)
    assert "'fgsm at Linf 4/255" in cli(*command, "fgsm", "--eps", "1/255", status=2)
    assert "normalize" in cli(*command, "fgsm", "--normalize", "imagenet", status=2)
    photo = next(photos.glob("*/*"))
    for path, change, message in [
        (Path("w.pt"), lambda path: torch.save(toys.convnet(1).state_dict(), path), "weights"),
        (
            Path("nets.py"),
            lambda path: path.write_text(path.read_text().replace("nn.ReLU", "nn.Tanh")),
            "code",
        ),
        (photo, lambda path: toys.write_photo(path, toys.images(1, 9)[0]), "data changed"),
        (photo, Path.unlink, f"{photo.name} is gone"),
    ]:
        content = path.read_bytes()
        change(path)
        assert message in cli(*command, "fgsm", status=2)
        path.write_bytes(content)
    cli(*command, "fgsm")
    assert stored("run") == records


def test_an_unreadable_image_is_named_and_the_work_before_it_is_kept(cli, model, photos, summary):
    (photos / "eel" / "99.jpg").write_text("not a photo")
    command = ["eval", model, photos, "--attack", "fgsm", "--out", "run"]
    assert "99.jpg" in cli(*command, status=2)
    assert (summary()["complete"], summary()["results"][0]["n"]) == (False, 24)
    (photos / "eel" / "99.jpg").unlink()
    cli(*command)
    assert (summary()["complete"], summary()["results"][0]["n"]) == (True, 24)


def test_ctrl_c_leaves_a_partial_report(cli, model, photos, summary, monkeypatch):
    add = Store.add

    def interrupted(store, part):
        add(store, part)
        raise KeyboardInterrupt

    monkeypatch.setattr(Store, "add", interrupted)
    cli("eval", model, photos, "--attack", "fgsm", "--out", "run", status=130)
    assert (summary()["complete"], summary()["results"][0]["n"]) == (False, 8)
    assert "partial" in Path("run/report.html").read_text().lower()


def test_foreign_files_and_a_second_process_are_refused(cli, model, photos):
    Path("mine").mkdir()
    Path("mine/summary.json").write_text("precious")
    assert "holds other files" in cli("eval", model, photos, "--out", "mine", status=2)
    assert Path("mine/summary.json").read_text() == "precious"
    with claim(Path("run"), "records.sqlite"):
        assert "another feint process" in cli("eval", model, photos, "--out", "run", status=2)


def suffer(folder, data, mishap):
    """Run under 20 kills or 3 full disks, then to the end. Forked, so that each attempt starts at once."""
    task.SHARD_LIMIT["cpu"] = 8
    torch.set_num_threads(1)
    moments = random.Random(0)

    def evaluate(out):
        feint.evaluate(
            toys.convnet(),
            data,
            ["pgd", "auto:effort=0.1"],
            eps=[2 / 255, 4 / 255],
            precision="fp32",
            device="cpu",
            out=out,
        )

    evaluate(folder / "unbroken")
    work = sum(seconds for (seconds,) in stored(folder / "unbroken", "SELECT seconds FROM parts"))
    for attempt in range(20 if mishap == "kill" else 3):
        moment = moments.uniform(0.001, work / 16)
        if (child := os.fork()) == 0:
            try:
                if mishap == "kill":
                    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                    signal.setitimer(signal.ITIMER_REAL, moment)
                else:
                    resource.setrlimit(resource.RLIMIT_FSIZE, ((attempt + 1) * 30_000,) * 2)
                evaluate(folder / "broken")
                os._exit(0)
            finally:
                os._exit(2)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    print(len(stored(folder / "broken", "SELECT 1 FROM parts")))
    evaluate(folder / "broken")


@pytest.mark.parametrize(("mishap", "status"), [("kill", -signal.SIGKILL), ("full disk", 2)])
def test_a_broken_run_resumes_to_the_same_records(tmp_path, mishap, status):
    data = toys.write_npz(tmp_path / "data.npz", 160)
    code = (
        f"from tests.runs.test_resuming import *; suffer(Path({str(tmp_path)!r}), {str(data)!r}, {mishap!r})"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(toys.__file__).parents[1], env=environment
    )
    *statuses, kept = map(int, output.split())
    assert statuses.count(status) >= 0.75 * len(statuses)
    assert kept > 0
    verdicts = "SELECT job, example, record ->> 'clean', record ->> 'robust' FROM records ORDER BY 1, 2"
    assert stored(tmp_path / "broken", verdicts) == stored(tmp_path / "unbroken", verdicts)
    assert len(stored(tmp_path / "broken")) == 4 * 160
    assert len(stored(tmp_path / "broken", "SELECT 1 FROM parts")) == 4 * 20
