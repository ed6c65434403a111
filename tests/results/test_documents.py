"""Tables and charts as files, and text that fits a terminal."""

import csv
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import feint
from feint import tasks
from feint.cli.printing import explained, listing
from feint.report import text_tables
from tests.report.samples import figures, result, save, study, summary

AWKWARD = r"[a_b] & 100% {c} #1 \input{x} ~^ <d> | $e$"


@pytest.fixture
def run(tmp_path):
    return save(tmp_path / "run", study(2, AWKWARD), figures("plain"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
@pytest.mark.parametrize("main", ["tables.tex", "paper.tex"])
def test_latex_compiles_alone_and_inside_a_paper(run, tmp_path, main):
    feint.write_report(run, tmp_path / "tables.tex")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{tables}End\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", main], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0 and b"Overfull" not in done.stdout, done.stdout.decode()[-2000:]


def test_tables_set_models_against_attacks_and_budgets(tmp_path):
    results = [
        result(model, levels=levels, robust=n + levels)
        for model, n in (("a", 10), ("b", 30))
        for levels in (2, 4)
    ]
    folder = save(tmp_path / "run", summary(*results))
    for name in ("t.md", "t.tex"):
        feint.write_report(folder, tmp_path / name)
    markdown, latex = ((tmp_path / name).read_text() for name in ("t.md", "t.tex"))
    assert "| Model | Clean | pgd (Linf 2/255) | pgd (Linf 4/255) |" in markdown
    assert "| Model | Clean | Linf 2/255 (worst case) | Linf 4/255 (worst case) |" in markdown
    assert "| b | 90.0% (82.6% to 94.5%) | 32.0% (23.7% to 41.7%) |" in markdown
    assert r"\feintcell{32.0\%}{23.7\% to 41.7\%}" in latex


@pytest.mark.parametrize("suffix", ["svg", "pdf"])
def test_each_chart_comes_with_its_data(run, tmp_path, suffix):
    feint.write_report(run, out := tmp_path / f"charts.{suffix}")
    files = sorted((tmp_path / "charts").glob(f"*.{suffix}"))
    assert len(files) == 5
    for path in (out, *files):
        assert (
            path.read_bytes().startswith(b"%PDF")
            if suffix == "pdf"
            else ElementTree.parse(path).getroot().tag.endswith("svg")
        )
    with files[2].with_suffix(".csv").open() as file:
        assert [(row["x"], row["y"]) for row in csv.DictReader(file)][1:3] == [("0.1", "0.8"), ("1.0", "")]


@pytest.mark.parametrize(("name", "message"), [("README.md", "not made by feint"), ("notes.txt", "ends in")])
def test_a_file_of_the_users_is_not_overwritten(run, tmp_path, name, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(feint.InputError, match=message):
        feint.write_report(run, tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"
    for _ in range(2):
        feint.write_report(run, tmp_path / "ours.md")


def test_edited_tables_and_a_folder_of_the_users_are_not_overwritten(run, tmp_path):
    feint.write_report(run, out := tmp_path / "ours.tex")
    out.write_text(out.read_text().replace("Clean", "Natural"))
    with pytest.raises(feint.InputError, match="edited"):
        feint.write_report(run, out)
    with pytest.raises(feint.InputError, match="holds other files"):
        feint.write_report(run, tmp_path / "run.pdf")


def test_tables_fit_eighty_columns():
    kinds = ("models", "attacks", "defences", "proofs", "corruptions")
    tables = [*text_tables(study(2, "x" * 150)), *(table for kind in kinds for table in listing(kind, None))]
    assert max(len(line) for table in tables for line in table.splitlines()) <= 80


def test_every_option_is_explained():
    parts = [
        part
        for task in tasks.all_tasks()
        for part in (*task.attacks, *tasks.defences_of(task), *(task.certifiers or ()))
    ]
    assert [
        (part.name, name) for part in parts for name in part.model_fields if not explained(part, name)
    ] == []
