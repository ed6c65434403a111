"""The manual's examples run, its links lead somewhere, and its studies are valid."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from feint import tasks
from feint.runs.plan import check_size, list_jobs
from feint.runs.study import read_study

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/reference.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted((ROOT / "studies").glob("*.toml")), ids=lambda path: path.name)
def test_a_study_spells_out_into_jobs(path):
    study = read_study(path)
    check_size(study)
    task = tasks.named_task(study.models[0].model) or tasks.get_task(study.task or "classification")
    assert len(list_jobs(0, study, task)) >= len(study.models) * len(study.attacks)


def attack_table():
    every = list(tasks.all_tasks())
    norms = {(each.name, task.name): each.all_norms() for task in every for each in task.attacks}
    names = sorted({name for name, _ in norms} - {"none"}, key=lambda name: (name != "auto", name))
    rows = [["Attack", *(task.name.capitalize() for task in every)], ["---"] * (1 + len(every))]
    rows += [
        [f"`{name}`", *(", ".join(norms.get((name, task.name), ())) for task in every)] for name in names
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_attack_table(text):
    return re.sub(r"^\| Attack \| Classification .*\n(\|.*\n)*", attack_table(), text, flags=re.MULTILINE)


def test_the_table_of_attacks_is_current():
    text = REFERENCE.read_text()
    assert attack_table() in text and text == with_attack_table(text), "run python -m tests.test_docs"


if __name__ == "__main__":
    REFERENCE.write_text(with_attack_table(REFERENCE.read_text()))
