"""Proofs as users meet them."""

import csv
import json

import pytest
import torch
from torch import nn

import feint
from feint.certify import network as matrices
from feint.certify.verifier import Verifier
from feint.classification.certifiers import Auto
from tests import toys
from tests.certify.networks import dense, exact_margin
from tests.runs.conftest import cli, model, photos  # noqa: F401

EPS = 3 / 255


def figures(run):
    return [run.metrics[name].value for name in ("certified_accuracy", "robust_accuracy")]


def rows(folder, attack):
    with (folder / "examples.csv").open() as file:
        return [row for row in csv.DictReader(file) if row["attack"].startswith(attack)]


@pytest.mark.parametrize("method", ["ibp", "crown", "auto"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.1)])
def test_the_bracket_closes_on_a_linear_model(method, norm, eps):
    linear = toys.linear()
    images, labels = toys.labelled(linear)
    truth = float((toys.linear_distances(linear, images, labels, norm) > eps).double().mean())
    run = feint.evaluate(linear, (images, labels), eps=eps, norm=norm, certify=method)
    assert 0 < truth < 1 and figures(run) == pytest.approx([truth, truth])
    assert run.metrics["undecided"].value == 0


def test_each_method_proves_more_than_the_one_before(tmp_path):
    data = toys.labelled(toys.convnet(), 24)
    runs = [
        feint.evaluate(toys.convnet(), data, eps=EPS, certify=method, out=tmp_path / method)
        for method in ("ibp", "crown", "auto")
    ]
    (intervals, _), (linear, _), (branched, attacked) = map(figures, runs)
    assert intervals < linear < branched == attacked
    proved = {row["example"] for row in rows(tmp_path / "auto", "certify") if row["state"] == "proved"}
    assert proved == {row["example"] for row in rows(tmp_path / "auto", "auto") if row["state"] == "proved"}
    assert len(proved) == round(24 * branched)
    assert {row["state"] for row in rows(tmp_path / "crown", "certify")} == {"proved", "undecided", "broken"}
    assert feint.load_run(tmp_path / "crown").metrics == runs[1].metrics


@pytest.mark.parametrize("seed", range(4))
def test_branch_and_bound_breaks_what_a_weak_attack_left(seed):
    net, image = dense(seed)
    label = net(image).argmax(dim=1)
    net[-1].bias[label] -= exact_margin(net, image, int(label), 0.3) + 0.002
    run = feint.evaluate(net, (image, label), "noise", eps=0.3, certify="auto")
    assert run.results[0].metrics["robust_accuracy"].value == 1 and figures(run) == [0, 0]


def test_the_command_prints_the_bracket_and_gates_on_it(cli, model, photos, tmp_path):  # noqa: F811
    common = "eval", model, photos, "--eps", "1/255,3/255", "--certify", "crown", "--out", "run", "--require"
    output = cli(*common, "certified_accuracy>=0.01")
    proof = json.loads((tmp_path / "run/summary.json").read_text())["proofs"][-1]["metrics"]
    low, high = (proof[name]["value"] for name in ("certified_accuracy", "robust_accuracy"))
    assert low < high and f"between {low:.1%} (proved) and {high:.1%} (attacked)" in output
    assert all(word in output for word in ("Proved", "Undecided", "Broken"))
    assert "below its dashed one proved" in (tmp_path / "run/report.html").read_text()
    cli(*common, f"certified_accuracy>={(low + high) / 2}", status=1)
    assert "give --certify" in cli("eval", model, photos, "--require", "certified_accuracy>=0.1", status=2)


def test_a_stopped_proof_resumes_and_may_be_added_to_a_finished_run(tmp_path, monkeypatch):
    data, options = toys.labelled(toys.convnet(), 40), {"eps": 2 / 255, "out": tmp_path}
    feint.evaluate(toys.convnet(), data, "pgd", **options)
    shards, prove = [], Auto.prove

    def counted(self, problem, open_):
        shards.append(len(open_))
        if len(shards) == 2:
            raise KeyboardInterrupt
        return prove(self, problem, open_)

    monkeypatch.setattr(Auto, "prove", counted)
    with pytest.raises(KeyboardInterrupt):
        feint.evaluate(toys.convnet(), data, "pgd", certify="auto", **options)
    assert not feint.load_run(tmp_path).summary.complete
    resumed = feint.evaluate(toys.convnet(), data, "pgd", certify="auto", **options)
    assert shards == [16, 16, 16, 8] and resumed.summary.proofs[0].cost.seconds > 0
    assert figures(resumed) == figures(
        feint.evaluate(toys.convnet(), data, "pgd", certify="auto", eps=2 / 255)
    )


def test_proved_and_broken_at_once_is_a_crash(cli, model, photos, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr(Verifier, "intervals", lambda self, images, *_: torch.ones(len(images), 5))
    output = cli("eval", model, photos, "--eps", "0.1", "--certify", "ibp", "--out", "run", status=3)
    assert "both proved and broken" in output and not (tmp_path / "run/summary.json").exists()


def test_a_proof_settles_an_image_that_had_no_gradient():
    flat = nn.Sequential(nn.Flatten(), nn.Linear(192, 1), nn.ReLU(), nn.Linear(1, 2)).requires_grad_(False)
    flat[1].weight.fill_(1), flat[1].bias.fill_(-96), flat[3].bias.copy_(torch.tensor([1e3, 0]))
    data = torch.tensor([0.9, 0.1, 0.9, 0.1]).view(4, 1, 1, 1).expand(4, 3, 8, 8), torch.zeros(4).long()
    assert feint.evaluate(flat, data, "pgd").results[0].inconclusive
    assert figures(feint.evaluate(flat, data, "pgd", certify="ibp")) == [1, 1]


class Then(nn.Module):
    def __init__(self, first=lambda x: x, last=lambda x: x):
        super().__init__()
        self.network, self.first, self.last = toys.convnet(), first, last

    def forward(self, images):
        return self.last(self.network(self.first(images)))


def exported_to_onnx(net, folder):
    torch.onnx.export(net, (torch.rand(1, 3, 8, 8),), folder / "net.onnx", verbose=False)
    return str(folder / "net.onnx")


FORMS = {
    "softmax": lambda net, _: Then(last=lambda scores: scores.softmax(dim=1)),
    "log softmax": lambda net, _: Then(last=lambda scores: scores.log_softmax(dim=1)[..., None, None]),
    "scripted": lambda net, _: torch.jit.script(net),
    "exported": lambda net, _: torch.export.export(net, (torch.rand(3, 3, 8, 8),)),
    "onnx": exported_to_onnx,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_model_has_its_bounds(form, tmp_path):
    data, options = toys.labelled(toys.convnet(), 6), {"certify": "crown", "eps": EPS, "normalize": False}
    feint.evaluate(toys.convnet(), data, "none", out=tmp_path / "plain", **options)
    feint.evaluate(FORMS[form](toys.convnet(), tmp_path), data, "none", out=tmp_path / "other", **options)
    plain, other = (
        [float(row["bound"]) for row in rows(tmp_path / name, "certify")] for name in ("plain", "other")
    )
    assert other == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize("last", [lambda s: s[:, :1] - s[:, 1:2], lambda s: (s[:, :1] - s[:, 1:2]).sigmoid()])
def test_a_model_with_one_output_is_proved(last):
    run = feint.evaluate(Then(last=last), toys.images(12), eps=1 / 255, certify="auto:seconds=1")
    assert 0 < figures(run)[0] <= figures(run)[1]


def partly_overwritten(x):
    (x := x.clone())[:, 0] *= 2
    return x


@pytest.mark.parametrize(
    ("first", "name"),
    [
        (nn.LayerNorm(8), "layer_norm"),
        (torch.exp, "exp"),
        (lambda x: x * x, "mul of two values"),
        (lambda x: (x * 4).round() / 4, "round"),
        (lambda x: x.half().float(), "to_copy"),
        (lambda x: x.softmax(dim=1), "softmax"),
        (lambda x: x if x.min() >= 0 else -x, "Python decision"),
        (lambda x: torch.from_numpy(x.detach().numpy()), "outside PyTorch"),
        (lambda x: x + torch.randn_like(x) / 100, "random"),
        (partly_overwritten, "in place"),
    ],
)
def test_any_other_step_is_refused_by_name_before_the_attack(first, name, tmp_path):
    with pytest.raises(feint.InputError, match=f"{name}.*smoothing"):
        feint.evaluate(Then(first), toys.images(4), certify="auto", out=tmp_path)
    assert not (tmp_path / "study.json").exists()


def test_a_network_over_the_limit_gets_intervals_only(monkeypatch):
    monkeypatch.setattr(matrices, "MOST_CONNECTIONS", 100)
    with pytest.raises(feint.InputError, match="over the limit"):
        feint.evaluate(toys.convnet(), toys.images(4), certify="crown")
    run = feint.evaluate(toys.convnet(), toys.images(4), "none", eps=EPS, certify="auto")
    assert "Only intervals" in " ".join(run.warnings)
