"""The reward is a weighted sum of terms, each built in or a user's own function."""

import numpy as np
import pytest
from PIL import Image

from labinstruct import InputError, load_tasks
from labinstruct.reward.scoring import METRICS
from labinstruct.reward.terms import RewardFunction, RewardSettings
from labinstruct.reward.verdicts import Answer, Verdict
from tests.support.runs import Run, assert_same_training

MY_REWARDS = """
SCALE = 255

def bright(task, video, answers):
    assert video.dtype == "uint8" and video.shape[3] == 3 and len(answers) == len(task.checklist)
    return video.mean() / SCALE
"""
TERMS = """
[reward]
overall = 0.5

[[reward.terms]]
function = "my_rewards.py:bright"
weight = 2

[[reward.terms]]
function = "passed_share"
weight = -1
"""


@pytest.fixture
def with_terms(recipe):
    recipe.write_text(recipe.read_text() + TERMS)
    (code := recipe.with_name("my_rewards.py")).write_text(MY_REWARDS)
    return code


def reward_of(task, video, *functions):
    answers = [Answer(item, Verdict.YES, None, "") for item in task.checklist]
    settings = RewardSettings(overall=0, terms=[{"function": name} for name in functions])
    return RewardFunction(settings)(task, lambda: video, answers)


def test_the_built_in_terms_on_known_videos(data):
    task = load_tasks(data)[0]
    Image.new("RGB", (8, 8), (0, 0, 0)).save(task.first_frame)
    flicker = np.stack([np.full((8, 8, 3), value, np.uint8) for value in (0, 255, 0, 51)])
    reward = reward_of(task, flicker, "motion", "first_frame_similarity", "passed_share", *METRICS)
    expected = {"motion": 2.2 / 3, "first_frame_similarity": 0.7, "passed_share": 1}
    assert reward.terms == pytest.approx(expected | dict.fromkeys(METRICS, 1))
    assert reward.total == pytest.approx(sum(reward.terms.values()))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return 1 / 0", "raised ZeroDivisionError"),
        ("return float('nan')", "returned nan"),
        ("return float('inf')", "returned inf"),
        ("pass", "returned None"),
        ("return '1'", "returned '1'"),
        ("video[0] = 0", "read-only"),
    ],
)
def test_a_term_that_gives_no_number_is_a_failure(data, tmp_path, body, reason):
    (tmp_path / "bad.py").write_text(f"def bad(task, video, answers):\n    {body}\n")
    video = np.zeros((2, 8, 8, 3), np.uint8)
    assert reason in reward_of(load_tasks(data)[0], video, f"{tmp_path}/bad.py:bad").reason


def test_a_function_with_other_parameters_is_refused():
    with pytest.raises(InputError, match="function\\(task, video, answers\\)"):
        RewardFunction(RewardSettings(terms=[{"function": "math:sqrt"}]))


def test_terms_are_summed_logged_and_named_on_the_card(cli, train, run, with_terms, tmp_path):
    assert train().status == 0
    for row in run.steps:
        terms = [row[f"train/reward/{name}"] for name in ("overall", "bright", "passed_share")]
        assert all(terms)
        assert row["train/reward"] == pytest.approx(np.dot(terms, [0.5, 2, -1]))

    with_terms.write_text("raise SystemExit('reading a run must import nothing')")
    assert cli("report", run.path).status == 0
    assert cli("export", run.path, "--out", tmp_path / "export").status == 0
    card = (tmp_path / "export" / "README.md").read_text()
    assert "0.5 * `overall` + 2 * `my_rewards.py:bright` + -1 * `passed_share`" in card
    assert str(tmp_path) not in card


@pytest.mark.thorough
def test_a_failing_term_takes_its_rollout_out_of_the_group(train, run, with_terms):
    with_terms.write_text(
        "calls = []\n"
        "def bright(task, video, answers):\n"
        "    calls.append(1)\n"
        "    return float('nan') if len(calls) == 1 else 1\n"
    )
    result = train("--train.steps-per-round", 1)
    [row] = run.steps
    assert (result.status, row["train/term_failures"], row["train/reward/bright"]) == (0, 1, 1)
    assert "the reward term bright returned nan" in result.err


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("missing.py:bright", "there is no file"),
        ("math:bright", "defines no bright"),
        ("no_such_package.rewards:bright", "ModuleNotFoundError"),
        ("speed", "not a built-in term"),
    ],
)
def test_a_wrong_path_exits_with_2_before_weights_load(train, run, monkeypatch, function, cause):
    monkeypatch.delattr("labinstruct.train.policy.load_family")
    result = train("--reward.terms", f"{function}=0.2")
    assert (result.status, cause in result.err, run.path.exists()) == (2, True, False)


@pytest.mark.thorough
def test_a_changed_term_refuses_to_resume_by_name(train, run, with_terms, tmp_path):
    assert train().status == 0
    mine = f"{with_terms}:bright"
    for terms, cause in [
        (f"{mine}=3,passed_share=-1", "the weight of the reward term bright was 2 and is now 3"),
        (f"{mine}=2", "the reward term passed_share was removed"),
        (f"{mine}=2,passed_share=-1,motion", "the reward term motion was added"),
    ]:
        result = train("--train.rounds", 2, "--reward.terms", terms)
        assert (result.status, cause in result.err) == (2, True)
    with_terms.write_text(MY_REWARDS.replace("255", "128"))
    assert "the code of the reward term bright changed" in train("--train.rounds", 2).err

    with_terms.write_text(f"# A comment.\n{MY_REWARDS}\ndef unrelated(): ...\n")
    assert train("--train.rounds", 2).status == 0
    unbroken = Run(tmp_path / "unbroken")
    assert train("--train.rounds", 2, out=unbroken.path).status == 0
    assert_same_training(run, unbroken, 2)
