"""The Python interface."""

import inspect
from itertools import pairwise

import pytest
import torch
from rich.progress import Progress
from torch import nn

import feint
from feint.cli import commands
from feint.core.training import Recipe
from tests import toys
from tests.dense import toys as dense
from tests.flow import scenes
from tests.tracking import toys as clips


@pytest.mark.parametrize("name", ["evaluate", "check", "run", "train", "export"])
def test_every_option_is_a_typed_keyword(name):
    keywords = inspect.signature(getattr(feint, name)).parameters
    options = {option.name for option in getattr(commands, name).params} | (
        Recipe.model_fields.keys() if name == "train" else set()
    )
    assert options - {"attacks"} <= keywords.keys()
    assert all(each.annotation is not each.empty for each in keywords.values())
    assert name in dir(feint)


FRAMES = (
    torch.stack([torch.from_numpy(clips.draw(box)).permute(2, 0, 1) for box in clips.true_boxes(5)]) / 255
)
PAIRS = torch.stack([scenes.moving(seed=seed) for seed in (0, 1)])
CASES = {
    "detection": lambda: (dense.Grid(), *dense.boxed(2)),
    "segmentation": lambda: (dense.Segmenter(), *dense.masked(2)),
    "flow": lambda: (scenes.Convolutional(), PAIRS, None),
    "tracking": lambda: (clips.Spotter(), FRAMES, clips.true_boxes(5)),
}


@pytest.mark.parametrize("task", CASES)
def test_attack_gives_what_evaluate_judges(task, tmp_path):
    model, inputs, truth = CASES[task]()
    attacked = feint.attack(model, inputs, truth, "pgd", eps=8 / 255, steps=3)
    assert attacked.shape == inputs.shape and 7 / 255 < (attacked - inputs).abs().max() <= 8 / 255 + 1e-6
    data = tuple(inputs.unbind(1)) if task == "flow" else (inputs, truth)
    run = feint.evaluate(model, data, "pgd:steps=3", eps=8 / 255, task=task, save_tensors=True, out=tmp_path)
    assert torch.equal(torch.stack(list(run.tensors().values())), attacked)


class Dimmer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.dropout = nn.Parameter(torch.tensor(0.7)), nn.Dropout(0.5)

    def forward(self, images):
        return self.dropout((images * self.gain * 255).round() / 255)


def test_a_module_as_a_defence_is_that_module_inside_the_model(tmp_path):
    model, defence = toys.linear(), Dimmer()
    data = toys.labelled(nn.Sequential(Dimmer(), model).eval())
    behind = feint.evaluate(model, data, defence=defence, eps=0.01, out=tmp_path)
    inside = feint.evaluate(nn.Sequential(Dimmer(), model), data, eps=0.01)
    assert behind.results[0].defence == "Dimmer" and defence.training and defence.gain.requires_grad
    assert behind.metrics["robust_accuracy"] == inside.metrics["robust_accuracy"]
    assert 0 < behind.metrics["robust_accuracy"].value < 1
    defence.gain.data += 1e-3
    with pytest.raises(feint.InputError, match="weights of Dimmer"):
        feint.evaluate(model, data, defence=defence, eps=0.01, out=tmp_path)


def test_progress_shows_in_a_terminal_and_moves_within_one_shard(monkeypatch, capsys):
    data, seen, update = toys.labelled(toys.convnet()), [], Progress.update
    feint.evaluate(toys.convnet(), data, "fgsm")
    assert not capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(
        Progress, "update", lambda bar, line, **new: (seen.append(new["completed"]), update(bar, line, **new))
    )
    feint.evaluate(toys.convnet(), data, eps=0.005)
    assert "100%" in capsys.readouterr().err
    assert len({*seen}) > 20 and all(a <= b <= 40 for a, b in pairwise(seen))


def test_a_module_in_a_file_is_a_defence_that_takes_a_label():
    defence = {"name": f"{__file__}:Dimmer", "label": "Ours"}
    run = feint.evaluate(toys.linear(), toys.images(), "noise", defence=defence)
    assert run.results[0].defence == "Ours"


def test_targets_for_each_image_are_refused_where_they_would_not_be_used():
    with pytest.raises(feint.InputError, match="only a classifier"):
        feint.attack(dense.Segmenter(), *dense.masked(2), "fgsm", target=[1, 0])


def test_a_run_of_no_studies_is_refused():
    with pytest.raises(feint.InputError, match="at least one study"):
        feint.run([])


def test_a_run_that_stopped_before_its_first_record_has_no_figures(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("feint.runs.store.Store.add", stop)
    with pytest.raises(KeyboardInterrupt):
        feint.evaluate(toys.linear(), toys.labelled(toys.linear(), 8), "fgsm", out=tmp_path)
    run = feint.load_run(tmp_path)
    assert (run.metrics, run.classes) == ({}, []) and "partial" in run.failures[0]
