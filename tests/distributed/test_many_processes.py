"""Jobs of real processes, on the CPU and on loopback."""

import json
import os
import re
import shutil
import signal
import sys
import time
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from labinstruct.distributed import sharding
from labinstruct.models.base import GenerationFailed
from labinstruct.models.families.wan import Wan, WanFlow
from labinstruct.models.placement import networks
from labinstruct.train.policy import Policy
from labinstruct.train.update import Updater
from tests.support.data import reply, write_clips, write_tasks
from tests.support.marks import slow
from tests.support.pipelines import transformer
from tests.support.processes import finish, start_ranks
from tests.support.runs import Run, assert_same_training
from tests.support.server import completion, error

pytestmark = pytest.mark.thorough

UNEQUAL = ["--rollout.tasks-per-step", 3, "--train.steps-per-round", 1]
SHARD = ["--model.shard", "true"]


@pytest.fixture
def job(tmp_path):
    return Run(tmp_path / "job")


@pytest.fixture
def ranks(recipe, job, tmp_path):
    def start(*flags, count=2, prepare=None):
        command = ["train", recipe, "--out", job.path, *flags]
        return start_ranks(count, tmp_path, *command, prepare=prepare)

    return start


def record_gradients(file):
    """Of each update, as they reach the optimiser. Adam would hide a wrong scale."""
    apply, seen = Updater.apply_gradients, []

    def recording(updater):
        norm = apply(updater)
        seen.append(torch.cat([w.grad.flatten() for w in updater._weights]) * max(1, norm))
        if os.environ.get("RANK", "0") == "0":
            torch.save(seen, file)
        return norm

    return recording


def spy(file):
    """In a rank: record its gradients, and the share of the transformer that it holds."""
    Updater.apply_gradients = record_gradients(file)
    load = Policy.load

    def loading(*arguments):
        policy = load(*arguments)
        weights = [w for each in policy.family.transformers.values() for w in each.parameters()]
        held = sum((w.to_local() if isinstance(w, DTensor) else w).numel() for w in weights)
        print(f"holds {held / sum(w.numel() for w in weights):.2f}", flush=True)
        return policy

    Policy.load = loading


@pytest.fixture
def same_update(train, run, ranks, job, tmp_path, monkeypatch):
    """Runs one process, and then a job with `only_job` added. Returns the job's processes."""

    def compare(*flags, only_job=(), count=2, prepare=spy):
        monkeypatch.setattr(Updater, "apply_gradients", record_gradients(tmp_path / "one"))
        assert train(*flags).status == 0
        processes = ranks(
            *flags, *only_job, count=count, prepare=partial(prepare, tmp_path / "many")
        )
        finish(processes)
        one, many = (torch.load(tmp_path / name) for name in ("one", "many"))
        assert one[0].any()
        for ours, theirs in zip(one, many, strict=True):
            assert (ours - theirs).norm() < 1e-3 * ours.norm()
        torch.testing.assert_close(job.adapter(), run.adapter(), atol=1e-4, rtol=0)
        assert job.untimed_rows[0] == run.untimed_rows[0]
        assert job.untimed_rows[1] == pytest.approx(run.untimed_rows[1], rel=1e-3, abs=1e-9)
        assert len(job.rows) == len(run.rows)
        return processes

    return compare


def test_two_ranks_make_the_update_of_one(same_update):
    assert all("holds 1.00" in process.output for process in same_update(*UNEQUAL))


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("a14b", "--rollout.window-size 3 --rollout.guidance 3"),
        slow(
            "a14b", "--train.objective nft --rollout.window-size 3 --model.gradient-checkpointing 1"
        ),
        ("a14b", "--train.objective art --rollout.window-size 4 --rollout.window-draws 2"),
        ("a14b", "--train.objective sft"),
        slow("2.1", "--model.dtype bfloat16 --model.offload encoders"),
        slow("ltx", "--rollout.guidance 3 --model.gradient-checkpointing true"),
        slow("cosmos", "--rollout.guidance 3"),
        slow("minimax", "--rollout.group-size 2 --eval.limit 1"),
    ],
)
def test_two_ranks_with_half_the_model_each_make_the_update_of_one(
    same_update, tiny, run, job, recipe, model, flags
):
    write_clips(recipe.parent / "train")
    path = ["--model.path", tiny.folder(model)]
    for process in same_update(*UNEQUAL, *path, *flags.split(), only_job=SHARD):
        assert float(process.output.split("holds ")[1][:4]) < 0.9
    if model == "a14b":
        second = (each.adapter(expert="transformer_2") for each in (run, job))
        torch.testing.assert_close(*second, atol=1e-4, rtol=0)


def test_a_rank_without_any_work_pads_and_asks_no_judge_twice(same_update, job, server):
    one_of_each = ["--rollout.tasks-per-step", 1, "--train.steps-per-round", 1, "--eval.limit", 1]
    second = ["--second-judge.model", "other", "--second-judge.base-url", server.url]
    [main, *_] = same_update(*one_of_each, *second, only_job=SHARD, count=3)
    assert "1 processes wait in each update" in main.output
    assert [row["dev/second_judge/gap"] for row in job.evaluations] == [0, 0]
    # Both runs try the second judge once, and then ask it about each round's dev videos.
    asked = sum(request.body["model"] == "other" for request in server.requests)
    assert asked == 2 * (1 + sum(row["dev/judged"] for row in job.evaluations))


def on_nodes_of_two(file):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    spy(file)


def test_two_nodes_each_hold_a_copy_and_make_the_update_of_one(same_update, tiny):
    flags = [*UNEQUAL, "--model.path", tiny.folder("a14b"), "--rollout.batch-size", 3]
    main, *_ = same_update(*flags, only_job=SHARD, count=4, prepare=on_nodes_of_two)
    assert "sharded over 2 processes" in main.output


def refuse_level_1():
    flow, generate = Wan.flow, Wan.generate

    def refusing(work):
        def call(family, task, *arguments, **options):
            if task.level == "L1":
                raise GenerationFailed("blocked")
            return work(family, task, *arguments, **options)

        return call

    Wan.flow, Wan.generate = refusing(flow), refusing(generate)


def test_no_hang_when_the_model_refuses_tasks(ranks, job):
    flags = [*SHARD, "--reward.max-failure-share", 0.6, "--train.steps-per-round", 1]
    finish(ranks(*flags, prepare=refuse_level_1), status=1)
    assert [row["test/judged"] for row in job.evaluations] == [1, 1]
    assert (job.steps[0]["train/judge_failures"], job.steps[0]["train/updates"]) == (4, 1)


def test_every_rank_stops_with_the_state_saved_when_groups_tie(ranks, job, server):
    server.respond = lambda _: completion(reply(q03="no"))
    flags = ["--rollout.tasks-per-step", 16, "--rollout.group-size", 2, "--rollout.steps", 2]
    processes = ranks(*flags, "--eval.limit", 1, "--data.level", "L1")
    finish(processes, status=1)
    assert "stop.ties" in processes[0].output
    assert not any("Another process" in process.output for process in processes)
    assert (len(job.steps), (job.path / "checkpoints/latest").exists()) == (1, True)


def test_no_hang_when_one_rank_loses_its_group_to_the_judge(same_update, server, job):
    healthy = server.respond

    def respond(request):
        return error(500) if request.task == "train1_L1" else healthy(request)

    server.respond = respond
    same_update("--reward.max-failure-share", 0.6, "--train.steps-per-round", 1, only_job=SHARD)
    assert job.steps[0]["train/judge_failures"] == 4


def test_micro_batches_make_the_update_of_a_whole_group(train, tmp_path, monkeypatch):
    """The advantages are fixed, since rounding may change a pixel and with it a verdict."""
    apply, gradients = Updater.apply_gradients, []
    for size in (1, 3, 4):
        monkeypatch.setattr(Updater, "apply_gradients", apply)
        monkeypatch.setattr(
            Updater, "apply_gradients", record_gradients(file := tmp_path / f"{size}.pt")
        )
        monkeypatch.setattr(
            "labinstruct.train.rollout.group_advantages", lambda *_: [1, -2, 0.5, 0.5]
        )
        flags = ["--rollout.batch-size", size, "--train.steps-per-round", 1, "--eval.limit", 1]
        assert train(*flags, out=tmp_path / str(size)).status == 0
        gradients.append(torch.stack(torch.load(file)))
    assert all((each - gradients[0]).norm() < 1e-3 * gradients[0].norm() for each in gradients)


@pytest.mark.parametrize(("command", "flags"), [("eval", ["--shard", 1]), ("generate", [])])
def test_ranks_make_each_video_once_from_the_same_noise(
    cli, tiny_wan, server, tmp_path, command, flags
):
    data = write_tasks(tmp_path / "data", "t", ["L1", "L2", "L1", "L1", "L2", "L1", "L1"])
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url] * (command == "eval")
    arguments = [command, "--model", tiny_wan(), "--data", data, "--samples", 2, *judge, "--out"]
    assert cli(*arguments, tmp_path / "one").status == 0
    asked = Counter(request.task for request in server.requests)
    server.requests.clear()
    main, *others = processes = start_ranks(3, tmp_path, *arguments, tmp_path / "many", *flags)
    finish(processes)

    def videos(name):
        files = (tmp_path / name).rglob("*.mp4")
        return {file.relative_to(tmp_path / name): file.read_bytes() for file in files}

    assert len(videos("many")) == 14
    assert videos("many") == videos("one")
    assert Counter(request.task for request in server.requests) == asked
    assert ("7/7" if command == "eval" else "14 of 14") in main.output
    assert not any("7/7" in other.output or "14 of" in other.output for other in others)


def fail_on_rank_1():
    if os.environ["RANK"] == "1":
        WanFlow.decode = lambda *_: 1 / 0


@pytest.mark.parametrize("flags", [[], SHARD])
def test_one_ranks_error_ends_the_job_with_that_error(ranks, flags):
    healthy, broken = ranks(*flags, prepare=fail_on_rank_1)
    assert (healthy.wait(), broken.wait()) == (1, 1)
    assert "ZeroDivisionError" in broken.output
    assert "Another process of this job has ended" in healthy.output
    assert re.search(r"The collective says: .*(closed|reset) by peer", healthy.output)
    assert "Traceback" not in healthy.output


def hang_on_rank_1(how):
    if os.environ["RANK"] == "1":
        freeze = partial(os.kill, os.getpid(), signal.SIGSTOP)
        Updater.update = lambda *_: time.sleep(3600) if how == "in a call" else freeze()


@pytest.mark.parametrize("how", ["in a call", slow("frozen")])
def test_a_rank_that_hangs_is_named_and_the_job_ends(ranks, how):
    healthy, hung = ranks("--train.hang-timeout", 10, prepare=partial(hang_on_rank_1, how))
    assert healthy.wait() == 1
    assert "no progress for 10 s from rank 1 on" in healthy.output
    if how == "frozen":
        hung.handle.kill()
    else:
        assert hung.wait() == 1
        assert "in _step" in hung.output


@pytest.mark.slow
def test_waiting_for_a_slow_judge_is_no_hang(ranks, server):
    healthy, slow = server.respond, iter([15])

    def respond(request):
        time.sleep(next(slow, 0) if request.task == "train1_L1" else 0)
        return healthy(request)

    server.respond = respond
    finish(ranks("--train.hang-timeout", 10, "--train.steps-per-round", 1))


def report_private_weights():
    load = Policy.load

    def loading(*arguments):
        policy = load(*arguments)
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        files = [([int(at, 16) for at in m[0].split("-")], m[4]) for m in maps if m[4] != "0"]
        parts = networks(policy.family).values()
        frozen = [w for part in parts for name, w in part.named_parameters() if "lora" not in name]
        inodes = [next((i for (a, b), i in files if a <= w.data_ptr() < b), None) for w in frozen]
        print(f"private {inodes.count(None)}; files {sorted(set(inodes) - {None})};", flush=True)
        return policy

    Policy.load = loading


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_share_one_copy_of_weights_that_loading_converts(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    converting = ["--model.dtype", "bfloat16", "--train.steps-per-round", 1]
    finish(processes := ranks(*converting, count=3, prepare=report_private_weights))
    [report] = {re.search(r"private .*", process.output)[0] for process in processes}
    assert report.startswith("private 0;")
    assert not list(scratch.glob("*.safetensors"))


def test_the_cap_and_the_rate_hold_for_the_whole_job(ranks, server):
    times = []

    def respond(request):
        times.append(time.monotonic())
        return completion(reply(), usage=(9_000, 1_000))

    server.respond = respond
    limits = ["--judge.max-total-tokens", 120_000, "--judge.requests-per-minute", 300]
    processes = ranks(*limits)
    finish(processes, status=1)
    assert any("exceed max_total_tokens" in process.output for process in processes)
    assert 8 <= len(times) <= 12
    assert times[-1] - times[0] > (len(times) - 3) * 60 / 300


def test_a_run_goes_on_with_another_number_of_ranks_and_sharded(train, run, ranks, job):
    one_step = ["--train.steps-per-round", 1, "--rollout.window-size", 1]
    assert train(*one_step, "--train.rounds", 3).status == 0
    assert train(*one_step, out=job.path).status == 0
    finish(ranks(*one_step, "--train.rounds", 2, *SHARD))
    assert train(*one_step, "--train.rounds", 3, out=job.path).status == 0
    # With one example in each update, the sum over ranks adds only zeros.
    assert_same_training(run, job, 3)


def test_a_smoke_run_on_two_ranks(ranks, job):
    main, _ = processes = ranks("--smoke", *SHARD, "--rollout.tasks-per-step", 7)
    finish(processes)
    assert "Projected" in main.output
    assert len(list(job.path.glob("smoke-1/**/*.mp4"))) == 9
    assert (job.path / "smoke-1" / "contact-sheet.png").exists()


def count_bytes_while_sharding(file):
    """In a rank: record the most that its device holds of the blocks' weights, while it shards.

    FSDP moves a weight to the device in place. So a weight is there for as long as it lives, once
    its block has been reached.
    """
    fully_shard, reached, counts = sharding.fully_shard, [], []

    def counting(module, *, ignored_params, **options):
        weights = [w for w in module.parameters() if w not in ignored_params]
        whole = [(weakref.ref(w), w.nbytes) for w in weights if not isinstance(w, DTensor)]
        del weights
        fully_shard(module, ignored_params=ignored_params, **options)
        shards = (w.to_local() for w in module.parameters() if isinstance(w, DTensor))
        if whole:
            held = sum(size for weight, size in reached if weight() is not None)
            reached.extend([*whole, (lambda: True, new := sum(w.nbytes for w in shards))])
            counts.append((held + new + (block := sum(size for _, size in whole)), block))
            file.with_suffix(f".{os.environ['RANK']}").write_text(json.dumps(counts))

    sharding.fully_shard = counting


def test_while_two_ranks_shard_each_holds_its_half_and_one_whole_block(
    cli, tiny_wan, data, tmp_path
):
    model = shutil.copytree(tiny_wan(), tmp_path / "deep")
    transformer(num_layers=8).save_pretrained(model / "transformer")
    flags = ["--model", model, "--data", data, "--level", "L1", "--shard", "true"]
    counting = partial(count_bytes_while_sharding, tmp_path / "bytes")
    finish(start_ranks(2, tmp_path, "generate", *flags, "--out", tmp_path / "v", prepare=counting))
    for rank in range(2):
        held, blocks = zip(*json.loads((tmp_path / f"bytes.{rank}").read_text()), strict=True)
        assert len(blocks) == 8
        # A block's modulation table has one row, so it cannot be halved.
        assert max(held) == pytest.approx(sum(blocks) / 2 + max(blocks), rel=0.01)

    def rehearsed_bytes(gpus):
        plan = cli("eval", *flags, "--gpus", gpus, "--judge.model", "sim", "--dry-run", "--json")
        return 1e9 * plan.json["rehearsal"]["peak_gb_by_phase"]["loading"]

    saved = (sum(blocks) - max(held)) / 2  # a GPU has bfloat16 where these ranks had float32
    assert rehearsed_bytes(1) - rehearsed_bytes(2) == pytest.approx(saved, rel=0.05)


def slow_to_move_and_to_shard():
    """In a rank: reading the weights takes longer than the watchdog waits, but not each piece."""
    move, fully_shard = torch.nn.Module.to, sharding.fully_shard

    def slowly(work, seconds):
        def call(module, *arguments, **options):
            unread = [m for m in module.modules() if not list(m.children()) and id(m) not in read]
            read.update(map(id, unread))
            time.sleep(seconds * len(unread))
            return work(module, *arguments, **options)

        return call

    read = set()
    torch.nn.Module.to = slowly(move, 0.08)
    sharding.fully_shard = slowly(fully_shard, 0.04)


@pytest.mark.slow
def test_slow_storage_is_no_hang(tiny_wan, data, tmp_path):
    model = shutil.copytree(tiny_wan(), tmp_path / "deep")
    transformer(num_layers=8).save_pretrained(model / "transformer")
    command = ["generate", "--model", model, "--data", data, "--out", tmp_path / "v"]
    flags = ["--shard", "true", "--hang-timeout", 4]
    finish(start_ranks(2, tmp_path, *command, *flags, prepare=slow_to_move_and_to_shard))
