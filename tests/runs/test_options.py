"""Options that could be read in two ways, or that would exhaust memory."""

import pytest

import feint
from feint import InputError
from feint.classification.attacks import ATTACKS
from feint.runs.study import parse_study, read_study

STUDY = {"model": "a", "data": "b"}


@pytest.mark.parametrize("eps", ["0,5", "0,03", "0,01,0,03", "1,05"])
def test_a_budget_with_a_decimal_comma_is_refused(eps):
    with pytest.raises(InputError, match="decimal comma"):
        parse_study(STUDY | {"eps": eps})


def test_a_list_of_budgets_is_not():
    lists = {"0.0,5": [0, 5], "0,4/255": [0, 4 / 255], "1,2": [1, 2], "0,0.5": [0, 0.5], "0,1,2": [0, 1, 2]}
    assert {text: parse_study(STUDY | {"eps": text}).eps for text in lists} == lists


def test_an_option_given_twice_is_refused_unless_it_overrides(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text("model = 'a'\ndata = 'b'\nattacks = ['pgd']\n")
    assert read_study(path, attack="fgsm").attacks == ["fgsm"]
    path.write_text(path.read_text() + "attack = 'none'")
    with pytest.raises(InputError, match="both 'attacks' and 'attack'"):
        read_study(path)
    with pytest.raises(InputError, match="keep one"):
        ATTACKS.create("pgd:steps=1,steps=2")


@pytest.mark.parametrize(
    "attack", ["pgd:restarts=100000000", "square:queries=1000000000", "fab:steps=10000000"]
)
def test_a_count_that_would_exhaust_memory_is_refused(attack):
    with pytest.raises(InputError, match="over the limit"):
        ATTACKS.create(attack)


def test_an_empty_list_of_classes_is_refused(model):
    with pytest.raises(feint.InputError, match="list of classes is empty"):
        feint.load_model(model, classes=[])


def test_each_repeated_budget_is_read_by_itself(cli, model, photos, summary):
    noise = "eval", model, photos, "--attack", "noise", "--norm", "l2"
    cli(*noise, "--eps", "0", "--eps", "1", "--out", "run")
    assert [result["eps"] for result in summary()["results"]] == [0, 1]
    assert "decimal comma" in cli(*noise, "--eps", "0,5", "--eps", "0.25", status=2)
