import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from labinstruct.eval.analysis.statistics import bootstrap, cohens_kappa, ranks, spearman

scores = st.lists(st.integers(0, 10).map(float), min_size=5, max_size=12)


def own_clusters(count):
    return [f"{number:03}" for number in range(count)]


def test_independent_tasks_get_scipys_interval():
    values = np.random.default_rng(0).exponential(20, 200)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0)
    [ours] = bootstrap(values[:, None], own_clusters(200))
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.2)


@given(scores)
def test_more_clips_of_the_same_sources_do_not_narrow_the_interval(values):
    rows, clusters = [[value] for value in values], own_clusters(len(values))
    assert np.allclose(bootstrap(rows * 4, clusters * 4), bootstrap(rows, clusters))


@given(scores, st.randoms())
def test_the_order_of_tasks_makes_no_difference(values, random):
    rows = list(zip([[value] for value in values], own_clusters(len(values)), strict=True))
    shuffled = random.sample(rows, len(rows))
    [(low, high)] = interval = bootstrap(*zip(*rows, strict=True))
    assert bootstrap(*zip(*shuffled, strict=True)) == interval
    assert min(values) <= low <= np.mean(values) <= high <= max(values)


def test_intervals_cover_the_truth_where_resampling_by_task_would_not():
    random = np.random.default_rng(1)
    source = np.repeat(np.arange(81), random.integers(1, 5, 81))
    values = random.normal(0, 1, (81, 600))[source] + random.normal(0, 0.3, (len(source), 600))

    def coverage(clusters):
        return np.mean([low < 0 < high for low, high in bootstrap(values, clusters)])

    assert 0.9 < coverage(list(map(str, source))) < 0.975
    assert coverage(own_clusters(len(source))) < 0.85


def test_too_few_sources_give_no_interval():
    assert bootstrap([[1.0], [2.0]] * 4, list("abcdabcd")) is None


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
