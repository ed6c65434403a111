import json

import pytest
from click.testing import CliRunner

from feint.cli import main
from tests import toys


@pytest.fixture
def model():
    return f"{toys.__file__}:convnet"


@pytest.fixture
def photos(tmp_path):
    return toys.write_class_folders(tmp_path / "photos")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty folder and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def summary(tmp_path):
    return lambda folder="run": json.loads((tmp_path / folder / "summary.json").read_text())
