import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from labinstruct.analysis.statistics import cohens_kappa, ranks, spearman
from labinstruct.eval.intervals import mean_intervals, score_intervals

scores = st.lists(st.integers(0, 10).map(lambda n: 10.0 * n), min_size=5, max_size=12)
either_kind = pytest.mark.parametrize("intervals", [mean_intervals, score_intervals])


def own_clusters(count):
    return [f"{number:03}" for number in range(count)]


def coverage(intervals, truth):
    low, high = np.transpose(intervals)
    return np.mean((low <= truth) & (truth <= high))


def test_independent_tasks_get_scipys_t_interval():
    values = np.random.default_rng(0).exponential(20, 7)
    [ours] = mean_intervals(values[:, None], own_clusters(7))
    assert ours == pytest.approx(tuple(scipy.stats.ttest_1samp(values, 0).confidence_interval()))


@pytest.mark.parametrize("passed", [0, 300, 2000])
def test_many_tasks_that_pass_or_fail_get_scipys_wilson_interval(passed):
    [ours] = score_intervals(100 * (np.arange(2000) < passed)[:, None], own_clusters(2000))
    theirs = scipy.stats.binomtest(passed, 2000).proportion_ci(method="wilson")
    assert ours == pytest.approx((100 * theirs.low, 100 * theirs.high), abs=0.005)


@either_kind
@given(scores)
def test_more_clips_of_the_same_sources_do_not_narrow_the_interval(intervals, values):
    rows, clusters = [[value] for value in values], own_clusters(len(values))
    assert np.allclose(intervals(rows * 4, clusters * 4), intervals(rows, clusters))


@given(scores, st.randoms())
def test_a_scores_interval_holds_the_mean_within_the_scale_in_any_order(values, random):
    rows = list(zip([[value] for value in values], own_clusters(len(values)), strict=True))
    shuffled = random.sample(rows, len(rows))
    [(low, high)] = interval = score_intervals(*zip(*rows, strict=True))
    assert np.allclose(score_intervals(*zip(*shuffled, strict=True)), interval)
    assert 0 <= low <= np.mean(values) <= high <= 100


@pytest.mark.parametrize("sources", [8, 81])
def test_intervals_cover_95_percent_where_independent_tasks_would_not(sources):
    random = np.random.default_rng(1)
    source = np.repeat(np.arange(sources), random.integers(1, 5, sources))
    values = 100 * random.beta(0.5, 1, (sources, 8000))[source]
    values *= random.uniform(0.6, 1, values.shape)
    clusters, truth = list(map(str, source)), 80 / 3
    assert 0.93 < coverage(score_intervals(values, clusters), truth) < 0.96
    assert coverage(score_intervals(values, own_clusters(len(source))), truth) < 0.85


def test_intervals_over_three_seeds_cover_95_percent_where_those_over_tasks_would_not():
    random = np.random.default_rng(2)
    sides = random.normal(0, 3, (2, 3, 1, 4000)) + random.normal(0, 15, (2, 3, 80, 4000))
    gain = sides[1].mean(0) - sides[0].mean(0) + random.normal(0, 10, (80, 4000))
    assert 0.935 < coverage(mean_intervals(gain, own_clusters(80), sides), 0) < 0.965
    assert coverage(mean_intervals(gain, own_clusters(80)), 0) < 0.8


@either_kind
def test_too_few_sources_give_no_interval(intervals):
    assert intervals([[1.0], [2.0]] * 4, list("abcdabcd")) is None


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=12))
def test_ranks_and_their_correlation_are_scipys(pairs):
    first, second = zip(*pairs, strict=True)
    assert ranks(first) == scipy.stats.rankdata([-value for value in first]).tolist()
    if len(set(first)) > 1 and len(set(second)) > 1:
        assert spearman(first, second) == pytest.approx(scipy.stats.spearmanr(first, second)[0])
    else:
        assert spearman(first, second) is None


def test_kappa():
    table = {"yy": 20, "yn": 5, "ny": 10, "nn": 15}
    pairs = [tuple(both) for both, count in table.items() for _ in range(count)]
    assert cohens_kappa(pairs) == pytest.approx((0.7 - 0.5) / (1 - 0.5))
    assert cohens_kappa([("y", "y"), ("y", "n")]) == 0
    assert cohens_kappa([("y", "y")] * 3) is None


def test_the_interval_of_two_paired_seeds_covers_95_percent():
    random = np.random.default_rng(0)
    gains = random.normal(0, 30, (2, 200, 4000)) + random.normal(0, 4, (2, 1, 4000))
    assert coverage(mean_intervals(gains.mean(0), own_clusters(200), [gains]), 0) > 0.945
