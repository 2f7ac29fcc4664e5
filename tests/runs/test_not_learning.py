"""A run that cannot learn stops, and says which key to change. A healthy one goes on."""

import json
from random import Random
from unittest.mock import patch

import pytest

from labinstruct.runs.diagnosis import diagnose
from labinstruct.train.monitor.wandb_logger import WandbLogger
from tests.support.data import reply
from tests.support.runs import arbitrary
from tests.support.server import completion

RECIPE = {
    "reward": {"overall": 1, "dense": 0},
    "rollout": {"tasks_per_step": 8},
    "train": {"objective": "grpo", "learning_rate": 1e-4, "max_grad_norm": 1, "warmup_steps": 0},
}
HEALTHY = {"no_signal_share": 0.4, "passing_share": 0, "diversity": 5, "adapter_change": 0.01}
HEALTHY |= {"grad_norm": 0.1, "L1/groups": 8, "L1/overall": 30, "pooled/overall": 30}
SIXTEEN_GROUPS = ["--rollout.tasks-per-step", 8, "--rollout.group-size", 2, "--eval.limit", 1]
SIXTEEN_GROUPS += ["--data.level", "L1", "--rollout.steps", 2, "--eval.steps", 2]


def step(number, **changes):
    metrics = {f"train/{name}": value for name, value in (HEALTHY | changes).items()}
    return {"round": (number + 3) // 4, "step": number} | metrics


def evaluated(number, overall, **more):
    key = "dev/pooled/overall"
    row = {key: overall, f"{key}_low": overall - 12, f"{key}_high": overall + 12}
    return (
        {"round": number, "step": 4 * number, "dev/judged": 64, "dev/L1/overall": overall}
        | row
        | more
    )


def first_stop(steps, start=None, recipe=RECIPE):
    """Return the first step that has a finding, and that finding."""
    for count in range(1, len(steps) + 1):
        if found := diagnose([start or evaluated(0, 30), *steps[:count]], recipe):
            return count, found[0]
    return None


@pytest.mark.parametrize(
    ("changes", "stop", "key"),
    [
        ({"no_signal_share": 1, "diversity": 0}, "ties", "rollout.noise_level"),
        ({"no_signal_share": 0.9, "pooled/overall": 0}, "ties", "reward.dense"),
        ({"no_signal_share": 1, "passing_share": 0.5}, "ties", "rollout.group_size"),
        ({"adapter_change": 1e-7}, "still_adapter", "train.learning_rate"),
        ({"adapter_change": 1e-7, "grad_norm": 1e9}, "still_adapter", "train.max_grad_norm"),
        ({"L1/overall": 0}, "weak_rollouts", "rollout.steps"),
    ],
)
def test_a_fault_is_found_after_16_groups_and_names_its_key(changes, stop, key):
    at, finding = first_stop([step(n, **changes) for n in range(1, 5)])
    assert (at, finding.key, finding.is_success) == (2, f"stop.{stop}", False)
    assert key in finding.remedy


def test_late_ties_are_found_and_other_keys_get_a_fresh_count():
    steps = [step(n, no_signal_share=0.4 if n <= 200 else 1) for n in range(1, 221)]
    assert 200 < first_stop(steps)[0] <= 216
    assert not diagnose(steps, RECIPE, counted_from=219)
    assert diagnose(steps, RECIPE, counted_from=218)


def test_luck_seldom_stops_a_healthy_run():
    """Six in ten groups tie, and every score is 0 or 100, which is the widest spread."""

    def is_stopped(random):
        def share(chance):
            return sum(random.random() < chance for _ in range(8)) / 8

        drawn = ({"no_signal_share": share(0.6), "L1/overall": 100 * share(0.2)} for _ in range(60))
        steps = [step(n, **changes) for n, changes in enumerate(drawn, 1)]
        return first_stop(steps, evaluated(0, 20)) is not None

    assert sum(is_stopped(Random(seed)) for seed in range(100)) <= 5


def test_rollouts_are_not_weak_for_their_level_their_tasks_or_their_unjudged_videos():
    hard = [step(n, **{"L1/groups": 0, "L2/groups": 8, "L2/overall": 5}) for n in range(1, 17)]
    assert not first_stop(hard, evaluated(0, 60, **{"dev/L2/overall": 6}))

    low = [step(n, **{"L1/overall": 4}) for n in range(1, 17)]
    easier_test = evaluated(0, 5, **{"final/L1/overall": 40, "test/L1/overall": 35})
    assert not first_stop(low, easier_test)
    _, finding = first_stop(low, easier_test | {"test/L1/overall": 4})
    assert "40.0 on test in the final evaluation" in finding.reason

    for row in low:
        row |= {"train/L1/overall_min": row.pop("train/L1/overall"), "train/L1/overall_max": 29}
    assert not first_stop(low, evaluated(0, 80))


def test_a_lucky_dev_set_of_two_tasks_does_not_make_rollouts_weak():
    steps = [step(n, **{"L1/overall": 23}) for n in range(1, 17)]
    lucky = evaluated(0, 71) | {"dev/judged": 2, "test/judged": 40}
    assert not first_stop(steps, lucky | {"test/L1/overall": 35})
    assert first_stop(steps, lucky | {"test/L1/overall": 70})[0] == 2


def test_a_warm_up_is_not_a_lack_of_movement():
    warming = RECIPE | {"train": RECIPE["train"] | {"warmup_steps": 9}}
    steps = [step(n, adapter_change=1e-7) for n in range(1, 13)]
    assert first_stop(steps, recipe=warming)[0] == 11


@pytest.mark.parametrize(
    ("dev", "stops"), [((30, 60, 30, 30), True), ((30, 60, 60, 30), False), ((60, 40, 40), False)]
)
def test_dev_must_fall_clearly_in_two_rounds(dev, stops):
    findings = diagnose([evaluated(n, overall) for n, overall in enumerate(dev)], RECIPE)
    assert [finding.key for finding in findings] == ["stop.fall_on_dev"] * stops


def stops_of(run):
    stops = json.loads((run.path / "stops.json").read_text())["stops"]
    return [(stop["outcome"], stop["step"], stop["changes"]) for stop in stops]


@pytest.mark.thorough
def test_ties_stop_a_run_which_goes_on_with_other_keys_or_is_overruled(cli, train, run, server):
    server.respond = lambda _: completion(reply(q03="no"))
    flags = [*SIXTEEN_GROUPS, "--train.steps-per-round", 5]
    stopped = train(*flags, "--rollout.noise-level", 1e-5)
    assert (stopped.status, len(run.steps)) == (1, 2)
    assert "Raise rollout.noise_level" in stopped.err
    assert "stopped after step 2" in (run.path / "report.html").read_text()

    server.requests.clear()
    again = train(*flags, "--rollout.noise-level", 1e-5)
    assert (again.status, "stop.ties" in again.err, server.requests) == (1, True, [])
    assert train(*flags, "--train.steps-per-round", 6).status == 2

    flags += ["--rollout.group-size", 3]
    assert (train(*flags).status, len(run.steps)) == (1, 4)
    assert train(*flags, "--stop.ties", "false").status == 0
    assert [row["train/rollouts"] for row in run.steps] == [16, 32, 56, 80, 104]
    changes = [
        "rollout.group_size was 2 and is now 3",
        "rollout.noise_level was 1e-05 and is now 0.7",
    ]
    assert stops_of(run) == [("stopped", 2, changes), ("stopped", 4, []), ("overruled", 4, [])]
    assert train(*flags, "--stop.ties", "false", "--rollout.noise-level", 0.5).status == 2

    assert cli("export", run.path, "--out", run.path / "adapter").status == 0
    card = (run.path / "adapter/README.md").read_text()
    assert "stop.ties" in card and "other keys after step 2" in card


@pytest.mark.thorough
def test_a_run_whose_rollouts_all_pass_ends_with_its_final_evaluation(train, run, server):
    server.respond = lambda _: completion(reply())
    for _ in range(2):
        result = train(*SIXTEEN_GROUPS, "--train.rounds", 9, "--final-eval.limit", 1)
        assert (result.status, "pass every item" in result.err) == (0, True)
        assert (len(run.steps), stops_of(run)) == (2, [("ended", 2, [])])
    assert run.evaluations[1]["final/pooled/overall"] == 100


@pytest.mark.thorough
def test_rollouts_far_below_round_0_stop_a_run(train, run, server):
    def ruined(request):
        if not request.task.startswith("train"):
            return completion(reply())
        return arbitrary(request) if len(server.requests) % 9 == 0 else completion(reply(q01="no"))

    server.respond = ruined
    with patch.object(WandbLogger, "alert") as alert:
        result = train(*SIXTEEN_GROUPS, "--train.steps-per-round", 9)
    assert alert.call_args_list[0].args[0] == "stop.weak_rollouts"
    assert (result.status, len(run.steps)) == (1, 2)
    assert "where round 0 has 100.0 on dev" in result.err
