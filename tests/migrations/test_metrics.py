"""A stored run's curves do not show a mean that unjudged videos left open."""

import pytest

from labinstruct.migrations import charted_metrics

ROW = {"round": 1, "test/pooled/overall": 40, "test/judged": 8, "test/judge_failures": 0}
ROW |= {"dev/L1/overall": 100, "dev/second_judge/pooled/overall": 50}


@pytest.mark.parametrize(
    ("more", "is_shown"),
    [
        ({"dev/judged": 4, "dev/judge_failures": 4}, False),
        ({"dev/judged": 99, "dev/judge_failures": 1}, True),
        ({"dev/judged": 4, "dev/judge_failures": 4, "dev/pooled/overall_min": 50}, True),
    ],
)
def test_only_the_open_means_of_a_row_without_bounds_are_left_out(more, is_shown):
    row = ROW | more
    assert row.keys() - charted_metrics(row).keys() == (set() if is_shown else {"dev/L1/overall"})
