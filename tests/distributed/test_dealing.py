"""How jobs are divided among ranks."""

from hypothesis import given
from hypothesis import strategies as st

from labinstruct.distributed.world import Job, schedule

jobs = st.lists(st.builds(Job, st.just(()), st.integers(1, 300), st.integers(0, 2), st.none()))
ranks = st.integers(1, 8)


@given(jobs, ranks, st.booleans())
def test_each_job_counts_exactly_once(jobs, ranks, sharded):
    turns = [turn for queue in schedule(jobs, ranks, sharded) for turn in queue]
    assert sorted(turn.item for turn in turns if not turn.is_padding) == list(range(len(jobs)))


@given(jobs, ranks)
def test_whole_models_need_no_padding_and_differ_by_at_most_one_job(jobs, ranks):
    queues = schedule(jobs, ranks, sharded=False)
    loads = [sum(jobs[turn.item].cost for turn in queue) for queue in queues]
    assert sum(loads) == sum(job.cost for job in jobs)
    assert max(loads) - min(loads) <= max((job.cost for job in jobs), default=0)


@given(jobs, ranks)
def test_sharded_ranks_make_the_same_passes_and_lose_at_most_a_turn_for_each_kind(jobs, ranks):
    turns = [
        [jobs[t.item] for t in turn] for turn in zip(*schedule(jobs, ranks, True), strict=True)
    ]
    assert all(len({job.passes for job in turn}) == 1 for turn in turns)
    duration = sum(max(job.cost for job in turn) for turn in turns)
    longest = {job.passes: job.cost for job in sorted(jobs, key=lambda job: job.cost)}
    assert duration <= sum(job.cost for job in jobs) / ranks + sum(longest.values())
