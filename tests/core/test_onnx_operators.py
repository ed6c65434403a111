"""Operators against ONNX's own test cases, and whole files against onnxruntime."""

import importlib

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

import feint
from feint.core.errors import InputError
from feint.core.onnx import graph
from feint.core.onnx.graph import load_onnx

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore")

MODULES = """argmax attention convtranspose depthtospace gatherelements gathernd gridsample groupnormalization
reduceprod reducesumsquare resize rmsnormalization scatternd size spacetodepth swish topk upsample xor"""


@pytest.mark.parametrize("module", MODULES.split())
def test_an_operator_passes_its_own_test_cases_or_refuses_them(tmp_path, module):
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    before = len(cases)
    pytest.importorskip(f"onnx.backend.test.case.node.{module}")
    passed = 0
    for case in [case for case in cases[before:] if "expanded" not in case.name]:
        ((inputs, (expected, *_)),) = case.data_sets
        if any(np.asarray(each).dtype == "uint64" or np.asarray(each).dtype.itemsize == 2 for each in inputs):
            continue
        for value, array in zip(case.model.graph.input[1:], inputs[1:], strict=True):
            case.model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
        onnx.save(case.model, tmp_path / "a.onnx")
        try:
            ours = tree_leaves(load_onnx(tmp_path / "a.onnx")(torch.tensor(inputs[0])))[0].detach().numpy()
        except InputError as error:
            assert "not supported" in str(error), case.name
            continue
        assert ours.shape == expected.shape and np.allclose(ours, expected, 1e-3, 1e-4), case.name
        passed += 1
    assert passed


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose2d(3, 8, 3, 2, 1, output_padding=1)

    def forward(self, images):
        maps = nn.functional.pixel_shuffle(self.up(images), 2)
        maps = nn.functional.interpolate(maps, scale_factor=0.6, mode="bilinear")
        return nn.functional.grid_sample(images, maps.permute(0, 2, 3, 1), align_corners=True).mean((2, 3))


NETWORKS = {
    "dense": Dense,
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=3),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_an_export_keeps_its_outputs_and_gradient(tmp_path, name):
    torch.manual_seed(0)
    network, leaf = NETWORKS[name]().eval(), torch.rand(3, 3, 32, 32, requires_grad=True)
    torch.onnx.export(network, (leaf[:1].detach(),), tmp_path / "a.onnx", dynamo=False)
    ours, theirs = feint.load_model(tmp_path / "a.onnx", normalize=False)(leaf), network(leaf)
    assert torch.allclose(ours, theirs, atol=1e-5)
    ours, theirs = (torch.autograd.grad(output.square().sum(), leaf)[0] for output in (ours, theirs))
    assert torch.allclose(ours, theirs, atol=1e-3 * float(theirs.abs().max()))


class Keras(nn.Module):
    """Channels last, from 0 to 255, with an output shaped (B, K, 1, 1)."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, (6, 8))

    def forward(self, images):
        return self.conv(images.permute(0, 3, 1, 2).float() / 255).tanh()


@pytest.mark.parametrize(("dtype", "normalize"), [(torch.uint8, None), (torch.float32, "0,0.003921569")])
def test_a_file_is_fed_its_declared_layout_and_type(tmp_path, dtype, normalize):
    network, levels = Keras(), torch.randint(256, (3, 6, 8, 3)).to(dtype)
    torch.onnx.export(network, (levels[:1],), tmp_path / "a.onnx", dynamo=False)
    images = (levels.permute(0, 3, 1, 2) / 255).requires_grad_()
    scores = feint.load_model(tmp_path / "a.onnx", normalize=normalize)(images)
    assert torch.allclose(scores, network(levels).flatten(1), atol=1e-5)
    assert torch.autograd.grad(scores.sum(), images)[0].all()
    with pytest.raises(InputError, match="--normalize"):
        feint.load_model(tmp_path / "a.onnx", normalize=None if normalize else "imagenet")


def test_a_file_that_runs_differently_here_is_refused(tmp_path, monkeypatch):
    torch.onnx.export(Keras(), (torch.zeros(1, 6, 8, 3).byte(),), tmp_path / "a.onnx", dynamo=False)
    monkeypatch.setitem(graph._FUNCTIONS, "Tanh", lambda x: x.sigmoid())
    with pytest.raises(InputError, match="as onnxruntime does"):
        feint.load_model(tmp_path / "a.onnx")
