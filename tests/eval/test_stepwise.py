"""Stepwise generation, on tiny pipelines, with a scripted planner and judge."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from labinstruct import ChecklistReward, load_tasks
from labinstruct.data.task import Level, Task
from labinstruct.eval import evaluate
from labinstruct.eval.planner import Reply, segment_task
from labinstruct.models.families.wan import Wan
from labinstruct.models.settings import StepwiseSettings
from labinstruct.sim import SimJudge, world
from labinstruct.sim.data import scenarios, write_data
from labinstruct.sim.labs import HARD
from labinstruct.sim.planner import plan as simulated_plan
from labinstruct.video.clip import Clip
from labinstruct.video.sampling import sample
from tests.support.data import edit_json, reply, write_tasks
from tests.support.families import USERS_FAMILIES
from tests.support.processes import finish, start_ranks
from tests.support.server import JudgeServer, completion, error

pytestmark = pytest.mark.thorough

STEPS = ["fill the blue beaker", "empty the green beaker", "empty the red beaker"]
QUESTION = {"question": "Is <b>it</b> done?", "dimension": "Action Fidelity"}
TWO = ["--candidates", 2]


def kind(request):
    if "Divide the work" in request.text:
        return "plan"
    return "pick" if "segment" in request.task else "score"


def plan_of(steps):
    questions = [QUESTION | {"importance": "critical"}]
    return completion({"segments": [{"instruction": s, "questions": questions} for s in steps]})


def script(request):
    """A pick depends on the pixels alone."""
    if kind(request) == "plan":
        return plan_of(STEPS[: int(re.search(r"exactly (\d+)", request.text)[1])])
    is_missed = kind(request) == "pick" and sum(map(sum, request.jpegs)) % 2
    return completion(reply(request.ids, q01="no" if is_missed else "yes"))


def failing(what, task=""):
    def respond(request):
        fails = kind(request) == what and task in request.text
        return error(400, "not today") if fails else script(request)

    return respond


def sent(server, *kinds):
    bodies = (json.dumps(each.body) for each in server.requests if kind(each) in kinds)
    return Counter(bodies)


def videos_in(folder):
    return {file.parent.name: file.read_bytes() for file in folder.glob("*/video.mp4")}


def meta_of(folder, task="t2_L2"):
    return json.loads((folder / task / "meta.json").read_text())


@pytest.fixture
def data(tmp_path):
    return write_tasks(tmp_path / "data", "t", ["L1", "L2"])


@pytest.fixture
def command(tiny_wan, data, server, out):
    server.respond = script

    def words(*flags, name="eval", out=out):
        judge = ["--judge.model", "vlm", "--judge.base-url", server.url, "--judge.retries", 0]
        places = ["--model", tiny_wan(), "--data", data, "--out", out]
        return [name, *places, *judge, "--stepwise", *flags]

    return words


@pytest.fixture
def made(monkeypatch):
    """The photo, instruction, seed and frames of each clip that Wan makes."""
    calls, generate = [], Wan.generate

    def spy(self, task, params, seed):
        clip = generate(self, task, params, seed)
        calls.append((np.asarray(task.photo()), task.instruction, seed, clip.pixels))
        return clip

    monkeypatch.setattr(Wan, "generate", spy)
    return calls


def segments(one, two):
    settings = StepwiseSettings(stepwise=True, frames={"L1": one, "L2": two})
    return settings.segments_of(Task("t", Level.L2, "", (), None))


@given(one=st.integers(2, 2001), two=st.integers(2, 2001))
def test_the_fewest_segments_cover_the_video(one, two):
    count = segments(one, two)
    assert (count - 1) * (one - 1) < two - 1 <= count * (one - 1)


def test_the_papers_lengths_have_three_segments():
    assert [segments(*each) for each in [(65, 193), (97, 289), (124, 294)]] == [3, 3, 3]


def test_each_segment_starts_on_the_last_frame_of_the_one_before(cli, command, made, out):
    result = cli(*command("--level", "L2", "--frames.L2", 13, "--json"))
    assert "stepwise" in result.json["labels"]
    photos, instructions, seeds, clips = zip(*made, strict=True)
    assert (list(instructions), len(set(seeds))) == (STEPS, 3)
    assert all((photos[n + 1] == clips[n][-1]).all() for n in range(2))
    whole = np.concatenate([clips[0], clips[1][1:], clips[2][1:]])
    assert (len(whole), videos_in(out / "videos")["t2_L2"]) == (13, Clip(whole, 8).to_mp4())
    page = (out / "report.html").read_text()
    assert STEPS[1] in page
    assert "Is &lt;b&gt;it&lt;/b&gt; done?" in page


@pytest.mark.parametrize("name", ["2.1", "5b", "ltx", "cosmos", "minimax", "hunyuan"])
def test_every_family_keeps_the_levels_length(cli, tiny, data, server, out, name, monkeypatch):
    clips, encode, server.respond = [], Clip.to_mp4, script
    monkeypatch.setattr(Clip, "to_mp4", lambda clip: clips.append(clip) or encode(clip))
    flags = ["--model", tiny.folder(name), "--data", data, "--level", "L2", "--steps", 2]
    flags += ["--family", USERS_FAMILIES[name]] if name in USERS_FAMILIES else []
    planner = ["--planner.model", "llm", "--planner.base-url", server.url]
    result = cli("generate", *flags, "--out", out, "--stepwise", *planner)
    assert result.status == 0, result.err
    defaults, [clip] = tiny.model(name).defaults, clips
    assert (len(clip.pixels), clip.fps) == (defaults.frames.L2, defaults.fps)
    assert [each["frames"] for each in meta_of(out)["plan"]] == [defaults.frames.L1] * 2


def test_level_1_is_one_shot_and_the_rows_rank_together(cli, command, server, out, tmp_path):
    plain = tmp_path / "plain"
    cli(*command())
    cli(*(word for word in command(out=plain) if word != "--stepwise"))
    ours, theirs = videos_in(out / "videos"), videos_in(plain / "videos")
    assert [ours[task] == theirs[task] for task in sorted(ours)] == [True, False]
    assert sum(sent(server, "plan", "pick").values()) == 1
    board = cli("leaderboard", out, plain)
    assert (board.status, "stepwise" in board.out) == (0, True)


def test_the_checklist_and_the_spec_change_no_video(cli, command, server, data, out, tmp_path):
    cli(*command(*TWO))
    before = sent(server, "plan", "pick")
    server.requests.clear()
    for file in data.glob("checklists/*"):
        edit_json(file, lambda qa: qa["items"][2].update(question="Is it upside down?"))
    for file in data.glob("specs/*"):
        edit_json(file, lambda spec: spec.update(action_sequence=["turn it over"]))
    cli(*command(*TWO, name="generate", out=tmp_path / "again"))
    assert (sent(server, "plan", "pick"), len(before)) == (before, 2 + 6)
    assert videos_in(tmp_path / "again") == videos_in(out / "videos")


def test_the_judge_picks_by_the_plan_and_scores_by_the_checklist(cli, command, server, made, out):
    def prefers_the_second(request):
        if kind(request) == "pick":
            is_second = sum(kind(each) == "pick" for each in server.requests) % 3 == 2
            return completion(reply(request.ids, q01="yes" if is_second else "no"))
        return script(request)

    # The judge takes one request at a time, in any order, so the test finds the favoured clip.
    server.respond = prefers_the_second
    result = cli(*command("--candidates", 3, "--level", "L2", "--judge.concurrency", 1, "--json"))
    favoured = [each.jpegs for each in server.requests if kind(each) == "pick"][1::3]
    seeds = [seed for *_, seed, pixels in made if list(sample(Clip(pixels, 8)).jpegs) in favoured]
    assert [each["seed"] for each in meta_of(out / "videos")["plan"]] == seeds
    assert (result.json["L2"]["overall"], result.json["labels"]) == (
        100,
        ["stepwise", "3 candidates"],
    )


@pytest.mark.parametrize("what", ["plan", "pick"])
def test_a_failure_gives_no_video_and_a_rerun_repeats_nothing(cli, command, server, out, what):
    server.respond = failing(what, "exactly 2" if what == "plan" else "t2_L2, segment 2")
    result = cli(*command(*TWO))
    assert (result.status, "not today" in result.err) == (1, True)
    assert list(videos_in(out / "videos")) == ["t1_L1"]
    server.requests.clear()
    server.respond = script
    assert cli(*command(*TWO)).status == 0
    expected = {"plan": {"plan": 1, "pick": 4, "score": 1}, "pick": {"pick": 2, "score": 1}}
    assert Counter(map(kind, server.requests)) == expected[what]


@pytest.mark.parametrize(
    ("steps", "message"),
    [(STEPS, "3 segments, not 2"), ([STEPS[0], "fill " * 9], "text encoder reads 8 tokens")],
)
def test_a_plan_that_does_not_fit_is_a_failure(cli, command, server, out, steps, message):
    server.respond = lambda request: plan_of(steps)
    result = cli(*command("--level", "L2", name="generate"))
    assert (result.status, message in result.err, videos_in(out)) == (1, True, {})


def test_only_the_segments_must_fit_the_text_encoder(cli, command, data):
    edit_json(data / "specs/t2_L2_spec.json", lambda spec: spec.update(prompt_for_gen="fill " * 20))
    assert cli(*command(name="generate")).status == 0


def test_a_folder_holds_one_planner_picker_and_number_of_candidates(cli, command, server, out):
    cli(*command(*TWO, "--level", "L1", name="generate"))
    with JudgeServer() as other:
        other.respond = script
        planner = ["--planner.model", "vlm", "--planner.base-url", other.url]
        refused = {
            "candidates 2, not 3": ["--candidates", 3],
            "--planner.moved": [*TWO, *planner],
            "was picked by": [*TWO, "--judge.votes", 3],
            "segment_frames 5, not 9": [*TWO, "--frames.L1", 9],
        }
        for message, flags in refused.items():
            result = cli(*command(*flags, "--level", "L2", name="generate"))
            assert (result.status, message in result.err) == (2, True), result.err
        assert cli(*command(*TWO, *planner, "--planner.moved", name="generate")).status == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--candidates 2", "only with stepwise"),
        ("--planner.model sim", "only with --stepwise"),
        ("--judge.model sim", "only with --stepwise"),
        ("--stepwise", "needs a chat model"),
        ("--stepwise --planner.model org/local", "needs a chat model"),
        ("--stepwise --planner.model sim --candidates 2", "needs a judge"),
        ("--stepwise --planner.model sim --frames 1", "more than 1"),
        ("--stepwise --planner.model sim --model seedance2.0", "is hosted"),
        (
            "--stepwise --planner.model sim --planner.requests-per-minute 9 --judge.model sim "
            "--judge.max-total-tokens 9",
            "Give it a cap too",
        ),
    ],
)
def test_what_cannot_work_is_refused(cli, tiny_wan, data, out, flags, message):
    result = cli("generate", "--model", tiny_wan(), "--data", data, "--out", out, *flags.split())
    assert (result.status, message in result.err, out.exists()) == (2, True, False), result.err


def test_a_model_of_json_captions_is_refused(cli, command, monkeypatch):
    spec = Wan.spec
    monkeypatch.setattr(Wan, "spec", lambda read: replace(spec(read), json_captions=True))
    assert "a planner writes plain sentences" in cli(*command()).err


def test_the_dry_run_counts_what_the_run_then_does(cli, command, server):
    dry = cli(*command(*TWO, "--dry-run", "--json")).json
    one_clip = [word for word in command("--level", "L1") if word != "--stepwise"]
    clip = cli(*one_clip, "--dry-run", "--json").json["rehearsal"]
    assert dry["rehearsal"]["pflop"]["evaluation"] == pytest.approx(6 * clip["pflop"]["evaluation"])
    assert dry["rehearsal"]["peak_gb"] == clip["peak_gb"]
    assert not server.requests
    cli(*command(*TWO))
    done = Counter(map(kind, server.requests))
    assert (dry["plans"]["requests"], dry["picks"]["requests"]) == (done["plan"], done["pick"])
    assert dry["requests"] == done.total() - 1  # the trial request


@pytest.mark.parametrize("table", ["judge", "planner"])
def test_a_cap_stops_the_planner(cli, command, server, table):
    planner = ["--planner.model", "llm", "--planner.base-url", server.url]
    result = cli(*command(*planner, f"--{table}.max-total-tokens", 10, name="generate"))
    assert (result.status, "max_total_tokens" in result.err, server.requests) == (1, True, [])


def test_a_cap_stops_the_picker(cli, command, server):
    planner = ["--planner.model", "llm", "--planner.base-url", server.url]
    caps = ["--planner.max-total-tokens", 10**6, "--judge.max-total-tokens", 10]
    assert cli(*command(*TWO, *planner, *caps, name="generate")).status == 1
    assert set(map(kind, server.requests)) == {"plan"}


def test_one_photo_with_a_served_planner(cli, tiny_wan, data, server, served, tmp_path):
    server.respond, out = script, tmp_path / "one" / "a.mp4"
    one = ["--image", data / "first_frames/t2_L2.jpg", "--prompt", "pour", "--level", "L2"]
    planner = ["--planner.model", "llm", "--planner.serve", served.flags[1]]
    cli("generate", "--model", tiny_wan(), *one, "--out", out, "--stepwise", *planner)
    assert sorted(file.name for file in out.parent.iterdir()) == ["a.mp4", "a.mp4.json"]
    assert len(json.loads(out.with_suffix(".mp4.json").read_text())["plan"]) == 2
    schema = server.requests[0].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["segments"]["maxItems"] == 2


def test_the_simulated_planner_gives_each_step_a_segment(tiny_wan, tmp_path, out):
    write_data(tmp_path / "lab", seed=0, lab=HARD)
    overrides = {"stepwise": True, "candidates": 2, "limit": 1, "frames.L2": HARD.frames["L2"]}
    data = tmp_path / "lab/dev"
    scores = evaluate(
        model=tiny_wan(), data=data, judge="sim", out=out, level="L2", overrides=overrides
    )
    [meta] = (json.loads(file.read_text()) for file in out.glob("videos/*/meta.json"))
    steps = [each["instruction"] for each in meta["plan"]]
    assert (len(steps), " then ".join(steps), scores.unjudged) == (4, meta["instruction"], {})


def test_the_simulated_plans_questions_tell_a_step_from_the_next():
    scenario = next(each for each in scenarios(0, HARD) if each.level == "L2")
    plan = Reply(**simulated_plan(world.instruction(scenario.bench, scenario.steps))).segments
    steps = [segment_task(Task("t", Level.L2, "", (), None), 1, "", s.questions) for s in plan]
    video = world.render(scenario.bench, scenario.steps)
    clips, reward = [video[4 * n : 4 * n + 5] for n in range(4)], ChecklistReward(SimJudge())
    assert [*reward(steps, clips, fps=world.FPS).rewards] == [1] * 4
    assert max(reward(steps[1:], clips[:-1], fps=world.FPS).rewards) < 1


def test_a_smoke_run_and_a_reused_base_are_stepwise_too(train, run, server, tmp_path):
    judge, flags = server.respond, ["--eval.stepwise", "true", "--train.steps-per-round", 1]
    server.respond = lambda r: judge(r) if kind(r) == "score" else script(r)
    assert train(*flags, "--smoke", out=tmp_path / "smoke").status == 0
    assert sent(server, "plan").total() == 1
    train(*flags)
    reuse = ["--eval.reuse-base", run.path]
    assert "stepwise True" in train(*reuse, out=tmp_path / "plain").err
    assert train(*flags, *reuse, out=tmp_path / "again").status == 0


@pytest.mark.parametrize("shard", ["true", "false"])
def test_ranks_make_the_same_videos_past_failures(cli, command, server, data, out, tmp_path, shard):
    """Three ranks have four Level 2 tasks with plans, so two of them pad."""
    shutil.rmtree(data)
    write_tasks(data, "t", ["L1", *["L2"] * 5])
    edit_json(data / "specs/t2_L2_spec.json", lambda spec: spec.update(prompt_for_gen="odd one"))

    def respond(request):
        is_plan = kind(request) == "plan"
        return failing(*("plan", "odd one") if is_plan else ("pick", "t3_L2, segment 1"))(request)

    server.respond = respond
    cli(*command(*TWO, name="generate", out=tmp_path / "alone"))
    alone = sent(server, "plan", "pick")
    server.requests.clear()
    finish(start_ranks(3, tmp_path, *command(*TWO, "--shard", shard)), status=1)
    assert sorted(videos_in(out / "videos")) == ["t1_L1", "t4_L2", "t5_L2", "t6_L2"]
    assert videos_in(out / "videos") == videos_in(tmp_path / "alone")
    assert sent(server, "plan", "pick") == alone


def test_a_run_plans_once_and_a_rerun_completes_its_rounds(train, run, server):
    judge = server.respond
    flags = ["--eval.stepwise", "true", "--eval.candidates", 2, "--train.steps-per-round", 1]
    flags += ["--reward.max-failure-share", 0.9, "--final-eval.limit", 1]

    def respond(request):
        return judge(request) if kind(request) == "score" else script(request)

    dry = train(*flags, "--dry-run", "--json").json
    assert (dry["plans"]["requests"], dry["picks"]["requests"]) == (4, 2 * 2 * 6)
    server.respond = lambda r: error(400) if "test2_L2, segment" in r.text else respond(r)
    assert train(*flags).status == 1
    server.respond = respond
    result = train(*flags)
    assert result.status == 0, result.err
    assert list(sent(server, "plan").values()) == [1] * 4
    assert "planner.model was None" in train(*flags, "--planner.model", "sim").err
    final = json.loads((run.path / "eval/round-0000/final/scores.json").read_text())
    assert final["labels"] == []


def test_the_model_cards_code_repeats_a_stored_plan(cli, train, run, server, tmp_path, monkeypatch):
    judge = server.respond
    server.respond = lambda r: judge(r) if kind(r) == "score" else script(r)
    model = ["--eval.frames.L1", 9, "--eval.frames.L2", 13]  # the two segments are too long
    result = train("--eval.stepwise", "true", "--eval.candidates", 2, *model)
    assert result.status == 0, result.err
    cli("export", run.path, "--out", tmp_path / "export")
    monkeypatch.chdir(tmp_path / "export")
    code = re.search(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.S)[1]
    assert not re.search(r"(from|import) labinstruct", code)
    exec(code, names := {})
    videos, task = run.path / "eval/round-0001/test/videos", load_tasks(tmp_path / "test")[1]
    frames = names["generate_stepwise"](task.photo(), meta_of(videos, task.id))
    assert (len(frames), Clip.of(frames, 8).to_mp4()) == (13, videos_in(videos)[task.id])
