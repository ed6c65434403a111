import copy
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import get_model
from torchvision.models.optical_flow.raft import CorrBlock

import feint
from feint.core.attacks.verdict import attempt
from feint.core.engine import Engine
from feint.core.engine.precision import build
from feint.core.errors import InputError
from feint.core.randomness import Dice, seeded
from feint.core.specs import DataSpec
from feint.core.threats import Linf
from feint.flow.attacks import ATTACKS
from feint.flow.attacks.problem import PairFlows
from feint.flow.data.pairs import Pair, open_pairs
from feint.flow.fields import length, pixel_grid
from feint.flow.metrics.measures import accuracy
from feint.flow.models.base import FAITHFUL, THROUGH
from feint.flow.models.correlation import Pyramid
from feint.flow.models.ppac import Refiner, flow_and_confidence
from feint.flow.models.zoo import Zoo, import_ptlflow
from tests.flow.scenes import MOTION, Linear, moving, true_flow
from tests.parity import seeded_normal

needs_ptlflow = pytest.mark.skipif(not importlib.util.find_spec("ptlflow"), reason="needs the ptlflow extra")
UNTRAINED = {"checkpoint": "none"}


def gradients(model, frames, *how):
    frames = frames.clone().requires_grad_()
    flow = model(frames[:1], frames[1:], *how)
    return flow.detach(), torch.autograd.grad((flow * seeded_normal("weights", flow.shape)).sum(), frames)[0]


def close(ours, theirs, tolerance):
    return (ours - theirs).norm() <= tolerance * theirs.norm()


def test_the_pyramid_gives_torchvisions_values_and_gradients():
    features = seeded_normal("features", (2, 2, 8, 17, 19)).requires_grad_()
    stock, ours = CorrBlock(num_levels=4, radius=3), Pyramid(*features, levels=4, radius=3)
    stock.build_pyramid(*features)
    places = pixel_grid(features) + 9 * seeded_normal("flows", (3, 2, 2, 17, 19))  # many fall outside
    results = []
    for look_up in (ours.look_up, stock.index_pyramid):
        values = torch.stack([look_up(each) for each in places])
        results.append((values, *torch.autograd.grad(values.sin().sum(), features)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["raft_small", "raft_large"])
def test_the_searchs_raft_is_the_same_function(name):
    model = feint.load_model(name, options=UNTRAINED | {"iterations": 3}).requires_grad_(False)
    frames = moving((125, 131))
    rewritten = build(model, "fp32-rewritten", lambda network: network(*frames.split(1), FAITHFUL))
    (flow, gradient), (our_flow, our_gradient) = (
        gradients(model, frames),
        gradients(rewritten, frames, FAITHFUL),
    )
    assert flow.shape == (1, 2, 125, 131)
    assert close(our_flow, flow, 1e-3) and close(our_gradient, gradient, 0.05)
    assert close(model(*frames.split(1), THROUGH), flow, 1e-3)
    for second in (frames[1:], frames[:1], frames[1:]):  # it must notice a new second frame
        assert close(rewritten(frames[:1], second, FAITHFUL), model(frames[:1], second), 1e-3)


def test_a_frame_large_enough_for_checkpoints_has_the_same_gradient_when_rewritten():
    model = feint.load_model("raft_small", options=UNTRAINED | {"iterations": 1}).requires_grad_(False)
    frames = moving((376, 704))
    rewritten = build(model, "fp32-rewritten", lambda network: network(*moving().split(1), FAITHFUL))
    assert close(gradients(rewritten, frames, FAITHFUL)[1], gradients(model, frames)[1], 0.05)


def test_a_users_torchvision_raft_gets_its_range_and_padding():
    network, frames = get_model("raft_small").eval(), moving((128, 134))
    padded = nn.functional.pad(2 * frames - 1, [1, 1, 0, 0], mode="replicate")
    with torch.no_grad():
        expected = network(*padded.split(1), num_flow_updates=2)[-1][..., 1:-1]
        assert torch.equal(feint.load_model(network, options={"iterations": 2})(*frames.split(1)), expected)


@needs_ptlflow
@pytest.mark.parametrize(("theirs", "ours"), [("raft", "raft_large"), ("raft_small", "raft_small")])
def test_checkpoints_in_the_authors_layout_give_ptlflows_flow(tmp_path, theirs, ours):
    peer = feint.load_model(f"ptlflow:{theirs}", options=UNTRAINED | {"iters": "2"})
    torch.save(
        {f"module.{key}": value for key, value in peer.network.state_dict().items()}, tmp_path / "a.pth"
    )
    model = feint.load_model(ours, weights=tmp_path / "a.pth", options={"iterations": 2})
    frames = moving((128, 136)).split(1)
    with torch.no_grad():
        assert close(model(*frames), peer(*frames), 1e-3)


def test_torchvisions_checkpoints_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_: open(tmp_path / "absent"))  # noqa: PTH123, SIM115
    with pytest.raises(InputError, match=r"cannot download.*--weights"):
        feint.load_model("raft_small")
    weights = get_model("raft_small").state_dict()
    torch.save(weights, tmp_path / "checkpoints/raft_small_C_T_V2-01064c6d.pth")
    torch.testing.assert_close(feint.load_model("raft_small").network.state_dict(), weights)
    with pytest.raises(InputError, match="unknown checkpoint"):
        feint.load_model("raft_small", options={"checkpoint": "C_T_V9"})


def test_frames_too_large_for_raft_are_refused():
    frame = torch.zeros(1, 3, 1200, 2000)
    with pytest.raises(InputError, match="--size"):
        feint.load_model("raft_small", options=UNTRAINED)(frame, frame)


@pytest.mark.parametrize(
    ("folder", "scene"), [("kitti2015", "000000"), ("kitti2015", "000003"), ("middlebury", "RubberWhale")]
)
def test_raft_small_matches_the_reference(shared, golden, folder, scene):
    data = open_pairs(DataSpec(path=shared / "data" / folder))
    pair, case = data.read(data.ids.index(scene)), golden["raft_small"][scene]["full_12_iterations"]
    with torch.no_grad():
        flow = feint.load_model("raft_small", weights=shared / "data/weights/flow/raft-small.pth")(
            *pair.frames.unbind(1)
        )
    tolerance, (epe, outliers) = golden["raft_small"]["protocol"]["atol"], accuracy(flow, pair.truth)
    assert epe == pytest.approx(case["epe"], abs=tolerance["epe"])
    assert 100 * outliers == pytest.approx(case["fl_all"], abs=tolerance["fl_all"])
    assert at(flow, case) == pytest.approx(np.array(case["uv"]), abs=tolerance["flow"])


def at(values, case):
    rows, columns = zip(*case["pixels_yx"], strict=True)
    return values.detach()[0, :, rows, columns].T.numpy()


def test_the_ppac_refiner_matches_the_reference(shared, golden):
    case, refiner = golden["ppac_refiner"], Refiner()
    stored = torch.load(shared / case["weights"], map_location="cpu")["state_dict"]
    refiner.load_state_dict(
        {key.removeprefix("module.refinement_net."): value for key, value in stored.items()}
    )
    inputs = {
        "flow": 5 * seeded_normal("ppac.flow", (1, 2, 12, 16)),
        "log_probabilities": -seeded_normal("ppac.logprob", (1, 5, 12, 16)).abs(),
        "image": 0.25 * seeded_normal("ppac.image", (1, 3, 12, 16)),
    }
    output = refiner(**{name: value.requires_grad_() for name, value in inputs.items()})
    assert at(output, case) == pytest.approx(np.array(case["output_uv_at_pixels"]), abs=case["atol"])
    assert output.abs().mean().item() == pytest.approx(case["output_abs_mean"], abs=case["atol"])
    output.backward(seeded_normal("ppac.cotangent", (1, 2, 12, 16)))
    sizes = {name: value.grad.abs().mean().item() for name, value in inputs.items()}
    assert sizes == pytest.approx(case["gradient"]["abs_mean"], rel=case["gradient"]["rtol"])


def test_hd3s_confidences_match_the_reference(golden):
    case = golden["ppac_probabilities"]
    logits = [2 * seeded_normal(f"ppac.logits{n}", (1, 81, 2 * 2**n, 3 * 2**n)) for n in range(5)]
    flows = [seeded_normal(f"ppac.vect{n}", (1, 2, 2 * 2**n, 3 * 2**n)) for n in range(5)]
    flow, confidence = flow_and_confidence(logits, flows, case["inputs"]["image_size_hw"])
    assert at(flow, case) == pytest.approx(np.array(case["hd3_flow_uv_at_pixels"]), abs=case["atol"])
    assert at(confidence, case) == pytest.approx(
        np.array(case["log_probabilities_at_pixels"]), abs=case["atol"]
    )
    assert confidence.mean((0, 2, 3)).tolist() == pytest.approx(
        case["log_probabilities_mean_per_level"], abs=case["atol"]
    )


@pytest.mark.parametrize(
    "name",
    [
        "raft_large",
        *(pytest.param(name, marks=needs_ptlflow) for name in ("hd3", "vcn", "liteflownet", "ppac")),
    ],
)
def test_each_of_the_papers_models_passes_gradients_and_yields_to_an_attack(tmp_path, name):
    weights = None
    if name == "ppac":
        with seeded("refiner"):
            torch.save(
                nn.ModuleDict({"refinement_net": Refiner()}).state_dict(), weights := tmp_path / "a.pth"
            )
    options = UNTRAINED | ({"iterations": 3} if name == "raft_large" else {})
    model = feint.load_model(name, weights=weights, options=options).requires_grad_(False)
    if name == "hd3":
        # He's gain. Without it the frames fade out on the way, and both shifts are rounding errors.
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.weight *= 6**0.5
    pair, threat = Pair("pair", (), moving((100, 130))[None]), Linf(1 / 255)
    clean, shifts = model(*pair.frames.unbind(1)), []
    for attack in map(ATTACKS.create, ("noise", "fgsm")):
        frames = attempt(
            attack, attack.problem(PairFlows(Engine(model), pair, Dice.of(0, ["pair"])), threat)
        ).inputs
        assert (frames != pair.frames).float().mean((0, 2, 3, 4)).min() > 0.9
        shifts.append(length(model(*frames.unbind(1)) - clean).mean())
    assert shifts[1] > 1.5 * shifts[0] > 0


@needs_ptlflow
def test_ptlflow_models_get_bgr_and_one_pair_at_a_time():
    with seeded("liteflownet"):
        network = import_ptlflow().get_model_reference("liteflownet")().eval()
    pairs = torch.stack([moving((128, 128), seed) for seed in range(2)])
    with torch.no_grad():
        expected = network({"images": pairs[1:, :, [2, 1, 0]]})["flows"][0]
        assert torch.equal(feint.load_model(network)(*pairs.unbind(1))[1:], expected)
    with pytest.raises(InputError, match="did you mean maxdisp"):
        feint.load_model("vcn", options={"max_disp": 512})


@needs_ptlflow
def test_vcns_maxdisp_widens_its_search():
    model = feint.load_model("vcn", options=UNTRAINED | {"maxdisp": "512", "fac": "2"})
    assert (model.network.md, model.network.fac) == ([8, 4, 4, 4, 4], 2)
    with torch.no_grad():
        assert model(*moving((200, 520)).split(1)).isfinite().all()


@pytest.mark.parametrize("size", [None, "45x50"])
def test_lucas_kanade_finds_a_known_motion(size):
    flow = feint.load_model("lucas_kanade", size=size)(*moving((61, 83)).split(1))
    assert length(flow - true_flow((61, 83))).median() < 0.1 * np.hypot(*MOTION)


class Strided(nn.Module):
    def forward(self, first, second):
        coarse = nn.functional.avg_pool2d(first - second, 8)[:, :2]
        return [coarse, nn.functional.interpolate(coarse, scale_factor=8)]


def test_a_users_model_can_ask_for_padding_and_normalising():
    frames = moving().split(1)
    with pytest.raises(InputError, match="multiple=8"):
        feint.load_model(Strided())(*frames)
    plain = feint.load_model(Strided(), options={"multiple": 8})(*frames)
    assert plain.shape == (1, 2, 30, 45)
    scaled = feint.load_model(Strided(), options={"multiple": 8}, normalize=(0.5, 0.25))(*frames)
    torch.testing.assert_close(scaled, 4 * plain)


def test_an_onnx_file_is_attacked_like_its_module(tmp_path):
    pytest.importorskip("onnx")
    frames = moving().split(1)
    torch.onnx.export(copy.deepcopy(Linear()), frames, tmp_path / "flow.onnx", dynamo=False)
    run = feint.evaluate(str(tmp_path / "flow.onnx"), frames, "fgsm", eps=0.01, task="flow")
    assert run.metrics["target_shift"].value == pytest.approx(2, rel=1e-3)


def test_a_built_ptlflow_model_takes_no_options(monkeypatch):
    monkeypatch.setitem(sys.modules, "ptlflow", SimpleNamespace(BaseModel=nn.Identity))
    assert isinstance(feint.load_model(nn.Identity(), task="flow"), Zoo)
    with pytest.raises(InputError, match="iterations"):
        feint.load_model(nn.Identity(), task="flow", options={"iterations": 4})
