"""ONNX files of detectors and segmenters: what they may be given, and where their constants live."""

import pytest
import torch
from torch import nn

import feint
from feint.core.onnx.graph import _FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore")


class OfBytes(nn.Conv2d):
    def forward(self, levels):
        return super().forward(levels.float() / 255)


@pytest.mark.parametrize(
    ("channels", "dtype", "message"), [(3, torch.uint8, "takes bytes"), (1, torch.float32, "a mean for each")]
)
def test_a_normalisation_that_cannot_suit_the_file_is_refused(tmp_path, channels, dtype, message):
    pytest.importorskip("onnx")
    images = torch.zeros(1, channels, 8, 8, dtype=dtype)
    torch.onnx.export(OfBytes(channels, 2, 1), (images,), tmp_path / "a.onnx", dynamo=False)
    with pytest.raises(feint.InputError, match=message):
        feint.load_model(tmp_path / "a.onnx", task="segmentation", normalize="imagenet")


def there(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("Conv", (torch.ones(1, 2, 4, 4), there(2, 2, 1, 1)), {}),
        ("Einsum", (torch.ones(3), there(2)), {"equation": "i,j->ij"}),
        ("Gather", (torch.arange(4), there(2, dtype=torch.long)), {}),
        ("GatherND", (torch.arange(4), there(2, 1, dtype=torch.long)), {}),
        ("Gemm", (torch.ones(2, 3), there(3, 4), there(4)), {}),
        ("Linear", (torch.ones(2, 3), there(3, 4), there(4)), {}),
        ("Mod", (there(2, 3, dtype=torch.long), torch.tensor([80])), {}),
        ("ScatterND", (torch.zeros(4), there(2, 1, dtype=torch.long), torch.ones(2)), {}),
    ],
)
def test_a_constant_made_on_the_cpu_joins_the_other_operands(operator, operands, attributes):
    """The meta device stands in for a GPU."""
    assert _FUNCTIONS[operator](*operands, **attributes).is_meta
