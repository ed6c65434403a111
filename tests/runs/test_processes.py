"""Shards in forked processes."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from filelock import FileLock

import feint
from feint.classification import task as classification
from feint.core.errors import InputError
from feint.runs.processes import process_count, side_by_side
from tests import toys

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.is_available(), reason="forks only on Linux without a GPU"
)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setitem(classification.SHARD_LIMIT, "cpu", 10)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def logged(model, log, then=lambda images: None):
    """The model notes each process that runs it."""

    def note(_, inputs):
        (log / str(os.getpid())).touch()
        then(*inputs)

    log.mkdir()
    model.register_forward_pre_hook(note)
    return model


def records(out):
    with closing(sqlite3.connect(out / "records.sqlite")) as store:
        return store.execute("SELECT record FROM records ORDER BY job, position").fetchall()


def evaluate(model, out, data=None, **options):
    data = data or toys.labelled(toys.convnet(), 40)
    feint.evaluate(model, data, ["auto:effort=0.1", "pgd"], eps=3 / 255, out=out, **options)
    return records(out)


@pytest.mark.parametrize("options", [{}, {"defences": ["random-resize"], "limit": 20}])
def test_records_are_those_of_one_core(tmp_path, options):
    forked = evaluate(logged(toys.convnet(), tmp_path / "log"), tmp_path / "two", **options)
    assert len(list((tmp_path / "log").iterdir())) == 3
    torch.set_num_threads(1)
    assert forked == evaluate(toys.convnet(), tmp_path / "one", **options)


def test_a_lost_process_loses_no_shard(tmp_path, monkeypatch):
    parent = os.getpid()
    model = logged(toys.convnet(), tmp_path / "log", lambda _: os.getpid() == parent or os._exit(9))
    lost = evaluate(model, tmp_path / "lost")
    monkeypatch.setattr("feint.runs.dispatch.process_count", lambda *_: 1)
    assert lost == evaluate(toys.convnet(), tmp_path / "whole")
    assert len(list((tmp_path / "log").iterdir())) == 3


def test_a_model_with_a_thread_pool_does_not_hang(tmp_path, monkeypatch):
    monkeypatch.setattr("feint.runs.processes.LONGEST_WAIT", 0.2)
    with ThreadPoolExecutor(1) as pool:
        model = logged(toys.convnet(), tmp_path / "log", lambda images: pool.submit(len, images).result())
        assert len(evaluate(model, tmp_path / "run")) == 80
    assert len(list((tmp_path / "log").iterdir())) == 3


def test_an_error_comes_with_its_own_type(tmp_path):
    images, labels = toys.labelled(toys.convnet(), 50)
    images[25] = 0

    def refuse(batch):
        if not batch.flatten(1).any(dim=1).all():
            raise InputError("a black image")

    with pytest.raises(InputError, match="a black image"):
        evaluate(logged(toys.convnet(), tmp_path / "log", refuse), tmp_path / "run", (images, labels))


def test_a_users_defence_stays_in_the_callers_process(tmp_path):
    model = logged(toys.convnet(), tmp_path / "log")
    evaluate(model, tmp_path / "run", defence=lambda images: images * 0.99)
    assert len(list((tmp_path / "log").iterdir())) == 1


def test_a_dataset_or_a_model_without_gradients_stays_in_the_callers_process(tmp_path):
    data = torch.utils.data.TensorDataset(*toys.labelled(toys.convnet(), 50))
    evaluate(logged(toys.convnet(), tmp_path / "log"), tmp_path / "run", data)
    inner = logged(toys.convnet(), tmp_path / "asked")
    feint.evaluate(lambda images: inner(images).detach(), data.tensors, "auto:queries=50", eps=0.1)
    for log in ("log", "asked"):
        assert [path.name for path in (tmp_path / log).iterdir()] == [str(os.getpid())]


def test_each_job_is_done_once_and_progress_is_heard():
    def work(job, tick):
        tick(5)
        time.sleep(0.3 * (job == 0))
        return torch.tensor(job) ** 2

    heard = []
    assert sorted(side_by_side(work, range(7), 3, heard.append)) == [(n, n**2) for n in range(7)]
    assert 5 in heard


def test_memory_and_the_number_of_jobs_bound_the_processes(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("feint.runs.processes._memory", lambda: 32 * 2**30)
    counts = [process_count(*each) for each in [(100, 0), (9, 0), (3, 0), (100, 2**30), (100, 2**32)]]
    assert counts == [16, 9, 1, 6, 1]
    assert [process_count(jobs, 0, large_batches=True) for jobs in (100, 9)] == [16, 1]


def test_killing_the_caller_ends_its_processes(tmp_path):
    script = (
        "import sys, time, filelock; from feint.runs.processes import side_by_side\n"
        "with filelock.FileLock(sys.argv[1]):\n"
        "    work = lambda *_: (print(flush=True), [0 for _ in range(10**10) if 0])\n"
        "    list(side_by_side(work, range(2), 2, int))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "lock"], stdout=subprocess.PIPE
    ) as caller:
        assert [caller.stdout.readline() for _ in range(2)] == [b"\n"] * 2
        caller.send_signal(signal.SIGKILL)
        began = time.monotonic()
        caller.stdout.read()  # ends once no process holds the pipe
    assert time.monotonic() - began < 30
    FileLock(tmp_path / "lock").acquire(timeout=0)
