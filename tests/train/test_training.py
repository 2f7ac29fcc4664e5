import json

import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline

from labinstruct import load_tasks
from labinstruct.reward.scoring import METRICS
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip
from tests.support.data import reply
from tests.support.runs import Run, arbitrary
from tests.support.server import completion, error


def test_a_run_leaves_its_figures_checkpoints_and_rollouts(train, run):
    result = train("--json")
    assert result.status == 0
    assert [(row["round"], row["step"]) for row in run.rows] == [(0, 0), (1, 1), (1, 2), (1, 2)]
    for row in run.evaluations:
        views = [f"{s}/{v}" for s in ("dev", "test") for v in ("L1", "L2", "pooled")]
        assert row.keys() >= {f"{view}/{figure}" for view in views for figure in METRICS}
    assert result.json["pooled"]["overall"] == run.evaluations[1]["test/pooled/overall"]

    first, second = run.steps
    assert (first["train/rollouts"], second["train/rollouts"]) == (8, 16)
    assert second["train/kl"] > 0
    assert 0 < second["train/clip_fraction"] <= 0.5  # the first of two updates is never clipped
    assert second.keys() >= {"time/rollout", "time/judge", "time/update", "train/no_signal_share"}
    videos = list(run.path.glob("rollouts/round-0001/**/*.mp4"))
    assert len(videos) == 16
    assert all(video.with_suffix(".json").exists() for video in videos)


@pytest.mark.thorough
def test_the_training_reward_is_the_leaderboards_score(cli, train, run, recipe, server, tmp_path):
    train("--rollout.tasks-per-step", 1, "--train.steps-per-round", 1)
    overalls = []
    for video in run.path.glob("rollouts/**/*.mp4"):
        task, folder = video.parent.name, tmp_path / video.stem
        folder.mkdir()
        (folder / f"{task}.mp4").write_bytes(video.read_bytes())
        data = ["--data", recipe.parent / "train"]
        cli(
            "judge",
            *data,
            "--videos",
            folder,
            "--out",
            folder,
            "--model",
            "m",
            "--base-url",
            server.url,
        )
        overalls.append(
            cli("score", *data, "--verdicts", folder, "--json").json["pooled"]["overall"]
        )
    assert len(set(overalls)) > 1
    assert 100 * run.steps[0]["train/reward"] == pytest.approx(np.mean(overalls))


@pytest.mark.thorough
@pytest.mark.parametrize("variant", ["a14b", "unipc"])  # test_families.py has the other models
def test_the_ratio_is_one_and_the_adapter_loads_with_stock_diffusers(
    train, run, recipe, tiny_wan, variant
):
    flags = ["--model.path", tiny_wan(variant), "--rollout.guidance", 3, "--rollout.window-size", 3]
    assert train(*flags).status == 0
    assert [row["train/fresh_ratio_error"] for row in run.steps] == [0, 0]

    task = load_tasks(recipe.parent / "test")[0]
    pipeline = WanImageToVideoPipeline.from_pretrained(tiny_wan(variant))

    def stock_video():
        [frames] = pipeline(
            image=task.photo(),
            prompt=task.instruction,
            height=32,
            width=32,
            num_frames=5,
            num_inference_steps=4,
            guidance_scale=1,
            max_sequence_length=8,
            generator=torch.Generator().manual_seed(derive_seed(0, "evaluation", task.id)),
        ).frames
        return Clip.of(frames, 8).to_mp4()

    before, after = (
        (run.path / f"eval/round-000{n}/test/videos/{task.id}/video.mp4").read_bytes()
        for n in (0, 1)
    )
    assert stock_video() == before != after
    pipeline.load_lora_weights(run.checkpoint())
    if variant == "a14b":
        assert stock_video() != after
        pipeline.load_lora_weights(run.checkpoint() / "transformer_2", load_into_transformer_2=True)
    assert stock_video() == after


@pytest.mark.thorough
def test_bfloat16_weights_get_a_float32_adapter(train, run):
    assert train("--model.dtype", "bfloat16", "--model.gradient-checkpointing", "true").status == 0
    assert {weight.dtype for weight in run.adapter().values()} == {torch.float32}
    assert [row["train/fresh_ratio_error"] for row in run.steps] == [0, 0]


@pytest.mark.thorough
def test_the_kl_term_holds_the_model_near_its_base(train, tmp_path):
    def final_kl(weight):
        run = Run(tmp_path / str(weight))
        train("--grpo.kl", weight, "--train.steps-per-round", 8, "--eval.limit", 1, out=run.path)
        return run.steps[-1]["train/kl"]

    assert final_kl(100) < final_kl(1e-6) / 3


@pytest.mark.thorough
def test_one_level_and_fewer_kept_rollouts(train, run):
    train("--data.level", "L2", "--rollout.keep-groups", 1)
    assert [video.parent.name for video in run.path.glob("rollouts/**/*.mp4")] == ["train2_L2"] * 8
    assert "test/L1/overall" in run.evaluations[-1]


@pytest.mark.thorough
def test_a_run_starts_where_an_adapter_left_off(train, run, tmp_path):
    train()
    second = Run(tmp_path / "second")
    refused = train("--lora.init", run.checkpoint(), "--lora.alpha", 4, out=second.path)
    assert refused.status == 2
    assert "lora.alpha = 12" in refused.err
    assert train("--lora.init", run.checkpoint(), out=second.path).status == 0
    ended, began = (
        (path / "test/videos/test1_L1/video.mp4").read_bytes()
        for path in (run.path / "eval/round-0001", second.path / "eval/round-0000")
    )
    assert began == ended


@pytest.mark.thorough
def test_ties_at_zero_teach_nothing_without_the_dense_term(train, run, server, tmp_path):
    def all_zero(request):
        _, document = arbitrary(request)
        results = json.loads(document["choices"][0]["message"]["content"])
        results["qa_results"][0]["verdict"] = "no"
        return completion(results)

    server.respond = all_zero
    dense = Run(tmp_path / "dense")
    train()
    train("--reward.dense", 0.1, out=dense.path)
    assert [(row["train/no_signal_share"], row["train/updates"]) for row in run.steps] == [
        (1, 0)
    ] * 2
    assert not any(weight.any() for name, weight in run.adapter().items() if "lora_B" in name)
    assert all(weight.any() for name, weight in dense.adapter().items() if "lora_B" in name)
    assert dense.evaluations[-1]["test/pooled/overall"] == 0


def test_a_rollout_that_the_judge_fails_on_is_no_zero(train, run, server):
    failed = set()

    def fails_once_per_task(request):
        after_the_trial = len(server.requests) > 1
        if after_the_trial and request.task.startswith("train") and request.task not in failed:
            failed.add(request.task)
            return error(500)
        return completion(reply())

    server.respond = fails_once_per_task
    assert train("--judge.concurrency", 1).status == 0
    step = run.steps[0]
    assert (step["train/judge_failures"], step["train/reward"], step["train/updates"]) == (2, 1, 0)


@pytest.mark.thorough
def test_a_reduced_evaluation_is_said_wherever_scores_are(train, run):
    result = train("--eval.steps", 2)
    for text in (result.out, (run.path / "report.html").read_text()):
        assert "2 steps" in text
