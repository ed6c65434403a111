"""A training folder as a model, and as a record."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

import feint
from feint import tasks
from feint.core.errors import InputError
from feint.core.figures import FIGURES
from feint.core.io.images import write_png
from feint.core.specs import DataSpec, ModelSpec
from feint.training import read_manifest, trained_spec, unseen
from feint.training.manifest import FORMAT
from tests.training import stopped
from tests.training.toys import EPS, built, linear, run, save_two_cues, two_cues

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"
SMALL = {"model": "timm:test_resnet", "size": 16, "options": {"pretrained": False}}


def photos(root, classes, each=6):
    generator = torch.Generator().manual_seed(0)
    for name in classes:
        for index in range(each):
            side = 12 + index % 2  # smaller than the model's input, so they arrive in two sizes
            write_png(root / name / f"{index}.png", torch.rand(3, side, side, generator=generator))
    return root


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    root = tmp_path_factory.mktemp("pets")
    data = photos(root / "data", ["gerbil", "newt", "stoat"])
    run(ModelSpec.parse(SMALL | {"normalize": "0.4,0.5,0.6,0.2,0.2,0.3"}), data, root / "run", attacks="fgsm")
    return data, root / "run"


def test_the_folder_is_a_model_and_its_weights_load_without_feint(pets):
    plain = timm.create_model("test_resnet", num_classes=3).eval()
    plain.load_state_dict(load_file(pets[1] / "model.safetensors"))
    model, images = feint.load_model(str(pets[1])), torch.rand(2, 3, 16, 16)
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.2, 0.3]]).view(2, 3, 1, 1)
    torch.testing.assert_close(model(images), plain((images - mean) / std))
    assert model.classes == ["gerbil", "newt", "stoat"]
    as_weights = feint.load_model("timm:test_resnet", weights=pets[1])
    torch.testing.assert_close(as_weights(images), model(images))
    assert (pets[1] / "model.safetensors").stat().st_mode == (pets[1] / "training.json").stat().st_mode


def test_evaluation_on_the_same_data_sees_only_what_was_kept_back(pets):
    data, folder = pets
    spec = ModelSpec(model=folder)
    task, model = tasks.load(trained_spec(spec))
    opened = task.open_data(DataSpec(path=data), model)
    kept_back = read_manifest(folder).test
    assert [opened.ids[position] for position in unseen(spec, opened)] == kept_back and len(kept_back) == 2
    assert feint.evaluate(str(folder), data, attack="none").results[0].n == 2


def test_a_test_split_is_never_read_for_training_and_costs_no_examples(tmp_path):
    photos(tmp_path / "data/train", "ab")
    photos(tmp_path / "data/test", "ba")
    manifest = run(ModelSpec.parse(SMALL), tmp_path / "data", tmp_path / "run", attacks="none")
    assert (manifest.training_examples, len(manifest.validation), manifest.test) == (10, 2, [])


def test_training_on_from_a_folder_gives_new_classes_a_new_head_and_remembers_the_old_data(pets, tmp_path):
    run(ModelSpec(model=pets[1]), photos(tmp_path / "data", "xy"), tmp_path / "run", lr=1e-6)
    before, after = (load_file(folder / "model.safetensors") for folder in (pets[1], tmp_path / "run"))
    assert feint.load_model(str(tmp_path / "run")).classes == ["x", "y"] and len(after["fc.bias"]) == 2
    torch.testing.assert_close(after["conv1.0.weight"], before["conv1.0.weight"], atol=1e-4, rtol=0)
    assert set((pets[1] / "seen.txt").read_text().split()) < set(
        (tmp_path / "run/seen.txt").read_text().split()
    )


@pytest.mark.parametrize(
    ("classes", "outputs"),
    [(["goldfish", "tench"], 1000), (["207", "281"], 1000), ([str(number) for number in range(11)], 11)],
)
def test_the_head_is_kept_only_for_classes_that_it_knows(tmp_path, classes, outputs):
    run(
        ModelSpec.parse(SMALL),
        photos(tmp_path / "data", classes, 3),
        tmp_path / "run",
        attacks="none",
        epochs=1,
    )
    assert len(load_file(tmp_path / "run/model.safetensors")["fc.bias"]) == outputs


def test_the_curves_follow_the_epochs(pets):
    epochs = read_manifest(pets[1]).progress.epochs
    _, _, held_out, loss, recipe = FIGURES.validate_json((pets[1] / "figures.json").read_bytes())
    assert loss.series[0].y == [epoch.loss for epoch in epochs] and len(epochs) == 2
    assert [series.label for series in held_out.series] == ["Robust accuracy", "Clean accuracy"]
    assert ["attacks", "fgsm at Linf 12.75/255"] in recipe.rows


def edited(source, target, **changes):
    shutil.copytree(source, target)
    manifest = json.loads((target / "training.json").read_text())
    (target / "training.json").write_text(json.dumps(manifest | changes))
    return target


@pytest.mark.parametrize(
    "name", ["{folder}/trap.py:model", "tests.training.toys:linear", "{folder}/a.onnx", None]
)
def test_a_folder_never_names_code(pets, tmp_path, name):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    folder = edited(pets[1], tmp_path / "run", architecture=name and name.format(folder=tmp_path))
    with pytest.raises(InputError, match=r"never names code.*--weights"):
        feint.load_model(str(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("timm:local-dir:models/mine", {}),
        ("TIMM:Local-Dir:models/mine", {}),
        ("hf:{here}/models/mine", {}),
        ("hf:models/mine", {}),
        ("hf:../absent", {}),
        ("hf:~/absent", {}),
        ("raft_small", {"checkpoint": "{here}/start"}),
        ("raft_small", {"Checkpoint": "start"}),
        ("ptlflow:vcn", {"checkpoint": "absent.ckpt"}),
        ("correlation", {"backbone": "timm:local-dir:models/mine"}),
    ],
)
def test_a_folder_never_names_a_path(pets, tmp_path, monkeypatch, architecture, options):
    monkeypatch.chdir(tmp_path)
    Path("models/mine").mkdir(parents=True)
    Path("start").touch()
    architecture = architecture.format(here=tmp_path)
    options = {key: value.format(here=tmp_path) for key, value in options.items()}
    folder = edited(pets[1], tmp_path / "run", architecture=architecture, model_options={"options": options})
    with pytest.raises(InputError, match=r"local path.*name the model.*--weights"):
        feint.load_model(folder)
    given = options if "backbone" in options else {}
    assert trained_spec(ModelSpec(model=architecture, weights=folder, options=given)).options == given


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("hf:google/vit-base-patch32-224-in21k", {"pretrained": False}),
        ("timm:hf-hub:timm/resnet18.a1_in1k", {}),
        ("timm:run", {}),
        ("raft_small", {"checkpoint": "C_T_V2", "iterations": 2}),
        ("correlation", {"backbone": "hf-hub:timm/resnet18.a1_in1k"}),
    ],
)
def test_published_names_are_not_taken_for_paths(pets, tmp_path, monkeypatch, architecture, options):
    monkeypatch.chdir(tmp_path)
    folder = edited(pets[1], tmp_path / "run", architecture=architecture, model_options={"options": options})
    spec = trained_spec(ModelSpec(model=folder))
    assert (spec.model, spec.options) == (architecture, options)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": FORMAT + 1}, "upgrade feint"),
        ({"recipe": 3}, "cannot read"),
        ({"model_options": {"classes": "names.txt"}}, "list its classes"),
        ({"model_options": {"options": ["checkpoint"]}}, "as a table"),
        ({"makes_model": False}, "a trained attack, not a model"),
    ],
)
def test_a_folder_that_cannot_serve_says_why(pets, tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        trained_spec(ModelSpec(model=edited(pets[1], tmp_path / "run", **changes)))


def test_other_models_pass_untouched(tmp_path):
    for spec in (ModelSpec(model="timm:resnet18"), ModelSpec(model=linear(), weights=tmp_path)):
        assert trained_spec(spec) is spec and unseen(spec, None) is None


def test_a_folder_of_format_1_still_opens(tmp_path):
    manifest = read_manifest(FORMAT_1)
    assert manifest.complete and manifest.format == 1
    result = feint.evaluate(
        "tests.training.toys:linear", two_cues(200, seed=1), weights=FORMAT_1, attack="pgd", eps=EPS
    )
    assert result.metrics["robust_accuracy"].value > 0.85
    feint.report.write_report([FORMAT_1], tmp_path / "report.html")
    assert "Training loss" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("task", stopped.MODELS)
def test_a_stopped_run_of_format_1_resumes_to_the_same_weights(tmp_path, task):
    folder = shutil.copytree(stopped.STOPPED / task, tmp_path / "run")
    before = read_manifest(folder)
    assert before.validation_attack == json.loads((folder / "training.json").read_text())["examiner"]
    for _ in range(2):  # the second finds it finished
        stopped.train(task, folder)
    after = read_manifest(folder)
    assert (after.format, after.complete, after.progress.best) == (FORMAT, True, 2)
    assert (after.validation, after.progress.epochs[0]) == (before.validation, before.progress.epochs[0])
    expected = load_file(stopped.STOPPED / f"{task}.safetensors")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, atol=1e-6, rtol=0)
    assert read_manifest(stopped.train(task, tmp_path / "new")).validation != before.validation


def test_a_study_trains_and_then_evaluates(tmp_path):
    save_two_cues(tmp_path / "data.safetensors", 400)
    (tmp_path / "study.toml").write_text("""
        data = "data.safetensors"
        attacks = "pgd"
        eps = 0.05
        [[models]]
        name = "clean"
        model = "tests.training.toys:linear"
        train = { attacks = "none", epochs = 5, lr = 0.02, augment = "none" }
        [[models]]
        name = "hardened"
        model = "tests.training.toys:linear"
        train = { attacks = "fgsm", eps = 0.05, epochs = 5, lr = 0.02, augment = "none" }
    """)
    clean, hardened = feint.run(tmp_path / "study.toml", out=tmp_path / "run").results
    assert (clean.n, hardened.n) == (40, 40)
    assert clean.metrics["robust_accuracy"].value < 0.1 < 0.7 < hardened.metrics["robust_accuracy"].value


def test_the_limit_samples_and_one_example_holds_nothing_out(tmp_path):
    manifest = run(built(linear), two_cues(100), tmp_path, limit=1)
    assert (manifest.training_examples, manifest.validation, manifest.progress.best) == (1, [], 2)
