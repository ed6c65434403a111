"""Tensors, videos, flow and models, each checked without the run that made it."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import feint
from feint.core.io import video
from feint.flow.data.formats import read_flow
from tests import toys
from tests.dense import toys as dense
from tests.flow import scenes
from tests.tracking import toys as clips


def video_of(path, frames):
    video.write(path, (frames * 255).round().byte().permute(0, 2, 3, 1).numpy(), video.USUAL_RATE)
    return path


def frames_of(path):
    return torch.stack(list(video.read_frames(path))) / 255


def test_tensors_count_what_a_smaller_budget_broke(tmp_path):
    model = toys.convnet()
    images, labels = toys.labelled(model)
    run = feint.evaluate(
        model, (images, labels), "noise", eps=[0.02, 0.03, 0.04], save_tensors=True, out=tmp_path
    )
    for result in run.results:
        saved = torch.stack([run.tensors(result)[str(row)] for row in range(40)])
        assert (saved - images).abs().max() <= result.eps + 1e-6
        right = (model(saved).argmax(dim=1) == labels).float().mean()
        assert right == pytest.approx(result.metrics["robust_accuracy"].value)
    stored = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert {tmp_path / each["folders"]["tensors"] for each in stored} == {*(tmp_path / "tensors").iterdir()}


@pytest.mark.parametrize("attack", ["pgd", "auto:effort=low"])
def test_a_flow_attack_on_a_video_gives_the_video_that_was_judged(tmp_path, attack):
    clean, model = torch.cat([scenes.moving(seed=seed) for seed in (0, 1)]), scenes.Convolutional()
    options = {"eps": 4 / 255, "save_video": True, "out": tmp_path / "run"}
    (result,) = feint.evaluate(model, video_of(tmp_path / "clip.mkv", clean), attack, **options).results
    attacked = frames_of(tmp_path / "run" / result.folders["videos"] / "attacked.mkv")
    assert attacked.shape == clean.shape and (attacked - clean).abs().max() <= 4 / 255 + 1e-6
    flows = model(attacked[:-1], attacked[1:]).detach()
    shift = (flows - model(clean[:-1], clean[1:])).norm(dim=1).mean()
    assert result.metrics["target_shift"].value == pytest.approx(shift.item(), rel=1e-4) and shift > 0.1
    assert torch.allclose(
        read_flow(tmp_path / "run" / result.folders["results"] / "000001.flo"), flows[1], atol=1e-4
    )


def test_a_whole_video_transfers_and_meets_a_defence(tmp_path):
    path = video_of(tmp_path / "clip.mkv", torch.cat([scenes.moving(seed=seed) for seed in (0, 1)]))
    models = [{"model": scenes.Convolutional(), "name": name} for name in "ab"]
    run = feint.run({"models": models, "data": path, "attacks": "fgsm:video=true", "transfer": ["a"]})
    direct, _, moved = (result.metrics["target_shift"].value for result in run.results)
    assert moved == pytest.approx(direct)


def test_a_defences_clean_cost_for_flow_needs_no_truth(tmp_path):
    frames, model = scenes.moving(), scenes.Convolutional()
    run = feint.evaluate(model, tuple(frames), "fgsm", defence=lambda x: x * 0.5, out=tmp_path)
    cost = (model(*frames[:, None] * 0.5) - model(*frames[:, None])).norm(dim=1).mean().item()
    assert run.metrics["clean_shift"].value == pytest.approx(cost, rel=1e-4)
    assert f"{cost:.2f} px<small>Shift from the defence alone" in run.report.read_text()


def test_a_trackers_video_gives_the_same_track_and_shows_its_boxes(tmp_path):
    path, options = clips.write_video(tmp_path / "clip.mkv", clips.true_boxes(8)), {"box": (40, 30, 16, 16)}
    (result,) = feint.evaluate(
        clips.Spotter(), path, "pgd", save_video=True, out=tmp_path / "a", **options
    ).results
    folder = tmp_path / "a" / result.folders["videos"]
    assert sorted(each.name for each in folder.iterdir()) == ["clip.mkv", "clip.mp4"]
    (again,) = feint.evaluate(
        clips.Spotter(), folder / "clip.mkv", "none", out=tmp_path / "b", **options
    ).results
    tracks = (
        np.loadtxt(tmp_path / n / r.folders["results"] / "clip.txt", delimiter=",")
        for n, r in (("a", result), ("b", again))
    )
    assert np.allclose(*tracks, atol=1e-2)
    drawn = frames_of(folder / "clip.mp4")
    assert len(drawn) == 8 and ((drawn[1:, 0] - drawn[1:, 1]).flatten(1).amax(dim=1) > 0.35).all()


def test_a_detectors_video_holds_every_frame(tmp_path):
    clean = dense.photos(3, 40)
    options = {"eps": 4 / 255, "save_video": True, "save_tensors": True, "out": tmp_path / "run"}
    run = feint.evaluate(dense.Grid(), video_of(tmp_path / "clip.mkv", clean), "pgd", **options)
    folder = tmp_path / "run" / run.results[0].folders["videos"]
    assert torch.allclose(frames_of(folder / "attacked.mkv"), torch.stack(list(run.tensors().values())))
    assert len(frames_of(folder / "attacked.mp4")) == 3
    with pytest.raises(feint.InputError, match="needs a video"):
        feint.evaluate(dense.Grid(), clean, "pgd", save_video=True, out=tmp_path / "photos")


def test_reading_a_video_backwards_gives_its_frames(tmp_path):
    clean = dense.photos(5)
    frames = video.Frames(video_of(tmp_path / "clip.mkv", clean))
    assert all(torch.allclose(frames(number) / 255, clean[number]) for number in (3, 4, 2, 3, 1, 2, 0, 1))


@pytest.fixture(scope="module")
def hardened(tmp_path_factory):
    model, folder = f"{toys.__file__}:convnet", tmp_path_factory.mktemp("hardened")
    feint.train(model, toys.labelled(toys.convnet()), "fgsm", normalize="imagenet", epochs=1, out=folder)
    return {"model": model, "weights": folder}


def from_state_dict(path, images):
    state, network = load_file(path), toys.convnet()
    nn.ModuleDict({"network": network}).load_state_dict(state, strict=False)
    return network((images - state["mean"]) / state["std"])


def from_onnx(path, images):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


@pytest.mark.parametrize(
    ("suffix", "answer"),
    [
        ("safetensors", from_state_dict),
        ("onnx", from_onnx),
        ("pt2", lambda path, x: torch.export.load(path).module()(x)),
    ],
)
def test_an_exported_model_has_its_normalisation_inside(hardened, tmp_path, suffix, answer):
    path, network = feint.export(**hardened, out=tmp_path / f"model.{suffix}"), toys.convnet()
    network.load_state_dict(load_file(hardened["weights"] / "model.safetensors"))
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    for images in (toys.images(1), toys.images(7)):
        assert torch.allclose(answer(path, images), network((images - mean) / std), atol=1e-4)
    with pytest.raises(feint.InputError, match="exists"):
        feint.export(**hardened, out=path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "model.pt:network"])
def test_an_exported_state_dict_loads_with_its_normalisation_and_classes(hardened, tmp_path, name):
    feint.export(**hardened, classes=toys.CLASSES, out=tmp_path / name.partition(":")[0])
    model = feint.load_model(hardened["model"], weights=tmp_path / name)
    assert torch.equal(model(toys.images()), feint.load_model(**hardened)(toys.images()))
    assert model.classes == list(toys.CLASSES)
