"""An attack's records do not depend on what else the run does."""

import pytest

from feint import tasks
from feint.runs.store import Store
from tests.conformance.conftest import every_attack, unchanged
from tests.conformance.toys import TOYS


def test_every_task_has_a_toy():
    assert TOYS.keys() == set(tasks.NAMES)


def resumed(bench, monkeypatch):
    add, out = Store.add, bench.folder()

    def interrupted(store, result):
        add(store, result)
        added.append(result)
        if len(added) % 7 == 0:
            raise KeyboardInterrupt

    added, stops = [], 0
    monkeypatch.setattr(Store, "add", interrupted)
    while True:
        try:
            records = bench.records(out=out)
        except KeyboardInterrupt:
            stops += 1
        else:
            assert stops >= 2
            return records


def with_transfer(bench, _):
    models = [{"model": bench.toy.model(unchanged), "name": name} for name in ("other", "toy")]
    return bench.records(models=models, transfer=True)


COMPANY = {
    "together": lambda bench, _: bench.records(),
    "reversed": lambda bench, _: bench.records(names=list(bench.attacks)[::-1]),
    "small batches": lambda bench, _: bench.records(batch_size=7),
    "resumed": resumed,
    "transfer": with_transfer,
    "saving": lambda bench, _: bench.records(save_images=True),
}


def leaves(value):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {(key, *path): leaf for key, item in items for path, leaf in leaves(item).items()}
    return {(): value}


@pytest.mark.parametrize("company", COMPANY)
@every_attack
def test_records_are_the_same_alone_and_in_company(bench, attack, company, monkeypatch):
    grid = company == "saving"  # which implies the grid
    alone = bench.once((attack, grid), lambda: bench.records(names=[attack], quantize=grid))[attack]
    among = bench.once(company, lambda: COMPANY[company](bench, monkeypatch))[attack]
    assert len(alone) >= 2
    if company == "small batches":  # a product's last bits depend on how many rows it has
        near = {
            k: pytest.approx(v, rel=1e-3, abs=1e-5 if "margin" in k else 1e-12) if isinstance(v, float) else v
            for k, v in leaves(alone).items()
        }
        assert leaves(among) == near
    else:
        assert among == alone
