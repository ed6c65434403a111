import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models import get_model

import feint
from feint.core.errors import InputError
from feint.core.io.weights import read_weights
from feint.core.randomness import seeded
from feint.core.specs import DataSpec
from feint.core.training import Recipe
from feint.flow import demo
from feint.flow.fields import warp
from feint.flow.task import TASK
from feint.flow.training import training_task
from feint.runs.plan import list_jobs
from feint.runs.study import read_study
from tests.flow.scenes import (
    CAR,
    Convolutional,
    Linear,
    moving,
    street,
    true_flow,
    write_frames,
    write_picture,
)

STUDIES = Path(__file__).parents[2] / "studies"


@pytest.mark.parametrize("layout", ["kitti", "frames"])
def test_saved_frames_give_the_same_figures_again(kitti, tmp_path, layout):
    data, options = kitti, {}
    if layout == "frames":
        write_frames(data := tmp_path / "frames", ["a.png", "b.png", "c.png"])
        for name in "ab":
            write_picture(tmp_path / f"maps/{name}.png", street()[0])
        options = {"labels": tmp_path / "maps"}
    attack = "pgd:target=vehicle,frames=both"
    first = feint.evaluate(Convolutional(), data, attack, out=tmp_path / "run", save_images=True, **options)
    again = feint.evaluate(Convolutional(), tmp_path / "run/images", "none:target=vehicle")
    (first,) = first.results
    assert first.metrics["target_shift"].value > 0
    for name in first.metrics.keys() & {"epe", "fl_all", "warping_score", "median_score"}:
        assert again.metrics[name].value == pytest.approx(first.metrics[name].value, rel=1e-5)
        assert again.metrics[name].n == first.metrics[name].n


def test_transfer_is_measured_against_the_receivers_own_flow(kitti):
    models = [{"model": Linear(100.0), "name": "steep"}, {"model": Linear(30.0, offset=5), "name": "flat"}]
    study = {"models": models, "data": kitti, "attacks": "fgsm:target=human", "eps": 0.01, "transfer": True}
    shifts = {(r.source, r.model): r.metrics["target_shift"].value for r in feint.run(study).results}
    expected = {(None, "steep"): 1, (None, "flat"): 0.3, ("flat", "steep"): 1, ("steep", "flat"): 0.3}
    assert shifts == pytest.approx(expected, rel=1e-3)


def test_a_sweep_draws_the_papers_figures(kitti, tmp_path):
    attacks = [{"name": "consistent", "alpha": [0, 1, 10], "steps": 6}]
    study = {
        "models": Convolutional(),
        "data": kitti,
        "attacks": attacks,
        "eps": [2e-3, 4e-3],
        "norm": "mean-l1",
    }
    run = feint.run(study | {"limit": 2}, tmp_path / "run")
    figures = {figure["title"]: figure for figure in json.loads((run.folder / "figures.json").read_text())}
    larger = [result for result in run.results if result.eps == 4e-3]
    curve = figures["Shift against alpha"]["series"][0]
    assert curve["x"] == [1, 10] and curve["y"] == [r.metrics["target_shift"].value for r in larger[1:]]
    bars = figures["Shift by category"]
    vehicles = [series["y"][bars["categories"].index("vehicle")] for series in bars["series"]]
    assert larger[0].metrics["target_shift"].value in vehicles
    captions = [picture["caption"] for picture in figures["Flow"]["strips"][0]["pictures"]]
    assert captions[0].startswith("Clean") and all(
        any(a in c for c in captions) for a in ("alpha=0", "alpha=10")
    )
    assert all(len(series["x"]) == 3 for series in figures["Warping error and TTC error"]["series"])
    assert {"Time to collision", "The change to the first frame"} < figures.keys()


def test_a_studys_mask_lies_beside_it_and_is_part_of_the_run(tmp_path):
    write_frames(tmp_path / "frames", ["a.png", "b.png"])
    write_picture(tmp_path / "car.png", (street()[0] == CAR).astype(np.uint8) * 255)
    study = tmp_path / "study.toml"
    study.write_text('models = "lucas_kanade"\ndata = "frames"\nattacks = "fgsm:target=car.png"')
    assert feint.run(study, tmp_path / "run").metrics["target_shift"].value > 0
    write_picture(tmp_path / "car.png", (street()[0] != CAR).astype(np.uint8) * 255)
    with pytest.raises(InputError, match=r"car\.png|mask|attack"):
        feint.run(study, tmp_path / "run")


def test_the_users_model_is_left_as_it_came():
    model, state = Convolutional().train(), torch.get_rng_state()
    feint.evaluate(model, tuple(moving()), "auto:effort=low", defence="gaussian")
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_the_demo_pair_has_the_right_truth(tmp_path):
    metrics = feint.run(demo.sample(tmp_path) | {"attacks": "none"}).metrics
    assert metrics["clean_epe"].value < 2.5  # the mean motion is over 10 px


@pytest.mark.parametrize("path", sorted(STUDIES.glob("flow*.toml")), ids=lambda path: path.stem)
def test_the_studies_are_valid(path):
    assert list_jobs(0, read_study(path), TASK)


@pytest.mark.parametrize("loss", ["madry", "trades"])
def test_adversarial_training_beats_clean_training_under_attack(tmp_path, loss):
    def pairs(seeds):
        return [(*moving(seed=seed), true_flow()) for seed in seeds]

    errors = {}
    for attack in ("none", "pgd"):
        options = {"loss": loss} if attack == "pgd" else {}
        model = "tests.flow.scenes:small_network"
        out = feint.train(
            model,
            pairs(range(8)),
            attack,
            eps=16 / 255,
            epochs=4,
            lr=3e-3,
            augment="crop",
            out=tmp_path / attack,
            **options,
        )
        Convolutional().load_state_dict(read_weights(out))
        errors[attack] = (
            feint.evaluate(model, pairs([50, 51]), "pgd:away_from=truth", eps=16 / 255, weights=out)
            .metrics["epe"]
            .value
        )
    assert errors["pgd"] < 0.8 * errors["none"]


def test_mirrored_crops_keep_their_flow_true(kitti):
    data = TASK.open_data(DataSpec(path=kitti), None)
    teacher = training_task(TASK, feint.load_model(Linear()), data, Recipe())
    with seeded("crops"):
        crops = [teacher.crop(data.read(0), (20, 30)) for _ in range(8)]
    assert {crop.truth[0, 0, -1, 0].item() for crop in crops} == {2, -2}
    for crop in crops:
        seen, inside = warp(crop.frames[:, 1], crop.truth.nan_to_num(99))
        assert (seen - crop.frames[:, 0]).abs().amax(dim=1)[inside].max() < 1e-4


def test_a_trained_raft_loads_from_its_folder_and_into_torchvision(tmp_path):
    options = {"checkpoint": "none", "iterations": 1}
    start = feint.load_model("raft_small", options=options).network.state_dict()
    torch.save(start, tmp_path / "start.pth")
    pairs = [(*moving(seed=seed), true_flow()) for seed in range(33)]
    settings = {"weights": tmp_path / "start.pth", "options": options, "epochs": 1, "limit": 4}
    out = feint.train("raft_small", pairs, "fgsm", out=tmp_path / "run", **settings)
    get_model("raft_small").load_state_dict(read_weights(out))
    trained = feint.load_model(str(out)).network.state_dict()
    moved = {key.partition(".")[0] for key in start if not torch.equal(start[key], trained[key])}
    assert moved == {"feature_encoder", "context_encoder", "update_block"}
