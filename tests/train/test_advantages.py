from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labinstruct.train.curriculum import tasks_of_step
from labinstruct.train.objectives.grpo import clipped_loss
from labinstruct.train.update import group_advantages

rewards = st.lists(st.integers(-20, 20).map(lambda n: n / 20), min_size=2, max_size=16)


def test_advantages_are_standard_scores():
    assert group_advantages([0, 0, 1, 1]) == pytest.approx([-1, -1, 1, 1], abs=1e-3)
    assert max(group_advantages([1] + [0] * 99)) == 5


@given(rewards)
def test_advantages_centre_on_zero_and_keep_the_order(group):
    result = group_advantages(group)
    assert fmean(result) == pytest.approx(0, abs=1e-9)
    assert [a for _, a in sorted(zip(group, result, strict=True))] == sorted(result)


@given(rewards, st.data())
def test_an_unjudged_video_leaves_its_group(group, data):
    at = data.draw(st.integers(0, len(group)))
    result = group_advantages([*group[:at], None, *group[at:]])
    assert result.pop(at) is None
    assert result == group_advantages(group)


@pytest.mark.parametrize("group", [[0.1] * 3, [0.7, None], [None, None]])
def test_ties_and_lone_videos_carry_no_signal(group):
    assert not any(group_advantages(group))


@pytest.mark.parametrize(
    ("ratio", "advantage", "gradient"),
    [(1.0, 2, -2), (1.3, 2, 0), (0.7, 2, -2), (0.7, -2, 0), (1.3, -2, 2)],
)
def test_the_clip_stops_only_moves_that_have_gone_far_enough(ratio, advantage, gradient):
    ratio = torch.tensor(ratio, requires_grad=True)
    clipped_loss(ratio, torch.tensor(advantage), clip=0.2).backward()
    assert ratio.grad == gradient


@given(st.integers(1, 12), st.integers(1, 20), st.integers())
def test_every_task_is_drawn_once_before_any_is_drawn_again(tasks, count, seed):
    pool = list(range(tasks))
    drawn = [t for step in range(1, 2 * tasks + 1) for t in tasks_of_step(pool, count, seed, step)]
    assert sorted(drawn[:tasks]) == sorted(drawn[tasks : 2 * tasks]) == pool
