"""Steps inside a network, against the optimum of a model whose weak point is known."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import feint
from feint.core.attacks.secants import jumps
from feint.core.attacks.smoothing import Smoothed
from feint.core.errors import InputError

EPS = 0.03


def top_half(x):
    return torch.zeros_like(x).scatter(1, x.topk(x.shape[1] // 2).indices, 1.0)


def filled(x):
    x = x.clone()
    x[x > 0] = 1
    return x.clamp_min(0)


def sorted_half(x):
    losers = x.argsort(dim=1)[:, : x.shape[1] // 2]
    return torch.ones_like(x).scatter_(1, losers, 0.0)


class Reversed(torch.autograd.Function):
    """A step whose own backward pass points the wrong way."""

    @staticmethod
    def forward(context, x, step):
        context.save_for_backward(x)
        return step(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient, None


class InNumpy(nn.Module):
    """A step that no operator shows, with a backward pass that points the wrong way."""

    def forward(self, x):
        return Reversed.apply(x, lambda x: torch.from_numpy(x.detach().numpy() > 0).float())


STEPS = {
    "NumPy": InNumpy(),
    "fake quantisation": lambda x: torch.fake_quantize_per_tensor_affine(x + 0.5, 1.0, 0, 0, 1),
    "one-hot": lambda x: F.one_hot(torch.stack([x, -x], dim=2).argmax(dim=2), 2).float()[..., 0],
    "equal to the largest": lambda x: (x == x.maximum(-x)).float(),
    "sort": lambda x: sorted_half(torch.cat([x, -x], dim=1))[:, : x.shape[1]],
    "own backward": lambda x: Reversed.apply(x, lambda x: (x.sign() + 1) / 2),
    "own backward, in place": lambda x: Reversed.apply(x, filled) * 1,
    "comparison": lambda x: (x > 0).float(),
    "negated": lambda x: (~(x <= 0)).to(x.dtype),
    "where": lambda x: torch.where(x > 0, 1.0, 0.0),
    "masked_fill": lambda x: torch.ones_like(x).masked_fill(x <= 0, 0),
    "assignment": filled,
    "in place": lambda x: x.clone().gt_(0),
    "product in place": lambda x: (x * 0 + 1).mul_(x > 0),
    "threshold in place": lambda x: -F.threshold(-x, 0, -1, inplace=True).clamp_max(0),
    "heaviside": lambda x: torch.heaviside(x, torch.zeros(())),
    "buckets": lambda x: torch.bucketize(x, torch.zeros(1)).float(),
    "sign": lambda x: (x.sign() + 1) / 2,
    "rounding": lambda x: (x + 0.5).round(),
    "integers": lambda x: (x + 1).long().float(),
    "steep sigmoid": lambda x: (x * 1e6).sigmoid(),
    "top-k": lambda x: top_half(torch.cat([x, -x], dim=1))[:, : x.shape[1]],
    "detach": lambda x: (x > 0).float().detach() + (x - x.data).detach(),
}


class Votes(nn.Module):
    """Class 0 while any pixel is on its own side of grey. A faint term gives a gradient that misleads."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("sides", torch.randn(192, generator=torch.Generator().manual_seed(0)).sign())

    def forward(self, images):
        excess = F.linear(images.flatten(1) - 0.5, self.sides.diag())
        votes = self.step(excess).sum(dim=1) - 0.5 - 1e-3 * excess.sum(dim=1)
        return torch.stack([votes, -votes], dim=1)


def left_standing(model):
    """Every image can be broken, but only by moving all its pixels the right way."""
    sizes = 0.005 + 0.02 * torch.rand(6, 192, generator=torch.Generator().manual_seed(1))
    images, labels = (0.5 + model.sides * sizes).view(6, 3, 8, 8), torch.zeros(6, dtype=torch.long)
    assert not model(images).argmax(dim=1).any()
    run = feint.evaluate(model, (images, labels), eps=EPS)
    return run.metrics["robust_accuracy"].value, run.results[0]


@pytest.mark.parametrize("name", STEPS)
def test_the_surrogate_changes_no_output(name):
    inputs = (torch.rand(3, 16, generator=torch.Generator().manual_seed(0)) - 0.5).requires_grad_()
    with torch.enable_grad():
        assert torch.equal(Smoothed(0.1, undetach=True)(STEPS[name])(inputs), STEPS[name](inputs))


@pytest.mark.parametrize("name", STEPS)
def test_auto_finds_the_step_and_gets_past_it(name):
    figure, result = left_standing(Votes(STEPS[name]))
    assert figure == 0
    assert result.cost.forward < 6 * 300  # far too few for a random search


def test_a_step_in_an_exported_program_is_found():
    model = Votes(STEPS["comparison"])
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(model, (torch.rand(2, 3, 8, 8),), dynamic_shapes=(batch,)).module()
    figure, result = left_standing(exported)
    assert figure == 0 and result.cost.forward < 6 * 300


@pytest.mark.parametrize(("step", "black_box"), [(STEPS["comparison"], True), (torch.relu, False)])
def test_a_step_in_torchscript_passes_no_gate(step, black_box):
    model = torch.jit.trace(Votes(step), torch.rand(2, 3, 8, 8))
    images = (0.5 + 0.4 * model.sides).view(1, 3, 8, 8)
    run = feint.evaluate(model, (images, torch.tensor([0])), "auto:effort=0.01", eps=EPS, fail_under=0.5)
    assert run.results[0].black_box == bool(run.failures) == black_box


class Opaque(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy() > 0).float()

    def feint_surrogate(self, x):
        return x


def test_a_layers_own_surrogate_is_used_and_named():
    figure, result = left_standing(Votes(Opaque()))
    assert figure == 0 and result.cost.forward < 6 * 300
    assert result.access == "surrogate gradients"


def test_a_misleading_surrogate_does_not_weaken_the_attack():
    class Misled(nn.Module):
        def forward(self, x):
            return (x > 0).float()

        def feint_surrogate(self, x):
            return -x

    assert left_standing(Votes(Misled()))[0] == 0


def test_a_layer_with_a_surrogate_may_be_called_by_keyword():
    model = Votes(lambda x: model.layer(x=x))
    model.layer = Opaque()
    figure, result = left_standing(model)
    assert figure == 0 and result.cost.forward < 6 * 300


def test_a_surrogate_of_another_shape_is_refused():
    class Wrong(Opaque):
        def feint_surrogate(self, x):
            return x[:, :1]

    with pytest.raises(InputError, match=r"Wrong\.feint_surrogate must return one tensor"):
        left_standing(Votes(Wrong()))


@pytest.mark.parametrize(
    ("function", "expected"),
    [(torch.sign, True), (torch.round, True), (F.gelu, False), (F.relu, False), (torch.rand_like, False)],
)
def test_a_jump_is_told_from_a_slope(function, expected):
    assert jumps(function, torch.randn(2, 300, generator=torch.Generator().manual_seed(0))) == expected
