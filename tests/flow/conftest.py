import json

import pytest

from tests.flow.scenes import write_kitti


@pytest.fixture(scope="session")
def golden(shared):
    return json.loads((shared / "reference/flow/golden.json").read_text())


@pytest.fixture
def kitti(tmp_path):
    return write_kitti(tmp_path / "kitti")
