"""One command starts the judge's server and the workers, and leaves none of them behind."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import labinstruct.train
from labinstruct.distributed import gpus
from labinstruct.models import host_memory
from labinstruct.video.sampling import MAX_FRAMES
from tests.support.marks import slow
from tests.support.processes import ON_CPU_AND_LOOPBACK, command_lines, free_port, start
from tests.support.runs import Run, assert_same_training

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests" / "support" / "judge_program.py"
TOKENS_PER_720P_FRAME = 882
SHORT = ["--train.steps-per-round", 1, "--rollout.window-size", 1, "--eval.limit", 1]


def write_program(file, body):
    file.write_text(f"#!/usr/bin/env bash\n{body}\n")
    file.chmod(0o755)


@pytest.fixture
def served(tmp_path, server, monkeypatch):
    """A program in vLLM's place, behind which `server` answers."""
    (folder := tmp_path / "served").mkdir()
    (folder / "target").write_text(server.url)
    command = [sys.executable, str(PROGRAM), str(folder)]
    write_program(folder / "vllm", f'exec {shlex.join(command)} "$@"')
    monkeypatch.setenv("VLLM", str(folder / "vllm"))

    def starts():
        file = folder / "starts"
        return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    command = shlex.join([*command, "--port", "{port}"])
    return SimpleNamespace(folder=folder, starts=starts, flags=["--judge.serve", command])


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


def assert_nothing_is_left(tmp_path):
    deadline = time.monotonic() + 20
    while left := [line for line in command_lines() if str(tmp_path) in line]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def hold_a_rollout(server):
    """Return two events: a rollout's request has arrived, and it may be answered."""
    asked, released, healthy = threading.Event(), threading.Event(), server.respond

    def respond(request):
        if request.task.startswith("train") and len(server.requests) > 1:
            asked.set()
            released.wait(300)
        return healthy(request)

    server.respond = respond
    return asked, released


def test_two_workers_beside_a_served_judge_train_as_one_process_does(
    train, run, recipe, served, server, tmp_path
):
    job = Run(tmp_path / "job")
    command = ["train", recipe, "--out", job.path, *served.flags, *SHORT, "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "labinstruct", *map(str, command), "--processes", "2"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "http_proxy": server.url, "no_proxy": ""},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert_nothing_is_left(tmp_path)
    assert len(served.starts()) == 1
    assert {request.body["response_format"]["type"] for request in server.requests} == {
        "json_schema"
    }
    stored = tomllib.loads((job.path / "recipe.toml").read_text())["judge"]
    assert ("base_url" in stored, stored["serve"][-1]) == (False, "{port}")

    alone = train(*SHORT, "--judge.response-format", "json_schema", "--json")
    assert json.loads(done.stdout) == alone.json
    assert_same_training(run, job, 1)
    # It goes on with the same judge at a URL, and so keeps its schema.
    assert train(*SHORT, "--train.rounds", 2, out=job.path).status == 0
    assert (len(served.starts()), server.requests[-1].body["response_format"]["type"]) == (
        1,
        "json_schema",
    )


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("command", signal.SIGKILL, -signal.SIGKILL),
        slow("command", signal.SIGURG, 143),
        slow("command", signal.SIGINT, 130),
        slow("server", signal.SIGKILL, 1),
    ],
)
def test_however_a_job_ends_nothing_stays_behind_and_it_resumes(
    train, run, recipe, served, server, tmp_path, victim, number, status
):
    asked, released = hold_a_rollout(server)
    command = ["train", recipe, "--out", run.path, *served.flags, *SHORT, "--processes", 2]
    job = start(tmp_path / "log", *command)
    assert asked.wait(300), job.output
    os.kill(job.handle.pid if victim == "command" else served.starts()[0]["pid"], number)
    is_orderly = status > 128
    if is_orderly:
        time.sleep(5)
        released.set()
    assert job.wait() == status, job.output
    assert_nothing_is_left(tmp_path)
    released.set()
    assert "Traceback" not in job.output
    assert ("the weights are loaded" in job.output) == (victim == "server")
    if is_orderly:  # the answers in flight are kept
        assert list(run.path.glob("rollouts/**/0*.json"))
    assert train(*served.flags, *SHORT).status == 0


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


def test_a_job_ends_with_its_workers_status(cli, tiny_wan, data, tmp_path, server):
    server.respond = lambda _: (401, {"error": {"message": "a wrong key"}})
    places = ["--model", tiny_wan(), "--data", data, "--out", tmp_path / "e", "--processes", 2]
    job = start(
        tmp_path / "log", "eval", *places, "--judge.model", "vlm", "--judge.base-url", server.url
    )
    assert (job.wait(), "a wrong key" in job.output) == (2, True), job.output
    assert "Traceback" not in job.output


@pytest.mark.slow
def test_slurm_runs_the_command_on_each_node(train, run, recipe, served, tmp_path):
    write_program(tmp_path / "scontrol", "echo 127.0.0.1; echo second")
    write_program(tmp_path / "srun", '"${@:3}" & "${@:3}" && wait $!')
    variables = {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}
    variables |= {"RENDEZVOUS_PORT": str(free_port()), "PET_LOCAL_ADDR": "127.0.0.1"}
    variables["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    job, script = Run(tmp_path / "job"), ROOT / "launch" / "slurm.sbatch"
    command = ["bash", script, recipe, "--out", job.path, *served.flags, *SHORT]
    subprocess.run(
        list(map(str, command)), env=os.environ | ON_CPU_AND_LOOPBACK | variables, check=True
    )
    assert len(served.starts()) == 2
    train(*SHORT, "--judge.response-format", "json_schema")
    assert_same_training(run, job, 1)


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
