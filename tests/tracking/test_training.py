import pytest
from safetensors.torch import load_file

import feint
from tests.tracking.toys import Centroid, Spotter, true_boxes, write_rows, write_sequence

OPTIONS = {"eps": "10/255", "precision": "fp32"}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_sequence(tmp_path_factory.mktemp("training") / "clip", frames=20, start=(55, 35))


def test_a_generator_can_learn_templates_too(clips, otb, tmp_path):
    run = feint.train(Spotter(), clips, "csa:mode=both,width=2,levels=2", epochs=1, out=tmp_path, **OPTIONS)
    assert feint.evaluate(Spotter(), otb, f"csa:weights={run},mode=template").metrics["linf"].value > 0


@pytest.mark.parametrize(
    ("model", "file"), [("vittrack", "vittrack.onnx"), ("nanotrack", "nanotrack_v3_head.onnx")]
)
def test_a_hardened_graph_tracker_loads_from_its_run(weights, tmp_path, model, file):
    data = write_sequence(tmp_path / "clip", frames=4)
    run = feint.train(model, data, "noise", weights=weights / file, epochs=2, out=tmp_path / "run", **OPTIONS)
    before, after = (
        feint.load_model(*a, **o).state_dict()
        for a, o in (([model], {"weights": weights / file}), ([run], {}))
    )
    assert 0 < max(float((before[key] - after[key]).abs().max()) for key in before) < 0.01


def test_what_cannot_be_trained_is_refused(clips, tmp_path):
    with pytest.raises(feint.InputError, match="needs gradients"):
        feint.train(Centroid(), clips, out=tmp_path / "a")
    with pytest.raises(feint.InputError, match="csa needs a generator"):
        feint.evaluate(Spotter(), clips, "csa")


def test_annotated_sequences_can_be_trained_on_whatever_is_noted_of_them(tmp_path):
    data = write_sequence(tmp_path / "VOT2016/clip", "vot", frames=4)
    run = feint.train(Spotter(), data, "noise", epochs=2, out=tmp_path / "run", **OPTIONS)
    moved = load_file(run / "model.safetensors")["filters.weight"] - Spotter().filters.weight
    assert 0 < moved.abs().max() < 0.01
    write_rows(data / "groundtruth.txt", true_boxes(1))
    with pytest.raises(feint.InputError, match="a box for every frame"):
        feint.train(Spotter(), data, "noise", out=tmp_path / "other", **OPTIONS)
