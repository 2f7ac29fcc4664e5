"""launch/node.sh and launch/slurm.sbatch, with a scripted judge and Slurm's commands as stubs."""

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
    assert (gpus, served[served.index("--data-parallel-size") + 1]) == ("6,7", "2")
    assert served[served.index('{"image":') + 1] == f"{MAX_FRAMES},"
    context = int(served[served.index("--max-model-len") + 1])
    assert context > MAX_FRAMES * TOKENS_PER_720P_FRAME + 2 * 4096


@pytest.mark.parametrize("timeout", ["join_timeout", "read_timeout"])
def test_a_node_waits_for_the_others_judges_to_start(tmp_path, timeout):
    write_program(tmp_path, "scontrol", "echo first; echo second")
    write_program(tmp_path, "srun", 'echo "$RENDEZVOUS"')
    job = {"SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7"}
    printed = subprocess.check_output(
        ["bash", ROOT / "launch" / "slurm.sbatch"],
        env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    options = parse_args([*shlex.split(printed), "script.py"])
    assert (options.nnodes, options.rdzv_endpoint) == ("2", "first:29500")
    assert int(_parse_rendezvous_config(options.rdzv_conf)[timeout]) >= 1800
