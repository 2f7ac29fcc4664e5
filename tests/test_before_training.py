"""`train --dry-run` and `train --smoke`."""

import shutil

import pytest

from labinstruct.train.grpo import Grpo
from tests.support.data import reply, write_tasks
from tests.support.server import JudgeServer, completion, error

PRICES = ["--judge.input-price", 2, "--judge.output-price", 10]


@pytest.fixture
def weightless(tiny_wan, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return ["--model.path", shutil.copytree(tiny_wan(), tmp_path / "weightless", ignore=ignore)]


def test_a_dry_run_counts_what_the_run_then_does(train, run, server, weightless):
    flags = ["--rollout.tasks-per-step", 3, "--train.steps-per-round", 1, "--eval.samples", 2]
    ahead = train(*flags, *PRICES, *weightless, "--judge.votes", 2, "--dry-run", "--json").json
    assert (server.requests, run.path.exists()) == ([], False)

    assert train(*flags).status == 0
    assert ahead["rollouts"] == len(list(run.path.glob("rollouts/**/*.mp4"))) == 12
    assert ahead["evaluation_videos"] == len(list(run.path.glob("eval/**/*.mp4"))) == 16
    assert (ahead["requests"], ahead["evaluation_share"]["requests"]) == (56, 16 / 28)
    assert ahead["cost"] == (2 * ahead["input_tokens"] + 10 * ahead["output_tokens"]) / 1e6 > 0


def test_a_dry_run_charges_for_the_tasks_that_will_be_drawn(train, run):
    """Of two tasks with videos of unequal length, a run of one group draws one."""
    one_group = ["--rollout.tasks-per-step", 1, "--train.steps-per-round", 1]

    def tokens(*flags):
        return train(*one_group, *flags, "--dry-run", "--json").json["training"]["input_tokens"]

    by_level = {level: tokens("--data.level", level) for level in ("L1", "L2")}
    ahead = tokens()
    train(*one_group)
    [drawn] = run.path.glob("rollouts/*/*/*/*")
    assert by_level["L1"] < by_level["L2"]
    assert ahead == by_level[drawn.name[-2:]]


def test_a_dry_run_needs_no_folder_and_warns_of_the_cap(cli, recipe):
    result = cli("train", recipe, "--dry-run", "--judge.max-total-tokens", 100)
    assert result.status == 0
    assert "16 rollouts in 2 steps" in result.out
    assert "over judge.max_total_tokens (100)" in result.out
    assert "--out is missing" in cli("train", recipe).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rollout.frames", 6], "use 5 or 9"),
        (["--data.dev", "nowhere"], "nowhere"),
        (["--model.path", "nowhere"], "is not a diffusers pipeline"),
        (["--smoke"], "Give one of them"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(train, flags, message):
    result = train("--dry-run", *flags)
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_dry_run_finds_a_judge_that_is_down_or_refuses_the_key(train, server):
    server.listing_status = 401
    assert "Check OPENAI_API_KEY" in train("--dry-run").err
    with JudgeServer() as stopped:
        pass
    result = train("--dry-run", "--judge.base-url", stopped.url)
    assert (result.status, "does not answer" in result.err) == (2, True)
    assert "16 rollouts" in result.out


def test_a_dry_run_finds_a_local_judge_that_is_no_model(cli, recipe, server, tmp_path):
    recipe.write_text(recipe.read_text().replace(f'base_url = "{server.url}"', ""))
    result = cli("train", recipe, "--dry-run", "--judge.model", tmp_path / "dev")
    assert (result.status, "cannot be loaded" in result.err) == (2, True)


def test_a_smoke_run_projects_from_one_step_and_one_video(train, run, server):
    result = train("--smoke", "--json", "--train.rounds", 4, "--judge.concurrency", 512)
    measured, folder = result.json, run.path / "smoke-1"
    assert result.status == 0
    assert len(list(folder.glob("rollouts/**/*.mp4"))) == 8
    assert [video.parent.name for video in folder.glob("eval/**/*.mp4")] == ["dev2_L2"]
    assert 0.1 < measured["peak_host_gb"] < 100

    assert measured["training_hours"] == pytest.approx(8 * measured["step_seconds"] / 3600)
    videos = 5 * 2 * (1 + 5 / 9)  # rounds 0 to 4; dev and test; 9 frames and 5
    assert measured["evaluation_hours"] == pytest.approx(videos * measured["video_seconds"] / 3600)
    assert measured["projected_hours"] == measured["training_hours"] + measured["evaluation_hours"]


def test_a_smoke_run_leaves_the_run_as_it_would_have_been(train, run, server, tmp_path):
    assert "Projected" in train("--smoke").out
    asked = len(server.requests)
    assert train("--smoke").status == 0
    assert len(server.requests) == 2 * asked

    plain = type(run)(tmp_path / "plain")
    assert train().status == train(out=plain.path).status == 0
    assert run.untimed_rows == plain.untimed_rows


def test_a_smoke_run_goes_backward_through_the_longest_video_even_if_groups_tie(
    train, run, server, tmp_path, monkeypatch
):
    server.respond = lambda request: completion(reply())
    passes, losses = [], Grpo.losses
    monkeypatch.setattr(Grpo, "losses", lambda *given: passes.append(1) or losses(*given))
    data = write_tasks(tmp_path / "mostly-short", "m", ["L1"] * 30 + ["L2"])
    assert train("--smoke", "--data.train", data, "--rollout.tasks-per-step", 1).status == 0
    assert [task.name for task in run.path.glob("smoke-1/rollouts/*/*/*/*")] == ["m31_L2"]
    assert passes == [1]


def test_a_smoke_run_whose_rollouts_are_all_unjudged_projects_nothing(train, server):
    server.respond = lambda request: error(500) if server.requests[1:] else completion(reply())
    result = train("--smoke")
    assert (result.status, result.out) == (1, "")
    assert "No rollout has verdicts" in result.err
