"""The verdict and the compact table."""

import re

from feint.core.stats import rate
from feint.report import table, table_html, verdict
from tests.report.samples import flow, result, summary, transfer

BLOCKED = {
    "headline": None,
    "inconclusive": "no usable gradient",
    "metrics": {"clean_accuracy": rate(90, 100)},
}


def records(run):
    header, rows = table(run)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_the_verdict_is_the_worst_case_with_its_interval_and_the_clean_figure():
    worst = result(attack="fgsm + pgd", robust=10, role="worst")
    first, last = verdict(summary(result(attack="fgsm", robust=40), result(), worst_case=[worst]))
    assert "from 90.0% when clean to 10.0% (95% interval 5.5% to 17.4%)" in first
    assert "fgsm + pgd at Linf 4/255" in first
    assert "upper bound" in last


def test_the_verdict_takes_the_largest_budget():
    first, _ = verdict(summary(result(levels=8, robust=5), result(levels=2, robust=60)))
    assert "8/255" in first and "to 5.0%" in first


def test_models_are_ranked_in_their_measures_direction():
    accuracy, shift, _ = verdict(summary(result("a", robust=5), result("b"), flow("c", 30), flow("d", 3)))
    assert re.search(r"robust accuracy is 20.0% \(.*\) for b, and 5.0% \(.*\) for a\.", accuracy)
    assert re.search(r"target shift is 3.00 px \(.*\) for d, and 30.00 px \(.*\) for c\.", shift)


def test_models_under_different_budgets_are_not_ranked():
    sentences = verdict(summary(result("a", levels=1, robust=80), result("b", levels=8)))
    assert len(sentences) == 3 and "best" not in " ".join(sentences)


def test_doubts_come_first():
    partial, undecided = verdict(summary(result(**BLOCKED), complete=False))
    assert partial.startswith("Partial run")
    assert undecided.startswith("Inconclusive") and "no usable gradient" in undecided


def test_an_inconclusive_worst_case_is_not_replaced_by_a_weak_attack():
    worst = result(attack="noise + pgd", role="worst", **BLOCKED)
    run = summary(result(attack="noise", robust=88), result(**BLOCKED), worst_case=[worst])
    assert "88.0%" not in " ".join(verdict(run))


def test_a_clean_run_claims_no_robustness():
    run = summary(result(attack="none", levels=0, robust=90))
    first, last = verdict(run)
    assert "clean accuracy of net is 90.0%" in first
    assert "nothing about robustness" in last
    assert records(run)[0]["Clean accuracy"] == "90.0%"
    assert "robust" not in " ".join(table(run)[0]).lower()


def test_a_run_without_results_has_a_verdict_and_an_empty_table():
    assert len(verdict(summary())) == 1
    assert table(summary()) == ([], [])


def test_the_table_leaves_out_what_all_rows_share():
    assert records(summary(result("a"), result("b", **BLOCKED)))[0] == {
        "Model": "a",
        "Attack": "pgd",
        "Budget": "Linf 4/255",
        "Clean": "90.0%",
        "Robust accuracy": "20.0%",
        "95% interval": "13.3% to 28.9%",
        "Success rate": "77.8%",
        "n": "100",
        "Time": "3.1 s",
    }


def test_an_inconclusive_row_has_its_clean_figure_and_no_other():
    [row] = records(summary(result(**BLOCKED)))
    assert (row["Clean"], row["Result"]) == ("90.0%", "inconclusive")


def test_rows_of_other_tasks_and_roles_say_what_they_are():
    run = summary(
        result(defence="jpeg"),
        flow("raft", 3),
        transfer("a", "b", 10, 40),
        context=[result(defence="jpeg", robust=70, role="unaware")],
    )
    assert [(row["Attack"], row["Measure"], row["Result"], row["n"]) for row in records(run)] == [
        ("pgd", "Robust accuracy", "20.0%", "100"),
        ("pgd", "Target shift", "3.00 px", "5"),
        ("pgd, unaware of the defence", "Robust accuracy", "70.0%", "100"),
        ("pgd made on a", "Transfer rate", "25.0%", "40"),
    ]


def test_a_worst_case_gets_a_row_only_when_it_pools_attacks():
    pooled = [result(attack="fgsm + pgd", robust=10, role="worst")]
    assert len(records(summary(result()))) == 1
    last = records(summary(result(attack="fgsm"), result(), worst_case=pooled))[-1]
    assert (last["Attack"], last["Robust accuracy"]) == ("worst case", "10.0%")


def test_the_notebook_table_keeps_names_as_text():
    html = table_html(summary(result("<b>a</b>"), result("b")))
    assert "<td>&lt;b&gt;a&lt;/b&gt;</td>" in html and "<b>" not in html
