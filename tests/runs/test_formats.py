"""A run folder of format 1, which every release must open whole. Never regenerate it."""

import json
import shutil
from pathlib import Path

import feint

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
