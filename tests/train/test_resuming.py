"""A run that is killed, signalled or out of disk ends as an unbroken one does."""

import os
import resource
import signal
import threading
from functools import partial

import pytest

from labinstruct.background import Background
from labinstruct.models.families.wan import Wan, WanFlow
from labinstruct.reward.evaluator import Evaluator
from labinstruct.train import checkpoint
from labinstruct.train.monitor.run_logger import RunLogger
from labinstruct.train.update import Updater
from tests.support.data import reply
from tests.support.processes import start
from tests.support.runs import Run, arbitrary, assert_same_training, requests_to
from tests.support.server import completion
from tests.support.wandb_service import WandbService
from tests.train.test_by_steps import LONG_ONLY, script

pytestmark = pytest.mark.thorough

PLACES = {
    "evaluation": (Wan, "generate"),
    "rollout": (WanFlow, "decode"),
    "update": (Updater, "apply_gradients"),
    "saving": (checkpoint, "save_file"),
    "report": (RunLogger, "write_report"),
}
TWO_ROUNDS = ["--train.rounds", 2]
WITH_STATE = ["--train.objective", "nft", "--nft.lag", 0.5, "--rollout.revisit", 0.5]


def signal_at(place, call, number):
    """In the run's process: send it a signal as that call ends, with no answer in flight."""
    owner, name = PLACES[place]
    work, calls = getattr(owner, name), []

    def signalled(*arguments, **options):
        result = work(*arguments, **options)
        calls.append(1)
        if len(calls) == call:
            if place == "saving" and number == signal.SIGKILL:
                os.truncate(arguments[1], 100)
            if threading.current_thread() is threading.main_thread():
                for background in backgrounds:
                    background.wait()
            for future in futures:
                future.result()
            os.kill(os.getpid(), number)
        return result

    submit, futures = Evaluator.submit, []
    Evaluator.submit = lambda *given: futures.append(submit(*given)) or futures[-1]
    enter, backgrounds = Background.__enter__, []
    Background.__enter__ = lambda background: backgrounds.append(background) or enter(background)
    if place == "report":  # or the next step would have answers in flight
        queue = Background.submit
        Background.submit = lambda background, *call: queue(background, *call) or background.wait()
    setattr(owner, name, signalled)


@pytest.fixture
def process(recipe, run, tmp_path):
    command = ["train", recipe, "--out", run.path]
    return lambda *flags, prepare=None: start(tmp_path / "log", *command, *flags, prepare=prepare)


@pytest.fixture
def kill(process, run):
    """Kill the run as a call ends, and check the number of steps that it has logged by then."""

    def at(place, call, rows, *flags):
        killed = process(*flags, prepare=partial(signal_at, place, call, signal.SIGKILL))
        assert (killed.wait(), len(run.steps)) == (-signal.SIGKILL, rows), killed.output

    return at


def test_killed_again_and_again_grpo_ends_bit_for_bit_as_an_unbroken_run(
    kill, process, run, server, unbroken
):
    flags = [*TWO_ROUNDS, "--wandb.mode", "offline"]
    kill("evaluation", 3, 0, *flags)  # in round 0
    kill("rollout", 3, 0, *flags)
    kill("saving", 2, 2, *flags)  # step 2's row is written, and its state is not
    kill("update", 1, 1, *flags)
    kill("saving", 2, 2, *flags)  # round 1's checkpoint
    kill("evaluation", 2, 2, *flags)
    kill("report", 1, 2, *flags)
    kill("rollout", 6, 3, *flags)
    assert process(*flags).wait() == 0

    expected, requests = unbroken(*TWO_ROUNDS)
    assert_same_training(run, expected, 2)
    assert requests_to(server) == requests
    assert list(run.path.glob("checkpoints/**/.*")) == []
    with WandbService() as service:
        assert "ERROR" not in service.sync(run.path, run.path.parent)
    assert len(service.ids) == 1
    for row in run.untimed_rows:
        assert any(sent.items() >= row.items() for sent in service.history)


def test_a_lagging_sampler_replays_exactly_and_outlasts_a_kill_as_the_revisits_do(
    kill, train, run, server, unbroken
):
    flags = [*TWO_ROUNDS, *WITH_STATE]
    kill("saving", 2, 2, *flags)  # within round 1
    kill("report", 1, 2, *flags)  # between the rounds
    assert train(*flags).status == 0
    assert [row["train/fresh_velocity_error"] for row in run.steps] == [0] * 4
    expected, requests = unbroken(*flags)
    assert_same_training(run, expected, 2)
    assert requests_to(server) == requests


def test_training_by_steps_outlasts_kills_and_pays_for_nothing_twice(
    kill, train, run, server, tmp_path
):
    server.respond, whole = script, Run(tmp_path / "unbroken")
    kill("rollout", 2, 0, *LONG_ONLY)  # among the prefixes
    kill("update", 1, 0, *LONG_ONLY)
    kill("saving", 2, 2, *LONG_ONLY)
    assert train(*LONG_ONLY).status == 0
    paid = len(server.requests)
    assert train(*LONG_ONLY, out=whole.path).status == 0
    assert_same_training(run, whole, 1)
    assert len(server.requests) == 2 * paid


@pytest.mark.parametrize(("place", "call"), [("rollout", 6), ("saving", 1)])
def test_sigterm_keeps_the_last_finished_step_and_leaves(
    process, train, run, server, unbroken, place, call
):
    signalled = process(*TWO_ROUNDS, prepare=partial(signal_at, place, call, signal.SIGTERM))
    assert (signalled.wait(), "Traceback" in signalled.output) == (143, False)
    assert "Resuming after step 1." in train(*TWO_ROUNDS).err
    expected, requests = unbroken(*TWO_ROUNDS)
    assert_same_training(run, expected, 2)
    assert requests_to(server) == requests


def test_sigterm_waits_for_the_answers_in_flight(process, run, server):
    def respond(request):
        if request.task == "dev1_L1":
            running.handle.terminate()
            while "Waiting for the answers" not in running.output:
                threading.Event().wait(0.01)
        return arbitrary(request)

    server.respond = respond
    running = process()
    assert running.wait() == 143
    assert (run.path / "eval/round-0000/dev/verdicts/dev1_L1.json").exists()


def refuse_writes_after(place, call, size):
    """The kernel then fails any write past `size` bytes of a file, as a full disk would."""
    owner, name = PLACES[place]
    work, calls = getattr(owner, name), []

    def filling(*arguments, **options):
        calls.append(1)
        if len(calls) == call:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        return work(*arguments, **options)

    setattr(owner, name, filling)


@pytest.mark.parametrize(
    ("place", "call", "size"),
    [("saving", 2, 20_000), ("rollout", 6, 1_000), ("evaluation", 6, 1_000), ("update", 4, 3_000)],
)
def test_a_full_disk_stops_a_run_that_then_resumes_exactly(
    process, train, run, unbroken, place, call, size
):
    stopped = process(*TWO_ROUNDS, prepare=partial(refuse_writes_after, place, call, size))
    assert (stopped.wait(), "Make room on the disk" in stopped.output) == (1, True), stopped.output
    assert train(*TWO_ROUNDS).status == 0
    assert_same_training(run, unbroken(*TWO_ROUNDS)[0], 2)


def test_a_second_process_on_the_same_folder_is_refused(process, train, server):
    arrived, go_on = threading.Event(), threading.Event()
    server.respond = lambda request: arrived.set() or (go_on.wait(60) and arbitrary(request))
    first = process()
    assert arrived.wait(120)
    second = train()
    go_on.set()
    assert (second.status, "Another command is writing" in second.err) == (2, True)
    assert first.wait() == 0


def test_pruning_keeps_the_last_checkpoint_and_the_best_on_dev(cli, train, run, server, tmp_path):
    def best_in_round_2(request):
        in_round = len(run.evaluations) if (run.path / "metrics.jsonl").exists() else 0
        if not request.task.startswith("dev"):
            return arbitrary(request)
        return completion(reply(q03="yes" if in_round == 2 else "no"))

    server.respond = best_in_round_2
    flags = ["--train.steps-per-round", 1, "--train.keep-checkpoints", 1]
    assert train(*flags, "--train.rounds", 4).status == 0
    kept = sorted(folder.name for folder in (run.path / "checkpoints").iterdir())
    assert kept == ["latest", "round-0002", "round-0004"]
    assert "is past that" in train(*flags, "--train.rounds", 2).err
    assert train(*flags, "--train.rounds", 5).status == 0
    assert [run.checkpoint(n).exists() for n in (2, 4, 5)] == [True, False, True]
    assert cli("export", run.path, "--out", tmp_path / "adapter").status == 0
