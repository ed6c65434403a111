import json

from click.testing import CliRunner

from feint.cli import main


def test_the_demo_shows_damage_in_each_of_its_tasks(tmp_path):
    done = CliRunner().invoke(main, ["demo", "--out", str(tmp_path)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    results = json.loads((tmp_path / "summary.json").read_text())["results"]

    def last(task, attack):
        result = [r for r in results if (r["task"], r["attack"].partition(":")[0]) == (task, attack)][-1]
        return result["metrics"][result["headline"]]["value"]

    assert last("classification", "pgd") < last("classification", "noise")
    assert last("detection", "auto") < last("detection", "noise") / 2
    assert last("tracking", "auto") < last("tracking", "noise")
    assert last("flow", "auto") > last("flow", "noise")
