from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from labinstruct.data.task import Dimension, Importance, Item
from labinstruct.reward.scoring import passed_share, reward, score
from labinstruct.reward.verdicts import Answer, Verdict


def answer(dimension, importance, verdict):
    item = Item(qa_id="q", dimension=dimension, importance=importance, question="?")
    return Answer(item, Verdict(verdict))


checklists = st.lists(
    st.builds(answer, *map(st.sampled_from, (Dimension, Importance, Verdict))),
    min_size=1,
    max_size=12,
)


def test_the_protocols_example():
    figures = score(
        [
            answer("Action Fidelity", "critical", "no"),
            answer("State Correctness", "standard", "unjudgeable"),
            answer("Object Consistency", "critical", "yes"),
        ]
    )
    assert asdict(figures) == pytest.approx(
        {
            "object_consistency": 1,
            "action_fidelity": 0.5,
            "state_correctness": 0.6667,
            "physical_plausibility": 1,
            "core": 0.7598,
            "completion": 0.5,
            "scene_gate": 1,
            "safety_gate": 1,
            "overall": 0.3799,
        },
        abs=1e-4,
    )


def test_weights_add_up_within_a_dimension():
    missed = [answer("Physical Plausibility", importance, "no") for importance in Importance]
    assert score(missed).physical_plausibility == pytest.approx(1 / 2.75)


@pytest.mark.parametrize(("misses", "completion"), [(0, 1), (1, 0.5), (2, 0), (3, 0)])
def test_critical_items_of_a_gate_count_for_completion(misses, completion):
    assert (
        score([answer("Visual Safety", "critical", "unjudgeable")] * misses).overall == completion
    )


@pytest.mark.parametrize(
    ("dimension", "gates"), [("Scene Consistency", (0, 1)), ("Visual Safety", (1, 0))]
)
def test_only_a_no_closes_a_gate(dimension, gates):
    closed = score([answer(dimension, "supplementary", "no")])
    assert (closed.scene_gate, closed.safety_gate, closed.core, closed.overall) == (*gates, 1, 0)
    assert score([answer(dimension, "standard", "unjudgeable")]).overall == 1


@given(checklists, st.data())
def test_passing_one_more_item_never_lowers_a_figure_or_the_reward(answers, data):
    better = list(answers)
    index = data.draw(st.integers(0, len(answers) - 1))
    better[index] = replace(answers[index], verdict=Verdict.YES)
    before, after = asdict(score(answers)), asdict(score(better))
    assert all(0 <= before[figure] <= after[figure] <= 1 for figure in before)
    assert reward(better, dense=0.5) >= reward(answers, dense=0.5)


@given(checklists, st.randoms())
def test_the_order_of_items_changes_nothing(answers, random):
    assert score(random.sample(answers, len(answers))) == score(answers)


@given(checklists)
def test_the_plain_reward_is_overall(answers):
    assert reward(answers) == score(answers).overall


@given(checklists, checklists, st.floats(0, 1))
def test_the_dense_term_never_lifts_a_video_above_a_better_one(first, second, dense):
    worse, better = sorted((first, second), key=lambda answers: score(answers).overall)
    if score(worse).overall < score(better).overall:
        assert reward(worse, dense) < reward(better, dense)


def test_the_dense_term_orders_videos_that_score_zero():
    def passing(count):
        return [
            answer("Action Fidelity", "critical", "yes" if n < count else "no") for n in range(4)
        ]

    assert [reward(passing(count)) for count in range(3)] == [0, 0, 0]
    assert [reward(passing(count), dense=0.2) for count in range(3)] == pytest.approx(
        [-0.2, -0.15, -0.1]
    )


def test_the_passed_share_is_weighted_and_counts_only_yes():
    answers = [
        answer("Action Fidelity", "critical", "yes"),
        answer("State Correctness", "standard", "unjudgeable"),
        answer("Visual Safety", "supplementary", "no"),
    ]
    assert passed_share(answers) == 1 / 1.75
