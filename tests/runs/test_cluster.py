import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import feint
from feint.classification import task
from feint.runs.ray import private_ray
from tests import toys
from tests.runs.test_resuming import stored

pytest.importorskip("ray")
OPTIONS = {"attack": ["auto:effort=0.1", "pgd"], "eps": 3 / 255, "precision": "fp32", "device": "cpu"}

WATCHED = """
import os, signal, time
from pathlib import Path

def watched():
    model, here = convnet(), Path(__file__).parent
    node = os.environ.get("RAY_RAYLET_PID")
    passes = []

    def hook(*_):
        passes.append(1)
        if node and len(passes) == 20:
            (here / f"node-{node}").touch()
            deadline = time.time() + 60
            while len(list(here.glob("node-*"))) < 2 and time.time() < deadline:
                time.sleep(0.1)  # leave work for the other node
            try:
                (here / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass

    model.register_forward_hook(hook)
    return model
"""


def test_two_nodes_and_a_killed_worker_give_the_records_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setitem(task.SHARD_LIMIT, "cpu", 8)
    (tmp_path / "nets.py").write_text(Path(toys.__file__).read_text() + WATCHED)
    model, data = f"{tmp_path}/nets.py:watched", toys.write_npz(tmp_path / "data.npz", 64)
    feint.evaluate(model, data, out=tmp_path / "alone", **OPTIONS)
    with private_ray():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
            feint.evaluate(model, data, out=tmp_path / "shared", ray=cluster.address, workers=2, **OPTIONS)
        finally:
            cluster.shutdown()
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert (tmp_path / "killed").exists()
    assert stored(tmp_path / "shared") == stored(tmp_path / "alone")


LISTENING = """
import re, subprocess

def listening():
    def ours(line):  # other tests may be listening meanwhile
        owners = [Path("/proc", pid, "cmdline") for pid in re.findall("pid=([0-9]+)", line)]
        return any(re.search(b"ray|nets.py", owner.read_bytes()) for owner in owners if owner.exists())

    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines(keepends=True)
    Path(__file__).with_name("sockets").write_text("".join(filter(ours, lines)))
    return convnet()
"""


@pytest.mark.skipif(not shutil.which("ss"), reason="needs ss to list sockets")
def test_a_local_ray_listens_on_loopback_only(tmp_path):
    (tmp_path / "nets.py").write_text(Path(toys.__file__).read_text() + WATCHED + LISTENING)
    toys.write_npz(tmp_path / "data.npz", 8)
    command = [
        sys.executable,
        "-m",
        "feint",
        "eval",
        "nets.py:listening",
        "data.npz",
        "--attack",
        "fgsm",
        "--workers",
        "1",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    ours = (tmp_path / "sockets").read_text().splitlines()
    assert any("gcs_server" in line for line in ours)
    assert [line for line in ours if "127.0.0.1" not in line.split()[3]] == []
