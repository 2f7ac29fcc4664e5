"""Training by steps, and a student of an evaluation's best videos."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest

from labinstruct.models.families.wan import Wan, WanFlow
from tests.support.data import edit_json, reply, write_tasks
from tests.support.processes import finish, start_ranks
from tests.support.runs import Run, arbitrary, assert_same_training
from tests.support.server import completion, error

pytestmark = pytest.mark.thorough

STEPS = ["fill the blue beaker", "empty the green beaker", "empty the red beaker"]
BY_STEPS = ["--rollout.stepwise", "true", "--rollout.frames.L2", 13, "--eval.limit", 1]
LONG_ONLY = [*BY_STEPS, "--data.level", "L2", "--rollout.tasks-per-step", 4]
STUDENT = ["--train.objective", "sft", "--eval.limit", 1, "--train.steps-per-round", 1]


def is_plan(request):
    return "Divide the work" in request.text


def segment(instruction):
    kind = {"dimension": "Action Fidelity", "importance": "standard"}
    questions = [kind | {"question": f"Does one {instruction}, {n}?"} for n in range(4)]
    return {"instruction": instruction, "questions": questions}


def script(request):
    if is_plan(request):
        count = int(re.search(r"exactly (\d+)", request.text)[1])
        return completion({"segments": [*map(segment, STEPS[:count])]})
    if "segment" not in request.task:
        return arbitrary(request)
    bits = sum(map(sum, request.jpegs))
    misses = {id_: "no" for n, id_ in enumerate(request.ids) if bits >> n & 1}
    return completion(reply(request.ids, **misses))


def groups_of(run):
    files = sorted(run.path.glob("rollouts/*/*/rewards.json"))
    return [group for file in files for group in json.loads(file.read_text())["groups"]]


def test_a_group_branches_where_its_prefix_ended_and_has_that_segments_questions(
    train, run, server, monkeypatch
):
    encoded, decoded, encode, decode = [], [], Wan.encode, WanFlow.decode
    monkeypatch.setattr(Wan, "encode", lambda *a: encoded.append(a[1].photo()) or encode(*a))
    monkeypatch.setattr(WanFlow, "decode", lambda *a: decoded.append(decode(*a)) or decoded[-1])
    server.respond = script
    assert train(*LONG_ONLY).status == 0

    numbers = [int(group["task"].removeprefix("train2_L2, segment ")) for group in groups_of(run)]
    assert set(numbers) == {1, 2, 3}
    assert [group["instruction"] for group in groups_of(run)] == [STEPS[n - 1] for n in numbers]
    prefixes = [clips[0].pixels for clips in decoded if len(clips) == 1]  # a batch has two
    assert len(prefixes) == sum(numbers) - len(numbers)
    assert {len(clip.pixels) for clips in decoded for clip in clips} == {5}
    starts = {np.asarray(photo).tobytes() for photo in encoded}
    assert all(prefix[-1].tobytes() in starts for prefix in prefixes)

    judged = [each for each in server.requests if not is_plan(each) and "segment" in each.task]
    assert len(judged) == 4 * len(numbers)
    assert all(STEPS[int(each.task[-1]) - 1] in each.text for each in judged)
    assert sum(map(is_plan, server.requests)) == 1
    assert not (run.path / "encodings/segments").exists()
    assert "one segment at a time" in (run.path / "report.html").read_text()


@pytest.mark.parametrize("objective", ["grpo", "nft", "art"])
def test_every_objective_trains_by_steps_and_resumes(train, run, server, tmp_path, tiny, objective):
    server.respond, resumed = script, Run(tmp_path / "resumed")
    flags = [*BY_STEPS, *tiny.flags("a14b"), "--train.objective", objective]
    flags += ["--train.steps-per-round", 1]
    train(*flags, "--train.rounds", 2)
    train(*flags, out=resumed.path)
    train(*flags, "--train.rounds", 2, out=resumed.path)
    assert_same_training(run, resumed, 2)
    assert all(row["train/updates"] == 2 for row in run.steps)
    assert {group["task"][:17] for group in groups_of(run)} == {"train1_L1", "train2_L2, segmen"}


def test_sharded_ranks_share_the_prefixes(train, recipe, run, server, tmp_path):
    server.respond, sharded = script, Run(tmp_path / "sharded")
    flags = [*LONG_ONLY, "--train.steps-per-round", 1, "--rollout.tasks-per-step", 5]
    train(*flags)
    command = ["train", recipe, "--out", sharded.path, *flags, "--model.shard", "true"]
    finish(start_ranks(2, tmp_path, *command))
    assert groups_of(sharded) == groups_of(run)


def test_failed_plans_stop_the_run_before_any_video_and_are_asked_for_again(train, run, server):
    server.respond = lambda request: error(400, "not now") if is_plan(request) else script(request)
    result = train(*BY_STEPS)
    assert (result.status, "the planner gave no plan" in result.err) == (1, True)
    assert not [*run.path.rglob("*.mp4")]
    assert train(*BY_STEPS, "--reward.max-failure-share", 0.6).status == 0
    long = [group for group in groups_of(run) if group["level"] == "L2"]
    assert {"not now" in video["failure"] for group in long for video in group["videos"]} == {True}
    server.respond = script
    assert train(*BY_STEPS, "--train.rounds", 2).status == 0
    assert any("segment" in group["task"] for group in groups_of(run))


@pytest.fixture
def evaluate(cli, recipe, server, tiny_wan, tmp_path):
    def of(split, *flags):
        judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
        places = ["--data", recipe.parent / split, "--out", tmp_path / f"of-{split}"]
        return cli("eval", "--model", tiny_wan(), *places, *judge, *flags), places[-1]

    return of


def learnt_from(recipe, evaluation, **changes):
    from labinstruct.train.plan import Plan
    from labinstruct.train.recipe_file import load_recipe

    flags = {"train.objective": "sft", "data.clips": evaluation} | changes
    files = Plan.of(load_recipe(recipe, flags), evaluation.parent / "unused").clips.files
    return {file.relative_to(evaluation / "videos").parent.as_posix() for file in files.values()}


def test_a_student_gets_the_best_videos_of_each_level(evaluate, recipe, server):
    shutil.rmtree(recipe.parent / "train")
    write_tasks(recipe.parent / "train", "train", ["L1"] * 4 + ["L2"] * 3)
    perfect, flawed, worse = {}, {"q06": "no"}, {"q06": "no", "q02": "no"}
    zero = {f"q{n:02}": "no" for n in range(1, 8)}
    by_task = {1: [worse, worse], 2: [worse, perfect], 3: [flawed, zero], 4: [zero, flawed]}
    by_task |= {5: [zero, zero], 6: [worse, zero], 7: [zero, zero]}
    asked = Counter()

    def respond(request):
        asked[request.task] += 1
        verdicts = by_task[int(request.task[5])][asked[request.task] % 2]
        return completion(
            reply(request.ids, **{k: v for k, v in verdicts.items() if k in request.ids})
        )

    server.respond = respond
    _, folder = evaluate("train", "--samples", 2)

    def overall(video):
        verdicts = json.loads((folder / "verdicts" / f"{video}.json").read_text())
        return {e["qa_id"]: "no" for e in verdicts["qa_results"] if e["verdict"] == "no"}

    kept = {video.split("/")[-1]: overall(video) for video in learnt_from(recipe, folder)}
    assert kept == {
        "train2_L1": perfect,
        "train3_L1": flawed,
        "train4_L1": flawed,
        "train6_L2": worse,
    }
    assert len(learnt_from(recipe, folder, **{"sft.best_share": 1})) == 5
    assert len(learnt_from(recipe, folder, **{"sft.best_share": 0.1})) == 2


def test_a_teachers_own_tasks_do_not_contaminate_its_student(
    train, evaluate, run, server, tmp_path
):
    server.respond, student = script, tmp_path / "student"
    train("--eval.limit", 1)
    teacher = ["--lora", run.checkpoint(), "--stepwise", "--json"]
    assert "--allow-leaks" in evaluate("train", *teacher)[0].err
    result, folder = evaluate("train", *teacher, "--allow-leaks")
    assert "contaminated" in result.json["labels"]

    server.requests.clear()
    flags = [*STUDENT, "--rollout.stepwise", "true", "--data.clips", folder]
    result = train(*flags, "--json", out=student)
    assert (result.status, "contaminated" in result.json["labels"]) == (0, False)
    assert not any(map(is_plan, server.requests))
    moved = folder.rename(tmp_path / "moved")
    assert train(*flags[:-1], moved, "--train.rounds", 2, out=student).status == 0


def test_a_teacher_that_saw_the_test_tasks_is_refused(train, evaluate, recipe, run, tmp_path):
    other_test = write_tasks(tmp_path / "other", "other", ["L1"])
    train("--eval.limit", 1, "--data.train", recipe.parent / "test", "--data.test", other_test)
    result, folder = evaluate("train", "--lora", run.checkpoint())
    assert result.status == 0
    result = train(*STUDENT, "--data.clips", folder, out=tmp_path / "student")
    assert (result.status, "data.clips was trained on them" in result.err) == (2, True)
    (folder / "trained_on.json").unlink()
    result = train(*STUDENT, "--data.clips", folder, out=tmp_path / "student")
    assert (result.status, "does not record" in result.err) == (2, True)


@pytest.mark.parametrize("split", ["dev", "test"])
def test_held_out_videos_are_no_source(train, evaluate, split):
    result = train(*STUDENT, "--data.clips", evaluate(split)[1], "--allow-leaks")
    assert (result.status, f"held-out tasks of {split}" in result.err) == (2, True)


def test_other_sources_are_refused_with_their_cause(train, evaluate, recipe):
    _, folder = evaluate("train")
    for file in recipe.parent.glob("train/specs/*"):
        edit_json(file, lambda spec: spec.update(prompt_for_gen="empty the red beaker"))
    refused = {
        "--train.objective sft": ["--data.clips", folder],
        "finished `labinstruct eval`": [*STUDENT, "--data.clips", recipe.parent],
        "no judged video": [*STUDENT, "--data.clips", folder],
    }
    for message, flags in refused.items():
        result = train(*flags)
        assert (result.status, message in result.err) == (2, True), message
