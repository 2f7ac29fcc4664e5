from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from labinstruct.distributed.world import balance

counts = st.integers(1, 8)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), counts, counts)
def test_no_process_is_ahead_of_another_by_more_than_one_item(costs, processes, phases):
    totals = [0] * processes
    for owner, cost in zip(balance(costs, processes, phases), costs, strict=True):
        totals[owner] += cost
    assert max(totals) - min(totals) <= max(costs)


def test_each_update_has_work_for_every_process():
    for processes, updates in [(8, 2), (6, 2), (2, 2), (4, 4)]:
        owners = balance([97] * processes * updates, processes, updates)
        for update in range(updates):
            assert Counter(owners[update::updates]) == Counter(range(processes))
