"""Training reaches the robustness that the data allows, by every route."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import feint
from feint.classification.attacks.standard import Pgd
from feint.classification.data.augmentation import augment
from feint.classification.training.adversarial import ClassifierTraining, FastFgsm, QuickPgd
from feint.core.errors import InputError
from feint.core.figures import FIGURES
from feint.core.randomness import Dice
from feint.core.stats import Estimate, rate
from tests.training.toys import EPS, built, convnet, linear, run, two_cues


def exact_accuracies(folder):
    """A linear model's clean and robust accuracy on fresh data, in closed form."""
    model = linear()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    images, labels = two_cues(1000, seed=1)
    margins = model(images).diff(dim=1)[:, 0] * (2 * labels - 1)
    worst = margins - 8 * EPS * model[2].weight.diff(dim=0).abs().sum()
    return float((margins > 0).float().mean()), float((worst > 0).float().mean())


def test_clean_training_learns_the_fragile_cue(tmp_path):
    run(built(linear), two_cues(400), tmp_path, attacks="none", epochs=6, lr=0.02)
    clean, robust = exact_accuracies(tmp_path)
    assert clean > 0.98 and robust < 0.05


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attacks": "fgsm"},
        {"attacks": "pgd:steps=10"},
        {"attacks": "apgd"},
        {"loss": "trades"},
        {"loss": "trades", "attacks": "mim:steps=4"},
        {"attacks": ["none", "fgsm", "pgd", "cw:norm=l2,eps=0.6,steps=5"], "staged": True},
        {"optimizer": "sgd", "lr": 0.1, "average": 0.9},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_adversarial_training_learns_the_sturdy_cue(tmp_path, options):
    run(built(linear), two_cues(400), tmp_path, **{"epochs": 6, "lr": 0.02} | options)
    assert exact_accuracies(tmp_path)[1] > 0.8


def test_the_defaults_harden_a_network_from_scratch(tmp_path):
    progress = run(built(convnet), two_cues(400), tmp_path, epochs=10).progress
    assert progress.epochs[progress.best - 1].held_out["robust_accuracy"].value > 0.75


@pytest.fixture
def batches(monkeypatch):
    """Every batch that the trainer asks for, with what the training_task made of it."""
    seen, examples = [], ClassifierTraining.examples

    def watched(self, batch):
        seen.append((batch, examples(self, batch)))
        return seen[-1][1]

    monkeypatch.setattr(ClassifierTraining, "examples", watched)
    return seen


def test_the_mix_the_stages_and_the_ramp_are_followed(tmp_path, batches):
    attacks = ["fgsm", "none", "pgd", "cw:norm=l2,eps=0.3,steps=2"]
    run(
        built(linear),
        two_cues(396),
        tmp_path,
        attacks=attacks,
        staged=True,
        epochs=3,
        ramp=0.5,
        batch_size=32,
    )
    names = [batch.attack.name for batch, _ in batches]
    assert [set(names[start : start + 10]) for start in (0, 10, 20)] == [
        {"fgsm"},
        {"fgsm", "pgd"},
        {"fgsm", "pgd", "cw"},
    ]
    for update, (batch, (clean, _, attacked)) in enumerate(batches):
        full = 0.3 if batch.attack.name == "cw" else EPS
        assert batch.threat.eps == pytest.approx(full * min((update + 1) / 15, 1))
        assert (len(clean), len(attacked)) == (32, 24)
        assert batch.threat.permits(clean[8:], attacked).all() and not torch.equal(clean[8:], attacked)


def test_each_epoch_meets_every_training_example_once_and_no_other(tmp_path, batches):
    manifest = run(built(linear), two_cues(100), tmp_path, attacks="none", batch_size=27)
    first, second = ([i for batch, _ in part for i in batch.shard.ids] for part in (batches[:3], batches[3:]))
    assert first != second and sorted(first) == sorted(second)
    assert (len(first), len(manifest.validation), len(manifest.test)) == (81, 9, 10)
    assert sorted(first + manifest.validation + manifest.test, key=int) == [str(i) for i in range(100)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_examples_are_made_against_the_current_weights(tmp_path, monkeypatch, precision):
    loss, agreement = ClassifierTraining.loss, []

    def watched(self, examples):
        clean, labels, attacked = examples
        with torch.autocast(clean.device.type, enabled=False):
            worst = (1 - 2 * labels[:, None]) * self.trained_module[2].weight.diff(dim=0).sign()
        agreement.append(float(((attacked - clean).flatten(1).sign() == worst).float().mean()))
        return loss(self, examples)

    monkeypatch.setattr(ClassifierTraining, "loss", watched)
    run(built(linear), two_cues(200), tmp_path, lr=0.05, precision=precision)
    assert len(agreement) == 12 and min(agreement) > 0.95


def test_the_trades_loss_is_the_papers(tmp_path, monkeypatch):
    loss, pairs = ClassifierTraining.loss, []

    def watched(self, examples):
        clean, labels, attacked = examples
        p, q = self.trained_module(clean).softmax(1), self.trained_module(attacked).softmax(1)
        expected = F.nll_loss(p.log(), labels) + 3 * (p * (p / q).log()).sum(1).mean()
        pairs.append((loss(self, examples), expected))
        return pairs[-1][0]

    monkeypatch.setattr(ClassifierTraining, "loss", watched)
    run(built(linear), two_cues(60), tmp_path, loss="trades", beta=3)
    torch.testing.assert_close(*pairs[-1])


def scripted(monkeypatch, scores):
    """Replace the held-out figures by `scores`, and return the weights that each was given to."""
    judged, remaining = [], iter(scores)

    started = []  # the starting model is judged first

    def summarise(self, records):
        if self not in started:
            started.append(self)
            return {"robust_accuracy": rate(0, 100)}
        judged.append(
            {name: values.cpu().clone() for name, values in self.trained_module.state_dict().items()}
        )
        return {"robust_accuracy": rate(next(remaining), 100)}

    monkeypatch.setattr(ClassifierTraining, "summarise", summarise)
    return judged


@pytest.mark.parametrize("average", [0, 0.9])
def test_the_best_epoch_is_kept_not_the_last(tmp_path, monkeypatch, average):
    judged = scripted(monkeypatch, [30, 50, 40])
    assert run(built(convnet), two_cues(80), tmp_path, epochs=3, average=average).progress.best == 2
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), judged[1], rtol=0, atol=0)


def test_overfitting_to_one_step_is_noticed_and_undone(tmp_path, monkeypatch, batches):
    # Several steps, then one, for each epoch until the switch.
    judged = scripted(monkeypatch, [45, 50, 2, 90, 48])
    manifest = run(
        built(linear), two_cues(38), tmp_path, attacks="fgsm", epochs=3, ramp=0, lr=0.01, schedule="constant"
    )
    assert [type(batch.attack) for batch, _ in batches] == [FastFgsm, FastFgsm, QuickPgd]
    assert (manifest.progress.overfitted, manifest.progress.best) == (2, 3)
    assert "overfitted" in manifest.verdict()[2]
    # Adam's first step moves each weight by the learning rate: so this one began at epoch 1's weights.
    moved = (judged[4]["2.weight"] - judged[0]["2.weight"]).abs()
    assert moved.median() == pytest.approx(0.01, rel=0.02) and moved.max() < 0.0102


def test_figures_without_an_interval_are_drawn_and_prove_no_overfitting(tmp_path, monkeypatch):
    values = iter([0.5, *[0.0, 1.0] * 2])  # the start; then several steps, and one

    def summarise(self, records):
        return {"robust_accuracy": Estimate.model_construct(value=next(values), low=None, high=None, n=1)}

    monkeypatch.setattr(ClassifierTraining, "summarise", summarise)
    manifest = run(built(linear), two_cues(20), tmp_path, attacks="fgsm", ramp=0)
    (series,) = next(
        f for f in FIGURES.validate_json((tmp_path / "figures.json").read_bytes()) if f.kind == "lines"
    ).series
    assert (series.y, series.low, series.high, manifest.progress.overfitted) == ([0.5, 0, 0], [], [], None)


def test_names_reach_the_terminal_as_they_are(tmp_path, monkeypatch, capsys):
    name = "[/bold][red]:smile:"
    monkeypatch.setattr(Pgd, "label", name)
    feint.train(built(linear), two_cues(20), epochs=1, out=tmp_path, progress=True)
    assert f"under {name} at" in capsys.readouterr().err


def test_the_average_trails_the_weights_without_changing_their_path(tmp_path, monkeypatch):
    judged = scripted(monkeypatch, range(6))
    for average in (0, 0.05):
        run(built(linear), two_cues(30), tmp_path / str(average), epochs=3, average=average)
    first, second, third, *_, averaged = (weights["2.weight"] for weights in judged)
    torch.testing.assert_close(averaged, 0.95 * third + 0.05 * (0.95 * second + 0.05 * first))


def test_weight_decay_shrinks_matrices_only_and_frozen_layers_stay(tmp_path):
    model = built(convnet)
    model[1].requires_grad_(False)
    run(model, two_cues(200), tmp_path, attacks="none", epochs=1, lr=1e-4, weight_decay=5000)
    after = load_file(tmp_path / "model.safetensors")
    assert after["6.weight"].norm() < 0.3 * model[6].weight.norm()
    assert after["2.weight"].min() > 0.99
    assert torch.equal(after["1.weight"], model[1].weight)


def test_dropout_is_on_in_updates_and_off_in_attacks(tmp_path):
    seen = set()

    class Watched(nn.Dropout):
        def forward(self, values):
            seen.add((self.p, self.training, values.grad_fn is not None and self.weight.requires_grad))
            return super().forward(values)

    layer = Watched()
    layer.weight = nn.Parameter(torch.ones(1))
    run(nn.Sequential(built(linear), layer), two_cues(40), tmp_path, dropout=0.25)
    assert {state for state in seen if state[0] == 0.25} == {(0.25, True, True), (0.25, False, False)}


def test_a_model_that_returns_probabilities_trains_like_its_logits(tmp_path):
    for name, end in (("logits", nn.Identity()), ("probabilities", nn.Softmax(1))):
        run(built(linear).append(end), two_cues(100), tmp_path / name)
    torch.testing.assert_close(
        *(load_file(path) for path in tmp_path.glob("*/model.safetensors")), atol=1e-4, rtol=0
    )


def test_augmentation_gives_every_shift_and_mirror_and_nothing_else():
    image = torch.rand(1, 3, 16, 20, generator=torch.Generator().manual_seed(0))
    padded = F.pad(image[0], [2] * 4)
    crops = [padded[:, top : top + 16, left : left + 20] for top in range(5) for left in range(5)]
    for kind, allowed in (("crop", crops), ("crop-flip", crops + [crop.flip(2) for crop in crops])):
        made = augment(image.expand(600, -1, -1, -1), Dice.of(0, range(600)), kind)
        assert torch.equal(made.unique(dim=0), torch.stack(allowed).unique(dim=0))


@pytest.mark.parametrize(
    ("where", "expected"),
    [(slice(None), "crop-flip"), (slice(0, 8), "crop"), (slice(0, None, 2), "none")],
    ids=["brightness", "left or right", "fine stripes"],
)
def test_the_default_augmentation_never_turns_one_class_into_another(tmp_path, where, expected):
    labels = torch.arange(120) % 2
    images = torch.full((120, 1, 16, 16), 0.1)
    images[labels == 1, ..., where] = 0.9
    if expected != "crop-flip":
        images[labels == 0] = images[labels == 1].flip(3)
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
    assert run(model, (images, labels), tmp_path, attacks="none", augment=None).recipe["augment"] == expected


def test_pgd_with_stated_steps_is_the_textbook_one(tmp_path, batches):
    run(built(linear), two_cues(20), tmp_path, attacks=["pgd:steps=7", "pgd"])
    assert [(type(batch.attack), batch.attack.steps) for batch, _ in batches] == [(Pgd, 7), (QuickPgd, 5)]


class Blind(nn.Module):
    def forward(self, images):
        return (images * 8).round()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"eps": 8}, "did you mean 8/255"),
        ({"attacks": "pdg"}, "did you mean pgd"),
        ({"attacks": "cw"}, "cw:norm=l2"),
        ({"dropout": 0.1}, "no dropout layers"),
        ({"attacks": ["fgsm", "pgd"], "epochs": 1}, "raise --epochs"),
        ({"data": two_cues(20)[0]}, "needs labels"),
        ({"model": nn.Sequential(Blind(), linear())}, "gradient is zero"),
    ],
)
def test_what_cannot_work_is_refused_before_the_folder_is_taken(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        run(**{"model": built(linear), "data": two_cues(20), "out": tmp_path / "run"} | options)
    assert run(built(linear), two_cues(20), tmp_path / "run", lr=0.123).complete
