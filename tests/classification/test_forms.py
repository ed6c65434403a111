"""One network in the forms that people hold it in. Each must give the plain network's figures."""

import copy
from collections import namedtuple

import pytest
import torch
import torchvision
from torch import nn

import feint
from feint.core.io.weights import load_weights, read_weights
from feint.core.notes import notes_of

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = torch.randint(256, (7, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def network(classes=3, seed=0):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, classes))
        net[3].bias -= net(IMAGES).mean(0)
    return net.eval()


class Around(nn.Module):
    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, images):
        return self.call(self.net, images)


def figures(model, labels, attack="fgsm", **options):
    run = feint.evaluate(model, (IMAGES, labels), attack, eps=[1 / 255, 0.1], **options)
    return [(r.metrics["clean_accuracy"].value, r.metrics["robust_accuracy"].value) for r in run.results]


FORMS = {
    "data parallel": nn.DataParallel,
    "compiled": torch.compile,
    "scripted": torch.jit.script,
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "exported for one image": lambda net: torch.export.export(net, (IMAGES[:1],)),
    "exported for three": lambda net: torch.export.export(net, (IMAGES[:3],)).module(),
    "half": lambda net: Around(copy.deepcopy(net).half(), lambda net, x: net(x.half()).half()),
    "scripted half": lambda net: torch.jit.script(net.half()),
    "squeezed": lambda net: Around(net, lambda net, x: net(x).squeeze()),
    "unpooled": lambda net: Around(net, lambda net, x: net(x)[..., None, None]),
    "with features": lambda net: Around(net, lambda net, x: (net(x), x.flatten(1))),
    "after a map": lambda net: Around(net, lambda net, x: [x, None, net(x)]),
    "dict": lambda net: Around(net, lambda net, x: {"label": net(x).argmax(1), "out": net(x)}),
    "named": lambda net: Around(net, lambda net, x: namedtuple("Out", "a logits")(x.flatten(1), net(x))),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_plain_networks_figures(form):
    labels = network()(IMAGES).argmax(1)
    assert figures(FORMS[form](network()), labels) == figures(network(), labels)


def test_unclear_outputs_are_refused_until_one_is_named():
    model, labels = Around(network(), lambda net, x: (x.flatten(1), net(x))), network()(IMAGES).argmax(1)
    with pytest.raises(feint.InputError, match="output="):
        figures(model, labels)
    assert figures(model, labels, options={"output": 1}) == figures(network(), labels)


@pytest.mark.parametrize(
    ("kind", "last"),
    [
        ("logit", lambda z: z),
        ("logit", lambda z: z.squeeze()),
        ("probability", lambda z: z.sigmoid()[:, 0]),
        ("probability", lambda z: (3000 * z).sigmoid()),
    ],
)
def test_one_output_is_two_classes(kind, last):
    net = network(2)
    model, labels = Around(net, lambda net, x: last(net(x).diff(dim=1))), net(IMAGES).argmax(1)
    assert figures(model, labels, "auto") == figures(net, labels, "auto")
    assert f"as the {kind}" in str(feint.evaluate(model, IMAGES, "none").warnings)


def test_a_logit_stays_a_logit_where_the_data_keeps_it_between_0_and_1():
    model = Around(network(2), lambda net, x: net(x).diff(dim=1) + 0.5)
    assert ((model(IMAGES) > 0) & (model(IMAGES) < 1)).all()
    assert feint.load_model(model)(IMAGES).argmax(1).all()


def test_a_bare_network_is_noticed_through_its_wrappers():
    bare, images = torchvision.models.squeezenet1_1().eval(), torch.rand(1, 3, 32, 32)
    traced, exported = torch.jit.trace(bare, images), torch.export.export(bare, (images,))
    for model in (nn.DataParallel(bare), torch.compile(bare), traced, torch.jit.freeze(traced), exported):
        with pytest.raises(feint.InputError, match="SqueezeNet is a bare network"):
            feint.load_model(model)
    passing, normalising = Around(bare, lambda net, x: net(x)), Around(bare, lambda net, x: net(4 * x - 2))
    assert "not normalised" in str(feint.evaluate(passing, images, "none", size=32).warnings)
    assert not notes_of(feint.load_model(normalising)) and not notes_of(
        feint.load_model(passing, normalize=False)
    )


def under(prefix, seed=0):
    return {prefix + key: value for key, value in network(seed=seed).state_dict().items()}


def loaded(tmp_path, content, key="", wrap=lambda net: net):
    torch.save(content, tmp_path / "a.pth")
    model = wrap(network(seed=9))
    load_weights(model, read_weights(f"{tmp_path}/a.pth{key}"), "a.pth")
    assert torch.equal(model(IMAGES), network()(IMAGES))
    return " ".join(notes_of(model))


@pytest.mark.parametrize(
    "wrap", [lambda net: net, nn.DataParallel, lambda net: Around(net, nn.Module.__call__)]
)
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model._orig_mod.", "a.b."])
def test_any_shared_prefix_loads(tmp_path, prefix, wrap):
    state = under(prefix) | {"criterion.weight": torch.ones(3)}
    optimiser = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}
    assert not loaded(tmp_path, {"any": state, "optimizer": optimiser, "best": torch.tensor(1.0)}, wrap=wrap)


def test_the_moving_average_is_taken_as_timm_takes_it_and_named(tmp_path):
    assert "are 'state_dict_ema'" in loaded(
        tmp_path, {"state_dict": under("", 1), "state_dict_ema": under("")}
    )
    averaged = under("module.") | {"n_averaged": torch.tensor(5)}
    assert "are 'model_ema'" in loaded(tmp_path, {"model": under("", 1), "model_ema": averaged})
    assert "are 'model'" in loaded(tmp_path, {"model": under(""), "model_ema": under("", 1)}, ":model")


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"student": under(""), "teacher": under("", 1)}, ":student"),
        ({"state_dict": under("a.") | under("b.", 1)}, ":state_dict.a"),
        (under("module.net.") | {"module.normalise.mean": torch.ones(3)}, ":module.net"),
    ],
)
def test_two_readings_of_a_checkpoint_are_refused_with_the_way_to_choose(tmp_path, content, key):
    with pytest.raises(feint.InputError, match=f"a.pth{key}$"):
        loaded(tmp_path, content)
    assert key[1:] in loaded(tmp_path, content, key)


def test_a_result_names_the_weights_that_were_taken(tmp_path):
    torch.save({"model": under("", 1), "model_ema": under("")}, tmp_path / "a.pth")
    data = IMAGES, network()(IMAGES).argmax(1)
    (result,) = feint.evaluate(f"{__name__}:network", data, "none", weights=tmp_path / "a.pth").results
    assert result.metrics["clean_accuracy"].value == 1 and "'model_ema' of a.pth" in str(result.warnings)


def test_a_lone_value_before_the_scores_is_not_taken_for_them():
    model = Around(network(2), lambda net, images: (net(images).sum(dim=1), net(images)))
    labels = network(2)(IMAGES).argmax(dim=1)
    with pytest.raises(feint.InputError, match="unclear which"):
        figures(model, labels)
    assert figures(model, labels, options={"output": "1"}) == figures(network(2), labels)


def test_a_moving_average_without_names_is_mentioned(tmp_path):
    shadow = {"shadow_params": list(network(seed=1).parameters())}
    assert "moving average" in loaded(tmp_path, {"model": under(""), "ema": shadow})


def test_a_model_frozen_in_half_precision_is_refused():
    with pytest.raises(feint.InputError, match="half-precision"):
        figures(torch.jit.freeze(torch.jit.script(network().half())), torch.zeros(7, dtype=torch.long))
