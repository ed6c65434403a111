"""Figures by class and paired differences, against the examples' own rows."""

import csv

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import feint
from feint.core.stats import Estimate
from feint.core.summary import Comparison
from feint.report import verdict
from feint.report.reading import threat_of
from tests import toys
from tests.conformance.conftest import unchanged
from tests.conformance.toys import TOYS
from tests.dense import toys as dense
from tests.report import samples

MODEL = toys.linear()
DATA = toys.labelled(MODEL, 120)
NAMED = {"classes": toys.CLASSES, "eps": 0.01}


def blind_to_cats():
    model = toys.linear()
    model[1].bias.data[2] -= 100
    return model


def rows_of(folder):
    with (folder / "examples.csv").open() as file:
        return list(csv.DictReader(file))


def test_classes_and_margins_are_those_of_the_saved_tensors(tmp_path):
    run = feint.evaluate(MODEL, DATA, "pgd", save_tensors=True, out=tmp_path, **NAMED)
    tensors, labels = feint.load_run(tmp_path).tensors(), DATA[1]
    scores = MODEL(torch.stack([tensors[str(row)] for row in range(120)])).detach()
    margins = scores[range(120), labels] - scores.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    rows = rows_of(tmp_path)
    assert [float(row["margin"]) for row in rows] == pytest.approx(margins.tolist(), abs=1e-5)
    assert [row["answer_name"] for row in rows] == [toys.CLASSES[n] for n in scores.argmax(dim=1)]
    for own in run.classes:
        members = labels == toys.CLASSES.index(own.name)
        assert own.attacked.value == pytest.approx(float((margins[members] > 0).float().mean()))
        assert all(
            (scores[members].argmax(dim=1) == toys.CLASSES.index(k)).sum() == n
            for k, n in own.becomes.items()
        )
    assert [own.attacked.value for own in run.classes] == sorted(own.attacked.value for own in run.classes)
    assert f"weakest class of your model here is {run.classes[0].name}" in repr(run)


def test_the_weakest_examples_are_found_in_any_shard(tmp_path, monkeypatch):
    monkeypatch.setitem(feint.classification.task.SHARD_LIMIT, "cpu", 16)
    feint.evaluate(MODEL, DATA, "pgd", out=tmp_path, **NAMED)
    broken = sorted(
        (r for r in rows_of(tmp_path) if r["state"] == "broken"), key=lambda r: float(r["clean_margin"])
    )
    (gallery,) = feint.report.folders.read_stored(tmp_path)[1]
    assert [strip.title for strip in gallery.strips] == [row["example"] for row in broken[:4]]


def test_two_runs_give_paired_differences_by_class(tmp_path):
    for name, model in (("before", MODEL), ("after", blind_to_cats())):
        feint.evaluate(model, DATA, "pgd", name=name, out=tmp_path / name, **NAMED)
    text = feint.write_report([tmp_path / "before", tmp_path / "after"], tmp_path / "both.html")
    old, new = (
        np.array([float(row["robust"]) for row in rows_of(tmp_path / n)]) for n in ("before", "after")
    )
    assert f"{100 * (new - old).mean():+.1f} pts" in text
    assert any(line.split()[:2] == ["cat", "-100.0"] for line in text.splitlines())
    p = binomtest(int((new > old).sum()), int((new != old).sum())).pvalue
    assert ("before is better" in text) == (p < 0.05)
    assert "Before and after" in (tmp_path / "both.html").read_text()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attack": "fgsm"}, "different attacks"),
        ({"eps": 0.02}, "no budget on data of one name"),
        ({"data": (DATA[0] * 0.5, DATA[1]), "limit": 50}, "one name, but differs"),
        ({"data": toys.labelled(MODEL, 120, seed=1)}, "one name, but differs"),
        ({"data": toys.labelled(MODEL, 90, seed=1)}, "one name, but differs"),
    ],
)
def test_runs_that_only_look_alike_are_not_paired(changes, reason, tmp_path):
    usual = {"model": MODEL, "data": DATA, "attack": "pgd", **NAMED}
    feint.evaluate(**usual, name="a", out=tmp_path / "a")
    feint.evaluate(**usual | changes, name="b", out=tmp_path / "b")
    text = feint.write_report([tmp_path / "a", tmp_path / "b"], tmp_path / "both.html")
    assert reason in text and " is better (p" not in text


def test_another_sample_of_the_same_data_is_paired(tmp_path):
    for name, limit in (("a", None), ("b", 50)):
        feint.evaluate(MODEL, DATA, "pgd", name=name, limit=limit, out=tmp_path / name, **NAMED)
    text = feint.write_report([tmp_path / "a", tmp_path / "b"], tmp_path / "both.html")
    assert ["all", "+0.0", "pts", "+0.0", "pts", "50"] in [line.split() for line in text.splitlines()]


def test_the_verdict_gives_a_clear_difference_at_a_smaller_budget():
    models = [{"model": model, "name": name} for name, model in (("a", MODEL), ("b", blind_to_cats()))]
    run = feint.run(
        {"models": models, "data": [{"path": DATA}], "attacks": "pgd", "eps": ["0.1/255", "60/255"]}
    )
    assert "At Linf 0.1/255, a beats b by" in repr(run)


def test_a_detectors_verdict_says_what_is_lost():
    run = feint.evaluate(dense.Grid(), dense.boxed(2), "pgd")
    assert f"loses {run.metrics['lost'].value:.1%} of the objects" in repr(run)


@pytest.mark.parametrize("task", TOYS)
def test_a_difference_is_that_of_the_headlines(task, tmp_path):
    toy = TOYS[task]
    models = [
        {"model": toy.model(first), "name": name}
        for name, first in (("a", unchanged), ("b", lambda x: x * 0.9))
    ]
    study = {"models": models, "data": [{"path": toy.data(tmp_path, False)}], "attacks": "fgsm", "task": task}
    summary = feint.run(study).summary
    first, second = (result.metrics[result.headline].value for result in summary.worst_case)
    assert summary.differences[0].difference.value == pytest.approx(second - first)
    assert summary.comparisons[0].difference.value == pytest.approx(
        np.subtract(*(result.metrics[result.headline].value for result in summary.results))
    )


@pytest.mark.parametrize(
    ("p_value", "low", "named"), [(1, 0.01, False), (0.01, -0.01, False), (0.01, 0.01, True)]
)
@pytest.mark.parametrize("models", [2, 3])
def test_a_winner_needs_the_test_and_the_interval(p_value, low, named, models):
    results = [samples.result(name, robust=20 + 5 * at) for at, name in enumerate("cab")][-models:]
    about = results[-1].model_dump(include={"data", "defence", "attack", "norm", "eps"})
    gap = Estimate(value=0.05, low=low, high=0.1, n=100)
    test = Comparison(
        **about, metric="robust_accuracy", first="b", second="a", difference=gap, p_value=p_value
    )
    sentence = verdict(samples.summary(*results, differences=[test]))[0]
    assert ("b is better" in sentence or "beats the next best" in sentence) == named


def test_training_reports_the_starting_model(tmp_path):
    model, data = blind_to_cats(), toys.labelled(MODEL, 300)
    folder = feint.train(
        model, data, "pgd", eps=1e-6, epochs=1, holdout=0.3, out=tmp_path, classes=toys.CLASSES
    )
    manifest = feint.training.manifest.read_manifest(folder)
    held = [int(each) for each in manifest.validation]
    right = float((model(data[0][held]).argmax(dim=1) == data[1][held]).float().mean())
    assert manifest.progress.start["clean_accuracy"].value == pytest.approx(right)
    page = (folder / "report.html").read_text()
    assert "Starting model" in page and "Clean before" in page


def test_labels_and_swept_values_name_the_results():
    attacks = [
        {"name": "pgd", "steps": [10, 3]},
        {"name": "mim", "steps": [10, 3], "label": "MI"},
        "fgsm:label=One step",
    ]
    run = feint.run({"models": [{"model": MODEL}], "data": [{"path": DATA}], "attacks": attacks})
    assert [r.attack for r in run.results] == [
        "pgd:steps=10",
        "pgd:steps=3",
        "MI steps=10",
        "MI steps=3",
        "One step",
    ]
    with pytest.raises(feint.InputError, match="several are labelled 'pgd'"):
        feint.evaluate(MODEL, DATA, ["pgd", "fgsm:label=pgd"])


def test_a_figure_without_labels_is_called_what_it_is():
    text = repr(feint.evaluate(MODEL, DATA[0], "pgd", eps=0.01))
    assert "of its own answers" in text and "no ground truth" in text and "accuracy" not in text.lower()
    assert "tuple" not in text and "Tensor" not in text and "Sequential" not in text


def test_margins_cost_no_pass_where_the_search_has_judged_its_points(tmp_path):
    model, data, _ = TOYS["classification"].large(None)
    counts, options = [], {"eps": 0.1, "precision": "bf16", "save_tensors": True}
    model.register_forward_pre_hook(lambda module, given: counts.append(len(given[0])))
    feint.evaluate(model, data, "pgd", eps=0.1, precision="bf16")
    without, _ = sum(counts), counts.clear()
    run = feint.evaluate(model, data, "pgd", out=tmp_path, **options)
    assert sum(counts) - without < 10  # those by which a stored run recognises its model
    scores = model(torch.stack([run.tensors()[str(row)] for row in range(100)]))
    margins = scores[range(100), data[1]] - scores.amax(dim=1)
    assert [float(row["margin"]) for row in rows_of(tmp_path)] == pytest.approx(margins.tolist(), abs=1e-4)


def test_differences_under_one_budget_name_their_attacks():
    models = [{"model": MODEL, "name": "first"}, {"model": blind_to_cats(), "name": "second"}]
    run = feint.run({"models": models, "data": [{"path": DATA}], "attacks": ["pgd"]}).summary
    (test,) = run.differences
    assert threat_of(run, test) == run.results[0].budget
    other = test.model_copy(update={"attack": "pgd:perturb=target"})
    both = run.model_copy(update={"differences": [test, other]})
    assert [threat_of(both, each).split(" under ")[1] for each in (test, other)] == ["pgd", other.attack]
