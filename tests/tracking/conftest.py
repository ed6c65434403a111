import json

import pytest

from tests.tracking.toys import write_sequence


@pytest.fixture(scope="session")
def golden(shared):
    return json.loads((shared / "reference/tracking/golden.json").read_text())


@pytest.fixture(scope="session")
def weights(shared):
    pytest.importorskip("onnx")
    return shared / "data/weights/tracking"


@pytest.fixture(scope="session")
def otb(tmp_path_factory):
    folder = tmp_path_factory.mktemp("otb")
    write_sequence(folder / "First")
    write_sequence(folder / "Second", start=(70, 50))
    (folder / "attributes.tsv").write_text("First\tIV, SV\nSecond\tSV ,OCC\n")
    return folder
