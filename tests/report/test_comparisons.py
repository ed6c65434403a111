"""The tables and curves that the report derives from results."""

import pytest

from feint.report import comparisons
from tests.report.samples import flow, result, study, summary, transfer


def texts(grid):
    return [[cell.text for cell in row] for row in (grid.header, *grid.rows)]


def test_training_mixes_against_attacks_are_one_table_though_cw_has_its_own_norm():
    attacks = {"fgsm": "linf", "pgd": "linf", "cw": "l2", "auto": "linf"}
    results = []
    for mix in range(8):
        results.append(result(f"mix{mix}", "none", 0, robust=80 + mix, clean=80 + mix))
        for place, (attack, norm) in enumerate(attacks.items()):
            results.append(result(f"mix{mix}", attack, robust=10 * place + mix, clean=80 + mix, norm=norm))
    [grid] = comparisons.side_by_side(summary(*results))
    header, *rows = texts(grid)
    assert header == ["Model", "Clean", *attacks]
    assert len(rows) == 8 and rows[3] == ["mix3", "83.0%", "3.0%", "13.0%", "23.0%", "33.0%"]


def test_a_wide_sweep_has_a_table_for_each_budget():
    grids = comparisons.side_by_side(study())
    assert [{cell.note for cell in grid.header[2:]} for grid in grids] == [{"Linf 2/255"}, {"Linf 4/255"}]


def test_more_damage_is_darker_in_either_direction():
    run = summary(result("hurt", robust=5), result("sound", robust=80), flow("hurt", 30), flow("sound", 2))
    damages = [[row[-1].damage for row in grid.rows] for grid in comparisons.side_by_side(run)]
    assert [hurt > sound for hurt, sound in damages] == [True, True]


def test_the_budget_curve_starts_at_the_clean_figure():
    [curve] = comparisons.budget_curves(summary(result(levels=8, robust=5), result(levels=2, robust=60)))
    [line] = curve.series
    assert line.x == pytest.approx([0, 2, 8]) and line.y == [0.9, 0.6, 0.05]
    assert comparisons.budget_curves(summary(result("a"), result("b"))) == []


def test_transfer_runs_from_row_to_column_and_shows_denominators():
    [grid] = comparisons.transfers(summary(transfer("a", "b", 10, 40), transfer("b", "a", 30, 60)))
    assert texts(grid) == [["Made on ↓", "a", "b"], ["a", "", "25.0%"], ["b", "50.0%", ""]]
    assert "n = 40" in grid.rows[0][2].note


def test_a_defence_shows_its_cost_and_both_attackers():
    context = [
        result(robust=1, role="undefended"),
        result(robust=70, clean=85, defence="jpeg", role="unaware"),
    ]
    [grid] = comparisons.defences(summary(result(robust=4, clean=85, defence="jpeg"), context=context))
    assert texts(grid)[1] == ["jpeg", "pgd", "90.0%", "85.0%", "1.0%", "4.0%", "70.0%"]
    assert "-5.0 pts" in grid.rows[0][3].note
    assert grid.header[-1].text == "Unaware attacker"


@pytest.mark.parametrize(
    ("metric", "p_value", "better"),
    [
        ("robust_accuracy", 0.01, "net-1"),
        ("target_shift", 0.01, "net-0"),
        ("target_shift", 0.2, "too close to call"),
    ],
)
def test_a_paired_test_names_a_winner_only_when_significant(metric, p_value, better):
    run = study(2, "net")
    run.comparisons[0].metric, run.comparisons[0].p_value = metric, p_value
    [grid] = comparisons.paired_tests(run)
    assert texts(grid)[1][-1] == better
