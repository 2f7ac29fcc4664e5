"""Whole jobs, started as users start them: by the command, by a launcher, or by Slurm."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import pytest

from tests.support.marks import slow
from tests.support.processes import ON_CPU_AND_LOOPBACK, free_port, start
from tests.support.runs import Run, assert_same_training
from tests.support.serving import assert_nothing_is_left, write_program

pytestmark = pytest.mark.thorough

LAUNCH = Path(__file__).parents[2] / "launch"
SHORT = ["--train.steps-per-round", 1, "--rollout.window-size", 1, "--eval.limit", 1]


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
    assert json.loads(done.stdout) | {"judges": None} == alone.json | {"judges": None}
    assert_same_training(run, job, 1)
    # It goes on with the same judge at a URL, and so keeps its schema.
    assert "--judge.moved" in train(*SHORT, "--train.rounds", 2, out=job.path).err
    assert train(*SHORT, "--train.rounds", 2, "--judge.moved", out=job.path).status == 0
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
    job, script = Run(tmp_path / "job"), LAUNCH / "slurm.sbatch"
    command = ["bash", script, recipe, "--out", job.path, *served.flags, *SHORT]
    subprocess.run(
        list(map(str, command)), env=os.environ | ON_CPU_AND_LOOPBACK | variables, check=True
    )
    assert len(served.starts()) == 2
    train(*SHORT, "--judge.response-format", "json_schema")
    assert_same_training(run, job, 1)


@pytest.mark.parametrize("launcher", [slow("torchrun"), "accelerate"])
def test_the_launchers(train, run, recipe, tmp_path, launcher):
    job, port = Run(tmp_path / "job"), free_port()
    launch = {
        "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
        f"--master-port {port}".split(),
        "accelerate": [
            *f"accelerate.commands.launch --num_processes 2 --main_process_port {port}".split(),
            *["--config_file", LAUNCH / "fsdp.yaml"],
        ],
    }[launcher]
    flags = ["--json", *map(str, SHORT)]  # one example a group, so no sum is reordered
    command = ["-m", "labinstruct", "train", recipe, "--out", job.path, *flags]
    result = subprocess.run(
        [sys.executable, "-m", *launch, *command],
        env=os.environ | ON_CPU_AND_LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == train(*flags).json
    assert ("is sharded over 2" in result.stderr) == (launcher == "accelerate")
    assert_same_training(run, job, 1)
