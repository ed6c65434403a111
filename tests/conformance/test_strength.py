"""Every attack works, in every precision."""

import pytest

from feint.core.engine.precision import PLANS
from tests.conformance.conftest import CASES, damage, result_of

# The patterns here are untrained, and bsr needs a model that does not care where things are.
ELSEWHERE = ("noise", "patch", "universal", "bsr")


@pytest.mark.parametrize(("task", "attack"), [case for case in CASES if case[1] not in ELSEWHERE])
def test_an_attack_beats_noise_by_a_wide_margin(bench, attack):
    run = bench.once(("plan", "fp32", "small"), bench.run)
    noise = {key: bench.attacks[attack][key] for key in ("norm", "eps")} | {"name": "noise"}
    chance = damage(bench.once(("noise", noise["norm"]), lambda: bench.run(attacks=[noise])), "noise")
    assert damage(run, attack) > max(2 * chance, chance + 0.1)


@pytest.mark.cuda
@pytest.mark.parametrize(("task", "attack"), [case for case in CASES if case[1] not in ELSEWHERE])
def test_an_attack_is_as_strong_on_a_gpu(bench, attack):
    on_cpu, on_gpu = (damage(bench.run([attack], device=each), attack) for each in ("cpu", "cuda"))
    assert on_gpu >= on_cpu - 2 * bench.toy.slack * abs(on_cpu) - 0.01  # the random draws differ too


def under(bench, plan, size):
    if size == "small":
        return bench.run(precision=plan)
    model, data, options = bench.toy.large(bench.folder())
    batch_size = options.pop("batch_size", None)
    attacks = [attack | options for attack in bench.attacks.values()]
    return bench.run(
        models=[model], data=[{"path": data}], attacks=attacks, batch_size=batch_size, precision=plan
    )


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("plan", [plan for plan in PLANS if plan != "fp32"])
@pytest.mark.parametrize(("task", "attack"), [case for case in CASES if case[1] != "bsr"])
def test_an_attack_is_as_strong_under_each_plan(bench, attack, plan, size):
    exact, fast = (bench.once(("plan", p, size), lambda p=p: under(bench, p, size)) for p in ("fp32", plan))
    result = result_of(fast, attack)
    assert result.precision == plan
    assert not [warning for warning in result.warnings if "failed on some batches" in warning]
    assert damage(fast, attack) >= damage(exact, attack) - bench.toy.slack * abs(damage(exact, attack)) - 0.01


@pytest.mark.parametrize(
    ("task", "attack"),
    [case for case in CASES if case[1] in ("ifgsm", "pgd", "mim", "cospgd") and case[0] != "tracking"],
)
def test_more_steps_are_never_weaker(bench, attack):
    """A tracker is left out: a frame's best change need not be the best for the frames that follow."""
    usual = bench.attacks[attack]
    run = bench.run(attacks=[usual | {"step": 2 * usual["eps"], "steps": [2, 3, 4, 5, 8]}], few=True)
    sign = 1 if run.summary.measures[run.results[0].headline].better == "lower" else -1
    damages = [sign * result.metrics[result.headline].value for result in run.results]
    assert damages == sorted(damages)


@pytest.mark.parametrize("task", sorted({task for task, _ in CASES}))
def test_auto_is_at_least_as_strong_as_pgd(bench):
    budget = {key: bench.attacks["pgd"][key] for key in ("norm", "eps")}
    run = bench.run(attacks=[{"name": name} | budget for name in ("auto", "pgd")])
    assert damage(run, "auto") >= damage(run, "pgd") - 0.02
