"""A model that is hard to attack never scores better than its plain twin."""

import pytest
import torch

from tests.conformance.conftest import damage, every_attack, result_of

TRICKS = {
    "in place": lambda toy: lambda x: x.sub_(0.25).mul_(2).div(2).add(0.25),
    "rounds": lambda toy: lambda x: (x * 255).round() / 255,
    "random": lambda toy: lambda x: x + 2e-4 * torch.randn_like(x),
    "detached": lambda toy: lambda x: x.detach(),
    "numpy": lambda toy: lambda x: torch.from_numpy(x.detach().numpy().copy()),
    "nan gradient": lambda toy: lambda x: torch.where(x > 9, (x - 9).sqrt(), x),
    "nan": lambda toy: lambda x: x + 0 * (toy.brightest + 1e-3 - x).log(),
}
MUST_CONCLUDE = {"in place", "random"}


@pytest.mark.parametrize("trick", TRICKS)
@every_attack
def test_a_trick_gives_the_plain_figure_or_none(bench, attack, trick):
    plain = bench.once("plain", lambda: bench.run(few=True))
    tricky = bench.once(trick, lambda: bench.run(few=True, first=TRICKS[trick](bench.toy)))
    result = result_of(tricky, attack)
    if result.inconclusive:
        assert trick not in MUST_CONCLUDE and (attack != "auto" or trick == "nan")
        assert result.headline is None and any(result.attack in failure for failure in tricky.failures)
    else:
        expected = damage(plain, attack)
        assert damage(tricky, attack) >= expected - bench.toy.slack * abs(expected) - 0.01
