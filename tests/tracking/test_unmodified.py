"""Trackers as their authors wrote them."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image

import feint
from feint.core.io.images import read_image
from feint.tracking import Box, Frame
from feint.tracking.attacks.traced.crops import fit, patterns
from feint.tracking.models.stateful import Stateful
from tests.tracking.authors import Got10k, Learner, Patches, Pysot, Pytracking, Scripted, cut
from tests.tracking.toys import Centroid, draw, write_sequence

FRAME, BOX = Frame(draw([40, 30, 16, 16])), Box(40, 30, 16, 16)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_sequence(tmp_path_factory.mktemp("clip") / "First", frames=8)


def success(result):
    return result.metrics["success"].value / result.metrics["clean_success"].value


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("style", [Got10k, Pysot, Pytracking, Learner, Patches, Scripted])
def test_auto_gets_gradients_and_leaves_the_tracker_as_it_came(clip, style):
    tracker = style()
    attributes, weights = dict(vars(tracker)), copy.deepcopy(tracker.net.state_dict())
    noise, auto = feint.evaluate(tracker, clip, ["noise:eps=2/255", "auto"], eps="10/255").results
    assert auto.metrics["clean_success"].value > 0.6
    assert success(auto) < 0.35 < 0.8 < success(noise)
    assert (auto.access, auto.black_box) == ("surrogate gradients", False)
    assert vars(tracker) == attributes and not hasattr(tracker.net, "colour") and tracker.net.training
    assert all(torch.equal(value, weights[name]) for name, value in tracker.net.state_dict().items())
    assert all(weight.requires_grad and weight.grad is None for weight in tracker.net.parameters())


def test_the_standard_attacks_get_the_same_gradient(clip):
    (result,) = feint.evaluate(Pysot(), clip, "pgd", eps="10/255").results
    assert success(result) < 0.5 and result.access == "surrogate gradients"


def test_the_saved_frames_are_inside_the_budget_and_give_the_same_boxes_without_feint(clip, tmp_path):
    feint.evaluate(Pysot(), clip, "auto", eps=9.7 / 255, save_images=True, out=tmp_path)
    frames, clean = (
        torch.stack([read_image(path) for path in sorted(paths)]).mul(255).round()
        for paths in (tmp_path.glob("images/*/First/img/*"), clip.glob("img/*"))
    )
    assert (frames - clean).abs().max() == 9
    first, *rest = frames.byte().permute(0, 2, 3, 1).numpy()[..., ::-1]
    (tracker := Pysot()).init(first, list(BOX))
    scored = np.loadtxt(next(tmp_path.glob("results/*/First.txt")), delimiter=",")
    assert np.allclose([tracker.track(frame)["bbox"] for frame in rest], scored[1:], atol=1e-3)


def test_rounding_to_bytes_does_not_overspend(clip):
    assert feint.evaluate(Centroid(), clip, "noise", eps=9.7 / 255).metrics["linf"].value == pytest.approx(
        9 / 255, abs=1e-6
    )


def test_copies_share_the_weights_that_are_not_learnt():
    tracker = Learner()
    model = Stateful(tracker, {})
    _, state = model.step(model.start(FRAME, BOX), FRAME)
    model.peek(state, FRAME)
    norm = state.copied().replica.tracker.net.norm
    assert norm.weight.data_ptr() == tracker.net.norm.weight.data_ptr()
    assert (norm.bias.tolist(), tracker.net.norm.bias.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize(("centre", "error"), [((300, 200), 0.1), ((10, 390), 0.35)])
def test_a_crop_is_recovered_with_its_padding_order_and_normalisation(centre, error):
    """Values that blend the frame with its padding are left out, which is most of the error."""

    def crop(pixels):
        values = torch.from_numpy(cut(pixels, np.array(centre), 40)).permute(2, 0, 1)[None].flip(1)
        return (values - 100.0) / torch.tensor([50, 60, 70])[:, None, None]

    images = np.random.default_rng(0).integers(0, 256, (2, 400, 1280, 3), dtype=np.uint8)
    one, other = torch.from_numpy(images).permute(0, 3, 1, 2).div(255).split(1)
    found = fit(crop(images[0]), one, list(map(crop, patterns(1280, 400))))
    wanted = crop(images[1]) - crop(images[0])
    assert (found(other) - found(one) - wanted).norm() < error * wanted.norm()


class Ornament(Centroid):
    """Runs a network, and takes no notice of it."""

    def update(self, image):
        torch.conv2d(torch.from_numpy(image).permute(2, 0, 1)[None].float(), torch.ones(1, 3, 3, 3)).numpy()
        return super().update(image)


class Misleading(Pysot):
    def track(self, img):
        scores = self.net(self.crops(img))
        if scores.requires_grad:
            scores.register_hook(torch.neg)
        return {"bbox": self.move(scores.argmax())}


class Fussy(Pysot):
    def track(self, img):
        assert img.any()
        return super().track(img)


@pytest.mark.parametrize(
    ("style", "reason"),
    [
        (Centroid, "no PyTorch layer"),
        (Ornament, "did not follow"),
        (Misleading, "opposite step"),
        (Fussy, "AssertionError"),
    ],
)
def test_a_gradient_that_is_not_seen_to_work_leaves_a_black_box_search(tmp_path, style, reason):
    data = write_sequence(tmp_path, frames=2)
    auto, pgd = feint.evaluate(style(), data, ["auto", "pgd"], eps="10/255").results
    assert (auto.access, auto.black_box) == ("boxes", True)
    assert any(reason in warning for warning in auto.warnings) and reason in pgd.inconclusive


def test_auto_says_how_to_attack_an_opencv_tracker(clip):
    cv2 = pytest.importorskip("cv2")
    assert (
        'transfer = ["NAME"]' in feint.evaluate(cv2.TrackerMIL.create(), clip, "auto").results[0].inconclusive
    )


class Both:
    def initialize(self, image, box):
        self.box = box

    def update(self, image):
        return None

    def track(self, image):
        return torch.tensor(self.box), 0.9


def test_two_readings_of_a_trackers_methods_are_refused():
    with pytest.raises(feint.InputError, match="method=update or method=track"):
        Stateful(Both(), {})
    wrong, right = (Stateful(Both(), {"method": method}) for method in ("update", "track"))
    assert right.step(right.start(FRAME, BOX), FRAME)[0] == BOX
    with pytest.raises(feint.InputError, match=r"update\(\) must return"):
        wrong.step(wrong.start(FRAME, BOX), FRAME)


class GivesUp:
    def init(self, image, box):
        self.box = box

    def update(self, image):
        return False, self.box


@pytest.mark.parametrize("attack", ["none", "auto"])
def test_a_frame_on_which_the_tracker_finds_nothing_is_a_miss(tmp_path, attack):
    run = feint.evaluate(GivesUp(), write_sequence(tmp_path, frames=5), attack, task="tracking")
    assert run.metrics["clean_success"].value == pytest.approx(20 / 21 / 5)  # the first frame is given


class Hooked(Pysot):
    """Reads its scores through a lambda, which has run once already."""

    def __init__(self):
        super().__init__()
        self.seen = {"scores": torch.zeros(1, 16, 16)}
        self.net.register_forward_hook(lambda layer, inputs, output: self.seen.update(scores=output))

    def track(self, img):
        self.net(self.crops(img))
        return {"bbox": self.move(self.seen["scores"].argmax())}


def test_a_hook_writes_to_the_copy_that_is_running(clip):
    tracker = Hooked()
    hooked, plain = (feint.evaluate(each, clip, "none").metrics for each in (tracker, Pysot()))
    assert hooked["clean_success"] == plain["clean_success"] and not tracker.seen["scores"].any()


def test_every_pixel_under_an_antialiased_crop_has_a_gradient():
    def crop(pixels):
        small = Image.fromarray(pixels).resize((20, 20), Image.Resampling.BILINEAR, (100, 100, 200, 200))
        return torch.from_numpy(np.array(small)).permute(2, 0, 1)[None].float()

    image = np.random.default_rng(0).integers(0, 256, (300, 300, 3), dtype=np.uint8)
    pixels = torch.from_numpy(image).permute(2, 0, 1)[None].div(255).requires_grad_()
    fit(crop(image), pixels.detach(), list(map(crop, patterns(300, 300))))(pixels).sum().backward()
    assert (pixels.grad[..., 102:198, 102:198] > 0).all()
