"""Models behind an API."""

import pytest
import torch

import feint
from tests import toys
from tests.conformance.conftest import damage, unchanged
from tests.conformance.toys import TOYS

MODEL = toys.linear()
PIXELS, LABELS = toys.labelled(MODEL, 12)
ANSWERS = {
    "scores": lambda scores: scores.numpy(),
    "top two": lambda scores: tuple(scores.softmax(dim=1).topk(2)),
    "named top two": lambda scores: [
        [{"label": toys.CLASSES[n], "score": float(row[n])} for n in row.topk(2).indices]
        for row in scores.softmax(dim=1)
    ],
    "max": lambda scores: scores.softmax(dim=1).max(dim=1),
    "label": lambda scores: scores.argmax(dim=1),
    "name": lambda scores: [toys.CLASSES[n].upper() for n in scores.argmax(dim=1)],
}


def service(kind, asked):
    weight, bias = (each.detach().numpy() for each in MODEL.parameters())

    def answer(images):
        asked.append(len(images))
        return ANSWERS[kind](torch.from_numpy(images.detach().flatten(1).numpy() @ weight.T + bias))

    return answer


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("kind", ANSWERS)
def test_queries_break_what_is_well_inside_the_budget(kind, norm):
    distances = toys.linear_distances(MODEL, PIXELS, LABELS, norm)
    eps = 2.5 * float(distances.median())
    run = feint.evaluate(
        service(kind, []), (PIXELS, LABELS), "auto:queries=600", eps=eps, norm=norm, classes=toys.CLASSES
    )
    (result,) = run.results
    left = round(result.metrics["robust_accuracy"].value * 12)
    assert (distances > eps).sum() <= left <= (distances > eps / 2.5).sum()
    assert result.access == ("labels" if kind in ("label", "name") else "scores") and not result.black_box
    assert 1 <= result.metrics["median_queries"].value <= 600


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("queries", [30, 100])
@pytest.mark.parametrize("kind", ["scores", "label"])
def test_the_budget_holds_for_everything_that_is_asked(kind, queries, count, tmp_path):
    data, options = (PIXELS[-count:], LABELS[-count:]), {"eps": 1e-4, "classes": toys.CLASSES}
    feint.evaluate(
        service(kind, asked := []), data, f"auto:queries={queries}", out=tmp_path, progress=True, **options
    )
    assert count * (queries - 25) <= sum(asked) <= count * queries
    feint.attack(service(kind, asked := []), *data, queries=queries, **options)
    assert sum(asked) <= count * queries


@pytest.mark.parametrize("task", ["detection", "segmentation", "flow", "tracking"])
def test_queries_serve_the_other_tasks(task, tmp_path):
    toy, attacks = TOYS[task], ["auto:queries=60", "noise"]
    run = feint.evaluate(toy.model(unchanged), toy.data(tmp_path, True), attacks, eps=0.06, task=task)
    result, frames = run.results[0], 3 if task == "tracking" else 1
    assert result.cost.backward == 0 and result.cost.forward <= 60 * frames
    assert result.access in ("scores", "boxes") and not run.failures and damage(run, "auto") > 0


def test_labels_without_a_query_budget_give_no_figure():
    run = feint.evaluate(service("label", []), (PIXELS, LABELS), eps=0.01, classes=toys.CLASSES)
    assert run.results[0].headline is None and "queries=" in run.failures[0]


def test_a_constant_answer_is_not_robust():
    constant, data = lambda images: [0] * len(images), (PIXELS, LABELS * 0)
    assert feint.evaluate(constant, data, "auto:queries=50", classes=toys.CLASSES).results[0].inconclusive


def test_an_unknown_name_is_refused():
    with pytest.raises(feint.InputError, match="'fox'"):
        feint.evaluate(lambda x: ["fox"] * len(x), (PIXELS, LABELS), "auto:queries=50", classes=toys.CLASSES)


def test_the_report_shows_success_against_queries(tmp_path):
    options = {"eps": 0.05, "classes": toys.CLASSES, "out": tmp_path}
    run = feint.evaluate(service("label", []), (PIXELS, LABELS), "auto:queries=200", **options)
    assert "Success against queries" in run.report.read_text()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda images: MODEL(images).topk(3).indices, "whole numbers"),
        (lambda images: MODEL(images).argmax(dim=1).float(), "one float"),
        (lambda images: [None] * len(images), "None"),
    ],
)
def test_an_unclear_answer_is_refused(answer, message):
    with pytest.raises(feint.InputError, match=message):
        feint.evaluate(answer, PIXELS, "auto:queries=50", classes=toys.CLASSES)
