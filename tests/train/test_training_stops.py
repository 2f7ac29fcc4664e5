"""Runs that must stop, and what they can then go on from."""

import pytest
import torch

from labinstruct.models.families.wan import WanFlow
from tests.support.data import edit_json
from tests.support.marks import slow
from tests.support.runs import Run, arbitrary, assert_same_training
from tests.support.server import error

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("fault", [error(500, "out of memory"), error(401, "out of memory")])
def test_a_judge_that_does_not_answer_stops_the_run_before_any_video(train, run, server, fault):
    server.respond = lambda _: fault
    result = train()
    assert result.status == 2
    assert "out of memory" in result.err
    assert not run.path.exists()
    [trial] = server.requests
    assert len(trial.images) == 5  # as many as in Level 2's videos


# Requests: 1 trial, 4 for round 0, 8 per step, then 4 for round 1.
@pytest.mark.parametrize(("healthy", "steps"), [(2, 0), (7, 0), slow(15, 1), slow(22, 2), (27, 2)])
def test_too_many_failures_stop_a_run_that_then_resumes_exactly(
    train, run, server, tmp_path, healthy, steps
):
    flags = ["--train.rounds", 2, "--judge.concurrency", 1]
    server.respond = lambda r: arbitrary(r) if len(server.requests) <= healthy else error(500)
    stopped = train(*flags)
    assert stopped.status == 1
    assert "reward.max_failure_share" in stopped.err
    assert len(run.steps) == steps

    server.respond = arbitrary
    server.requests.clear()
    assert train(*flags).status == 0
    asked = healthy + len(server.requests)
    server.requests.clear()
    unbroken = Run(tmp_path / "unbroken")
    train(*flags, out=unbroken.path)
    assert asked == len(server.requests)
    assert_same_training(run, unbroken, 2)


def test_a_finished_run_goes_on_for_more_rounds_from_any_directory(
    cli, train, run, tmp_path, monkeypatch
):
    train()
    with (run.path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"round": 2, "step": 3, "train/reward": 1}\n{"round": 2, "st')
    monkeypatch.chdir(run.path / "eval")
    assert cli("train", "../recipe.toml", "--out", "..", "--train.rounds", 2).status == 0
    unbroken = Run(tmp_path / "unbroken")
    train("--train.rounds", 2, out=unbroken.path)
    assert_same_training(run, unbroken, 2)
    assert "is past that" in train().err


def test_tasks_left_unjudged_are_listed_and_picked_up_by_a_rerun(train, run, server, tmp_path):
    lenient = ["--reward.max-failure-share", 0.5]
    server.respond = lambda r: error(500) if r.task == "dev1_L1" else arbitrary(r)
    result = train(*lenient)
    assert result.status == 1
    assert "round 0, dev, dev1_L1" in result.err
    assert run.evaluations[0]["dev/judge_failures"] == 1
    assert "dev/L1/overall" not in run.evaluations[0]

    server.respond = arbitrary
    assert train(*lenient).status == 0
    unbroken = Run(tmp_path / "unbroken")
    train(out=unbroken.path)
    assert_same_training(run, unbroken, 1)


def test_a_changed_experiment_is_refused_by_name(train, run, recipe):
    train()
    rows = run.rows
    result = train("--train.learning-rate", 0.5, "--judge.timeout", 5)
    assert result.status == 2
    assert "train.learning_rate was 0.01 and is now 0.5." in result.err
    edit_json(recipe.parent / "dev/specs/dev1_L1_spec.json", lambda d: d.update(prompt_for_gen="x"))
    assert "the tasks in data.dev changed" in train().err
    assert run.rows == rows


def test_the_users_own_recipe_is_not_overwritten(train, recipe):
    written = recipe.read_text()
    assert train(out=recipe.parent).status == 2
    assert recipe.read_text() == written


@pytest.fixture
def spoil_replay(monkeypatch):
    """Change the real model's velocity in passes that carry a gradient."""
    velocity = WanFlow.velocity

    def spoil(change):
        def spoilt(flow, latents, step):
            result = velocity(flow, latents, step)
            return change(result) if result.requires_grad else result

        monkeypatch.setattr(WanFlow, "velocity", spoilt)

    return spoil


def infinite_gradient(velocity):
    velocity.register_hook(lambda gradient: gradient * torch.inf)
    return velocity


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda velocity: velocity * 1.01, "grpo.ratio_tolerance"),
        (lambda velocity: velocity * torch.nan, "grpo.ratio_tolerance"),
        (infinite_gradient, "gradient is not finite"),
    ],
)
def test_a_wrong_gradient_never_reaches_the_weights(train, run, spoil_replay, change, message):
    train()
    [state] = (run.path / "checkpoints" / "latest").iterdir()
    saved = state.read_bytes()
    spoil_replay(change)
    result = train("--train.rounds", 2)
    assert result.status == 1
    assert message in result.err
    assert state.read_bytes() == saved
    assert len(run.steps) == 2


@pytest.mark.parametrize("objective", ["grpo", "nft"])
@pytest.mark.parametrize(("error", "status"), [(0.02, 0), (0.1, 1)])
def test_a_replay_may_differ_by_the_rounding_of_bfloat16_and_no_more(
    train, run, spoil_replay, objective, error, status
):
    """At real size the ratio is a mean over so many latents that it would notice neither."""
    spoil_replay(lambda velocity: velocity * (1 + error))
    flags = ["--model.dtype", "bfloat16", "--rollout.guidance", 5, "--grpo.ratio-tolerance", 1]
    result = train(*flags, "--train.objective", objective, "--train.steps-per-round", 1)
    assert result.status == status
    if status:
        assert "train.velocity_tolerance (0.064)" in result.err
        assert not run.steps
        assert (
            train(*flags, "--train.objective", objective, "--train.velocity-tolerance", 0.2).status
            == 0
        )
    assert run.steps[0]["train/fresh_velocity_error"] == pytest.approx(error, rel=1e-3)


def test_a_lagging_sampler_is_replayed_with_its_own_weights(train, run):
    assert train("--train.objective", "nft", "--nft.lag", 0.5).status == 0
    assert [row["train/fresh_velocity_error"] for row in run.steps] == [0, 0]
