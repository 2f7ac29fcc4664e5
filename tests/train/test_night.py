"""The night recipe, the commands in its header, and the stepwise paths that a run may take."""

import json

import pytest

from benchmarks.rehearsed_night import NIGHT, dry_runs, header_commands, header_notes, hours_of
from labinstruct.train.recipe_file import load_recipe
from tests.support.data import write_tasks
from tests.support.pipelines import transformer
from tests.support.runs import Run
from tests.support.server import JudgeServer
from tests.support.wan_loras import write_seko_v1
from tests.train.test_by_steps import BY_STEPS, groups_of, is_plan, script

pytestmark = pytest.mark.thorough


@pytest.mark.slow
def test_by_rehearsal_the_run_and_its_student_fit_one_node_for_one_night(tmp_path):
    run, _, _ = dry = dry_runs(tmp_path)
    rounds = load_recipe(NIGHT, {}).train.rounds + 1
    assert run["rollouts"] >= 10_000
    assert run["final_evaluation_videos"] == 2 * 204
    assert run["evaluation_videos"] == 2 * 204 + rounds * (64 + 204)
    assert min(run[f"served_{name}"]["parameters"] for name in ("judge", "planner")) > 27e9
    assert max(each["rehearsal"]["peak_gb"] for each in dry) <= 72
    assert sum(hours_of(dry)) <= 11
    for note in header_notes(hours_of(dry)):  # `python -m benchmarks.rehearsed_night` prints them
        assert note in NIGHT.read_text()


def test_the_headers_commands_lead_from_a_stepwise_run_to_a_student_without_a_planner(
    cli, recipe, server, served, tiny_wan, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for folder, levels in {"lab/train": ["L1", "L2"], "lab/dev": ["L1"], "data": ["L2"]}.items():
        write_tasks(tmp_path / folder, folder.removeprefix("lab/"), levels)
    pair, model = write_seko_v1(tmp_path / "pair", transformer()), tiny_wan("a14b")
    judge = ["--judge.model", "vlm"]
    tiny = ["--model.path", model, "--model.frozen-lora", pair, "--lora.rank", 4, *judge]
    tiny += [f"--{t}.{side}=32" for t in ("rollout", "eval") for side in ("height", "width")]
    tiny += ["--rollout.tasks-per-step", 2, "--rollout.group-size", 2, "--wandb.mode", "disabled"]
    tiny += ["--train.rounds", 1, "--train.steps-per-round", 1]
    clips = ["--model", model, "--frozen-lora", pair, "--height", 32, "--width", 32, *judge]
    server.respond, plans = script, []
    for command, flags in zip(header_commands(), (tiny, [], clips, tiny), strict=True):
        server.requests.clear()
        result = cli(*command, *flags)
        assert result.status == 0, result.err
        plans.append(sum(map(is_plan, server.requests)))
    assert plans == [2, 0, 1, 0]

    for name, is_stepwise in (("night", True), ("student", False)):
        run = Run(tmp_path / "runs" / name)
        assert run.steps[0]["train/updates"] > 0
        for round_ in (0, 1):
            final = run.path / f"eval/round-{round_:04}/final"
            scores = json.loads((final / "scores.json").read_bytes())
            meta = json.loads((final / "videos/data1_L2/meta.json").read_bytes())
            assert (scores["coverage"]["judged"], "contaminated" in scores["labels"]) == (1, False)
            assert ("stepwise" in scores["labels"], "plan" in meta) == (is_stepwise, is_stepwise)


def test_a_planner_of_its_own_writes_the_plans_of_the_rollouts_and_the_final_evaluation(
    train, run, server
):
    with JudgeServer() as planner:
        server.respond = planner.respond = script
        flags = [*BY_STEPS, "--train.steps-per-round", 1, "--final-eval.stepwise", "true"]
        flags += ["--planner.model", "other", "--planner.base-url", planner.url]
        flags += ["--planner.max-total-tokens", 100_000]
        ahead = train(*flags, "--dry-run", "--json").json
        result = train(*flags)
    assert result.status == 0, result.err
    assert [*map(is_plan, planner.requests)] == [True] * ahead["plans"]["requests"] == [True] * 2
    assert not any(map(is_plan, server.requests))
    assert "The planner" in result.err
    assert any("segment" in group["task"] for group in groups_of(run))
    for split, is_stepwise in (("final", True), ("test", False)):
        scores = json.loads((run.path / f"eval/round-0001/{split}/scores.json").read_bytes())
        assert ("stepwise" in scores["labels"]) == is_stepwise
