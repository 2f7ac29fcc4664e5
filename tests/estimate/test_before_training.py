"""`train --dry-run`, `train --smoke`, and what a run checks before its first round."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image

from labinstruct.train.objectives.grpo import Grpo
from labinstruct.video.sampling import sample
from tests.support.data import reply, write_tasks
from tests.support.real_size import write_configuration
from tests.support.runs import Run
from tests.support.server import JudgeServer, completion, error

PRICES = ["--judge.input-price", 2, "--judge.output-price", 10]
FEW_STEPS = ["--train.steps-per-round", 1, "--rollout.steps", 2, "--eval.steps", 2]
BRIEF = [*FEW_STEPS, "--rollout.tasks-per-step", 1, "--eval.limit", 1]


@pytest.fixture
def weightless(tiny_wan, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return ["--model.path", shutil.copytree(tiny_wan(), tmp_path / "weightless", ignore=ignore)]


@pytest.mark.thorough
def test_a_dry_run_counts_what_the_run_then_does(train, run, server, weightless):
    flags = ["--rollout.tasks-per-step", 3, "--eval.samples", 2, *FEW_STEPS]
    ahead = train(*flags, *PRICES, *weightless, "--judge.votes", 2, "--dry-run", "--json").json
    assert (server.requests, run.path.exists()) == ([], False)

    assert train(*flags).status == 0
    assert ahead["rollouts"] == len(list(run.path.glob("rollouts/**/*.mp4"))) == 12
    assert ahead["evaluation_videos"] == len(list(run.path.glob("eval/**/*.mp4"))) == 16
    assert (ahead["requests"], ahead["evaluation_share"]["requests"]) == (56, 16 / 28)
    assert ahead["cost"] == (2 * ahead["input_tokens"] + 10 * ahead["output_tokens"]) / 1e6 > 0


@pytest.mark.thorough
def test_a_dry_run_charges_for_the_tasks_that_will_be_drawn(train, run, unrehearsable):
    """Of two tasks with videos of unequal length, a run of one group draws one."""

    def tokens(*flags):
        ahead = train(*BRIEF, *unrehearsable, *flags, "--dry-run", "--json").json
        return ahead["training"]["input_tokens"]

    by_level = {level: tokens("--data.level", level) for level in ("L1", "L2")}
    ahead = tokens()
    train(*BRIEF)
    [drawn] = run.path.glob("rollouts/*/*/*/*")
    assert by_level["L1"] < by_level["L2"]
    assert ahead == by_level[drawn.name[-2:]]


def test_a_dry_run_needs_no_folder_and_warns_of_each_cap(cli, recipe, unrehearsable):
    caps = ["--judge.max-total-tokens", 100, "--second-judge.max-total-tokens", 50]
    result = cli("train", recipe, *unrehearsable, "--dry-run", "--second-judge.model", "sim", *caps)
    assert result.status == 0
    assert "16 rollouts in 2 steps" in result.out
    assert "exceeds judge.max_total_tokens (100)" in result.out
    assert "exceeds second_judge.max_total_tokens (50)" in result.out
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


@pytest.mark.thorough
def test_a_dry_run_notes_a_judge_that_is_down_and_refuses_a_wrong_key(train, server, unrehearsable):
    server.listing_status = 401
    assert "Check OPENAI_API_KEY" in train("--dry-run").err
    with JudgeServer() as stopped:
        pass
    result = train(*unrehearsable, "--dry-run", "--judge.base-url", stopped.url)
    assert (result.status, "does not answer" in result.out) == (0, True)
    assert "16 rollouts" in result.out


def test_a_dry_run_finds_a_local_judge_that_is_no_model(cli, recipe, server, tmp_path):
    recipe.write_text(recipe.read_text().replace(f'base_url = "{server.url}"', ""))
    result = cli("train", recipe, "--dry-run", "--judge.model", tmp_path / "dev")
    assert (result.status, "cannot be loaded" in result.err) == (2, True)


def test_a_smoke_run_projects_from_one_group_and_one_video(train, run, server):
    result = train("--smoke", "--json", "--train.rounds", 4, "--judge.concurrency", 512)
    measured, folder = result.json, run.path / "smoke-1"
    assert result.status == 0
    assert len(list(folder.glob("rollouts/**/*.mp4"))) == 4
    assert [video.parent.name for video in folder.glob("eval/**/*.mp4")] == ["dev2_L2"]
    assert 0.1 < measured["peak_host_gb"] < 100

    # A step has a group of 9 frames, like the one that was timed, and one of 5.
    assert 1 < measured["step_seconds"] / measured["group_seconds"] <= 1 + 5 / 9
    assert measured["training_hours"] == pytest.approx(8 * measured["step_seconds"] / 3600)
    videos = 5 * 2 * (1 + 5 / 9)  # rounds 0 to 4; dev and test; 9 frames and 5
    assert measured["evaluation_hours"] == pytest.approx(videos * measured["video_seconds"] / 3600)
    assert measured["projected_hours"] == measured["training_hours"] + measured["evaluation_hours"]


def test_a_smoke_run_shows_its_rollouts_below_an_evaluation_video(train, run):
    sheet = Image.open(train("--smoke", "--json", *FEW_STEPS).json["contact_sheet"])
    videos = [
        *run.path.glob("smoke-1/eval/**/*.mp4"),
        *sorted(run.path.glob("smoke-1/rollouts/**/*.mp4")),
    ]
    rows = np.split(np.asarray(sheet), len(videos))
    for row, video in zip(rows, videos, strict=True):
        last_frame = sample(video).images()[-1].resize((320, 320))
        assert np.array_equal(row[-320:, -320:], last_frame)


@pytest.mark.thorough
def test_a_smoke_run_leaves_the_run_as_it_would_have_been(train, run, server, tmp_path):
    assert "Projected" in train("--smoke", *BRIEF).out
    asked = len(server.requests)
    assert train("--smoke", *BRIEF).status == 0
    assert len(server.requests) == 2 * asked

    plain = type(run)(tmp_path / "plain")
    assert train(*BRIEF).status == train(*BRIEF, out=plain.path).status == 0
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
    assert len(passes) == 3  # the group's shared step, and the second step of both batches


def test_a_smoke_run_whose_rollouts_are_all_unjudged_projects_nothing(train, server):
    server.respond = lambda request: error(500) if server.requests[1:] else completion(reply())
    result = train("--smoke")
    assert (result.status, result.out) == (1, "")
    assert "No rollout got a reward" in result.err


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("too_large", "message"),
    [
        (lambda latents: torch.is_grad_enabled() and latents.shape[2] == 3, "A training pass"),
        (lambda latents: latents.shape[2:4] == (3, 8), "An evaluation pass at 64 x 64 and 9"),
    ],
)
def test_a_lack_of_memory_at_the_longest_size_is_found_before_round_0(
    train, run, monkeypatch, too_large, message
):
    forward = WanTransformer3DModel.forward

    def limited(model, hidden_states, **inputs):
        if too_large(hidden_states):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(model, hidden_states, **inputs)

    monkeypatch.setattr(WanTransformer3DModel, "forward", limited)
    result = train("--eval.height", 64, "--eval.width", 64)
    assert (result.status, message in result.err) == (2, True), result.err
    assert not list(run.path.rglob("*.mp4"))

    monkeypatch.undo()
    assert train(*BRIEF).status == 0  # with other settings, since no run was begun


def test_a_package_that_a_model_needs_is_named_before_its_weights_load(
    cli, data, tmp_path, monkeypatch
):
    model = write_configuration(tmp_path / "h3", "minimax-h3")
    monkeypatch.setattr("labinstruct.models.registry.find_spec", lambda module: None)
    result = cli("generate", "--model", model, "--data", data, "--out", tmp_path / "out")
    assert (result.status, "pip install torchvision" in result.err) == (2, True)


def test_a_package_that_a_local_judge_lacks_is_named(cli, recipe, server, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("Package `num2words` is required to run SmolVLM processor.")

    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lacking)
    recipe.write_text(recipe.read_text().replace(f'base_url = "{server.url}"', ""))
    result = cli("train", recipe, "--out", recipe.parent / "run", "--judge.model", recipe.parent)
    assert (result.status, "num2words" in result.err) == (2, True)


@pytest.mark.thorough
def test_the_default_window_trains_both_experts_and_a_run_keeps_it(train, run, tiny_wan):
    flags = ["--model.path", tiny_wan("a14b"), "--rollout.shift", 5, "--rollout.steps", 8]
    flags += ["--train.steps-per-round", 1, "--eval.limit", 1, "--eval.steps", 2]
    flags += ["--rollout.tasks-per-step", 1, "--data.level", "L1"]

    def learnt(run):
        adapters = (run.adapter(expert=folder) for folder in ("", "transformer_2"))
        return [any(w.any() for key, w in each.items() if "lora_B" in key) for each in adapters]

    refused = train(*flags, "--rollout.window-start", 0)
    assert (refused.status, "transformer_2 runs in no step" in refused.err) == (2, True)
    assert (train(*flags).status, learnt(run)) == (0, [True, True])

    one = Run(run.path.with_name("one"))
    train(*flags, "--rollout.window-start", 0, "--stop.idle-expert", "false", out=one.path)
    resumed = train(*flags, "--json", out=one.path)
    assert (resumed.status, learnt(one)) == (0, [True, False])
    assert "stop.idle_expert" in resumed.out
