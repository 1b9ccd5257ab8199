"""`IdRuns` does what a set of numbers does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmreplay._util.id_runs import IdRuns

RUNS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=5)


@given(RUNS, RUNS, st.integers(0, 15), st.integers(15, 35))
def test_it_agrees_with_a_set(first, second, start, stop):
    runs, others = IdRuns(first), IdRuns(second)
    ids, other_ids = ({id for run in each for id in range(*run)} for each in (first, second))
    span = set(range(start, stop))
    for found, expected in [
        (runs | others, ids | other_ids),
        (runs - others, ids - other_ids),
        (runs.within(start, stop), ids & span),
        (runs.gaps(start, stop), span - ids),
    ]:
        assert found.members().tolist() == found.at(np.arange(len(found))).tolist() == sorted(expected)
    assert runs.count(start, stop) == len(ids & span)
    is_member = [id in ids for id in range(start, stop)]
    assert runs.mask(start, stop).tolist() == runs.contains(np.arange(start, stop)).tolist() == is_member
    not_ids = sorted(set(range(40)) - ids)
    assert runs.others_at(np.arange(len(not_ids))).tolist() == not_ids
    assert runs.next_other(start) == min(id for id in not_ids if id >= start)
