"""Kills, faults and several processes."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from feint.classification.training.adversarial import ClassifierTraining
from feint.core.errors import InputError
from feint.training import read_manifest, trainer
from tests.training.toys import built, convnet, linear, run, save_two_cues, two_cues

ROOT = Path(__file__).parents[2]
EVERYTHING = {
    "attacks": ["none", "fgsm", "pgd"],
    "epochs": 3,
    "average": 0.9,
    "augment": "crop-flip",
    "device": "cpu",
}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def history(folder):
    return [(epoch.loss, epoch.held_out) for epoch in read_manifest(folder).progress.epochs]


def interrupt_every(monkeypatch, updates):
    loss, count = ClassifierTraining.loss, 0

    def interrupted(self, examples):
        nonlocal count
        if (count := count + 1) % (updates + 1) == 0:
            raise KeyboardInterrupt
        return loss(self, examples)

    monkeypatch.setattr(ClassifierTraining, "loss", interrupted)


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16"}, {"optimizer": "sgd", "loss": "trades"}], ids=str
)
def test_a_run_broken_within_and_between_epochs_ends_as_an_unbroken_one(tmp_path, monkeypatch, options):
    def attempt(name):
        return run(built(convnet), two_cues(150), tmp_path / name, **EVERYTHING | options)

    attempt("whole")
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    interrupt_every(monkeypatch, 2)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            attempt("broken")
        assert not json.loads((tmp_path / "broken/summary.json").read_text())["complete"]
    assert attempt("broken").complete  # 12 updates, 2 at a time: none was done twice
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert history(tmp_path / "broken") == history(tmp_path / "whole")


KILLED = """
import os, signal, sys
from pathlib import Path
from tests.training.test_recovery import *

folder, rename, renames = Path(sys.argv[1]), os.replace, 0
def dying(*paths):
    global renames
    if (renames := renames + 1) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(*paths)
os.replace = dying
torch.optim.AdamW(convnet().parameters())  # its imports are slow, so the children share them
for fatal in range(1, 100):
    if not (child := os.fork()):
        run(built(convnet), two_cues(60), folder / str(fatal), **EVERYTHING)
        os._exit(0)
    if os.waitpid(child, 0)[1] != signal.SIGKILL:
        break
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and kill -9")
def test_a_kill_at_each_write_loses_nothing(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT, check=True, timeout=600)
    *killed, whole = sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name))
    assert len(killed) > 15 and read_manifest(whole).complete
    for folder in killed:
        run(built(convnet), two_cues(60), folder, **EVERYTHING)
        assert weights(folder) == weights(whole) and history(folder) == history(whole)
        assert {path.name for path in folder.iterdir()} == {path.name for path in whole.iterdir()}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda loss: loss * torch.nan, "the loss is nan"),
        (lambda loss: (loss * 0).sqrt(), "its gradient is nan"),
    ],
)
def test_nan_stops_training_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, spoil, words):
    loss, kept = ClassifierTraining.loss, []

    def spoiled(self, examples):
        if not (tmp_path / "state.safetensors").exists():
            return loss(self, examples)
        kept.append(weights(tmp_path))
        return spoil(loss(self, examples))

    with monkeypatch.context() as patch:
        patch.setattr(ClassifierTraining, "loss", spoiled)
        with pytest.raises(
            InputError, match=f"update 4 of 6, in epoch 2: .*{words}.*lower --lr.*holds epoch 1"
        ):
            run(built(convnet), two_cues(100), tmp_path)
    assert kept == [weights(tmp_path)]
    assert all(values.isfinite().all() for values in load_file(tmp_path / "model.safetensors").values())
    assert run(built(convnet), two_cues(100), tmp_path).complete


def test_a_learning_rate_that_blows_up_is_named(tmp_path):
    with pytest.raises(InputError, match=r"training stopped.*lower --lr.*No epoch had finished"):
        run(built(convnet), two_cues(200), tmp_path, lr=1e30)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_finished_run_is_not_trained_again(tmp_path, monkeypatch):
    first = run(built(linear), two_cues(40), tmp_path)
    interrupt_every(monkeypatch, 0)
    assert run(built(linear), two_cues(40), tmp_path, ramp=0.3) == first  # a default, now spelled out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"epochs": 3}, r"epochs \(was 2, now 3\)"),
        ({"eps": 0.1}, r"eps \(was 0.05, now 0.1\)"),
        ({"attacks": "pgd:steps=10"}, "attacks"),
        ({"seed": 1}, "seed"),
        ({"data": two_cues(40, seed=1)}, "the data"),
        ({"model": built(convnet)}, "the starting weights"),
    ],
)
def test_changed_settings_are_refused_by_name(tmp_path, change, words):
    same = {"model": built(linear), "data": two_cues(40), "out": tmp_path}
    run(**same)
    before = weights(tmp_path)
    with pytest.raises(InputError, match=words):
        run(**same | change)
    assert weights(tmp_path) == before


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        run(built(linear), two_cues(40), tmp_path)
    assert weights(tmp_path) == b"mine"


def test_the_callers_model_and_random_state_are_untouched(tmp_path):
    model = built(convnet).double()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with torch.no_grad():
        run(model, two_cues(40), tmp_path, dropout=0.3)
    torch.testing.assert_close(model.state_dict(), built(convnet).double().state_dict(), rtol=0, atol=0)
    assert model.training and model[5].p == 0.1
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert torch.equal(states[0], torch.get_rng_state()) and states[2] == random.getstate()
    assert (states[1] == np.random.get_state()[1]).all()


TOGETHER = """
import sys
from tests.training.test_recovery import *

folder = Path(sys.argv[1])
torch.distributed.init_process_group("gloo")
data, leads = folder / "data.safetensors", torch.distributed.get_rank() == 0
# Only the leader's folder counts, as on machines that share no disk.
folder = folder if leads else folder / "elsewhere"
assert bool(run(built(linear), data, folder / "linear", **EVERYTHING, optimizer="sgd")) == leads
run(built(convnet), data, folder / "whole", **EVERYTHING)
with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
    interrupt_every(patch, 6)
    run(built(convnet), data, folder / "broken", **EVERYTHING)
with pytest.raises(InputError, match="epochs"):
    run(built(convnet), data, folder / "broken", **EVERYTHING | {"epochs": 9})
run(built(convnet), data, folder / "broken", **EVERYTHING)
torch.distributed.destroy_process_group()
"""


def test_two_processes_learn_what_one_does_and_resume_exactly(tmp_path):
    data = save_two_cues(tmp_path / "data.safetensors", 153)  # batches of 31 and 30 do not halve evenly
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "--no-python", sys.executable, "-c", TOGETHER, tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)
    run(built(linear), data, tmp_path / "alone", **EVERYTHING, optimizer="sgd")
    alone, together = (load_file(tmp_path / name / "model.safetensors") for name in ("alone", "linear"))
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    assert (alone["2.weight"] - built(linear)[2].weight).abs().max() > 0.02
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert history(tmp_path / "broken") == history(tmp_path / "whole")
    assert not (tmp_path / "elsewhere").exists()
