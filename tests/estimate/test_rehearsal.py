"""What `--dry-run` says of GPUs, checked on tiny models against what a run then does."""

import re
import shutil

import pytest

from tests.support.accelerator import FlopCount, counting_a_run
from tests.support.data import write_clips, write_tasks
from tests.support.families import MODELS
from tests.support.marks import slow

pytestmark = pytest.mark.thorough

LARGE = ["--rollout.height", 256, "--rollout.width", 256]
ONE_LEVEL = ["--data.level", "L1", "--eval.limit", 1]
ONE_STEP = "--train.steps-per-round 1"


@pytest.fixture
def rehearse(train):
    def rehearsal(*flags):
        result = train(*flags, "--dry-run", "--json")
        assert result.status == 0, result.err
        assert result.json["rehearsal"], result.json["notes"]
        return result.json["rehearsal"]

    return rehearsal


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (
            "a14b",
            "--rollout.guidance 3 --rollout.window-start 1 --rollout.batch-size 3 "
            f"--stop.idle-expert false {ONE_STEP}",
        ),
        slow("5b", "--train.objective nft --model.gradient-checkpointing true --eval.samples 2"),
        (
            "a14b",
            f"--eval.height 16 --eval.width 16 {ONE_STEP} "
            "--final-eval.samples 2 --final-eval.limit 1",
        ),
        slow("2.1", "--grpo.kl 0 --rollout.keep-encodings false"),
        ("a14b", "--train.objective art --rollout.window-size 4 --rollout.window-draws 1"),
        ("2.1", "--train.objective sft"),
        slow("ltx", "--rollout.guidance 3"),
        slow("cosmos", "--train.objective nft"),
        slow("minimax", f"--rollout.group-size 2 --eval.limit 1 {ONE_STEP}"),
    ],
)
def test_the_flops_are_those_that_the_run_then_takes(
    rehearse, train, tiny, recipe, monkeypatch, name, flags
):
    write_clips(recipe.parent / "train")
    flags = ["--model.path", tiny.folder(name), "--train.updates-per-step", 2, *flags.split()]
    flags += ["--eval.steps", 2]
    ahead = rehearse(*flags)["pflop"]
    monkeypatch.setattr(
        "labinstruct.train.rollout.group_advantages", lambda group, _: [1.0] * len(group)
    )
    with counting_a_run() as counts:
        assert train(*flags).status == 0
    ahead["rollouts"] += ahead.pop("decoding")
    # The rehearsal guesses the instructions' tokens, and leaves out DiffusionNFT's one replay.
    counted = {phase: each.flops / 1e15 for phase, each in counts.items()}
    assert ahead == pytest.approx(counted, rel=0.01 if name in ("a14b", "2.1") else 0.1)


@pytest.mark.parametrize("name", MODELS)
def test_it_needs_no_weights_and_no_tokenizer(rehearse, tiny, tmp_path, name):
    left_out = shutil.ignore_patterns("*.safetensors", "tokenizer*.json", "*.jinja")
    bare = shutil.copytree(tiny.folder(name), tmp_path / "bare", ignore=left_out)
    figures = rehearse("--model.path", bare, *ONE_LEVEL)
    assert min(figures["pflop"].values()) > 0


def test_hours_follow_from_the_flops_and_the_gpus(rehearse, tmp_path):
    data = ["--data.train", write_tasks(tmp_path / "equal", "e", ["L1"] * 4), "--eval.limit", 1]
    one = rehearse(*data, "--tflops", 2)
    assert one["gpu_hours"] == pytest.approx(sum(one["pflop"].values()) * 500 / 3600)
    assert one["wall_hours"] == pytest.approx(one["gpu_hours"])

    # Each update has a group of two equal batches, and dev and test have a video each.
    even = [*data, "--tflops", 2, "--train.objective", "nft", "--gpus"]
    two, many = rehearse(*even, 2), rehearse(*even, 8)
    assert two["wall_hours"] == pytest.approx(two["gpu_hours"] / 2)
    assert many["wall_hours"] > two["wall_hours"] / 2
    assert many["gpu_hours"] == two["gpu_hours"]


@pytest.mark.slow
def test_sharding_saves_memory_and_makes_every_turn_as_long_as_its_longest_job(rehearse, tiny):
    mixed = ["--model.path", tiny.folder("ltx-deep"), "--gpus", 2, "--rollout.tasks-per-step", 6]
    mixed += ["--rollout.steps", 2, "--rollout.window-size", 1, "--eval.limit", 1]
    whole, sharded = rehearse(*mixed), rehearse(*mixed, "--model.shard", "true")
    assert sharded["peak_gb"] < whole["peak_gb"]
    assert sharded["wall_hours"] > whole["wall_hours"]


def test_a_run_that_does_not_fit_gets_advice_that_lowers_its_memory(rehearse):
    flags = [*LARGE, *ONE_LEVEL, "--gpu-memory", 1e-6]
    before = rehearse(*flags, "--rollout.batch-size", 4)
    keys = re.findall(r'([\w.]+) = "?(\w+)', before["advice"])
    advised = [word for key, value in keys for word in (f"--{key.replace('_', '-')}", value)]
    assert (before["fits"], len(keys), "rollout.batch_size" in before["advice"]) == (False, 4, True)
    assert (
        rehearse(*flags, *advised, "--rollout.batch-size", 1)["peak_gb"] < 0.6 * before["peak_gb"]
    )


def test_more_groups_in_a_step_take_memory_on_the_host_and_none_on_the_gpu(rehearse):
    flags = [*LARGE, *ONE_LEVEL, "--train.objective", "art", "--rollout.tasks-per-step"]
    few, many = rehearse(*flags, 100), rehearse(*flags, 200)
    assert many["peak_gb"] == few["peak_gb"]
    assert many["host_gb"] > few["host_gb"]


def test_a_local_judge_takes_memory_unless_it_has_another_device(rehearse, recipe, server):
    served = rehearse(*ONE_LEVEL)["peak_gb"]
    recipe.write_text(recipe.read_text().replace(f'base_url = "{server.url}"', ""))
    local = [*ONE_LEVEL, "--judge.model", "HuggingFaceTB/SmolVLM-256M-Instruct"]
    assert rehearse(*local)["peak_gb"] - served == pytest.approx(0.51, abs=0.01)
    assert rehearse(*local, "--judge.device", "cuda:7")["peak_gb"] == served


def test_without_data_it_assumes_the_benchmarks_mix_and_says_so(train, recipe):
    for split in ("train", "dev", "test"):
        shutil.rmtree(recipe.parent / split)
    result = train("--dry-run", "--json")
    assert (result.status, result.json["evaluation_videos"]) == (0, 2 * (64 + 204))
    assert result.json["rehearsal"]["fits"]
    assert sum("Assumed" in note for note in result.json["notes"]) == 3
    assert train().status == 2


def test_the_benchmark_may_still_lack_its_first_frames(train, recipe, unrehearsable):
    shutil.rmtree(recipe.parent / "test" / "first_frames")
    result = train(*unrehearsable, "--dry-run")
    assert (result.status, "has no first frames yet. Assumed" in result.out) == (0, True)


def test_where_it_cannot_rehearse_a_dry_run_gives_the_rest(train, unrehearsable):
    whole, result = (train(*ONE_LEVEL, *f, "--dry-run", "--json") for f in ([], unrehearsable))
    assert (result.status, result.json["rehearsal"]) == (0, None)
    assert result.json["input_tokens"] == whole.json["input_tokens"]
    assert "unconfirmed" in result.json["notes"][-1]


def test_the_flags_for_planning_are_refused_in_a_real_run(train):
    result = train("--gpus", 8)
    assert (result.status, "only with --dry-run" in result.err) == (2, True)
    assert "gpus is '0'" in train("--dry-run", "--gpus", 0).err


def test_an_evaluation_is_rehearsed_too(cli, train, run, tiny_wan, data, server, tmp_path):
    train(*ONE_STEP.split(), *ONE_LEVEL, "--rollout.tasks-per-step", 1)
    evaluate = ["eval", "--model", tiny_wan(), "--lora", run.checkpoint(), "--samples", 2]
    evaluate += ["--judge.model", "vlm", "--judge.base-url", server.url, "--json"]
    places = ["--data", data, "--out", tmp_path / "eval"]
    ahead = cli(*evaluate, *places, "--dry-run", "--gpus", 3).json["rehearsal"]
    with FlopCount() as count:
        assert cli(*evaluate, *places).status == 0
    assert ahead["pflop"]["evaluation"] == pytest.approx(count.flops / 1e15, rel=0.01)
    assert ahead["gpu_hours"] / 3 < ahead["wall_hours"] < ahead["gpu_hours"] / 2

    assumed = cli(*evaluate, "--dry-run", "--level", "L2", "--gpu-memory", 1e-6).json
    assert (assumed["videos"], assumed["rehearsal"]["fits"]) == (2 * 103, False)
    assert "--offload encoders" in assumed["rehearsal"]["advice"]
    assert "--data and --out" in cli(*evaluate).err
