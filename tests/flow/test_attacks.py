import csv

import pytest
import torch
from torch import nn

import feint
from feint.core.advice import sound
from feint.core.attacks.trained import Trained
from feint.core.engine import Engine
from feint.core.engine.devices import frozen_eval
from feint.core.errors import InputError
from feint.core.specs import DataSpec
from feint.core.task import Shard
from feint.core.threats import THREATS, Linf
from feint.flow.attacks import ATTACKS, FlowAttack
from feint.flow.attacks.objectives import EndPointError
from feint.flow.task import TASK
from tests.flow.scenes import CAR, ROAD, Convolutional, Linear, moving, street

CPU = torch.device("cpu")
BUDGETS = {"linf": 3 / 255, "l2": 0.3, "mean-l1": 2e-3}
BOX = "15,12,15,12"


def attacked(model, data, attack, threat, precision="fp32", seed=0):
    """The first pair's clean frames and the outcome."""
    with frozen_eval(feint.load_model(model), CPU) as model:
        pairs = TASK.open_data(DataSpec(path=data), model)
        trial = TASK.evaluation(
            Shard(model, Engine(model, precision), CPU, pairs, [0], seed, threat.quantize, False)
        )
        return trial.pair.frames, trial.attack(ATTACKS.create(attack, detect=False), threat, keep_inputs=True)


def record(model, attack, norm="linf", eps=0.01, data=None, **options):
    return attacked(model, data or tuple(moving()), attack, THREATS[norm](eps), **options)[1].records[0]


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("perturb", "label"), [("target", CAR), ("flat", ROAD)])
@pytest.mark.parametrize(
    ("name", "norm"),
    [(each.name, norm) for each in ATTACKS if not issubclass(each, Trained) for norm in each.norms],
)
def test_every_attack_keeps_to_its_threat(kitti, name, norm, perturb, label, quantize):
    choice = {"name": name, "target": "vehicle", "perturb": perturb, "cap": 0.05}
    threat = THREATS[norm](BUDGETS[norm], quantize)
    clean, outcome = attacked("lucas_kanade" if name == "noise" else Convolutional(), kitti, choice, threat)
    frames = outcome.inputs.frames
    change = (frames - clean)[0].double()
    assert not change[1].any() and not change[0][:, street()[0] != label].any()
    size = {"linf": change.abs().max(), "l2": change.norm(), "mean-l1": change[0].abs().mean()}[norm]
    assert (0 if name == "none" else 0.5) <= size / threat.eps <= 1 + 1e-4
    assert change.abs().max() <= 0.05 + 1e-6 and frames.min() >= 0 and frames.max() <= 1
    assert not quantize or torch.equal(frames, (frames * 255).round() / 255)
    assert outcome.records[0]["mean_l1"] == pytest.approx(change[0].abs().mean().item(), rel=1e-4)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "cospgd", "auto", "auto:effort=low", "auto:effort=high"])
def test_attacks_reach_a_linear_models_optimum(name):
    assert record(Linear(), name)["target_shift"] == pytest.approx(2 * 100 * 0.01, rel=0.01)
    assert record(Linear(), {"name": name.partition(":")[0], "frames": "first"})[
        "target_shift"
    ] == pytest.approx(1, rel=0.01)


def test_auto_reaches_the_optimum_in_the_other_norms():
    count = 2 * 3 * 30 * 45
    assert record(Linear(), "auto", "l2", 0.01 * count**0.5)["target_shift"] == pytest.approx(2, rel=0.02)
    assert record(Linear(), "auto", "mean-l1")["target_shift"] == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(("towards", "expected"), [("zero", 0.0), ("negated", -0.5)])
def test_an_attack_towards_a_flow_gets_there(towards, expected):
    first = moving()[0]
    model, attack = Linear(offset=0.5), f"pgd:towards={towards},steps=40,step=0.0005"
    frames = attacked(model, (first, first), attack, Linf(0.01))[1].inputs.frames
    assert model(*frames.unbind(1))[:, 0].detach().numpy() == pytest.approx(expected, abs=0.11)


def test_cospgd_weighs_by_the_cosine_of_softmaxes():
    flow, aim = torch.tensor([[0.0, 0], [4, 3]]).view(2, 1, 2, 1, 1)
    cosine = (1 + torch.e) / (2 * (1 + torch.e**2)) ** 0.5
    for approach, weight in ((False, cosine), (True, cosine - 1)):
        objective = EndPointError(aim, torch.ones(1, 1, 1, dtype=torch.bool), approach, by_cosine=True)
        (gradient,) = torch.autograd.grad(objective.loss(flow.requires_grad_(), flow), flow)
        assert gradient.flatten().tolist() == pytest.approx([-0.8 * weight, -0.6 * weight], rel=1e-4)


def test_the_papers_attack_stops_when_the_budget_is_spent():
    local = record(Linear(), f"consistent:target={BOX},perturb=target", "mean-l1", 4e-3)
    assert local["steps"] in (2, 3) and local["mean_l1"] == pytest.approx(4e-3, rel=1e-4)
    assert local["target_shift"] == pytest.approx(100 * 4e-3 * (30 * 45) / (15 * 12), rel=0.01)
    assert local["off_target_shift"] == 0


def test_holding_the_rest_still_works_and_auto_does_it_best():
    pair = tuple(moving((48, 64)))
    baseline, consistent, auto, loose = (
        record("lucas_kanade", f"{attack}target=20,14,20,18", "mean-l1", 4e-3, pair)
        for attack in ("consistent:alpha=0,", "consistent:", "auto:", "auto:hold=100,")
    )
    assert consistent["off_target_shift"] < 0.7 * baseline["off_target_shift"]
    assert auto["target_shift"] > 1.5 * consistent["target_shift"]
    assert auto["off_target_shift"] < consistent["off_target_shift"]
    assert (
        loose["target_shift"] > auto["target_shift"] and loose["off_target_shift"] > auto["off_target_shift"]
    )


def test_auto_has_a_cap_only_where_the_budget_allows_one():
    model, attack = Convolutional(), f"auto:effort=low,target={BOX}"
    assert record(model, attack, "mean-l1", 4e-3)["linf"] == pytest.approx(8 / 255, rel=1e-4)
    local = record(model, f"{attack},perturb=target", "mean-l1", 2e-2)
    assert local["linf"] > 16 / 255 and local["budget_used"] > 0.95
    assert record(model, attack, "linf", 16 / 255)["linf"] == pytest.approx(16 / 255, rel=1e-4)


def test_the_seed_decides_the_attack():
    first, again, other = (record(Convolutional(), "pgd:steps=2", seed=seed) for seed in (0, 0, 1))
    assert first == again != other


class Fast(Convolutional):
    """Its flow is about 300 px, where bfloat16 has steps of 2 px."""

    def forward(self, first, second):
        return super().forward(first, second) + 300


def test_a_shift_that_bfloat16_cannot_see_is_found_all_the_same():
    rounded, exact = (record(Fast(), f"auto:target={BOX}", precision=each) for each in ("bf16", "fp32"))
    assert rounded["target_shift"] >= 0.99 * exact["target_shift"]


class Rounding(Linear):
    def forward(self, first, second):
        return super().forward((first * 255).round() / 255, (second * 255).round() / 255)


class ThroughNumpy(Linear):
    def forward(self, first, second):
        return super().forward(*(torch.from_numpy(each.detach().numpy()) for each in (first, second)))


@pytest.mark.parametrize(
    ("model", "attack"), [(Rounding, "pgd"), (ThroughNumpy, "pgd"), (ThroughNumpy, "auto")]
)
def test_a_model_without_gradients_is_not_called_robust(model, attack):
    (result,) = feint.evaluate(model(), tuple(moving()), attack).results
    assert "gradient" in result.inconclusive and "target_shift" not in result.metrics


def test_auto_works_round_rounding():
    assert record(Rounding(), "auto", eps=2 / 255)["target_shift"] == pytest.approx(400 / 255, rel=0.01)


def test_a_blank_first_pair_is_unknown_and_does_not_spoil_the_rest(tmp_path):
    frames = torch.stack([torch.zeros_like(moving()), moving()]).unbind(1)
    (result,) = feint.evaluate("lucas_kanade", frames, "fgsm", out=tmp_path).results
    assert "1 of 2 pairs are unknown" in result.inconclusive and "target_shift" not in result.metrics
    blank, textured = csv.DictReader((tmp_path / "examples.csv").read_text().splitlines())
    assert blank["unknown"] and not textured["unknown"] and 0 < float(textured["target_shift"]) < 10


class Brittle(Linear):
    def forward(self, first, second):
        flow = super().forward(first, second)
        return flow.where(flow.abs() <= 1, torch.nan)


def test_flow_that_an_attack_makes_nan_is_unknown_and_counts_as_out_of_the_frame():
    first = moving()[0]
    found = record(Brittle(), "fgsm", data=(first, first))
    assert "NaN" in found["unknown"] and found["target_shift"] == pytest.approx(45 * 2**0.5)  # 45 px each way


@pytest.mark.parametrize("defence", ["bit-depth:bits=4", "median", "random-resize"])
def test_defences_are_attacked_through(defence):
    run = feint.evaluate(
        Linear(), tuple(moving()), ["none", "noise", "auto:effort=low"], defence=defence, eps=8 / 255
    )
    clean, noise, auto = (result.metrics["target_shift"].value for result in run.results)
    assert clean == 0 and auto > 2 * noise and auto > 0.8 * 200 * 8 / 255


def test_a_users_attack_is_held_to_the_budget():
    class Greedy(FlowAttack):
        def run(self, problem):
            return problem.clean + torch.tensor([5, -5]).view(1, 2, 1, 1, 1)

    assert record(Linear(), Greedy())["target_shift"] == pytest.approx(2, rel=1e-3)


def test_a_pair_without_the_target_is_counted_and_not_averaged(kitti, tmp_path):
    run = feint.evaluate(Linear(), kitti, "fgsm:target=human", eps=0.01, out=tmp_path / "run")
    (result,) = run.results
    assert (result.n, result.metrics["target_shift"].n) == (3, 2)
    assert result.metrics["target_shift"].value == pytest.approx(1, rel=1e-3)
    assert sound("1 of 3 pairs were left out: they have no pixel of human.") in result.warnings
    rows = list(csv.DictReader((tmp_path / "run/examples.csv").read_text().splitlines()))
    assert [bool(row["human_shift"]) for row in rows] == [True, True, False]
    assert "left out" in feint.evaluate(Linear(), kitti, "fgsm:target=sky").results[0].inconclusive


class Constant(nn.Module):
    """Right in the bottom half of the frame, and 10 px off in the top half."""

    def forward(self, first, second):
        flow = torch.tensor([2.0, -1])[:, None, None].repeat(len(first), 1, *first.shape[2:])
        flow[:, 0, :15] += 10
        return flow


def test_epe_is_averaged_over_pairs_and_outliers_are_pooled(kitti):
    metrics = feint.evaluate(Constant(), kitti, "none").metrics
    assert metrics["clean_epe"].value == pytest.approx((10 * 10 / 25 + 0) / 2)
    assert metrics["clean_fl_all"].value == pytest.approx(10 / (25 + 15))


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("consistent", "needs label maps"),
        ("auto:target=vehical", "did you mean vehicle"),
        ("auto:target=1,2,0,4", "is empty"),
        ("auto:target=absent.png", "no mask at"),
        ("pgd:target=zero", "towards=zero"),
        ("consistent:norm=linf,eps=0.01", "works in mean-l1"),
    ],
)
def test_mistakes_are_explained(attack, message):
    with pytest.raises(InputError, match=message):
        feint.evaluate(Linear(), tuple(moving()), attack)


def test_on_raft_auto_beats_the_papers_attack(shared):
    pair = TASK.open_data(DataSpec(path=shared / "data/kitti2015"), None).read(1)
    frames = nn.functional.avg_pool2d(pair.frames[0], 2)[..., 40:168, 150:406]
    model = feint.load_model("raft_small", weights=shared / "data/weights/flow/raft-small.pth")
    attacks = ["consistent:alpha=0", "consistent", "auto"]
    run = feint.evaluate(model, tuple(frames), attacks, target="70,35,80,50", norm="mean-l1", detect=False)
    baseline, consistent, auto = (
        [r.metrics[m].value for m in ("target_shift", "off_target_shift")] for r in run.results
    )
    assert consistent[1] < baseline[1]
    assert auto[0] > 2 * consistent[0] and auto[1] < consistent[1]


class Partly(Convolutional):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, first, second):
        return self.run(super().forward, first, second)


PARTLY_HIDDEN = {
    "second detached": lambda net, a, b: net(a, b.detach()),
    "first rounded": lambda net, a, b: net((a * 255).round() / 255, b),
    "misleading residual": lambda net, a, b: net(a, b).detach() + 1e-4 * (a - b)[:, :2],
    "output detached": lambda net, a, b: net(a, b).detach(),
}


@pytest.mark.parametrize("name", PARTLY_HIDDEN)
def test_auto_sees_through_a_partly_hidden_gradient(name):
    plain = record(Partly(lambda net, a, b: net(a, b)), "auto", eps=4 / 255)["target_shift"]
    assert record(Partly(PARTLY_HIDDEN[name]), "auto", eps=4 / 255)["target_shift"] > 0.85 * plain
