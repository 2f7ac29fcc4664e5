"""Runs that must stop, and what they can then go on from."""

import math

import pytest
import torch

from labinstruct.models.families.wan import WanFlow
from tests.support.data import edit_json, write_clips
from tests.support.runs import arbitrary, assert_same_training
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


def test_too_many_failures_stop_a_run_that_then_resumes_exactly(train, run, server, unbroken):
    flags, answered = ["--train.rounds", 2, "--judge.concurrency", 1], []

    def answer_up_to(total):
        def respond(request):
            if len(answered) >= total:
                return error(500)
            answered.append(request)
            return arbitrary(request)

        server.respond = respond

    # Requests: 1 trial, 4 for round 0, 8 per step, then 4 for round 1.
    for total, steps in [(2, 0), (7, 0), (15, 1), (22, 2), (27, 2)]:
        answer_up_to(total)
        stopped = train(*flags)
        assert (stopped.status, len(run.steps)) == (1, steps)
        assert "reward.max_failure_share" in stopped.err

    answer_up_to(math.inf)
    assert train(*flags).status == 0
    expected, requests = unbroken("--train.rounds", 2)
    assert len(answered) == requests.total()
    assert_same_training(run, expected, 2)


def test_a_finished_run_goes_on_for_more_rounds_from_any_directory(
    cli, train, run, unbroken, monkeypatch
):
    train()
    with (run.path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"round": 2, "step": 3, "train/reward": 1}\n{"round": 2, "st')
    monkeypatch.chdir(run.path / "eval")
    assert cli("train", "../recipe.toml", "--out", "..", "--train.rounds", 2).status == 0
    assert_same_training(run, unbroken("--train.rounds", 2)[0], 2)
    assert "is past that" in train().err


def test_tasks_left_unjudged_are_listed_and_picked_up_by_a_rerun(train, run, server, unbroken):
    lenient = ["--reward.max-failure-share", 0.5]
    server.respond = lambda r: error(500) if r.task == "dev1_L1" else arbitrary(r)
    result = train(*lenient)
    assert result.status == 1
    assert "round 0, dev, dev1_L1" in result.err
    assert run.evaluations[0]["dev/judge_failures"] == 1
    row = run.evaluations[0]
    assert not {"dev/L1/overall", "dev/pooled/overall", "dev/pooled/overall_low"} & row.keys()
    least, most = (row[f"dev/pooled/overall_{bound}"] for bound in ("min", "max"))
    assert (least, most) == pytest.approx((row["dev/L2/overall"] / 2, least + 50))
    assert f"dev {least:.1f} to {most:.1f}" in result.err

    server.respond = arbitrary
    assert train(*lenient).status == 0
    assert_same_training(run, unbroken()[0], 1)


def test_a_changed_experiment_is_refused_by_name(train, run, recipe):
    train()
    rows = run.rows
    result = train("--train.learning-rate", 0.5, "--judge.timeout", 5)
    assert result.status == 2
    assert "train.learning_rate was 0.01 and is now 0.5." in result.err
    edit_json(recipe.parent / "dev/specs/dev1_L1_spec.json", lambda d: d.update(prompt_for_gen="x"))
    assert "content of data.dev changed" in train().err
    assert run.rows == rows


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--art.kl 1", "art.kl applies only"),
        ("--reward.overall 0 --reward.terms motion --reward.dense 0.1", "reward.dense"),
        ("--train.objective sft --reward.shuffle true", "reward.shuffle"),
    ],
)
def test_a_key_that_would_change_nothing_is_refused(train, recipe, flags, key):
    write_clips(recipe.parent / "train")
    result = train(*flags.split())
    assert (result.status, key in result.err) == (2, True)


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


def test_a_wrong_gradient_never_reaches_the_weights(train, run, spoil_replay):
    train()
    [state] = (run.path / "checkpoints" / "latest").iterdir()
    saved = state.read_bytes()
    for change, message in [
        (lambda velocity: velocity * 1.01, "grpo.ratio_tolerance"),
        (lambda velocity: velocity * torch.nan, "grpo.ratio_tolerance"),
        (infinite_gradient, "gradient is not finite"),
    ]:
        spoil_replay(change)
        result = train("--train.rounds", 2)
        assert (result.status, message in result.err) == (1, True), result.err
        assert state.read_bytes() == saved
        assert len(run.steps) == 2


@pytest.mark.parametrize(
    ("objective", "error", "status"), [("grpo", 0.02, 0), ("grpo", 0.1, 1), ("nft", 0.1, 1)]
)
def test_a_replay_may_differ_by_the_rounding_of_bfloat16_and_no_more(
    train, run, spoil_replay, objective, error, status
):
    """At real size the ratio is a mean over so many latents that it would notice neither."""
    spoil_replay(lambda velocity: velocity * (1 + error))
    flags = ["--model.dtype", "bfloat16", "--rollout.guidance", 5, "--grpo.ratio-tolerance", 1]
    flags += ["--train.objective", objective, "--train.steps-per-round", 1, "--eval.limit", 1]
    result = train(*flags)
    assert result.status == status
    if status:
        assert "train.velocity_tolerance (0.064)" in result.err
        assert not run.steps
        assert train(*flags, "--train.velocity-tolerance", 0.2).status == 0
    assert run.steps[0]["train/fresh_velocity_error"] == pytest.approx(error, rel=1e-3)
