"""A run that is not learning says so, with the likely cause and the key to change."""

import re

import pytest

from labinstruct.runs.diagnosis import diagnose
from tests.support.data import reply
from tests.support.runs import arbitrary
from tests.support.server import completion

RECIPE = {
    "data": {},
    "rollout": {"tasks_per_step": 8},
    "train": {"objective": "grpo", "rounds": 3, "steps_per_round": 4},
}
RECIPE["train"] |= {"learning_rate": 1e-4, "max_grad_norm": 1}
HEALTHY = {"reward": 0.3, "no_signal_share": 0.4, "diversity": 5, "pooled/overall": 30}
HEALTHY |= {"adapter_change": 0.01, "grad_norm": 0.1}


def rows(dev=(30, 40, 50, 60), **changes):
    metrics = {f"train/{name}": value for name, value in (HEALTHY | changes).items()}
    steps = [{"round": (n + 3) // 4, "step": n} | metrics for n in range(1, 13)]
    key = "dev/pooled/overall"
    rounds = [{"round": n, "step": 4 * n, key: x, f"{key}_low": x - 12} for n, x in enumerate(dev)]
    return steps + rounds


def test_a_healthy_run_and_a_dip_within_the_interval_get_no_warning():
    assert diagnose(rows(), RECIPE) == diagnose(rows(dev=(30, 50, 39, 45)), RECIPE) == []


def test_steps_without_rewards_are_checked_only_for_movement():
    def supervised(change):
        metrics = {"train/loss": 0.1, "train/adapter_change": change, "train/grad_norm": 0.1}
        steps = [{"round": 1, "step": n} | metrics for n in range(1, 5)]
        return [finding.symptom for finding in diagnose(steps + rows()[12:], RECIPE)]

    assert (supervised(0.01), supervised(1e-7)) == ([], ["no movement"])


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"no_signal_share": 1, "diversity": 0}, "rollout.noise_level"),
        ({"no_signal_share": 1, "pooled/overall": 0, "dev": [0]}, "reward.dense"),
        ({"no_signal_share": 1, "pooled/overall": 100}, "data.train"),
        ({"no_signal_share": 1}, "rollout.group_size"),
        ({"adapter_change": 1e-7}, "train.learning_rate"),
        ({"adapter_change": 1e-7, "grad_norm": 1e9}, "train.max_grad_norm"),
        ({"pooled/overall": 4}, "rollout.steps"),
    ],
)
def test_a_symptom_is_found_in_the_first_steps_and_names_its_key(changes, key):
    first, *later = diagnose(rows(**changes), RECIPE)
    assert (first.row["step"], key in first.text) == (2, True)
    assert len(later) <= 2  # once in each round


def test_a_warm_up_is_not_a_lack_of_movement():
    warming = RECIPE | {"train": RECIPE["train"] | {"warmup_steps": 9}}
    assert [f.row["step"] for f in diagnose(rows(adapter_change=1e-7), warming)] == [10]


def test_groups_that_all_tie_are_reported_in_the_terminal_and_the_report(train, run, server):
    server.respond = lambda _: completion(reply(q03="no"))
    result = train("--rollout.noise-level", 0.00001)
    for text in (result.err, (run.path / "report.html").read_text()):
        assert re.search(r"No learning signal.*Raise rollout\.noise_level", text)


@pytest.mark.thorough
def test_a_tiny_learning_rate_is_reported(train):
    assert "The adapter is not moving" in train("--train.learning-rate", 1e-9).err


@pytest.mark.thorough
def test_a_fall_on_dev_is_reported_in_its_round(train, run, server):
    def worse_after_training(request):
        if not request.task.startswith("dev"):
            return arbitrary(request)
        return completion(reply(q03="no") if run.checkpoint(1).exists() else reply())

    server.respond = worse_after_training
    result = train()
    for text in (result.err, (run.path / "report.html").read_text()):
        assert "Overall on dev fell from 100.0 in round 0" in text
    line = r"step 1: reward \S+, no signal .*, KL \S+, gradient norm \S+, \S+ s, \d+:\d\d:\d\d left"
    assert re.search(line, result.err)
