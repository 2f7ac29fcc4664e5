"""A local judge with a device of its own, in jobs of real processes."""

import os
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from labinstruct import load_tasks
from labinstruct.distributed.launch import join_world
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.local import LocalJudge
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.judges.shared import open_judge
from labinstruct.reward.verdicts import Answer, Failure, Refusal, Verdict
from labinstruct.video.sampling import Frames
from tests.support.data import TASKS
from tests.support.language import save_tiny_qwen_vl
from tests.support.processes import finish, start_ranks

pytestmark = pytest.mark.thorough

LOADS = "loads the judge"


def announce_loading():
    load = LocalJudge.__init__

    def loading(*arguments, **options):
        print(LOADS, flush=True)
        load(*arguments, **options)

    LocalJudge.__init__ = loading


def loads(processes):
    return [process.output.count(LOADS) for process in processes]


def test_eval_loads_one_copy_and_stores_what_one_process_stores(cli, tiny_wan, data, tmp_path):
    command = ["eval", "--model", tiny_wan(), "--data", data, "--judge.device", "cpu"]
    command += ["--judge.model", save_tiny_qwen_vl(tmp_path / "judge"), "--out"]
    processes = start_ranks(2, tmp_path, *command, tmp_path / "many", prepare=announce_loading)
    finish(processes)
    assert loads(processes) == [1, 0]
    assert cli(*command, tmp_path / "one").status == 0

    def stored(out):
        files = [*out.glob("verdicts/*.json"), *out.glob(".judge/cache/*/*/*")]
        return {file.relative_to(out): file.read_text() for file in files}

    assert len(stored(tmp_path / "many")) == 2 * len(TASKS)
    assert stored(tmp_path / "many") == stored(tmp_path / "one")


@pytest.mark.parametrize("flags", [[], ["--smoke"]])
def test_training_loads_one_copy(recipe, server, run, tmp_path, flags):
    recipe.write_text(recipe.read_text().replace(f'base_url = "{server.url}"', 'device = "cpu"'))
    command = ["train", recipe, "--out", run.path, "--train.steps-per-round", 1, *flags]
    command += ["--judge.model", save_tiny_qwen_vl(tmp_path / "judge"), "--rollout.group-size", 2]
    processes = start_ranks(2, tmp_path, *command, prepare=announce_loading)
    finish(processes)
    assert loads(processes) == [1, 0]
    assert len(list(run.path.glob("**/rollouts/**/*.json"))) >= 4


class ScriptedJudge:
    """Each video's one frame says what to do."""

    identity = Identity(model="scripted")

    def answer(self, task, frames):
        match frames.jpegs[0].decode():
            case "refuse":
                raise Refusal("too long")
            case "break":
                raise MemoryError("no room")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(3600)
        rationale = f"by rank {os.environ['RANK']}"
        return [Answer(item, Verdict.YES, rationale=rationale) for item in task.checklist]


def ask(data, scripts, device, nodes, hang_timeout):
    """In a rank: judge one video for each word of its script, and print the outcomes."""
    rank = int(os.environ["RANK"])
    os.environ["GROUP_RANK"] = nodes[rank]
    JudgeSettings.open = lambda _: ScriptedJudge()
    settings, task = JudgeSettings(model="lab/judge", device=device), load_tasks(data)[0]
    world = join_world(hang_timeout)
    with open_judge(settings, world) as judge, settings.evaluator(judge, data) as evaluator:
        for word in scripts[rank].split():
            if word == "pause":
                time.sleep(1)
            elif word == "wait":
                world.gather([])
            elif word == "fail":
                raise ValueError("the host's own error")
            else:
                outcome = evaluator.submit(task, Frames((word.encode(),), 4), afresh=True).result()
                print(outcome if isinstance(outcome, Failure) else outcome[0].rationale, flush=True)
    world.close()
    sys.exit()


@pytest.fixture
def job(data, tmp_path):
    def start(*scripts, device="cuda:7", nodes="00", hang_timeout=600):
        script = partial(ask, data, scripts, device, nodes, hang_timeout)
        return start_ranks(len(scripts), tmp_path, prepare=script)

    return start


@pytest.mark.parametrize(
    ("device", "nodes", "hosts"),
    [
        ("cuda:7", "0101", "0101"),
        ("cuda:7", "001", "002"),
        (None, "00", "01"),
        ("cuda", "00", "01"),
    ],
)
def test_a_nodes_first_process_answers_if_the_judge_has_its_own_device(job, device, nodes, hosts):
    processes = job(*["answer"] * len(nodes), device=device, nodes=nodes)
    finish(processes)
    assert [re.search(r"by rank (\d)", each.output)[1] for each in processes] == list(hosts)


def test_a_refused_video_fails_alone_and_a_host_that_is_done_still_answers(job):
    _, guest = processes = job("", "pause refuse answer")
    finish(processes)
    assert "Failure(reason='too long', is_refusal=True)\nby rank 0" in guest.output


def test_a_guest_stops_and_blames_no_video_when_the_host_is_killed(job):
    host, guest = job("wait", "die")
    assert (host.wait(), guest.wait()) == (-signal.SIGKILL, 1)
    assert "RunStopped: The process that holds this node's judge has ended" in guest.output


def test_a_failing_host_does_not_wait_for_a_guest_that_waits_for_it(job):
    host, guest = job("fail", "wait")
    assert (host.wait(), guest.wait()) == (1, 1)
    assert "the host's own error" in host.output


def test_an_unexpected_error_of_the_judge_ends_the_job(job):
    host, guest = job("wait", "break")
    assert (host.wait(), guest.wait()) == (1, 1)
    assert "judge reports MemoryError: no room" in guest.output


def test_the_watchdog_names_a_host_that_hangs_on_a_guests_video(job):
    host, guest = job("wait", "hang", hang_timeout=5)
    assert (host.wait(), guest.wait()) == (1, 1)
    assert re.search(r"no progress for 5 s from rank 0 on \S+\. The job", guest.output)
    assert re.search(rf'{Path(__file__).name}", line \d+ in answer', host.output)
