"""launch/node.sh and launch/slurm.sbatch, with a scripted judge and Slurm's commands as stubs."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config
from torch.distributed.run import parse_args

from labinstruct.video.sampling import MAX_FRAMES
from tests.support.processes import ON_CPU_AND_LOOPBACK, free_port
from tests.support.server import JudgeServer

ROOT = Path(__file__).parents[1]
TOKENS_PER_720P_FRAME = 882  # by Qwen3-VL's processor


def write_program(folder, name, body):
    (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.mark.slow
def test_node_sh_starts_behind_a_proxy_and_keeps_the_answers_in_flight_at_slurms_notice(
    recipe, run, server, tmp_path
):
    """The answers take longer than the 30 s after which torchrun would kill its processes."""
    asked, healthy = threading.Event(), server.respond

    def respond(request):
        if request.task.startswith(("dev", "test")) and len(server.requests) > 1:
            asked.set()
            time.sleep(35)
        return healthy(request)

    server.respond, server.listing_status = respond, 200
    write_program(
        tmp_path, "vllm", f'echo "$CUDA_VISIBLE_DEVICES $*" >{tmp_path}/served; exec sleep 600'
    )
    with JudgeServer() as proxy:
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{tmp_path}:{os.environ['PATH']}",
            "JUDGE": "vlm",  # no Hub id, so that the dry run looks nothing up
            "JUDGE_PORT": server.url.split(":")[-1].removesuffix("/v1"),
            "TRAIN_GPUS": "98,99",  # which no machine has, so that it runs on the CPU
            "RENDEZVOUS": f"--master-addr 127.0.0.1 --master-port {free_port()}",
            "http_proxy": proxy.url.removesuffix("/v1"),
            "no_proxy": "",
        }
        node = subprocess.Popen(
            [ROOT / "launch" / "node.sh", recipe, "--out", run.path],
            env=os.environ | ON_CPU_AND_LOOPBACK | variables,
            start_new_session=True,
        )
        try:
            assert asked.wait(300)
            node.send_signal(signal.SIGURG)
            assert node.wait(300) == 143
        finally:
            node.kill()
    assert len(list(run.path.glob("eval/*/*/verdicts/*.json"))) == len(server.requests) - 1 > 0

    gpus, *served = (tmp_path / "served").read_text().split()
    assert (gpus, served[served.index("--data-parallel-size") + 1]) == ("7", "1")
    assert served[served.index('{"image":') + 1] == f"{MAX_FRAMES},"
    context = int(served[served.index("--max-model-len") + 1])
    assert context > MAX_FRAMES * TOKENS_PER_720P_FRAME + 2 * 4096


# Like the real one before its judge is up, it prints its estimate and then fails.
DRY_RUN = """
import json, os, sys
print(*sys.argv[1:], file=open("dry-runs", "a"))
if (load := json.loads(os.environ["LOAD"])) == "no output":
    print("what went wrong", file=sys.stderr)
    sys.exit(int(os.environ["STATUS"]))
if load and load["busy_gpus"]:
    load["busy_gpus"] *= int(sys.argv[sys.argv.index("--gpus") + 1])
print(json.dumps({"served_judge": load}))
sys.exit(2)
"""
SLURM_JOB = {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}


def load_of(per_training_gpu, per_copy=1):
    return {"busy_gpus": per_training_gpu, "gpus_per_copy": per_copy}


@pytest.fixture
def launch(tmp_path):
    """Runs a script in a checkout whose dry run is scripted, and whose programs only print."""
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    (tmp_path / "labinstruct.py").write_text(DRY_RUN)
    write_program(tmp_path, "vllm", 'echo "$CUDA_VISIBLE_DEVICES $*" >serving; mv serving served')
    write_program(tmp_path, "curl", "until [ -e served ]; do sleep 0.01; done")
    write_program(tmp_path, "torchrun", 'echo "$CUDA_VISIBLE_DEVICES $*"')
    write_program(tmp_path, "scontrol", "echo first; echo second")

    def run(script, *arguments, load=None, **variables):
        path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.run(
            ["bash", f"launch/{script}", *arguments],
            env={"PATH": path, "LOAD": json.dumps(load), **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    ("load", "variables", "judge", "train", "message"),
    [
        (load_of(0.03), {}, "7", "0,1,2,3,4,5,6", "gets 1 GPU"),
        (load_of(0.15), {}, "6,7", "0,1,2,3,4,5", "gets 2 GPU"),
        (load_of(0.33), {}, "6,7", "0,1,2,3,4,5", "gets 2 GPU"),  # seven would need three
        (load_of(50), {}, "1,2,3,4,5,6,7", "0", "training will wait"),
        (load_of(0.5, per_copy=2), {}, "4,5,6,7", "0,1,2,3", "gets 4 GPU"),
        (load_of(0.6), {"TRAIN_GPUS": "0, 7"}, "5,6", "0,7", "gets 2 GPU"),
        (load_of(9), {"JUDGE_GPUS": "0,1"}, "0,1", "2,3,4,5,6,7", ""),
        (load_of(9), {"JUDGE_GPUS": "3", "TRAIN_GPUS": "1,2"}, "3", "1,2", ""),
        (None, {}, "7", "0,1,2,3,4,5,6", "no estimate"),
        (load_of(None, per_copy=2), {}, "6,7", "0,1,2,3,4,5", "no estimate"),
        ("no output", {"STATUS": "1"}, "7", "0,1,2,3,4,5,6", "no estimate"),
    ],
)
def test_the_judge_gets_the_gpus_that_it_needs_and_the_rest_train(
    launch, tmp_path, load, variables, judge, train, message
):
    node = launch("node.sh", "my recipe", "--smoke", load=load, **variables)
    assert (node.returncode, message in node.stderr) == (0, True), node.stderr
    assert node.stdout.startswith(f"{train} --nproc-per-node {len(train.split(','))} ")
    assert node.stdout.endswith("my recipe --smoke\n")
    per_copy = load["gpus_per_copy"] if isinstance(load, dict) else 1
    copies = len(judge.split(",")) // per_copy
    served = (tmp_path / "served").read_text()
    assert served.startswith(f"{judge} ")
    assert f"--data-parallel-size {copies} --tensor-parallel-size {per_copy} " in served
    if "JUDGE_GPUS" in variables:
        assert not (tmp_path / "dry-runs").exists()
    else:
        assert (tmp_path / "dry-runs").read_text().endswith("/v1 my recipe\n")


@pytest.mark.parametrize(
    ("load", "variables", "message"),
    [
        ("no output", {"STATUS": "2"}, "what went wrong"),
        (load_of(0.1, per_copy=8), {}, "takes 8 GPU(s), and training leaves 7"),
        (None, {"TRAIN_GPUS": "0,1,2,3,4,5,6,7"}, "training leaves 0"),
        (None, {"JUDGE_GPUS": "0,1,2,3,4,5,6,7"}, "leaves no GPU for training"),
        (None, {"JUDGE_GPUS": "7", "JUDGE_TENSOR_PARALLEL": "2"}, "must list a multiple"),
    ],
)
def test_bad_input_is_refused_before_the_judge_starts(launch, tmp_path, load, variables, message):
    node = launch("node.sh", "recipe", load=load, **variables)
    assert (node.returncode, message in node.stderr) == (2, True), node.stderr
    assert not (tmp_path / "served").exists()


def test_one_dry_run_divides_the_gpus_of_all_nodes(launch, tmp_path):
    write_program(tmp_path, "srun", '"${@:3}"; LOAD=null "${@:3}"')
    job = launch("slurm.sbatch", "recipe", load=load_of(0.5), **SLURM_JOB)
    assert [line.split()[0] for line in job.stdout.splitlines()] == ["0,1,2,3,4"] * 2
    assert len((tmp_path / "dry-runs").read_text().splitlines()) == 1


@pytest.mark.parametrize("timeout", ["join_timeout", "read_timeout"])
def test_a_node_waits_for_the_others_judges_to_start(launch, tmp_path, timeout):
    write_program(tmp_path, "srun", 'echo "$RENDEZVOUS"')
    printed = launch("slurm.sbatch", **SLURM_JOB).stdout
    options = parse_args([*shlex.split(printed), "script.py"])
    assert (options.nnodes, options.rdzv_endpoint) == ("2", "first:29500")
    assert int(_parse_rendezvous_config(options.rdzv_conf)[timeout]) >= 1800
