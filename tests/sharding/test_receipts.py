"""A write is stored once, in whatever order its copies reach a shard, and whenever that restarts."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import mmreplay as mr
from mmreplay._sharding.receipts import RECEIPT, SERIAL_BITS, ShardWrite, WriteReceiver

FIELDS = {"x": mr.Field((), "int64"), RECEIPT[0]: mr.Field((), "int64")}
EVENTS = st.lists(st.sampled_from(["again", "restart"]) | st.integers(0, 9), max_size=4)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), EVENTS), max_size=6), st.sampled_from([1, -2]))
def test_copies_of_writes(tmp_path_factory, writes, first_serial):
    with mr.open(tmp_path_factory.mktemp("shard"), sync_every=None) as buffer:
        task, receiver = buffer.task("a", fields=FIELDS), WriteReceiver()
        last_ids, under_way, episodes = np.array([-1]), [], [[]]
        for serial, (count, ends, events) in enumerate(writes, first_serial):
            x, zeros = task.stop + np.arange(count), np.zeros(count, int)
            receipt, mask = 5 << SERIAL_BITS | serial % (1 << SERIAL_BITS), np.ones(1, bool) if ends else None
            write = ShardWrite(
                "a", 0, receipt, {}, {("x",): x}, zeros, zeros.astype(np.uint8), last_ids, mask
            )
            under_way += [write, replace(write, is_retry=True)]
            first = receiver.store(task, under_way[-1 - len(events) % 2])
            for event in [*events, "again"]:
                if event == "restart":  # What was sent to the dead process goes with it.
                    for known in receiver._writers.values():
                        known.appender.close()
                    receiver, under_way = WriteReceiver(), under_way[-1:]
                elif event == "again":
                    assert receiver.store(task, under_way[-1]) == first
                else:
                    receiver.store(task, under_way[event % len(under_way)])
            last_ids = write.last_ids_after(first)
            episodes[-1] += x.tolist()
            episodes += [[]] * bool(ends and episodes[-1])
        assert task.read()["x"].tolist() == [x for episode in episodes for x in episode]
        assert task.episodes()["lengths"].tolist() == [len(episode) for episode in episodes[:-1]]
