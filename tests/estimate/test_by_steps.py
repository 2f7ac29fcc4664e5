"""The dry run and the smoke run of training by steps, checked against what a run then does."""

import pytest

from labinstruct.train.branching import Branching
from tests.support.accelerator import FlopCount, counting_a_run
from tests.support.data import write_tasks
from tests.train.test_by_steps import BY_STEPS, STEPS, groups_of, is_plan, script

pytestmark = pytest.mark.thorough

SMALL = [*BY_STEPS, "--train.objective", "nft", "--rollout.group-size", 2, "--eval.steps", 2]


def test_the_flops_plans_and_verdicts_are_those_that_the_run_then_takes(
    train, run, server, tiny_wan, monkeypatch
):
    flags = [*SMALL, "--model.path", tiny_wan("a14b"), "--train.steps-per-round", 3]
    ahead = train(*flags, "--dry-run", "--json").json
    server.respond, prefixes, branch = script, FlopCount(), Branching.branch

    def counted(*arguments):
        with prefixes:
            return branch(*arguments)

    monkeypatch.setattr(Branching, "branch", counted)
    with counting_a_run() as counts:
        assert train(*flags).status == 0
    rollouts = ahead["rehearsal"]["pflop"]["rollouts"] + ahead["rehearsal"]["pflop"]["decoding"]
    assert prefixes.flops > 0.1 * counts["rollouts"].flops
    assert rollouts * 1e15 == pytest.approx(prefixes.flops + counts["rollouts"].flops, rel=0.01)

    judged = [r for r in server.requests if not is_plan(r) and r.task.startswith("train")]
    judged = judged[-2 * len(groups_of(run)) :]  # the judge's trial comes first
    assert ahead["plans"]["requests"] == sum(map(is_plan, server.requests)) == 1
    assert ahead["training"]["output_tokens"] == 70 * sum(len(each.ids) for each in judged)


def test_sharded_gpus_take_a_turn_for_each_segment_of_the_longest_prefix(
    train, run, server, tmp_path
):
    data = write_tasks(tmp_path / "long", "long", ["L2"] * 4)
    flags = [*SMALL, "--data.train", data, "--rollout.tasks-per-step", 4]

    def hours_and_flops(*more):
        sharded = ["--model.shard", "true", "--gpus", 4, "--tflops", 1e-12 / 3600]  # 1 FLOP an hour
        ahead = train(*flags, *more, *sharded, "--dry-run", "--json").json["rehearsal"]
        return ahead["wall_hours"], ahead["gpu_hours"]

    whole = ["--rollout.frames.L2", 5, "--rollout.keep-encodings", "false"]
    (hours, flops), (hours_without, flops_without) = hours_and_flops(), hours_and_flops(*whole)
    server.respond = script
    train(*flags)
    lengths = [int(group["task"][-1]) - 1 for group in groups_of(run)]
    turns, segment = max(lengths[:4]) + max(lengths[4:]), (flops - flops_without) / sum(lengths)
    assert sum(lengths) < 4 * turns
    assert hours - hours_without == pytest.approx(turns * segment)


def test_a_smoke_run_branches_at_the_last_segment_and_projects_the_plans(train, run, server):
    server.respond = script
    measured = train(*SMALL, "--eval.stepwise", "true", "--smoke", "--json").json
    [group] = run.path.glob("smoke-1/rollouts/*/*/*/*")
    judged = [r for r in server.requests if not is_plan(r) and r.task == group.name]
    assert group.name == "train2_L2, segment 3"
    assert [STEPS[2] in request.text for request in judged] == [True, True]
    parts = [measured[f"{part}_hours"] for part in ("training", "evaluation", "planning")]
    assert min(parts) > 0
    assert measured["projected_hours"] == pytest.approx(sum(parts))
    assert not [*run.path.glob(".judge/cache/plans")]
