import numpy as np
import pytest
import timm
import torch
from torch import nn

from feint.core.engine import Engine
from feint.core.engine.admission import Sample
from feint.core.errors import InputError
from feint.core.onnx.graph import load_onnx
from tests.parity import seeded_normal

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")

NETWORKS = {
    "resnet": lambda: timm.create_model("test_resnet"),
    "mobilenet": lambda: timm.create_model("tf_mobilenetv3_small_075", num_classes=10),
    "convnext": lambda: timm.create_model(
        "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), ls_init_value=1.0
    ),
    "vit": lambda: timm.create_model("test_vit", img_size=32, depth=1),
}
EXPORTS = {
    "torchscript": (1, {"dynamo": False, "opset_version": 14}),
    "torchscript, any batch": (
        1,
        {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}},
    ),
    "dynamo": (2, {"dynamo": True, "verbose": False}),
}


def run_onnxruntime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(
        None, {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    )


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("name", NETWORKS)
def test_classifiers_match_onnxruntime_and_keep_their_gradient(tmp_path, name, export):
    torch.manual_seed(0)
    network, (batch, options), path = NETWORKS[name]().eval(), EXPORTS[export], tmp_path / "model.onnx"
    if options["dynamo"]:
        pytest.importorskip("onnxscript")
    images = torch.rand(4, 3, 32, 32)
    torch.onnx.export(network, (images[:batch],), path, **options)
    graph = load_onnx(path)
    assert graph.input_shapes == [(None if "dynamic_axes" in options else batch, 3, 32, 32)]
    expected = np.concatenate([run_onnxruntime(path, part)[0] for part in images.split(batch)])[:3]
    leaf = images[:3].requires_grad_()
    assert np.allclose(graph(leaf).detach(), expected, atol=1e-4 * abs(expected).max())
    ours, theirs = (torch.autograd.grad(model(leaf).square().sum(), leaf)[0] for model in (graph, network))
    assert torch.allclose(ours, theirs, atol=1e-3 * float(theirs.abs().max()))


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(3),
            nn.ReflectionPad2d((1, 2, 0, 1)),
            nn.Conv2d(3, 4, 3, dilation=2),
            nn.GroupNorm(2, 4),
            nn.PReLU(4),
            nn.Upsample(size=(15, 15), mode="bilinear"),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.SiLU(),
            nn.Upsample(scale_factor=2),
            nn.MaxPool2d(3, 2, ceil_mode=True),
        )

    def forward(self, images):
        first, second = self.layers(images).chunk(2, dim=1)
        return (
            torch.where(first > 0, first, second.flip(2)).roll(2, 3)[..., ::2].amax(dim=2).log_softmax(dim=1)
        )


def test_less_common_operators_match_and_only_weights_are_parameters(tmp_path):
    torch.manual_seed(0)
    network, images, path = Oddities().eval(), torch.rand(3, 3, 12, 12), tmp_path / "model.onnx"
    nn.init.normal_(network.layers[0].running_mean)
    torch.onnx.export(network, (images[:1],), path, dynamo=False)
    graph = load_onnx(path)
    assert torch.allclose(graph(images), network(images), atol=1e-5)
    assert not any("running" in name for name, _ in graph.named_parameters())
    assert any("running" in name for name in graph.state_dict())


def test_the_engines_copy_runs_a_fixed_batch_graph_in_bfloat16(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(8 * 36, 5)).eval()
    images, path = torch.rand(3, 3, 8, 8), tmp_path / "model.onnx"
    torch.onnx.export(network, (images[:1],), path, dynamo=False)
    engine = Engine(load_onnx(path).requires_grad_(False), "bf16")
    engine.admit(Sample(images, lambda network, batch: network(batch)))
    assert engine.plan == "bf16"
    assert torch.allclose(engine.fast(images), network(images), atol=0.02)


def one_node(path, operator, location=None):
    helper = onnx.helper
    weight = onnx.numpy_helper.from_array(np.ones(2, np.float32), "w")
    if location:
        onnx.external_data_helper.set_external_data(weight, location)
        weight.ClearField("raw_data")
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 2]) for name in "xy")
    graph = helper.make_graph([helper.make_node(operator, ["x", "w"], ["y"])], "graph", [x], [y], [weight])
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(helper.make_model(graph).SerializeToString())
    return path


def test_an_unsupported_operator_is_named(tmp_path):
    with pytest.raises(InputError, match="NonMaxSuppression"):
        load_onnx(one_node(tmp_path / "model.onnx", "NonMaxSuppression"))


def test_external_data_is_read_only_from_the_files_folder(tmp_path):
    inside, outside = tmp_path / "model/w.bin", tmp_path / "w.bin"
    path = one_node(tmp_path / "model/model.onnx", "Add", "w.bin")
    for file in (inside, outside):
        np.array([3, 4], np.float32).tofile(file)
    assert load_onnx(path)(torch.zeros(1, 2)).tolist() == [[3, 4]]
    (tmp_path / "model/link.bin").symlink_to(outside)
    for location in ("../w.bin", str(outside), "link.bin"):
        with pytest.raises(InputError, match="outside its folder"):
            load_onnx(one_node(path, "Add", location))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1"])
def test_a_damaged_file_is_refused(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match="cannot read"):
        load_onnx(tmp_path / "model.onnx")


def test_the_trackers_graphs_match_onnxruntime_at_any_batch_size(golden, weights):
    for name, expected in golden["forward"]["onnx"].items():
        if name == "note":
            continue
        graph = load_onnx(weights / name).requires_grad_(False)
        inputs = [seeded_normal(*each) for each in zip(graph.input_names, graph.input_shapes, strict=True)]
        *shared, last = [128 + 50 * inputs[0]] if "backbone" in name else inputs
        outputs = graph(*shared, torch.cat([last.flip(3), last]))
        for output, values in zip(
            outputs if len(expected) > 1 else [outputs], expected.values(), strict=True
        ):
            assert output[1, :4, 7, 9].tolist() == pytest.approx(values["[0,0:4,7,9]"], abs=1e-3)
