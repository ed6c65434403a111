"""The rules of a verdict that the conformance suite does not cover."""

import numpy as np
import pytest
import torch
from torch import nn

import feint
from feint.core.engine import Engine, tuning
from feint.core.engine.devices import out_of_memory
from feint.core.stats import bootstrap
from feint.core.steps import Steepest, constant
from feint.flow.attacks import FlowAttack
from feint.tracking import TrackerAttack
from tests import toys
from tests.classification.test_masking import Masked
from tests.flow.scenes import Convolutional, moving, true_flow
from tests.tracking.toys import Centroid, Spotter, write_sequence


def robust(result):
    return result.metrics["robust_accuracy"].value


def flat_on(count, total):
    """Data, and a model that has no gradient near its last few images."""
    images = toys.images(total)
    images[total - count :] = 1

    def run(network, x):
        white = x.mean(dim=(1, 2, 3), keepdim=True) > 0.9
        return network(torch.where(white, 1.0, x))

    model = Masked(toys.convnet(), run)
    return model, images, model(images).argmax(dim=1)


@pytest.mark.parametrize("attack", ["pgd", "square:queries=20", "auto:effort=0.01"])
def test_one_rule_covers_unknown_images_in_both_interfaces(attack):
    model, *data = flat_on(1, 100)
    (result,) = feint.evaluate(model, tuple(data), attack, eps=1e-5).results
    assert (result.unknown, robust(result)) == (1, 0.99) and "1 of 100 images" in str(result.warnings)
    with pytest.warns(UserWarning, match="1 of 100 images are unknown"):
        feint.attack(model, *data, attack, eps=1e-5)
    model, *data = flat_on(2, 100)
    assert "2 of 100" in feint.evaluate(model, tuple(data), attack, eps=1e-5).results[0].inconclusive
    with pytest.raises(feint.Inconclusive, match="2 of 100"):
        feint.attack(model, *data, attack, eps=1e-5)


def test_a_users_gradient_attack_is_held_to_the_same_rule():
    class Mine(feint.ClassifierAttack):
        def run(self, problem):
            return problem.clean + problem.engine.probe(problem.clean, problem.objective()).gradient.sign()

    model, *data = flat_on(5, 20)
    assert "5 of 20" in feint.evaluate(model, tuple(data), Mine(), eps=1e-5).results[0].inconclusive


def test_steps_that_never_reach_the_next_grey_level_are_no_search():
    model = toys.convnet()
    assert (
        feint.evaluate(model, toys.labelled(model), "ifgsm:step=1e-5", quantize=True).results[0].inconclusive
    )


def test_a_users_attack_cannot_move_its_own_budget_or_verdict(tmp_path):
    class Overwrites(feint.ClassifierAttack):
        def run(self, problem):
            return problem.clean.neg_().add_(1)

    class Swaps(feint.ClassifierAttack):
        def run(self, problem):
            found = problem.search(problem.objective(), Steepest(constant(0.1)), steps=5)
            found.inputs = problem.clean
            return found

    class Brightens(TrackerAttack):
        def perturb(self, view):
            return view.clean.add_(0.3)

    model = toys.convnet()
    assert robust(feint.evaluate(model, toys.labelled(model), Overwrites(), eps=1e-5)) == 1
    assert robust(feint.evaluate(model, toys.labelled(model), Swaps(), eps=0.1)) == 1
    run = feint.evaluate(Spotter(), write_sequence(tmp_path, frames=3), Brightens(where="crop"))
    assert run.results[0].metrics["linf"].value == pytest.approx(10 / 255, abs=1e-6)


def test_two_classes_of_one_name_keep_their_own_results():
    def attack(sign):
        class Pgd(feint.ClassifierAttack):
            def run(self, problem):
                return (
                    problem.clean
                    + sign * problem.engine.probe(problem.clean, problem.objective()).gradient.sign()
                )

        return Pgd()

    model = toys.linear()
    results = feint.evaluate(model, toys.labelled(model), [attack(-1), attack(1), "pgd"]).results
    assert [result.attack for result in results] == ["pgd (2)", "pgd (3)", "pgd"]
    assert robust(results[0]) > 0.9 > 0.7 > robust(results[1])


@pytest.mark.parametrize("failure", ["raises", "overflows"])
def test_a_fast_path_that_fails_falls_back_on_the_model(monkeypatch, failure):
    def build(model, plan, exercise):
        def run(images):
            if len(images) > 1 and failure == "raises":
                raise KeyError("only on the search's batches")
            return model(images) + (torch.nan if len(images) > 1 else 0)

        return run

    model = toys.convnet()
    plain = feint.evaluate(model, toys.labelled(model), "pgd", precision="fp32")
    monkeypatch.setattr(tuning, "build", build)
    fallen = feint.evaluate(model, toys.labelled(model), "pgd", precision="fp32-rewritten")
    assert fallen.metrics == plain.metrics and "failed on some batches" in str(fallen.warnings)


def test_a_success_that_only_the_fast_path_sees_does_not_skip_later_stages(monkeypatch):
    model = toys.convnet()
    data, options = toys.labelled(model), {"stop_early": False, "eps": 3 / 255}
    plain = feint.evaluate(model, data, precision="fp32", **options)

    def eager(images):  # on a batch, it says that every answer is wrong
        scores = model(images)
        return scores - 9 * (len(images) == 40) * nn.functional.one_hot(scores.argmax(1), 5)

    monkeypatch.setattr(tuning, "build", lambda *_: eager)
    assert robust(feint.evaluate(model, data, precision="fp32-rewritten", **options)) <= robust(plain) + 0.03


def test_the_callers_low_precision_does_not_reach_a_verdict():
    model, images = toys.convnet(), toys.images(4)
    expected, before = model(images), torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(Engine(model).exact(images), expected)
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("mix", [lambda x: x - x.mean(dim=0), lambda x: x / x.max(), lambda x: x - x[:1] / 2])
def test_a_model_that_mixes_its_batch_is_refused_or_run_image_by_image(mix, noise):
    model = Masked(toys.convnet(), lambda net, x: net(mix(x) + (noise * torch.randn_like(x) if noise else 0)))
    with pytest.raises(feint.InputError, match="--batch-size 1"):
        feint.evaluate(model, toys.images(4), "none")
    assert feint.evaluate(model, toys.images(4), "none", batch_size=1).results[0].n == 4


def test_a_random_models_records_do_not_depend_on_the_batch_size():
    model = Masked(toys.convnet(), lambda network, x: network(x + 0.05 * torch.randn_like(x)))
    small, large = (feint.evaluate(model, toys.images(12), "fgsm", batch_size=n).metrics for n in (5, 12))
    assert small == large


def test_a_random_tracker_is_scored_by_its_mean(tmp_path):
    class Coin(Centroid):
        def init(self, image, box):
            self.lost, self.box = np.random.rand() < 0.5, box

        def update(self, image):
            return (0, 0, 1, 1) if self.lost else super().update(image)

    for layout, name in (("otb", "clean_ao"), ("vot", "clean_failures")):
        run = feint.evaluate(Coin(), write_sequence(tmp_path / layout, layout, frames=4), "none")
        assert 0.2 < run.metrics[name].value < 0.8


def test_a_tracker_that_answers_nan_on_a_clean_frame_is_refused(tmp_path):
    class Undefined(Centroid):
        def update(self, image):
            return (np.nan,) * 4

    with pytest.raises(feint.InputError, match=r"NaN .* frame 2"):
        feint.evaluate(Undefined(), write_sequence(tmp_path), "noise")


def test_the_worst_case_takes_in_transferred_examples():
    masked = Masked(toys.convnet(), lambda network, x: network(x.detach() * 2 - x))  # a reversed gradient
    models = [{"model": toys.convnet(), "name": "source"}, {"model": masked, "name": "target"}]
    study = {
        "models": models,
        "data": [{"path": toys.labelled(toys.convnet())}],
        "attacks": "fgsm",
        "transfer": True,
    }
    summary = feint.run(study).summary
    source, target = summary.results[:2]
    assert robust(summary.worst_case[1]) == robust(source) < robust(target) - 0.3


def test_the_worst_case_takes_in_smaller_budgets_and_the_clean_input(tmp_path):
    class OnlyWhenSmall(FlowAttack):
        def run(self, problem):
            return problem.clean + (problem.threat.eps < 0.015)

    run = feint.evaluate(Convolutional(), tuple(moving()), OnlyWhenSmall(detect=False), eps=[0.01, 0.02])
    small, large = (result.metrics["target_shift"].value for result in run.summary.worst_case)
    assert large == small > 0 == run.results[1].metrics["target_shift"].value
    assert "worst case" in run.to_markdown()

    class HelpedByNoise(Centroid):
        def update(self, image):
            return (self.box + np.array([0, 8, 0, 0])) if image[0, 0, 0] == 120 else self.box

    run = feint.evaluate(HelpedByNoise(), write_sequence(tmp_path, frames=4), "noise")
    assert run.results[0].metrics["success"].value > run.metrics["success"].value
    assert run.metrics["success"].value == run.metrics["clean_success"].value


def test_a_result_says_what_was_searched(tmp_path):
    model = toys.convnet()
    assert (
        feint.evaluate(model, toys.images(2), "fgsm", eps=1.9 / 255, quantize=True).results[0].eps == 1 / 255
    )
    run = feint.evaluate(Convolutional(), tuple(moving()), "auto:effort=low,target=5,5,9,9", norm="mean-l1")
    assert run.results[0].settings["cap"] == 8 / 255 and "cap 8/255" in repr(run)
    assert "against its own clean output" in repr(run)
    masked = Masked(model, lambda network, x: network((x * 255).round() / 255))
    auto, noise = feint.evaluate(masked, toys.labelled(model, 8), ["auto", "noise"]).results
    assert (auto.access, noise.access) == ("surrogate gradients", "none")
    assert "BPDA" in str(auto.warnings) and not noise.warnings


@pytest.mark.parametrize("count", [6, 10, 30])
def test_an_interval_covers_the_mean_as_often_as_it_says(count):
    samples = np.random.default_rng(0).normal(size=(400, count))
    assert np.mean([each.low <= 0 <= each.high for each in map(bootstrap, samples)]) > 0.92


def test_few_or_equal_values_get_no_interval():
    assert bootstrap([1, 2]).low is None and bootstrap([3] * 50).high is None


def test_resuming_recognises_a_model_by_its_behaviour(tmp_path):
    data = toys.labelled(toys.convnet(), 4)

    def evaluate(levels):
        network = toys.convnet()
        model = lambda x: network((x * levels).round() / levels if levels else x)  # noqa: E731
        return feint.evaluate(model, data, "noise", out=tmp_path)

    assert evaluate(0).results == evaluate(0).results
    with pytest.raises(feint.InputError, match="outputs of function"):
        evaluate(255 // 3)


def test_resuming_notices_a_changed_onnx_graph(tmp_path):
    pytest.importorskip("onnx")

    def evaluate(activation):
        model = toys.convnet()
        model[1] = activation
        torch.onnx.export(model, (toys.images(1),), tmp_path / "net.onnx", dynamo=False)
        return feint.evaluate(
            tmp_path / "net.onnx", toys.images(2), "noise", out=tmp_path / "run", normalize=False
        )

    evaluate(nn.ReLU())
    with pytest.raises(feint.InputError, match="graph"):
        evaluate(nn.LeakyReLU(1e-6))


def test_a_cifar_file_replaced_during_a_run_stops_it(tmp_path, monkeypatch):
    from feint.classification import task

    monkeypatch.setitem(task.SHARD_LIMIT, "cpu", 2)
    path = tmp_path / "test_batch.bin"
    path.write_bytes(bytes([0] + [100] * 3072) * 6)

    class Replaces(feint.ClassifierAttack):
        def run(self, problem):
            path.unlink()
            path.write_bytes(bytes([1] + [200] * 3072) * 7)
            return problem.clean

    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 2))
    with pytest.raises(feint.InputError, match="changed during the run"):
        feint.evaluate(model, path, Replaces(stop_early=False))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MPS backend out of memory",
    ],
)
def test_every_kind_of_exhausted_memory_is_recognised(message):
    assert out_of_memory(RuntimeError(message)) and not out_of_memory(RuntimeError("shapes differ"))


class Scaled(feint.ClassifierAttack):
    def __init__(self, share=0.0, **options):
        super().__init__(**options)
        self._share = share

    def run(self, problem):
        gradient = problem.engine.probe(problem.clean, problem.objective()).gradient
        return problem.clean + self._share * problem.threat.eps * gradient.sign()


def test_an_instance_is_run_as_it_is_and_recognised_later(tmp_path):
    model = toys.linear()
    data = toys.labelled(model)
    expected = robust(feint.evaluate(model, data, "ifgsm:steps=1,loss=margin"))
    weak, strong = feint.evaluate(model, data, [Scaled(0.01), Scaled(1.0)], out=tmp_path).results
    assert robust(weak) > 0.9 > robust(strong) == expected
    assert robust(feint.evaluate(model, data, Scaled(1.0), stop_early=False)) == expected
    with pytest.raises(feint.InputError, match="a setting inside scaled"):
        feint.evaluate(model, data, [Scaled(0.5), Scaled(1.0)], out=tmp_path)


def test_options_may_be_tensors_or_functions():
    class Universal(feint.ClassifierAttack):
        change: torch.Tensor

        def run(self, problem):
            return problem.clean + self.change

    model = toys.linear()
    attacks = [Universal(change=share * model[1].weight[0].detach().view(3, 8, 8)) for share in (0, 9)]
    assert list(map(robust, feint.evaluate(model, toys.labelled(model), attacks, eps=0.1).results))[1] < 0.5


def test_resuming_notices_a_setting_but_not_a_counter(tmp_path):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.sigma, self.calls, self.own = toys.linear(), 0.01, 0, np.random.default_rng()

        def forward(self, images):
            self.calls += 1
            return self.network(
                images + self.sigma * torch.from_numpy(self.own.normal(size=images.shape)).float()
            )

    model = Noisy()
    first, again = (feint.evaluate(model, toys.images(2), "noise", out=tmp_path) for _ in range(2))
    assert first.results == again.results
    model.sigma = 1.0
    with pytest.raises(feint.InputError, match="a setting inside"):
        feint.evaluate(model, toys.images(2), "noise", out=tmp_path)


def test_the_worst_case_takes_in_other_norms_and_each_figures_worst():
    model = toys.linear()
    run = feint.evaluate(
        model, toys.labelled(model), ["fgsm:norm=linf,eps=0.03", "noise"], norm="l2", eps=0.5
    )
    inner, outer = map(robust, run.summary.worst_case)
    assert inner == outer < robust(run.results[1]) - 0.5
    run = feint.evaluate(
        Convolutional(), (*moving(), true_flow()), ["auto:effort=low", "pgd:away_from=truth"]
    )
    assert run.metrics["epe"].value >= max(result.metrics["epe"].value for result in run.results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_scores_may_have_any_floating_type(dtype):
    data = toys.labelled(toys.convnet())
    typed = feint.evaluate(Masked(toys.convnet(), lambda network, x: network(x).to(dtype)), data, "pgd")
    assert robust(typed) == pytest.approx(robust(feint.evaluate(toys.convnet(), data, "pgd")), abs=0.06)
