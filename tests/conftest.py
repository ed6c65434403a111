import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference values that FEINT_SHARED points at."""
    if "FEINT_SHARED" not in os.environ:
        pytest.skip("set FEINT_SHARED to run the tests on real data")
    return Path(os.environ["FEINT_SHARED"]).resolve()


os.environ.setdefault("YOLO_OFFLINE", "true")  # Ultralytics, a peer, would look for the network when imported
