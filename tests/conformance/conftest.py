import json
import sqlite3
from contextlib import closing
from functools import cache

import pytest
from safetensors.torch import save_file

import feint
from feint import tasks
from feint.classification import task as classification
from feint.classification.attacks import autoattack
from feint.core.attacks.trained import Pattern
from feint.flow.models import raft_loop
from feint.tracking import evaluation as tracking
from tests import toys
from tests.conformance.toys import TOYS

CASES = [(task.name, each.name) for task in tasks.all_tasks() for each in task.attacks if each.name != "none"]
every_attack = pytest.mark.parametrize(("task", "attack"), CASES)


def unchanged(pixels):
    return pixels


def patterns(folder):
    """Random ones, no brighter than the toys' data. What training makes is tested in tests/threats."""
    values = {"patch": 0.2 * toys.images(1)[0], "universal": toys.images(1)[0] / 2}
    for name, each in values.items():
        save_file(Pattern(each, 0.1).state_dict(prefix=f"{name}."), folder / f"{name}.safetensors")
    return {name: {"weights": folder / f"{name}.safetensors"} for name in values}


class Bench:
    """Runs one task's toy. Each run is made once, with every attack unless one is named."""

    def __init__(self, task, folders):
        self.task = task
        self.toy, self.folder = TOYS[task], lambda: folders.mktemp(task)
        prepared = self.toy.prepared(self.folder()) | patterns(self.folder())
        self.attacks = {}
        for each in tasks.get_task(task).attacks:
            eps = self.toy.eps | {"patch": 0.1}
            norm = next(norm for norm in each.norms if norm in eps)
            budget = {} if each.name == "none" else {"norm": norm, "eps": eps[norm]}
            options = self.toy.options.get(each.name, {}) | prepared.get(each.name, {})
            self.attacks[each.name] = {"name": each.name, **budget, **options}
        self.data = cache(lambda few=False: self.toy.data(self.folder(), few))
        self.made = {}

    def once(self, key, make):
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]

    def run(self, names=None, first=unchanged, few=False, out=None, **options):
        study = {
            "models": [{"model": self.toy.model(first), "name": "toy"}],
            "data": [{"path": self.data(few), "name": "data"}],
            "attacks": [self.attacks[name] for name in names or self.attacks],
            "precision": "fp32",
            "task": self.task,
        }
        return feint.run(study | options, out)

    def records(self, out=None, **options):
        """The toy's stored records, by attack."""
        self.run(out=(out := out or self.folder()), **options)
        jobs = json.loads((out / "study.json").read_text())["jobs"]
        query = "SELECT record FROM records WHERE job = ? ORDER BY position"
        with closing(sqlite3.connect(out / "records.sqlite")) as store:
            return {
                job["key"]["attack"]["name"]: [
                    json.loads(row) for (row,) in store.execute(query, (job["id"],))
                ]
                for job in jobs
                if job["role"] == "direct"
                and job["key"]["model"] == "toy"
                and not job["settings"].get("grey")
            }


def result_of(run, attack):
    return next(result for result in run.results if result.attack.partition(":")[0] == attack)


def damage(run, attack):
    """How far the attack moved the headline from its clean value, towards the worse."""
    result = result_of(run, attack)
    metric, value = run.summary.measures[result.headline], result.metrics[result.headline].value
    clean = result.metrics[metric.clean].value if metric.clean else 0
    return clean - value if metric.better == "higher" else value - clean


@pytest.fixture(scope="session")
def benches(tmp_path_factory):
    return cache(lambda task: Bench(task, tmp_path_factory))


@pytest.fixture
def bench(benches, task, monkeypatch):
    monkeypatch.setitem(classification.SHARD_LIMIT, "cpu", 24 if task == "classification" else 1)
    monkeypatch.setattr(raft_loop, "LARGE_FRAME", 2**13)
    monkeypatch.setattr(tracking, "FRESH_PASSES", 3)
    for name, shorter in [("Apgd", {"steps": 10}), ("Fab", {"steps": 5}), ("Square", {"queries": 50})]:
        stage = getattr(autoattack, name)  # the same ensemble, with shorter stages
        monkeypatch.setattr(
            autoattack, name, lambda stage=stage, shorter=shorter, **given: stage(**given, **shorter)
        )
    return benches(task)
