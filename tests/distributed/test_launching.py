"""What one command starts, on which GPUs, and what it refuses before it starts anything."""

import json
import os
import signal

import pytest
import torch

import labinstruct.train
from labinstruct.distributed import gpus
from labinstruct.models import host_memory
from labinstruct.video.sampling import MAX_FRAMES
from tests.support.serving import assert_nothing_is_left, write_program

pytestmark = pytest.mark.thorough

TOKENS_PER_720P_FRAME = 882
SHORT = ["--train.steps-per-round", 1, "--rollout.window-size", 1, "--eval.limit", 1]


@pytest.fixture
def node(monkeypatch):
    """Pretend that these GPUs are visible, and record the workers instead of starting them."""
    jobs = []

    def with_gpus(names):
        for module in ("cli.job", "reward.judges.served"):
            monkeypatch.setattr(f"labinstruct.{module}.visible_gpus", lambda: list(names))
        monkeypatch.setattr("labinstruct.cli.job.run_workers", lambda *job: jobs.append(job) or 0)
        return jobs

    return with_gpus


def test_a_server_that_dies_stops_the_run_at_once_with_its_last_lines(
    recipe, run, served, server, tmp_path
):
    keys = {"judge.serve": served.flags[1], "judge.retries": 12, "eval.limit": 1}
    healthy = server.respond

    def die_once(request):
        if len(server.requests) == 5:
            os.kill(served.starts()[0]["pid"], signal.SIGKILL)
        return healthy(request)

    server.respond = die_once
    with pytest.raises(labinstruct.RunStopped, match=r"(?s)status -9.*the weights are loaded"):
        labinstruct.train.train(recipe, out=run.path, overrides=keys)
    assert_nothing_is_left(tmp_path)
    assert labinstruct.train.train(run.path / "recipe.toml", out=run.path).best_round == 1


def test_a_server_that_cannot_start_is_quoted(train, served, tmp_path):
    (served.folder / "broken").touch()
    result = train(*served.flags)
    assert (result.status, "CUDA out of memory" in result.err) == (1, True)
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("visible", "flags", "judge", "workers"),
    [
        ("01234567", [], "7", "0123456"),
        ("2357", ["--judge.gpus", 2], "57", "23"),
        ("2357", ["--processes", 2], "7", "23"),
        ("235", ["--judge.gpus", 0], "", "235"),
    ],
)
def test_the_judge_gets_the_last_visible_gpus_and_the_workers_the_others(
    train, node, served, visible, flags, judge, workers
):
    jobs = node(visible)
    assert train("--judge.serve", "vllm", *flags).status == 0
    [(_, count, variables)], [started] = jobs, served.starts()
    assert (count, variables["CUDA_VISIBLE_DEVICES"]) == (len(workers), ",".join(workers))
    assert started["gpus"] == ",".join(judge)
    assert started["words"][:2] == ["serve", "vlm"]
    options = dict(zip(started["words"][2::2], started["words"][3::2], strict=True))
    assert options["--tensor-parallel-size"] == str(len(judge) or 1)
    assert (options["--host"], options["--mm-processor-cache-gb"]) == ("127.0.0.1", "0")
    assert json.loads(options["--limit-mm-per-prompt"])["image"] == MAX_FRAMES
    assert int(options["--max-model-len"]) > MAX_FRAMES * TOKENS_PER_720P_FRAME + 2 * 4096


def test_each_judge_gets_its_own_server_and_a_command_only_its_own_flags(train, node, served):
    jobs = node("01234")
    second = ["--second-judge.model", "other", "--second-judge.serve", served.flags[1]]
    assert train("--judge.serve", "vllm", *second, "--second-judge.gpus", 2).status == 0
    starts = {start["gpus"]: start["words"] for start in served.starts()}
    assert (starts.keys(), len(starts["2,3"]), jobs[0][1]) == ({"4", "2,3"}, 2, 2)


def test_a_local_judge_keeps_its_gpu(train, node):
    jobs, local = node("4567"), ["--judge.model", "lab/judge", "--judge.base-url", ""]
    assert train(*local, "--judge.device", "cuda:1").status == 0
    [(arguments, count, variables)] = jobs
    assert (count, variables["CUDA_VISIBLE_DEVICES"]) == (3, "4,6,7,5")
    assert arguments[-1] == "--judge.device=cuda:3"


@pytest.mark.parametrize(
    ("visible", "flags", "message"),
    [
        ("0", [], "but 1 are visible"),
        ("012", ["--processes", 3], "only 2 of the 3"),
        ("", ["--processes", 0], "--processes is 0"),
        ("012", ["--data.dev", "nowhere"], "not a data folder"),
        ("012", ["--judge.serve", "no-such-server {port}"], "no such program"),
        ("012", ["--judge.serve", "server --port 80"], "in place of its port"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(train, node, served, visible, flags, message):
    jobs = node(visible)
    result = train("--judge.serve", "vllm", *flags)
    assert (result.status, message in result.err) == (2, True), result.err
    assert (jobs, served.starts()) == ([], [])


def test_a_url_a_dry_run_or_another_launcher_starts_nothing(
    train, served, server, node, monkeypatch
):
    jobs = node("012")
    dry_run = train("--judge.serve", "vllm", "--dry-run")
    assert (dry_run.status, "for 2 GPUs" in dry_run.out, "Rehearsing" in dry_run.err) == (
        0,
        True,
        True,
    )
    assert train("--judge.serve", "vllm", "--judge.base-url", server.url).status == 0
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert "pass --judge.base-url" in train("--judge.serve", "vllm").err
    assert ([count for _, count, _ in jobs], served.starts()) == ([3], [])


def test_eval_and_generate_use_every_gpu_that_has_a_video_to_make(
    cli, node, tiny_wan, data, tmp_path, server
):
    jobs, model = node("01234567"), ["--model", tiny_wan(), "--data", data]
    evaluate = ["eval", *model, "--out", tmp_path / "e", "--judge.model", "vlm"]
    evaluate += ["--judge.base-url", server.url]
    assert cli("generate", *model, "--out", tmp_path / "g", "--samples", 3).status == 0
    assert cli(*evaluate).status == cli(*evaluate, "--processes", 1).status == 0
    assert cli(*evaluate, "--json").json["coverage"]["judged"] == 3
    assert [count for _, count, _ in jobs] == [8, 3]


@pytest.mark.parametrize("command", ["train", "eval", "generate"])
def test_a_real_size_model_runs_on_a_cpu_only_on_purpose(
    cli, recipe, tiny_wan, data, tmp_path, server, monkeypatch, command
):
    monkeypatch.setattr(host_memory, "MAX_PARAMETERS_ON_A_CPU", 1000)
    model = ["--model", tiny_wan(), "--data", data, "--level", "L1"]
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
    flags = {"train": [recipe, *SHORT], "eval": model + judge, "generate": model}[command]
    refused = cli(command, *flags, "--out", tmp_path / "out")
    assert (refused.status, "--device cpu" in refused.err, server.requests) == (2, True, [])
    assert cli(command, *flags, "--out", tmp_path / "out", "--device", "cpu").status == 0


@pytest.mark.parametrize(
    ("program", "hidden", "cuda", "said"),
    [
        ("echo 'NVIDIA A100, 535.1'", False, "13.0", "535.1: it needs a driver for CUDA 13.0"),
        ("echo 'NVIDIA A100, 535.1'", False, None, "built without CUDA"),
        ("echo 'NVIDIA A100, 535.1'", True, "13.0", "A100 is hidden by CUDA_VISIBLE_DEVICES"),
        ("echo 'Driver/library version mismatch'; exit 18", False, "13.0", "version mismatch"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(
    train, tmp_path, monkeypatch, program, hidden, cuda, said
):
    def fail():
        raise RuntimeError("too old. Please update")

    write_program(tmp_path / "nvidia-smi", program)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv(gpus.VISIBLE, "" if hidden else "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(host_memory, "MAX_PARAMETERS_ON_A_CPU", 1000)
    assert said in train().err
