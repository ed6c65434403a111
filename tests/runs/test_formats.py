"""A run folder of format 1, which every release must open whole. Never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

import feint
from feint.core.summary import Summary

FIXTURE = Path(__file__).with_name("fixtures") / "format-1"


def figures(result):
    """All but the intervals of resampled figures, which are wider now, or absent for a small sample."""
    metrics = result["metrics"].items()
    return {n: (m["value"], m["n"]) if n in ("l2", "linf") else m for n, m in metrics}, result["cost"]


def test_format_1_is_reported_resumed_and_extended(cli, summary):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    stored = summary()["results"]
    cli("report", "run")
    assert f"{stored[0]['metrics']['robust_accuracy']['value']:.1%}" in Path("run/report.html").read_text()
    cli("run", "study.toml", "--out", "run")
    assert list(map(figures, summary()["results"])) == list(map(figures, stored))
    assert len(feint.run("study.toml", "run", eps=["2/255", "4/255"]).results) == 2 * len(stored)


def test_a_newer_format_is_refused(cli):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    manifest = Path("run/study.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "newer feint" in cli("run", "study.toml", "--out", "run", status=2)


COPIES = FIXTURE.with_name("format-1-copies")
"""Made by the release that let attacks with equal options share a result."""


def headlines(results):
    return {(r.model, r.source, r.attack.partition(":")[0]): r.metrics[r.headline].value for r in results}


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize(
    ("name", "copied"), [("classifiers", {"noise", "fgsm"}), ("flow", {"pgd", "cospgd"}), ("tracking", set())]
)
def test_format_1_opens_whole_and_names_what_may_be_copied(cli, name, copied, killed):
    shutil.copytree(COPIES, ".", dirs_exist_ok=True)
    stored = Summary.model_validate_json(Path(name, "summary.json").read_text())
    if killed:
        Path(name, "summary.json").unlink()
    before = Path(name, "records.sqlite").read_bytes()
    opened = feint.load_run(name)
    assert opened.summary.complete and headlines(opened.results) == headlines(stored.results)
    # Without its summary, a budget is known to four digits, too few to find a defence's baselines by.
    assert killed or len(opened.summary.context) == len(stored.context)
    marked = {r.attack.partition(":")[0] for r in opened.results if "Do not quote" in str(r.warnings)}
    assert marked == copied and bool(opened.failures) == bool(copied)
    cli("report", name)
    assert ("Do not quote" in Path(name, "report.html").read_text()) == bool(copied)
    assert Path(name, "records.sqlite").read_bytes() == before


@pytest.mark.parametrize(("name", "kept"), [("classifiers", ("pgd", "none")), ("flow", ("auto",))])
def test_resuming_format_1_repeats_only_what_may_be_copied(cli, name, kept):
    shutil.copytree(COPIES, ".", dirs_exist_ok=True)
    stored, fresh = feint.load_run(name), feint.run(f"{name}.toml")
    resumed = feint.run(f"{name}.toml", name)
    assert not resumed.summary.doubts and resumed.summary.format == 2
    for old, new, expected in zip(stored.results, resumed.results, fresh.results, strict=True):
        reused = old.attack.startswith(kept)
        assert (new.cost.seconds == old.cost.seconds) == reused
        assert headlines([new]) == headlines([old if reused else expected])
    assert headlines(resumed.results) != headlines(stored.results)
    assert feint.run(f"{name}.toml", name).results == resumed.results


def test_a_box_only_search_stored_in_format_1_passes_no_gate(cli):
    shutil.copytree(COPIES, ".", dirs_exist_ok=True)
    assert "black-box" in cli("run", "tracking.toml", "--out", "tracking", "--fail-under", "0.5", status=1)


def test_a_killed_run_of_format_1_keeps_its_defences_baselines(cli):
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    stored = feint.load_run("run").summary
    Path("run/summary.json").unlink()
    rebuilt = feint.load_run("run").summary
    for part in ("results", "context", "worst_case"):
        ours, theirs = ([r.metrics[r.headline] for r in getattr(each, part)] for each in (rebuilt, stored))
        assert ours == theirs != []
