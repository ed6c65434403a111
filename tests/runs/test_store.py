from contextlib import closing

import pytest

from feint.core.summary import Cost
from feint.runs.store import KEPT_TEXT, ShardResult, Store


def shard(position):
    records = [{"example": str(position), "robust": 1}]
    return ShardResult("job", [str(position)], [position], "", records, [], [], None, Cost(), None)


@pytest.mark.parametrize("room", [0, KEPT_TEXT])
def test_records_follow_each_write_and_no_readers_change(monkeypatch, room):
    def read():
        return [(record["example"], record["robust"]) for record in store.records("job")]

    monkeypatch.setattr("feint.runs.store.KEPT_TEXT", room)
    with closing(Store(None)) as store:
        store.add(shard(1))
        next(store.records("job"))["robust"] = 5
        assert read() == [("1", 1)]
        store.add(shard(0))
        assert read() == [("0", 1), ("1", 1)]
        store.rewrite("job", lambda record: record | {"robust": 0}, "")
        assert read() == [("0", 0), ("1", 0)]
        store.forget("job")
        assert read() == []
