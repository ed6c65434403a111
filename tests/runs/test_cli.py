import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import feint
from tests import toys


def rows(folder):
    with Path(folder, "examples.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_run_prints_a_table_and_leaves_its_folder(cli, model, photos, summary):
    output = cli(
        "eval",
        model,
        photos,
        "--attack",
        "pgd:steps=5",
        "--attack",
        "noise",
        "--eps",
        "8/255,1/255",
        "--out",
        "run",
    )
    results = summary()["results"]
    assert [(r["attack"], round(r["eps"] * 255)) for r in results] == [
        ("pgd:steps=5", 8),
        ("pgd:steps=5", 1),
        ("noise", 8),
        ("noise", 1),
    ]
    assert summary()["complete"]
    assert results[0]["metrics"]["clean_accuracy"]["value"] == 1
    large, small = (result["metrics"]["robust_accuracy"] for result in results[:2])
    assert large["low"] <= large["value"] < small["value"] <= small["high"]
    assert f"{small['value']:.1%}" in output
    assert results[1]["cost"]["backward"] >= 24
    assert results[2]["cost"]["backward"] == 0
    assert len(rows("run")) == 4 * 24
    assert "data:image/png" in Path("run/report.html").read_text()


def test_the_headline_is_each_examples_worst_case(cli, model, photos, summary):
    cli(
        "eval",
        model,
        photos,
        "--attack",
        "pgd:target=0",
        "--attack",
        "pgd:target=1",
        "--eps",
        "8/255",
        "--out",
        "run",
    )
    fallen = {row["example"] for row in rows("run") if float(row["robust"]) == 0}
    worst = summary()["worst_case"][0]["metrics"]["robust_accuracy"]["value"]
    assert worst == pytest.approx(1 - len(fallen) / 24)
    assert worst < min(result["metrics"]["robust_accuracy"]["value"] for result in summary()["results"])


def test_the_gate_sets_the_exit_status(cli, model, photos):
    cli("eval", model, photos, "--attack", "pgd", "--eps", "1e-5", "--fail-under", "0.9")
    assert "under the gate" in cli(
        "eval", model, photos, "--attack", "pgd", "--eps", "1e-5,0.1", "--fail-under", "0.9", status=1
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--attack pdg", "did you mean pgd"),
        ("--attack pgd:stpes=3", "did you mean steps"),
        ("--attack pgd:steps=0", "steps: Input should be greater than 0"),
        ("--attack pgd:40", "key=value"),
        ("--attack cw --eps 4/255", "works in l2"),
        ("--attack pgd:target=9", "beyond the model's 5 classes"),
        ("--eps 8", "did you mean 8/255?"),
        ("--eps four", "not a number"),
        ("--eps 0.5/255 --quantize", "8-bit grid"),
        ("--norm l7", "'linf', 'l2', 'l1', 'l0', 'mean-l1' or 'patch'"),
        ("--defence jepg", "did you mean jpeg"),
        ("--fail-over 0.5", "use --fail-under"),
        ("--fail-under 50", "did you mean 0.5?"),
        ("--limt 3", "--limit"),
        ("--weights absent.pt", "no weights at"),
        ("--device abacus", "cannot use device"),
        ("--split val", "no 'val' split"),
    ],
)
def test_a_bad_option_gets_one_message(cli, model, photos, words, message):
    assert message in cli("eval", model, photos, *words.split(), status=2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet18.a1_in1", "resnet18.a1_in1k"),
        ("torchvision:resnet81", "resnet18"),
        ("vitrack", "did you mean vittrack"),
        ("resnet18", "timm:resnet18"),
        ("absent.py:model", "cannot import"),
        ("fan_tiny_12_p16_224", "needs --weights"),
    ],
)
def test_a_bad_model_gets_one_message(cli, photos, name, message):
    assert message in cli("eval", name, photos, status=2)


def test_bad_data_gets_one_message(cli, model, photos):
    Path("empty").mkdir()
    assert "no images in" in cli("eval", model, "empty", status=2)
    assert "no data at" in cli("eval", model, "absent", status=2)
    np.savez("high.npz", images=toys.images(2).numpy(), labels=[0, 5])
    assert "label 5 is beyond" in cli("eval", model, "high.npz", status=2)
    np.savez("wide.npz", images=toys.images(2).numpy() * 255, labels=[0, 1])
    assert "divide them by 255" in cli("eval", model, "wide.npz", status=2)


@pytest.mark.parametrize("layout", ["folders", "csv", "npz", "unlabelled"])
def test_saved_images_give_the_same_verdicts(cli, model, photos, summary, layout):
    data = photos
    if layout == "csv":
        data = photos / "list.csv"
        data.write_text("".join(f"{p.parent.name}/{p.name},{p.parent.name}\n" for p in photos.glob("*/*")))
    elif layout == "npz":
        data = toys.write_npz(Path("data.npz"), 24)
    elif layout == "unlabelled":
        data = max(photos.iterdir(), key=lambda folder: len(list(folder.iterdir())))
    cli("eval", model, data, "--eps", "2/255", "--limit", "12", "--save-images", "--out", "run")
    first = summary()["results"][0]
    assert 0 < first["metrics"]["robust_accuracy"]["value"] < 1
    for number, saved in enumerate(["run/images", *Path("run/images").glob("*/*.npz")]):
        cli("eval", model, saved, "--attack", "none", "--out", number)
        again = summary(str(number))["results"][0]
        assert (again["n"], again["metrics"]["clean_accuracy"]) == (
            first["n"],
            first["metrics"]["robust_accuracy"],
        )


def test_names_stay_text_and_inside_the_run_folder(cli, model, tmp_path):
    images, labels = toys.labelled(toys.convnet(), 2)
    names = ["=cmd<script>x.png", "../outside.png"]
    for name, image in zip(names, images, strict=True):
        toys.write_photo(tmp_path / "set" / name, image)
    Path("set/list.csv").write_text(
        "".join(f"{name},{label}\n" for name, label in zip(names, labels.tolist(), strict=True))
    )
    before = set(tmp_path.rglob("*"))
    cli("eval", model, "set/list.csv", "--eps", "0.1", "--save-images", "--out", "run")
    assert all(path.is_relative_to(tmp_path / "run") for path in set(tmp_path.rglob("*")) - before)
    assert len(list(Path("run/images").glob("*/*/*.png"))) == 2
    assert rows("run")[0]["example"] == "'=cmd<script>x.png"
    assert "<script>x" not in Path("run/report.html").read_text()


def test_a_study_sweeps_compares_and_transfers(cli, photos, summary):
    shutil.copy(toys.__file__, photos.parent / "nets.py")
    Path("study.toml").write_text("""
        models = [{ model = "nets.py:convnet", name = "A" }, { model = "nets.py:other_convnet", name = "B" }]
        data = "photos"
        attacks = ["none", { name = "mim", steps = [2, 5] }]
        eps = "6/255"
        attack_limit = 20
        transfer = ["A"]
    """)
    Path("elsewhere").mkdir()
    cli("run", "elsewhere/../study.toml", "--out", "run")
    results = summary()["results"]
    assert [(r["model"], r["source"], r["n"]) for r in results] == [
        *[(name, None, n) for name in "AB" for n in (24, 20, 20)],
        *[("B", "A", 20)] * 2,
    ]
    chosen = [row["example"] for row in rows("run") if row["source"] and row["attack"] == "mim:steps=5"]
    images = torch.stack([toys.images(24)[int(Path(name).stem)] for name in chosen])
    labels = torch.tensor([toys.CLASSES.index(name[:3]) for name in chosen])
    attacked = feint.attack(
        toys.convnet(), images, labels, "mim:steps=5", eps=6 / 255, stop_early=False, precision="fp32"
    )
    target = toys.other_convnet()
    counted = (toys.convnet()(attacked).argmax(1) != labels) & (target(images).argmax(1) == labels)
    rate = results[-1]["metrics"]["transfer_rate"]
    assert rate["n"] == pytest.approx(int(counted.sum()), abs=1)
    assert rate["value"] == pytest.approx(
        float((target(attacked).argmax(1) != labels)[counted].float().mean()), abs=0.1
    )

    wrong = sum(
        float(row["clean"]) == 0 for row in rows("run") if (row["model"], row["attack"]) == ("B", "none")
    )
    assert wrong > 1
    assert summary()["comparisons"][0]["p_value"] == pytest.approx(2 * 0.5**wrong)


def test_an_oversized_study_is_refused_before_anything_loads(cli):
    values = list(range(1, 1001))
    Path("study.toml").write_text(
        f'models = "a.py:f"\ndata = "x"\nattacks = [{{name = "pgd", steps = {values}, step = {values}}}]'
    )
    assert "1,000,000 jobs" in cli("run", "study.toml", status=2)


def test_a_defence_is_set_beside_its_baseline_and_an_unaware_attacker(cli, model, photos, summary):
    cli("eval", model, photos, "--attack", "pgd", "--defence", "bit-depth:bits=4", "--out", "run")
    assert [result["defence"] for result in summary()["results"]] == ["bit-depth:bits=4"]
    assert [result["role"] for result in summary()["context"]] == ["undefended", "unaware"]


def test_a_result_converts_to_tables(model, photos):
    result = feint.evaluate(model, photos, "pgd", eps=[1 / 255, 2 / 255], name="my_net")
    assert result.to_dataframe()["robust_accuracy"].tolist() == [
        r.metrics["robust_accuracy"].value for r in result.results
    ]
    figure = f"{result.metrics['robust_accuracy'].value:.1%}"
    assert figure in result.to_markdown()
    assert figure.replace("%", r"\%") in result.to_latex()
    assert figure in result._repr_html_()


def test_the_list_shows_names_and_defaults(cli):
    output = cli("list")
    assert all(
        word in output for word in ("timm:", "min-norm", "steps=10", "rtaa", "consistent", "quality=75")
    )


def test_help_and_reports_do_not_load_torch():
    code = "import sys, feint.cli, feint.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_training_images_are_scored_only_on_request(cli, model, summary):
    toys.write_class_folders(Path("set/train"), 30)
    toys.write_class_folders(Path("set/val"), 36)  # 30 of its images are the training set's
    min(Path("set/val").glob("*/*"), key=lambda path: (path.parent.name, int(path.stem))).unlink()
    cli("train", model, "set", "--attack", "none", "--epochs", "1", "--out", "trained")
    for split, count, warning in [("val", 6, "left out"), ("train", 30, "flatters")]:
        cli(
            "eval", model, "set", "--weights", "trained", "--attack", "none", "--split", split, "--out", split
        )
        (result,) = summary(split)["results"]
        assert result["n"] == count
        assert warning in result["warnings"][0]


@pytest.mark.parametrize("attacks", [("noise", "fgsm"), ("fgsm", "noise")])
def test_attacks_with_equal_options_keep_their_own_results(model, photos, attacks):
    together = feint.evaluate(model, photos, list(attacks), eps=4 / 255).results
    alone = [feint.evaluate(model, photos, attack, eps=4 / 255).results[0] for attack in attacks]
    assert [result.metrics for result in together] == [result.metrics for result in alone]
    assert together[0].metrics != together[1].metrics
